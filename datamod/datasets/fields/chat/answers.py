"""Finding the answers in a chat template's output, without relying on {% generation %} blocks.

A conversation is written twice: as it is, and with a mark in place of each answer. What lies
between the marks belongs to the other speakers and to the template. Those stretches must occur in
the real text, in order and in only one way, and what they leave over are the answers. So it does
not matter what a template does to an answer, such as trimming it or dropping its reasoning.
"""

import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from os.path import commonprefix
from typing import NamedTuple

from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.messages import ASSISTANT, TOOL, Conversation, Message

Span = tuple[int, int]  # the start and end, in characters
Write = Callable[[list[Message]], str]
# Private-use characters with letters at both ends, so that no filter of a template changes them.
MARK, _OTHER = "a\U000f6461\U000f6d64a", "u\U000f6461\U000f6d64u"
TRIAL = [
    {"role": "user", "content": _OTHER},
    {"role": ASSISTANT, "content": MARK},
] * 2
_WAY_OUT = (
    "Give dataset.template a template that has {% generation %} around the answers, or set "
    "dataset.train_on=all."
)


class Written(NamedTuple):
    """A conversation as text, and the ranges of it that are answers or are trained on."""

    text: str
    spans: list[Span]


class Stops(NamedTuple):
    """How to end the answers under a template that has no end token for them.

    In GLM's template, for example, a model stops at the next speaker's token, which the last answer
    lacks.
    """

    tail: str  # what the template writes after the last answer
    answer: str  # the stop text that replaces `tail` after an answer
    call: str  # the stop text after a tool call
    heading: re.Pattern[str]  # the start of the next turn, including its special token

    def added_to(self, written: Written, last: Message) -> Written:
        """The text with a stop after its last answer, and each span extended over its stop."""
        text, spans = written.text, []
        for start, end in written.spans:
            has_stop = text.endswith((self.answer, self.call), start, end)
            heading = None if has_stop else self.heading.match(text, end)
            spans.append((start, heading.end() if heading else end))
        if last["role"] == ASSISTANT:
            stop = self.call if "tool_calls" in last else self.answer
            text = text.removesuffix(self.tail).removesuffix(stop) + stop
            spans[-1:] = [(start, len(text)) for start, _ in spans[-1:]]
        return Written(text, spans)


class Layout(NamedTuple):
    """What a template writes around an answer. Each list has its longest text first."""

    leads: list[str]  # between the answer's heading and its text, such as an empty thought
    prompts: list[str]  # the leads that are part of the generation prompt, and get no loss
    endings: list[str]  # the end of the turn, including its special token
    stops: "Stops | None"  # None if the template ends the last answer with a special token


def unclear(why: str) -> BadRow:
    """The error for a row whose answers cannot be found for certain."""
    return BadRow(f"The answers cannot be found for certain: {why}.\n{_WAY_OUT}")


def learn_layout(write: Write, ask: Write, tokens: Iterable[str], eos: str) -> Layout:
    """The layout of a trial conversation.

    `ask` also writes the generation prompt. `tokens` are those that were added to the tokenizer.
    """
    pieces = re.split(f"({_OTHER}|{MARK})", write(TRIAL))
    if pieces[1::2] != [message["content"] for message in TRIAL]:
        raise unclear("the template does not write each message once, in order and unchanged")
    _, before_first, after_first, before_last, after_last = pieces[::2]
    asked, unasked = (each(TRIAL[:1]).rpartition(_OTHER)[2] for each in (ask, write))
    can_ask = asked != unasked
    shared = _shared_start([before_first, before_last, *[asked] * can_ask])
    heading = len(shared.rstrip())
    token = re.compile(
        "|".join(map(re.escape, _longest_first(filter(str.strip, tokens)))) or "(?!)"
    )
    same = len(_shared_start([after_first, after_last]))

    def ending(after: str) -> str:
        found = token.search(after)
        if not found or after[same : found.start()].strip():  # past the next speaker's heading
            return after[:same]
        end = found.end()
        # A template that ignores add_generation_prompt may always write that prompt, so its next
        # token is a heading.
        while can_ask and (found := token.match(after, end)) and found.end() <= same:
            end = found.end()
        return after[:end]

    def stops() -> Stops:
        heading = re.compile(rf"\s*(?:{token.pattern})")
        answer = call = ending(after_first)
        if eos and eos in after_last:
            answer = call = after_last.partition(eos)[0] + eos
        elif not token.search(answer):
            answer = call = answer + eos
        with suppress(BadRow):
            with_result = write([*TRIAL[:2], {"role": TOOL, "content": _OTHER}])
            if found := heading.match(with_result.partition(MARK)[2]):
                call = found[0]
        return Stops(after_last, answer, call, heading)

    return Layout(
        _longest_first(text[heading:] for text in (before_first, before_last)),
        _longest_first(text[heading:] for text in (shared, *[asked] * can_ask)),
        _longest_first(map(ending, (after_first, after_last))),
        None if token.search(ending(after_last)) else stops(),
    )


