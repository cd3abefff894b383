"""One conversation, checked and in the form that chat templates take."""

import ast
import json
import reprlib
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from datamod.aliases import Cell
from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.flags import flags_of, require_text_only

Message = dict[str, Cell]
ASSISTANT, TOOL = "assistant", "tool"
REASONING = ("reasoning_content", "thinking", "reasoning")  # a message's keys, and types of parts
_CALLING = ("function_call", "tool_call")  # ShareGPT's and ms-swift's roles for a call
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    ASSISTANT: (ASSISTANT, "gpt", "chatgpt", "bot", "model", *_CALLING),
    TOOL: (TOOL, "function", "observation", "ipython", "tool_response", "function_response"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_TEXT_TYPES = ("text", "input_text", "output_text")
_MAX_LITERAL = 1 << 22  # characters; Python's parser takes a hundred times a text's memory


class Conversation(NamedTuple):
    """A row's messages, with what else its template and its loss need."""

    messages: list[Message]
    trained: Sequence[bool] = ()  # for each answer, whether it is trained on
    muted: Sequence[bool] = ()  # for each answer, whether a flag turns its loss off
    tools: list[Cell] | None = None
    documents: list[Cell] | None = None
    variables: dict[str, Cell] | None = None  # for the template
    prompt_flag: str | None = None  # a flag that asks for a loss on another speaker's message
    corrected: bool = False  # release 0.1 ignored something in this conversation


def conversation_of(given: list[Cell], context: int = 0) -> Conversation:
    """The checked messages. No answer among the first `context` is trained on."""
    if not given:
        raise BadRow("The conversation is empty.\nGive it messages, or remove the row.")
    messages: list[Message] = []
    trained: list[bool] = []
    muted: list[bool] = []
    prompt_flag, corrected = None, False
    for place, each in enumerate(given):
        message = _message(each, place + 1)
        flags = flags_of(message)
        if message["role"] != ASSISTANT:
            prompt_flag = prompt_flag or next(filter(flags.get, flags), None)
            messages.append(message)
            continue
        is_muted = not all(flags.values())
        corrected |= is_muted and message.get("weight") != 0
        if _speaker(each) == "tool_call" and messages and messages[-1]["role"] == ASSISTANT:
            message = _with_calls(messages.pop(), message["tool_calls"])  # one turn in ms-swift
            is_muted |= muted.pop()
            trained.pop()
        messages.append(message)
        muted.append(is_muted)
        trained.append(place >= context and not is_muted and _says_something(message))
    return Conversation(messages, trained, muted, prompt_flag=prompt_flag, corrected=corrected)


def listed_in(cell: Cell, name: str) -> list[Cell]:
    """The list in a cell, which may also be a text that spells one out."""
    value = parsed(cell) if isinstance(cell, str) else cell
    if isinstance(value, list | None):
        return value or []
    raise BadRow(
        f"{name} holds {reprlib.repr(cell)}, not a list.\n"
        'Write it as JSON, as in [{"role": "user", "content": "Hello"}, ...].'
    )


def parsed(text: str) -> Cell:
    """The list or record that the text spells out, or else the text."""
    if text.lstrip().startswith(("[", "{")):
        with suppress(ValueError, RecursionError):
            return json.loads(text)
        faults = (ValueError, TypeError, SyntaxError, RecursionError, MemoryError)
        if len(text) <= _MAX_LITERAL:
            with suppress(*faults), warnings.catch_warnings(action="ignore"):
                # NumPy prints an array's items with line breaks for commas.
                return ast.literal_eval(text.strip().replace("}\n {", "}, {"))
    return text


def is_message(value: Cell) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def role_of(message: Cell) -> str | None:
    """The message's role in its usual spelling, or None if it has no known one."""
    return _ROLE_OF.get(_speaker(message)) if is_message(message) else None


def _speaker(message: Message) -> str:
    return str(message.get("role") or message.get("from")).strip().lower()


def _message(given: Cell, number: int) -> Message:
    if not is_message(given):
        raise BadRow(
            f"Message {number} is {reprlib.repr(given)}, which has no role.\n"
            'Write it as {"role": ..., "content": ...}, or as {"from": ..., "value": ...}.'
        )
    message = _without_nulls(given)
    require_text_only(message)
    name = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    if (role := role_of(given)) is None:
        raise BadRow(f"Message {number} has the role {name!r}.\nUse {', '.join(_ROLES)}.")
    if _speaker(given) in _CALLING:
        content, message["tool_calls"] = "", content or [content]
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = parsed(calls) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    elif content is None:
        raise BadRow(f"Message {number} has no content.\nGive it a text, or remove it.")
    if isinstance(content, str | None):
        return message | {"role": role, "content": content or ""}
    return message | {"role": role} | _joined_parts(content, role, number)


def _joined_parts(content: Cell, role: str, number: int) -> Message:
    """The message's content and any reasoning, from a list of typed parts."""
    joined = {"content": ""}
    for given in content if isinstance(content, list) else [None]:
        part = _without_nulls(given) if isinstance(given, dict) else {}
        kind = str(part.get("type", "text"))
        text = next((part[key] for key in ("text", "value", "content", kind) if key in part), None)
        if kind not in (*_TEXT_TYPES, *REASONING) or not isinstance(text, str):
            raise BadRow(
                f"The content of message {number} is {reprlib.repr(content)}, not text.\n"
                "Write it as a string. Images need dataset.processor, and sounds cannot be read."
            )
        if role == ASSISTANT and not all(flags_of(part).values()):
            raise Unsupported(
                f"A part of message {number} turns its loss off, but an answer is trained on as a "
                "whole.\nPut the flag on the message, or remove it."
            )
        key = REASONING[0] if kind in REASONING else "content"
        joined[key] = joined.get(key, "") + text
    return joined


def _without_nulls(record: dict[str, Cell]) -> dict[str, Cell]:
    return {key: value for key, value in record.items() if value is not None}


def _with_calls(answer: Message, calls: list[Cell]) -> Message:
    return answer | {"tool_calls": [*answer.get("tool_calls", ()), *calls]}


def _tool_call(call: Cell, number: int) -> dict[str, Cell]:
    """The call in the form that templates take, with its arguments as a dict and not JSON."""
    if isinstance(call, dict) and "function" not in call:
        call = {"type": "function", "function": call}
    function = call["function"] if isinstance(call, dict) else None
    if not isinstance(function, dict) or "name" not in function:
        raise BadRow(
            f"Message {number} has the tool call {reprlib.repr(call)}.\n"
            'Write it as {"function": {"name": ..., "arguments": {...}}}.'
        )
    arguments = function.get("arguments") or {}
    arguments = parsed(arguments) if isinstance(arguments, str) else arguments
    return call | {"function": function | {"arguments": arguments}}


def _says_something(answer: Message) -> bool:
    """Whether the answer has content. An empty one would teach the model to say nothing."""
    return bool(answer["content"].strip() or any(map(answer.get, ("tool_calls", *REASONING))))
