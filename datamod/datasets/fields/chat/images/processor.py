"""A model's processor, and the tokens that it will write for an image of a given size."""

from collections.abc import Callable, Collection, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from PIL import Image

from datamod.aliases import Batch, Cell
from datamod.config.schema.base import Location
from datamod.datasets.column_names import is_hub_name
from datamod.datasets.fields.chat.images.marks import in_parts
from datamod.datasets.fields.chat.tokenizer import WAY_OUT, ChatTokenizer
from datamod.datasets.fields.chat.writing import Writer
from datamod.datasets.fields.tokens.tokenizer import (
    as_config_error,
    json_digest,
    without_own_threads,
)
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError, import_extra
from datamod.transforms.edit import Size

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import BaseImageProcessor, ProcessorMixin

_TRIAL_SIZES = [(75, 290), (130, 97)]
_OF_TOKENS = ("input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids")


def _patches(images: "BaseImageProcessor", size: Size) -> dict[str, object]:
    return {"image_grid_thw": np.array([[images.get_number_of_image_patches(*size, {})]])}


def _tiles(images: "BaseImageProcessor", size: Size) -> dict[str, object]:
    if images.do_image_splitting and (
        images.size["longest_edge"] % images.max_image_size["longest_edge"]
    ):  # transformers then predicts other tiles than it cuts
        raise ValueError("its size is no multiple of its max_image_size")
    _, rows, columns = images.get_number_of_image_patches(*size, {})
    return {"rows": [[rows]], "cols": [[columns]]}


def _one_crop(images: "BaseImageProcessor", size: Size) -> dict[str, object]:
    crop = images.crop_size if images.do_center_crop else images.size
    return {"pixel_values": [np.empty((3, crop["height"], crop["width"]), np.uint8)]}


def _crops(images: "BaseImageProcessor", size: Size) -> dict[str, object]:
    return {"pixel_values": [_one_crop(images, size)["pixel_values"]], "image_sizes": [size]}


def _no_crops(images: "BaseImageProcessor", size: Size) -> dict[str, object]:
    if getattr(images, "do_pan_and_scan", False):
        raise ValueError("it has do_pan_and_scan")
    return {"num_crops": [0]}


class Family(NamedTuple):
    """Processors that work out an image's tokens in the same way."""

    layout: Callable[["BaseImageProcessor", Size], dict[str, object]]  # for `replace_image_token`
    token_types: str | None = None  # the model's argument that marks the images' tokens
    has_grid_positions: bool = False  # M-RoPE: a token's position is a time, a row and a column
    takes_packs: bool = True


_QWEN = Family(_patches, "mm_token_type_ids", has_grid_positions=True)
_FAMILIES = {
    # In a pack, Gemma 3's sliding-window layers look for image tokens at the first sample's places.
    "Gemma3Processor": Family(_no_crops, "token_type_ids", takes_packs=False),
    "Idefics3Processor": Family(_tiles),
    "LlavaNextProcessor": Family(_crops),
    "LlavaProcessor": Family(_one_crop),
    "Qwen2VLProcessor": _QWEN,
    "Qwen2_5_VLProcessor": _QWEN,
    "Qwen3VLProcessor": _QWEN,
    "SmolVLMProcessor": Family(_tiles),
}


