"""One conversation, checked and in the form that chat templates take."""

import ast
import json
import reprlib
import warnings
from contextlib import suppress
from typing import Any, NamedTuple

Message = dict[str, Any]
ASSISTANT, TOOL = "assistant", "tool"
_ROLES = {
    "system": ("system",),
    "developer": ("developer",),
    "user": ("user", "human"),
    ASSISTANT: (ASSISTANT, "gpt", "chatgpt", "bot", "model"),
    TOOL: (TOOL, "function", "observation", "ipython"),
}
_ROLE_OF = {name: role for role, names in _ROLES.items() for name in names}
_REASONING = ("reasoning_content", "reasoning", "thinking")
_MAX_LITERAL = 1 << 22  # characters; Python's parser takes a hundred times a text's memory


class BadRow(Exception):
    """A fault and its way out. Whoever catches it knows the row."""


class Conversation(NamedTuple):
    messages: list[Message]
    trained: list[bool]  # for each answer
    tools: list[Any] | None = None


def conversation_of(given: list[Any], tools: Any = None, context: int = 0) -> Conversation:
    """No answer among the first `context` messages is trained on."""
    if not given:
        raise BadRow("The conversation is empty.\nGive it messages, or remove the row.")
    messages = [_message(each, number) for number, each in enumerate(given, 1)]
    trained = [
        place >= context and _is_trained(message)
        for place, message in enumerate(messages)
        if message["role"] == ASSISTANT
    ]
    tools = listed_in(tools, "tools") or None
    if not all(isinstance(tool, dict) for tool in tools or ()):
        raise BadRow(f"tools holds {reprlib.repr(tools)}.\nGive a JSON schema for each tool.")
    return Conversation(messages, trained, tools)


def listed_in(cell: Any, name: str) -> list[Any]:
    """A list, also from a text that spells one out, as JSON or pandas writes it."""
    value = parsed(cell) if isinstance(cell, str) else cell
    if isinstance(value, list | None):
        return value or []
    raise BadRow(
        f"{name} holds {reprlib.repr(cell)}, not a list.\n"
        'Write it as JSON, as in [{"role": "user", "content": "Hello"}, ...].'
    )


def parsed(text: str) -> Any:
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


def is_message(value: Any) -> bool:
    return isinstance(value, dict) and ("role" in value or "from" in value)


def _message(given: Any, number: int) -> Message:
    if not is_message(given):
        raise BadRow(
            f"Message {number} is {reprlib.repr(given)}, which has no role.\n"
            'Write it as {"role": ..., "content": ...}, or as {"from": ..., "value": ...}.'
        )
    message = {key: value for key, value in given.items() if value is not None}
    name = message.get("role", message.pop("from", None))
    content = message.get("content", message.pop("value", None))
    if name == "function_call":  # ShareGPT's way to write one
        calls = parsed(content) if isinstance(content, str) else content
        name, content, message["tool_calls"] = ASSISTANT, "", calls
    if (role := _ROLE_OF.get(str(name).strip().lower())) is None:
        raise BadRow(f"Message {number} has the role {name!r}.\nUse {', '.join(_ROLES)}.")
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        calls = parsed(calls) if isinstance(calls, str) else calls
        calls = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, number) for call in calls]
    elif content is None:
        raise BadRow(f"Message {number} has no content.\nGive it a text, or remove it.")
    return message | {"role": role, "content": _text(content, number)}


def _text(content: Any, number: int) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list) and all(
        isinstance(part, dict) and isinstance(part.get("text"), str) for part in content
    ):
        return "".join(part["text"] for part in content)
    raise BadRow(
        f"The content of message {number} is {reprlib.repr(content)}, not text.\n"
        "Write it as a string; images and sounds cannot be read."
    )


def _tool_call(call: Any, number: int) -> dict[str, Any]:
    """Templates take the arguments as a record, and would quote OpenAI's text of JSON again."""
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


def _is_trained(answer: Message) -> bool:
    """`weight` is OpenAI's key. An empty answer would only teach the model to say nothing."""
    says = answer["content"].strip() or any(map(answer.get, ("tool_calls", *_REASONING)))
    return bool(says) and answer.get("weight", 1) != 0
