"""Making sure that a template writes a conversation's tool calls and their results."""

import json
from collections.abc import Callable, Iterator

from datamod.aliases import Cell
from datamod.datasets.fields.chat.answers import Write
from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.messages import TOOL, Conversation, Message

_NAME, _RESULT = "datamodCallMark", "datamodResultMark"  # no template escapes or changes letters


def as_the_template_takes_it(conversation: Conversation, write: Write) -> Conversation:
    """The conversation in a form whose tool calls the template writes. Raises if no form works.

    Many templates silently skip a call, which would leave an empty answer to train on.
    """
    messages = conversation.messages
    if not any("tool_calls" in each or each["role"] == TOOL for each in messages):
        return conversation
    faults = []
    for form in _forms(messages):
        try:
            _require_written(form, write(_marked(form)))
        except BadRow as fault:
            faults.append(fault)
        else:
            return conversation._replace(messages=form)
    raise faults[0]


def _forms(messages: list[Message]) -> Iterator[list[Message]]:
    """The forms to try: arguments as a dict or as JSON, and a call's content as "" or None."""
    for form in (messages, _with_calls_changed(messages, _arguments_as_text)):
        yield form
        yield [m | {"content": m["content"] or None} if "tool_calls" in m else m for m in form]


def _require_written(messages: list[Message], marked_text: str) -> None:
    calls = sum(len(message.get("tool_calls", ())) for message in messages)
    results = sum(message["role"] == TOOL for message in messages)
    for what, mark, count in (("tool calls", _NAME, calls), ("tools' results", _RESULT, results)):
        if marked_text.count(mark) < count:
            raise BadRow(
                f"The chat template leaves out the {what}.\nGive dataset.template one that writes "
                "them, or write them as the content of ordinary messages."
            )


def _marked(messages: list[Message]) -> list[Message]:
    named = _with_calls_changed(messages, lambda _: {"name": _NAME})
    return [each | {"content": _RESULT} if each["role"] == TOOL else each for each in named]


def _arguments_as_text(function: dict[str, Cell]) -> dict[str, Cell]:
    if isinstance(arguments := function["arguments"], str):
        return {}
    return {"arguments": json.dumps(arguments, ensure_ascii=False, default=str)}


def _with_calls_changed(
    messages: list[Message], change: Callable[[dict[str, Cell]], dict[str, Cell]]
) -> list[Message]:
    def changed(call: dict[str, Cell]) -> dict[str, Cell]:
        return call | {"function": call["function"] | change(call["function"])}

    return [
        each | {"tool_calls": [*map(changed, each["tool_calls"])]} if "tool_calls" in each else each
        for each in messages
    ]
