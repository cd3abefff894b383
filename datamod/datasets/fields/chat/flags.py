"""The keys of a row or a message that turn its loss off, or that hold media."""

import reprlib
from collections.abc import Mapping
from itertools import product

from datamod.aliases import Cell
from datamod.datasets.fields.chat.errors import Unsupported

# The names that OpenAI, axolotl, torchtune, ms-swift, LLaMA-Factory and others give to a flag.
LOSS_FLAGS = (
    *("weight", "loss_weight", "loss_scale", "loss", "loss_mask", "step_loss_mask", "has_loss"),
    *("compute_loss", "train", "training", "trainable", "masked", "no_loss", "mask"),
)
VERDICTS = ("kto_tag", "desirable", "is_desirable", "thumbs_up", "is_correct")
FLAGS = (*LOSS_FLAGS, *VERDICTS)
_ENDINGS = ("", "s", "_url", "_urls", "_path", "_paths", "_file", "_files")
MEDIA = ("pixel_values", *map("".join, product(("image", "img", "video", "audio"), _ENDINGS)))
PARTIAL = ("train_detail", "training_detail", "reasoning_training_detail")  # axolotl's ranges
_INVERTED = ("masked", "no_loss")
_ON, _OFF = ("true", "yes", "1", "1.0"), ("false", "no", "0", "0.0")
_UNSUPPORTED = frozenset((*MEDIA, *PARTIAL))
_FLAGS = frozenset(FLAGS)


def is_on(name: str, value: Cell) -> bool:
    """Whether this value of the flag `name` leaves the loss on."""
    word = str(value).strip().lower()
    if word == "nan" or (name, word) == ("mask", "user"):  # missing, or NeMo's way to mask prompts
        return True
    if name == "mask":
        raise Unsupported(
            f"mask is {reprlib.repr(value)}, which may turn the loss on or off.\nCall it train if "
            "true means a loss, or masked if it means none; or set dataset.drop=mask."
        )
    if word not in _ON + _OFF:
        raise Unsupported(
            f"{name} is {reprlib.repr(value)}, but the loss can only be on or off.\n"
            f"Write true or false, or set dataset.drop={name} to train without it."
        )
    return (word in _ON) != (name in _INVERTED)


def flags_of(record: Mapping[str, Cell]) -> dict[str, bool]:
    """For each flag of a row, a message or a part of one, whether it leaves the loss on."""
    record = {str(name).lower(): value for name, value in record.items()}
    flags = {name: is_on(name, record[name]) for name in record if name in _FLAGS}
    if str(record.get("label")).lower() == "false":
        flags["label"] = False
    return flags


def require_text_only(record: Mapping[str, Cell]) -> None:
    for key, value in record.items():
        if (name := str(key).lower()) in _UNSUPPORTED and value not in ("", "[]", [], {}):
            why = "only text can be read" if name in MEDIA else "an answer is trained on as a whole"
            why += " without dataset.processor" * name.startswith(("image", "img"))
            raise Unsupported(
                f"The conversation has {name}, but {why}.\n"
                f"Set dataset.drop={name} to train without it."
            )
