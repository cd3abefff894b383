"""Which columns of a table hold the conversations, and reading them from there."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from datamod.datasets.chat.messages import (
    ASSISTANT,
    BadRow,
    Conversation,
    conversation_of,
    is_message,
    listed_in,
    parsed,
)
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError, suggest

if TYPE_CHECKING:
    from datamod.config.schema.chat import ChatOptions

Columns = dict[str, str]  # the column that has each part of a conversation
_USUAL = {
    "messages": ("messages", "conversations", "conversation"),
    "prompt": ("instruction", "prompt", "question"),
    "completion": ("completion", "output", "response", "answer"),
    "system": ("system", "system_prompt"),
    "input": ("input", "context"),
    "history": ("history",),
    "tools": ("tools",),
}
_BLOCK = 1024  # rows that are Python objects at a time


def choose_columns(sheet: Sheet, option: "ChatOptions", has_tokenizer: bool) -> Columns | None:
    """None for ready token ids."""
    wishes = {key: getattr(option, key) for key in ("messages", "prompt", "completion")}
    named = {k: sheet.find(f"dataset.{k}", wish) for k, wish in wishes.items() if wish is not None}
    others = [name for name in sheet.names if name not in named.values()]
    usual = {
        p: [n for n in map(sheet.get, names) if n and n in others] for p, names in _USUAL.items()
    }
    found = {part: names[0] for part, names in usual.items() if names} | named
    if "prompt" not in found and "input" in found:
        found["prompt"] = found.pop("input")
    if "messages" in found and named.keys() <= {"messages"}:
        parts = ["messages", "system", "tools"]
    elif {"prompt", "completion"} <= found.keys():
        parts = [part for part in _USUAL if part != "messages"]
    else:
        parts = []
    if sheet.get("input_ids") and not named and not (parts and has_tokenizer):
        return None
    if not parts:
        raise ConfigError(
            f"{option.path} has no column named messages, no prompt and completion, and no "
            "input_ids.\nName them with dataset.messages, or with dataset.prompt and "
            f"dataset.completion. {suggest('', sheet.names)}"
        )
    for part in ("messages", "prompt", "completion"):
        if part in parts and part not in named and len(usual[part]) > 1:
            both = " and ".join(usual[part])
            raise ConfigError(f"{both} could each be the {part}.\nChoose with dataset.{part}.")
        if part in parts:
            sheet.require_in_all_parts(found[part])
    return {part: found[part] for part in parts if part in found}


def records(sheet: Sheet, columns: Columns) -> Iterator[dict[str, Any]]:
    """Each row's cells, by the part that they play."""
    table = pa.table({part: _cells(sheet, name) for part, name in columns.items()})
    for start in range(0, len(table), _BLOCK):
        yield from map(_without_gaps, table.slice(start, _BLOCK).to_pylist())


def _cells(sheet: Sheet, name: str) -> pa.Array:
    try:
        return sheet.text(name)
    except ConfigError:
        if not pa.types.is_nested((lists := sheet.values(name)).type):
            raise
        return lists


def _without_gaps(value: Any) -> Any:
    """Parquet gives each record the keys of all the others, which a template would write out."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value


def read_conversation(record: dict[str, Any], columns: Columns) -> Conversation:
    before: list[Any]
    if "messages" in columns:
        before, after = [], listed_in(record.get("messages"), columns["messages"])
    else:
        before, after = _prompt_and_completion(record, columns)
    messages = [*before, *after]
    if "system" in record and messages and not _is_system(messages[0]):
        messages.insert(0, {"role": "system", "content": record["system"]})
    return conversation_of(messages, record.get("tools"), context=len(messages) - len(after))


def _prompt_and_completion(record: dict[str, Any], columns: Columns) -> tuple[list[Any], list[Any]]:
    prompt, completion = record.get("prompt", ""), record.get("completion", "")
    if messages := _messages_in(prompt):
        return messages, _messages_in(completion) or [{"role": ASSISTANT, "content": completion}]
    if isinstance(more := record.get("input"), str) and isinstance(prompt, str):
        prompt = "\n\n".join(text for text in (prompt, more) if text.strip())
    elif more:
        raise BadRow(f"{columns['input']} and {columns['prompt']} are not texts.\nJoin them.")
    if not prompt:
        raise BadRow(f"{columns['prompt']} is empty.\nGive it a text, or remove the row.")
    before = []
    for pair in listed_in(record.get("history"), "history"):
        if is_message(pair):
            before.append(pair)
        elif isinstance(pair, list) and len(pair) == 2:
            before += [{"role": r, "content": text} for r, text in zip(("user", ASSISTANT), pair)]
        else:
            raise BadRow("history is not a list of pairs.\nWrite each as [prompt, answer].")
    before.append({"role": "user", "content": prompt})
    return before, [{"role": ASSISTANT, "content": completion}]


def _messages_in(cell: Any) -> list[Any] | None:
    value = parsed(cell) if isinstance(cell, str) and cell.startswith("[{") else cell
    return value if isinstance(value, list) and any(map(is_message, value)) else None


def _is_system(message: Any) -> bool:
    return is_message(message) and (message.get("role") or message.get("from")) == "system"
