"""Builds a `Conversation` from a row's cells: messages, or a prompt and a completion."""

import reprlib
from collections.abc import Collection

from datamod.aliases import Cell
from datamod.datasets.fields.chat.columns import Columns, preference_pairs
from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.flags import FLAGS, flags_of, is_on, require_text_only
from datamod.datasets.fields.chat.messages import (
    ASSISTANT,
    REASONING,
    Conversation,
    conversation_of,
    is_message,
    listed_in,
    parsed,
    role_of,
)

Record = dict[str, Cell]  # a row's cells, keyed by their part, such as "prompt" or "tools"
_SAYING = {"content", "value", "tool_calls"}
_READ_BY_0_1 = {"system", "system_prompt", "history", "tools"}


def turned_off_by(record: Record) -> str | None:
    """The flag, if any, that takes the whole row out of training."""
    flags = flags_of({part: cell for part, cell in record.items() if not _is_list(cell)})
    if flag := next((name for name, leaves_on in flags.items() if not leaves_on), None):
        return flag
    require_text_only(record)
    return None


def require_no_lists(record: Record) -> None:
    """Refuses a list of flags beside stored token ids, which have no messages to flag."""
    if name := next(iter(_listed_flags(record)), None):
        raise Unsupported(
            f"{name} is a list, but the row has no messages.\nCall it loss_mask if it is 1 for "
            f"each token to train on, or set dataset.drop={name}."
        )


def read_conversation(record: Record, columns: Columns, drop: Collection[str] = ()) -> Conversation:
    """The row's conversation, without those keys of its messages that are in `drop`."""
    own = "messages" if "messages" in columns else "completion"
    if record.get("chosen") and record["chosen"] != record.get(own):
        raise Unsupported(f"The row has {preference_pairs(columns['chosen'])}")
    before: list[Cell]
    if "messages" in columns:
        before, after = [], listed_in(record.get("messages"), columns["messages"])
    else:
        before, after = _prompt_and_completion(record, columns)
    messages = [*before, *after]
    if drop:
        messages = [_without(each, drop) for each in messages]
    messages = _with_history(_with_flags(messages, record), record, columns)
    messages = _with_system(messages, record, columns)
    conversation = conversation_of(messages, context=len(messages) - len(after))
    return conversation._replace(
        tools=_mappings(record, "tools", "a JSON schema for each tool"),
        documents=_mappings(record, "documents", "a title and a text for each document"),
        variables=_variables(record),
        corrected=conversation.corrected or _is_corrected(record, columns),
    )


def _prompt_and_completion(record: Record, columns: Columns) -> tuple[list[Cell], list[Cell]]:
    prompt, completion = record.get("prompt", ""), record.get("completion", "")
    more = record.get("input", "")
    if isinstance(more, str) and isinstance(prompt, str) and not messages_in(prompt):
        prompt = "\n\n".join(text for text in (prompt, more) if text.strip())
    elif more:
        raise BadRow(f"{columns['input']} and {columns['prompt']} are not texts.\nJoin them.")
    if not prompt:
        raise BadRow(f"{columns['prompt']} is empty.\nGive it a text, or remove the row.")
    before = messages_in(prompt) or [{"role": "user", "content": prompt}]
    after = messages_in(completion) or [{"role": ASSISTANT, "content": completion}]
    if after[: len(before)] == before:  # preference data often repeats the prompt
        after = after[len(before) :]
    elif role_of(after[0]) in ("system", "user"):
        raise Unsupported(
            f"{columns['completion']} does not begin with an answer.\n"
            f"Set dataset.messages={columns['completion']} if it has whole conversations."
        )
    if "reasoning" in record and after and is_message(after[-1]):
        after[-1] = {REASONING[0]: record["reasoning"]} | after[-1]
    return before, after


def messages_in(cell: Cell) -> list[Cell] | None:
    """The messages that a cell holds, if it holds any rather than a text."""
    value = parsed(cell) if isinstance(cell, str) and cell.startswith(("[{", "{")) else cell
    items = value if isinstance(value, list) else [value]
    # An answer may be JSON too, such as [{"name": "Ada", "role": "user"}].
    has_turn = any(role_of(each) and each.keys() & _SAYING for each in items)
    return items if has_turn else None


