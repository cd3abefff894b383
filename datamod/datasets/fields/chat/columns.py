"""Which columns hold the conversations, and which say something about them."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import Names
from datamod.datasets.fields.chat.flags import FLAGS, LOSS_FLAGS, MEDIA, PARTIAL, VERDICTS
from datamod.datasets.fields.chat.messages import REASONING
from datamod.errors import ConfigError, suggest

Columns = dict[str, str]  # the column that plays each part
MESSAGE_KEYS = (*FLAGS, "label", *MEDIA, *PARTIAL, *REASONING)  # which dataset.drop may name too
TEXTS = ("messages", "prompt", "completion")  # the parts that have a key of their own
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question", "query"),
    "completion": ("completion", "output", "response", "answer"),
    "input": ("input", "context"),
    "reasoning": REASONING,
    "system": ("system", "system_prompt", "system_message", "system_instruction"),
    "history": ("history", "chat_history", "conversation_history"),
    "tools": ("tools", "functions"),
    "documents": ("documents",),
    "variables": ("chat_template_kwargs",),
    "chosen": (
        *("chosen", "chosen_response", "response_chosen", "chosen_messages"),
        *("preferred_output", "preferred"),
    ),
}
RECORDS = (*_USUAL["chosen"], *_USUAL["variables"], *MEDIA)  # whose cells may be records
_BESIDE_PROMPTS = ("prompt", "completion", "input", "reasoning")
_BAD = {"0", "-1", "no", "bad", "undesirable", "rejected", "incorrect", "wrong"}
_GOOD = {"1", "yes", "good", "desirable", "chosen", "accepted", "correct", "right"}


def text_columns(names: Names, named: Mapping[str, str]) -> Columns:
    """The columns of the conversations, or none. `named` are those that the user gave."""
    usual = {
        part: [name for name in map(names.get, known) if name and name not in named.values()]
        for part, known in _USUAL.items()
    }
    usual |= {part: [name] for part, name in named.items()}
    if not usual["prompt"]:
        stand_in = "messages" if "completion" in named and not usual["input"] else "input"
        usual["prompt"], usual[stand_in] = usual[stand_in][:1], usual[stand_in][1:]
    if usual["messages"] and named.keys() <= {"messages"}:
        unused: tuple[str, ...] = _BESIDE_PROMPTS
    elif usual["prompt"] and usual["completion"]:
        unused = ("messages", "chosen") if "completion" in named else ("messages",)
    else:
        return {}
    found = {part: each for part, each in usual.items() if each and part not in unused}
    for part, each in found.items():
        if len(each) > 1:
            key = f"dataset.{part}" if part in TEXTS else "dataset.drop, which leaves a column out"
            raise ConfigError(f"{' and '.join(each)} could each be the {part}.\nChoose with {key}.")
    return {part: each[0] for part, each in found.items()}


def no_conversations(source: Any, names: Names) -> ConfigError:
    if chosen := names.first(*_USUAL["chosen"]):
        return ConfigError(f"{source} holds {preference_pairs(chosen)}")
    return ConfigError(
        f"{source} has no column named messages, no prompt and completion, and no input_ids.\n"
        "Name them with dataset.messages, or with dataset.prompt and dataset.completion. "
        f"{suggest('', names.names)}"
    )


def preference_pairs(chosen: str) -> str:
    return (
        "chosen and rejected answers, and dataset=chat does not compare them.\nTo train on the "
        f"chosen ones, set dataset.completion={chosen}, or dataset.messages={chosen} if that "
        "column has whole conversations."
    )


def flag_columns(
    names: Names, cells: Callable[[str], pa.Array], reserved: Collection[str | None]
) -> Columns:
    """The columns that turn a row's loss off, or that hold what cannot be read.

    A `reserved` column, by which a split or a sampler goes, is not about the loss.
    """
    found = {part: name for part in (*VERDICTS, *MEDIA) if (name := names.get(part))}
    found |= {
        part: name for part in LOSS_FLAGS if (name := names.get(part)) and name not in reserved
    }
    if (label := names.get("label")) and _is_verdict(label, cells(label)):
        found["label"] = label
    return found


def inputs_and_targets(columns: Columns) -> tuple[list[str], list[str]]:
    """The columns that are learnt from. Flags are among the inputs."""
    learnt = {"messages", "completion", "reasoning"}
    used = {part: name for part, name in columns.items() if part not in ("chosen", *MEDIA)}
    inputs = [name for part, name in used.items() if part not in learnt]
    return inputs, [name for part, name in used.items() if part in learnt]


def _is_verdict(name: str, cells: pa.Array) -> bool:
    """Whether a column of labels says which answers are good, as KTO's true and false do."""
    if pa.types.is_nested(cells.type) or pa.types.is_large_binary(cells.type):
        return False
    distinct = pc.unique(cells).drop_null().to_pylist()
    words = {str(value).strip().lower().removesuffix(".0") for value in distinct}
    if words & _BAD and words <= _BAD | _GOOD | {"true", "false"}:
        raise ConfigError(
            f"The column {name} holds {', '.join(sorted(words))}, which may mark bad answers or be "
            f"classes.\nWrite true and false to train only on the true rows, or set "
            f"dataset.drop={name} to train on all."
        )
    return bool(words) and words <= {"true", "false"}
