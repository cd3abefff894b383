"""Finding what a chat template silently leaves out of a conversation, so it can be refused."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.messages import ASSISTANT, REASONING, TOOL, Conversation, Message

_OPENING_TAGS = re.compile(r"(?:\s|<[^<>]*>|\[/?[A-Z_]+\])*")  # such as <think> or [THINK]
_MARKS = re.compile(r"datamodmark\d+x")
_NAMES = {
    "system": "the system prompt",
    "reasoning": "the reasoning of an answer that is trained on",
    "text": "the text of a message",
    "tools": "the tools",
    "documents": "the documents",
}


def omitted(kind: str) -> Unsupported:
    """The error for a template that leaves out this kind of thing."""
    way_out = f"Give dataset.template one that does not, or set dataset.template_drops={kind}."
    if kind == "reasoning":
        way_out += " Many templates keep it only in the last turn; then set dataset.train_on=last."
    return Unsupported(f"The chat template leaves out {_NAMES[kind]}.\n{way_out}")


def omissions(
    conversation: Conversation,
    text: str,
    write: Callable[[Conversation], str],
    trained: Sequence[bool],
) -> Iterator[str]:
    """The kinds of things that `text` lacks, as dataset.template_drops names them.

    An answer that is not `trained` may lose its reasoning, as it does at inference.
    """
    if conversation.tools and _gives(text, write, conversation._replace(tools=None)):
        yield "tools"
    if conversation.documents and _gives(text, write, conversation._replace(documents=None)):
        yield "documents"
    if _occur_in_order(conversation.messages, text):
        return
    # The template has cut a text, or only changed it. Marks within the texts tell which.
    kinds: dict[str, str] = {}

    def mark(kind: str) -> str:
        kinds[letters := f"datamodmark{len(kinds)}x"] = kind
        return letters

    answers = iter(trained)
    marked = [
        _marked(message, mark, message["role"] == ASSISTANT and next(answers))
        for message in conversation.messages
    ]
    found = set(_MARKS.findall(write(conversation._replace(messages=marked)).lower()))
    yield from (kind for letters, kind in kinds.items() if letters not in found)


def _gives(text: str, write: Callable[[Conversation], str], conversation: Conversation) -> bool:
    """Whether this conversation is written as `text`."""
    with suppress(BadRow):
        return write(conversation) == text
    return False


def _occur_in_order(messages: list[Message], text: str) -> bool:
    start = 0
    for message in messages:
        for piece in (_reasoning(message), (message["content"] or "").strip()):
            if (start := text.find(piece, start)) < 0:
                return False
            start += len(piece)
    return True


def _reasoning(message: Message) -> str:
    return str(next(filter(None, map(message.get, REASONING)), "")).strip()


def _marked(message: Message, mark: Callable[[str], str], is_trained: bool) -> Message:
    """The message with a mark in each of its texts, to see which the template writes."""
    role, content = message["role"], message["content"] or ""
    if is_trained and _reasoning(message):
        letters = mark("reasoning")
        message = message | {key: letters for key in REASONING if key in message}
    if role == TOOL or not content.strip():
        return message
    if role == ASSISTANT:
        ending = mark("text")
        if is_trained:
            content = _after_tags(content, mark("reasoning"))
        return message | {"content": content + ending}
    return message | {"content": _after_tags(content, mark("text" if role == "user" else "system"))}


def _after_tags(text: str, letters: str) -> str:
    return _OPENING_TAGS.sub(lambda tags: tags[0] + letters, text, count=1)