def _without(message: Cell, keys: Collection[str]) -> Cell:
    if not is_message(message):
        return message
    return {key: value for key, value in message.items() if not {key, str(key).lower()} & {*keys}}


def _is_list(cell: Cell) -> bool:
    return isinstance(cell, list) or (isinstance(cell, str) and cell.startswith("["))


def _listed_flags(record: Record) -> list[str]:
    return [part for part, cell in record.items() if part in FLAGS and _is_list(cell)]


def _with_flags(messages: list[Cell], record: Record) -> list[Cell]:
    """The messages, with the flags that a column lists for each message or each answer."""
    for name in _listed_flags(record):
        values = listed_in(record[name], name)
        places = [place for place, each in enumerate(messages) if is_message(each)]
        if len(values) != len(places):
            places = [place for place in places if role_of(messages[place]) == ASSISTANT]
        if len(values) != len(places):
            raise Unsupported(
                f"{name} has {len(values):,} values for {len(messages):,} messages.\nGive one for "
                f"each message or for each answer, or set dataset.drop={name}."
            )
        for place, value in zip(places, values):
            if not is_on(name, value) or name not in messages[place]:
                messages[place] = messages[place] | {name: value}
    return messages


def _with_history(messages: list[Cell], record: Record, columns: Columns) -> list[Cell]:
    earlier = []
    for pair in listed_in(record.get("history"), columns.get("history", "")):
        if is_message(pair):
            earlier.append(pair)
        elif isinstance(pair, list) and len(pair) == 2:
            earlier += [{"role": r, "content": text} for r, text in zip(("user", ASSISTANT), pair)]
        else:
            raise BadRow(
                f"{columns['history']} is not a list of pairs.\nWrite each as [prompt, answer]."
            )
    if earlier and messages_in(record.get("messages", record.get("prompt"))):
        raise Unsupported(
            f"{columns['history']} may come before the messages, or repeat them.\nPut all turns "
            f"among the messages, and set dataset.drop={columns['history']}."
        )
    return earlier + messages


def _with_system(messages: list[Cell], record: Record, columns: Columns) -> list[Cell]:
    if "system" not in record or not messages:
        return messages
    if role_of(first := messages[0]) != "system":
        return [{"role": "system", "content": record["system"]}, *messages]
    own = conversation_of([first]).messages[0]["content"]
    if str(record["system"]).strip() not in own:
        raise Unsupported(
            f"The column {columns['system']} and the first message are two system prompts.\n"
            f"Remove one, or set dataset.drop={columns['system']} to keep the message."
        )
    return messages


def _mappings(record: Record, part: str, each: str) -> list[Cell] | None:
    values = listed_in(record.get(part), part)
    if not all(isinstance(value, dict) for value in values):
        raise BadRow(f"{part} holds {reprlib.repr(values)}.\nGive {each}.")
    return values or None


def _variables(record: Record) -> dict[str, Cell] | None:
    cell = record.get("variables")
    if isinstance(variables := parsed(cell) if isinstance(cell, str) else cell, dict | None):
        return variables
    raise BadRow(
        f"chat_template_kwargs holds {reprlib.repr(cell)}.\n"
        'Write it as JSON, as in {"enable_thinking": false}.'
    )


def _is_corrected(record: Record, columns: Columns) -> bool:
    """Whether the row has a cell that release 0.1 ignored or misread."""
    answers = messages_in(record.get("completion"))
    if answers and (role_of(answers[0]) != ASSISTANT or not messages_in(record["prompt"])):
        return True
    if "input" in record and columns["prompt"].lower() == "query":
        return True
    parts = ("reasoning", "system", "history", "tools", "documents", "variables")
    filled = (part for part in parts if record.get(part) not in (None, "[]", "{}", [], {}))
    return any(columns[part].lower() not in _READ_BY_0_1 for part in filled)