class Processor:
    """A processor of a known family. Its predicted token counts are checked on two images.

    Attributes:
        loaded: transformers' object.
        mark: what the chat template writes for an image.
        token_id, token: the token that the model replaces with an image's features.
    """

    def __init__(self, name: Location, arguments: Mapping[str, object] | None) -> None:
        self.name, self.worker_safe = name, True
        self.loaded = loaded = _load(name, arguments or {})
        if (kind := type(loaded).__name__) not in _FAMILIES:
            raise self._uncertain(f"it is a {kind}", f"Use one of: {', '.join(_FAMILIES)}.")
        self.family = _FAMILIES[kind]
        self._try()
        self.digest = json_digest([kind, loaded.to_json_string()])

    def text_for(self, size: Size) -> str:
        """What replaces the `mark` of an image. Raises ValueError for a size that it refuses."""
        layout = self.family.layout(self.loaded.image_processor, size)
        return str(self.loaded.replace_image_token(layout, image_idx=0))

    def process(self, images: Sequence[Sequence[np.ndarray]]) -> tuple[dict[str, Batch], list[int]]:
        """The model's arguments for each row's uint8 [3, H, W] images, and its token count."""
        pictures = [[Image.fromarray(each.transpose(1, 2, 0)) for each in row] for row in images]
        texts = [self.mark * len(row) for row in images]
        with without_own_threads():
            made = self.loaded(text=texts, images=pictures, padding=True, return_tensors="pt")
        counts = (made["input_ids"] == self.token_id).sum(1).tolist()
        return {name: value for name, value in made.items() if name not in _OF_TOKENS}, counts

    def _try(self) -> None:
        try:
            self.mark, self.token_id = self.loaded.image_token, self.loaded.image_token_ids[0]
            self.token = self.loaded.tokenizer.convert_ids_to_tokens(self.token_id)
            if not self.loaded.image_processor.do_resize:
                raise ValueError("it does not resize")
            expected = [self.text_for(size).count(self.token) for size in _TRIAL_SIZES]
            _, found = self.process([[np.zeros((3, *size), np.uint8)] for size in _TRIAL_SIZES])
            if found != expected:
                raise ValueError(f"it gave two images {found} tokens in place of {expected}")
        except (AttributeError, KeyError, TypeError, ValueError) as error:
            way_out = "Use the model's usual settings, and the newest transformers."
            raise self._uncertain(str(error), way_out) from None

    def _uncertain(self, why: str, way_out: str) -> ConfigError:
        return ConfigError(
            f"The tokens that dataset.processor={self.name} gives an image cannot be known for "
            f"certain from its size: {why}.\n{way_out}"
        )


class ProcessorTokenizer(ChatTokenizer):
    """The tokenizer of a `processor`, with the processor's template."""

    def __init__(
        self,
        name: Location,
        template: Location | None,
        variables: dict[str, Cell] | None,
        arguments: Mapping[str, object] | None,
    ) -> None:
        self.processor = processor = Processor(name, arguments)
        tokenizer = deepcopy(processor.loaded.tokenizer)  # each call sets the original's padding
        tokenizer.chat_template = processor.loaded.chat_template or tokenizer.chat_template
        super().__init__(name, template, variables, tokenizer)
        if self._sources.default is None:
            raise ConfigError(
                f"dataset.processor={name} needs a chat template, which places the images.\n"
                "Give dataset.template a Jinja file."
            )
        self.digest = json_digest([self.digest, processor.digest])
        self.facts["images"] = processor.digest

    def writer(self, train_on: str, may_drop: Collection[str]) -> Writer:
        return Writer(self._tokenizer, self._sources, self._arguments, train_on, may_drop, in_parts)

    def _encode_run(self, texts: list[str]) -> list["Encoding"]:
        """Encodes as the processor does: with a start token, unless the template wrote one."""
        start = self._tokenizer.bos_token
        return [
            self._backend.encode(text, add_special_tokens=not (start and text.startswith(start)))
            for text in texts
        ]


def _load(name: Location, arguments: Mapping[str, object]) -> "ProcessorMixin":
    transformers = import_extra("transformers", "dataset.processor")
    path = stored_path(name)
    if not (path.is_dir() or is_hub_name(name)):
        raise ConfigError(f"dataset.processor={name} is not a folder.\n{WAY_OUT}")
    with as_config_error(f"Cannot load dataset.processor={name}", WAY_OUT):
        loaded = transformers.AutoProcessor.from_pretrained(
            path if path.is_dir() else name, trust_remote_code=False, **arguments
        )
    if images := getattr(loaded, "image_processor", None):
        known = {*images.valid_kwargs.__annotations__, *vars(loaded)}
        if unknown := [key for key in arguments if key not in known]:
            raise ConfigError(
                f"dataset.processor_args has {unknown[0]}, which {name} does not take.\nRemove it."
            )
    return loaded
