"""Which columns hold the conversations, and which hold flags or media that go with them."""

from collections.abc import Callable, Collection, Iterable, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from datamod.config.schema.base import FieldName
from datamod.config.schema.files.chat import ChatKeys
from datamod.datasets.column_names import Names, listed
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.chat.flags import FLAGS, LOSS_FLAGS, MEDIA, PARTIAL, VERDICTS
from datamod.datasets.fields.chat.messages import REASONING
from datamod.datasets.fields.tokens.ready import mark_names
from datamod.errors import ConfigError, suggest

Columns = dict[str, str]  # the column for each *part* of a conversation, such as "prompt"
_MESSAGE_KEYS = (*FLAGS, "label", *MEDIA, *PARTIAL, *REASONING)  # which dataset.drop may name too
TEXTS = ("messages", "prompt", "completion")  # the parts that have a key of their own
SIDES = ("chosen", "rejected")  # of a preference pair; they have keys too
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
_REJECTED = (
    *("rejected", "rejected_response", "response_rejected", "rejected_messages"),
    *("non_preferred_output", "non_preferred", "dispreferred"),
)
_RECORDS = Names([*_USUAL["chosen"], *_REJECTED, *_USUAL["variables"], *MEDIA])  # may hold structs
_BESIDE_PROMPTS = ("prompt", "completion", "input", "reasoning")
_BAD = {"0", "-1", "no", "bad", "undesirable", "rejected", "incorrect", "wrong"}
_GOOD = {"1", "yes", "good", "desirable", "chosen", "accepted", "correct", "right"}


def choose_columns(options: ChatKeys, context: FieldContext) -> tuple[Columns, list[str]]:
    """The column for each part of a conversation; and for stored token ids, their mask columns."""
    stored = context.rows.names
    whole = Names(dict.fromkeys(map(_record_or_column, stored.names)))

    def find(key: str, name: FieldName) -> str:
        return stored.get(name) or whole.find(context.key(key), name)

    wishes = {key: getattr(options, key) for key in ("column", *TEXTS, *SIDES)}
    named = {key: find(key, wish) for key, wish in wishes.items() if wish is not None}
    own = None if named or context.is_preset else whole.get(context.name)
    if column := named.pop("column", own):
        named["input_ids" if column == whole.get("input_ids") else "messages"] = column
    # dataset.drop may name a message's key, or a column that only the checkpoint's files had.
    dropped = [
        find("drop", name)
        for name in listed(options.drop)
        if whole.get(name) or not (name in _MESSAGE_KEYS or context.saved)
    ]
    names = Names(name for name in whole.names if name not in dropped)
    ids = named.get("input_ids") if named else names.get("input_ids")
    is_ready = ids and (named or options.tokenizer is None)
    parts, marks = {} if is_ready else text_columns(names, named), []
    if not parts and not ids:
        raise _no_conversations(names, context.key)
    if not parts and ids:
        parts, marks = {"input_ids": ids}, mark_names(names.names)
    if stored.image_members and not {"image", *stored.image_members} & {*listed(options.drop)}:
        parts["image"] = stored.image_members[0]
    others = Names(name for name in names.names if name not in parts.values())
    return parts | flag_columns(others, list(map(stored.get, context.run.reserved))), marks


def leaves(names: Iterable[str], name: str) -> list[str]:
    """The column `name`, or those that a table has flattened it into, such as chosen.content."""
    return [each for each in names if name in (each, _record_or_column(each))]


def _record_or_column(name: str) -> str:
    record = name.partition(".")[0]
    return record if _RECORDS.get(record) else name


def text_columns(names: Names, named: Mapping[str, str]) -> Columns:
    """The columns of the conversations, or none. `named` are those that the user gave."""
    usual = {
        part: [name for name in map(names.get, known) if name and name not in named.values()]
        for part, known in _USUAL.items()
    }
    usual["rejected"] = list(filter(None, map(names.get, _REJECTED)))
    usual |= {part: [name] for part, name in named.items()}
    wants_pairs = not named.keys().isdisjoint(SIDES)
    if not usual["prompt"]:
        names_answers = wants_pairs or "completion" in named
        stand_in = "messages" if names_answers and not usual["input"] else "input"
        usual["prompt"], usual[stand_in] = usual[stand_in][:1], usual[stand_in][1:]
    if usual["messages"] and named.keys() <= {"messages"}:
        unused: tuple[str, ...] = (*_BESIDE_PROMPTS, "rejected")
    elif usual["prompt"] and usual["completion"] and not wants_pairs:
        unused = ("messages", "rejected")
    elif usual["chosen"] and usual["rejected"] and "completion" not in named:
        unused = ("messages", "completion", "reasoning")
    else:
        return {}
    found = {part: each for part, each in usual.items() if each and part not in unused}
    for part, each in found.items():
        if len(each) > 1:
            has_key = part in TEXTS or (part in SIDES and "rejected" in found)
            key = f"dataset.{part}" if has_key else "dataset.drop, which leaves a column out"
            raise ConfigError(f"{' and '.join(each)} could each be the {part}.\nChoose with {key}.")
    return {part: each[0] for part, each in found.items()}


def _no_conversations(names: Names, key: Callable[[str], str]) -> ConfigError:
    if side := names.first(*_USUAL["chosen"], *_REJECTED):
        return ConfigError(
            f"The rows have {side}, but no pairs were found.\nName both sides with "
            f"{key('chosen')} and {key('rejected')}. To train on one column of answers, name it "
            f"with {key('completion')}, or with {key('messages')} if it has whole conversations."
        )
    return ConfigError(
        "The rows have no column named messages, no prompt and completion, and no input_ids.\n"
        f"Name them with {key('messages')}, or with {key('prompt')} and {key('completion')}. "
        f"{suggest('', names.names)}"
    )


def preference_pairs(chosen: str) -> str:
    """The end of the message for rows that mix pairs with other conversations."""
    return (
        "chosen and rejected answers beside other messages.\nTo read the pairs, set "
        f"dataset.chosen={chosen}. To train on the chosen ones, set dataset.completion={chosen}, "
        f"or dataset.messages={chosen} if that column has whole conversations."
    )


def flag_columns(names: Names, reserved: Collection[str | None]) -> Columns:
    """The columns that may turn a row's loss off, or that hold what cannot be read.

    A `reserved` column, which a split or a sampler uses, is not taken for a loss flag.
    """
    found = {part: name for part in ("label", *VERDICTS, *MEDIA) if (name := names.get(part))}
    return found | {
        part: name for part in LOSS_FLAGS if (name := names.get(part)) and name not in reserved
    }


def roles(used: Columns, columns: list[str]) -> tuple[list[str], list[str]]:
    """Of the `columns`, those that are learnt, and those that are only checked."""
    learnt = {"messages", "completion", "reasoning", "labels" if "labels" in used else "input_ids"}
    learnt |= {*SIDES} if "rejected" in used else set()
    targets, taken = [], []
    for part, name in used.items():
        if part in learnt:
            targets += leaves(columns, name)
        if part in learnt or part not in ("chosen", *MEDIA):
            taken += leaves(columns, name)
    return targets, [name for name in columns if name not in taken]


def is_verdict(name: str, cells: pa.Array) -> bool:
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