def find_answers(text: str, conversation: Conversation, write: Write, layout: Layout) -> list[Span]:
    """Where each answer is in `text`, with the end of its turn."""
    if not conversation.trained:
        return []
    stretches = _stretches(conversation, partial(_rewritten, write), layout)
    starts = _places(text, stretches)
    ends = [start + len(stretch) for start, stretch in zip(starts, stretches)]
    return [
        (start + len(next((p for p in layout.prompts if text.startswith(p, start, end)), "")), end)
        for start, end in zip(ends, starts[1:])
    ]


def _rewritten(write: Write, messages: list[Message]) -> str:
    try:
        return write(messages)
    except BadRow:  # the real conversation was written, so the marked copy is at fault
        raise unclear("the template takes these turns only with the answers' tool calls") from None


def _stretches(conversation: Conversation, write: Write, layout: Layout) -> list[str]:
    """The text before the first answer, between each two, and after the last."""
    marked = [
        {"role": ASSISTANT, "content": MARK} if message["role"] == ASSISTANT else message
        for message in conversation.messages
    ]
    stretches = write(marked).split(MARK)
    if len(stretches) != len(conversation.trained) + 1:
        raise unclear("the template does not write each answer once")
    if results := sum(message["role"] == TOOL for message in marked):
        # Some templates write a result only within its call's turn, where it would be trained on.
        tried = [each | {"content": _OTHER} if each["role"] == TOOL else each for each in marked]
        if write(tried).count(_OTHER) != results:
            raise unclear("the template writes a tool's result as part of an answer")
    for place, stretch in enumerate(stretches):
        ending = next(filter(stretch.startswith, layout.endings), None) if place else ""
        is_last = place == len(stretches) - 1
        lead = "" if is_last else next(filter(stretch.endswith, layout.leads), None)
        if ending is None or lead is None:
            raise unclear("the template opens or closes these answers in another way than usual")
        stretches[place] = stretch[len(ending) :].removesuffix(lead)
    return stretches


def _places(text: str, stretches: list[str]) -> list[int]:
    """Where each stretch begins in the text. Raises unless they fit in exactly one way."""
    first, *middle, last = stretches
    earliest, start, end = [], len(first), len(text) - len(last)
    fits = text.startswith(first) and text.endswith(last) and start <= end
    for stretch in middle:
        earliest.append(text.find(stretch, start, end))
        start = earliest[-1] + len(stretch)
    if not fits or -1 in earliest:
        raise unclear("what the template writes around them depends on what they say")
    for stretch, place in zip(reversed(middle), reversed(earliest)):
        if (end := text.rfind(stretch, len(first), end)) != place:
            raise unclear("an answer repeats what the template writes between two answers")
    return [0, *earliest, len(text) - len(last)]


def _shared_start(texts: list[str]) -> str:
    return commonprefix(texts)  # noqa: RUF071 (these are not paths)


def _longest_first(texts: Iterable[str]) -> list[str]:
    return sorted(set(texts), key=lambda text: (-len(text), text))
