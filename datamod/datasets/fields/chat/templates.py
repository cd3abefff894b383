"""Rendering a conversation with a chat template, and locating its answers in the text."""

import re
from collections.abc import Callable
from datetime import date
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

from datamod.aliases import Cell
from datamod.datasets.fields.chat.answers import (
    MARK,
    TRIAL,
    Span,
    Stops,
    Written,
    find_answers,
    learn_layout,
)
from datamod.datasets.fields.chat.errors import BadRow
from datamod.datasets.fields.chat.messages import ASSISTANT, Conversation, Message
from datamod.datasets.fields.chat.tools import as_the_template_takes_it
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

# Some templates write today's date, which would change the tokens under a resumed run.
_DATE, _TODAY = date(2025, 1, 1), re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DECLARES = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Sources(NamedTuple):
    """The Jinja text of the templates, which are chosen as apply_chat_template chooses them."""

    default: str | None
    tool_use: str | None = None  # for a conversation that has tools


def template_sources(tokenizer: "PreTrainedTokenizerBase", wish: Any) -> Sources:
    """What dataset.template names: a file, one of the tokenizer's templates, or none."""
    own = tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own}
    choices = f"a file with a Jinja template, or one of: {', '.join([*named, 'none'])}."
    if wish is None and "default" not in named:
        raise ConfigError(
            f"dataset.tokenizer has no default chat template.\nSet dataset.template to {choices}"
        )
    if wish is None:
        return Sources(named["default"], named.get("tool_use"))
    if wish == "none" or wish in named:
        return Sources(named.get(wish))
    try:
        return Sources(stored_path(wish).read_text("utf-8-sig"))
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read dataset.template={wish}: {getattr(error, 'strerror', error)}.\n"
            f"Give {choices}"
        ) from None


class PlainTemplate:
    """A prompt, its completion and the end token, for a model that has no chat template."""

    notes = ("With no chat template, each completion directly follows its prompt.",)
    stops = None

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        if not tokenizer.eos_token:
            raise ConfigError(
                "dataset.tokenizer has neither a chat template nor an end token.\n"
                "Use a language model's tokenizer, or give dataset.template a Jinja file."
            )
        opens = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._start = tokenizer.bos_token if opens else ""
        self.endings = [tokenizer.eos_token]

    def adapted(self, conversation: Conversation) -> Conversation:
        messages = conversation.messages
        roles = [each["role"] for each in messages]
        if roles != ["user", ASSISTANT] or "tool_calls" in messages[1]:
            raise BadRow(
                "Without a chat template, a row can only be a prompt and its completion.\n"
                "Give dataset.template a Jinja file, or use a dataset.tokenizer that has one."
            )
        return conversation

    def text(self, conversation: Conversation) -> str:
        return self.write(conversation).text

    def prompt(self, conversation: Conversation) -> str:
        answer = {"role": ASSISTANT, "content": ""}
        answered = self.adapted(conversation._replace(messages=[*conversation.messages, answer]))
        return self.text(answered).removesuffix(self.endings[0])

    def write(self, conversation: Conversation) -> Written:
        prompt, completion = (message["content"] for message in conversation.messages)
        text = self._start + prompt + completion + self.endings[0]
        return Written(text, [(len(self._start + prompt), len(text))])


class JinjaTemplate:
    """A chat template. {% generation %} blocks locate the answers, or else `find_answers` does.

    Args:
        finds: whether the answers' places are needed.
        tools: some tools to try the template with, if it needs any.
        reshape: as for `Writer`.
    """

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        source: str,
        variables: dict[str, Cell],
        finds: bool,
        tools: list[Cell] | None = None,
        reshape: Callable[[Message], Message] = dict,
    ) -> None:
        self._source = _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), source)
        self._variables = {**tokenizer.special_tokens_map, **variables}
        self._finds, self._declares, self._reshape = finds, False, reshape
        self.notes: list[str] = []
        self.endings = [tokenizer.eos_token or ""]
        self.stops: Stops | None = None
        try:
            self._learn(tokenizer, Conversation(TRIAL, tools=tools))
        except BadRow as error:
            raise ConfigError(str(error)) from None

    def _learn(self, tokenizer: "PreTrainedTokenizerBase", trial: Conversation) -> None:
        has_blocks = self._finds and bool(_DECLARES.search(self._source))
        try:
            text, spans = self._render(trial, declares=has_blocks)
        except _Refused as error:
            raise ConfigError(
                f"The chat template fails on a plain conversation: {error.cause}\n"
                "Give dataset.template a Jinja file that takes a role and a text as content."
            ) from None
        blocks = [text[start:end] for start, end in spans]
        write, ask = (partial(self._with_messages, trial, asks=asks) for asks in (False, True))
        try:
            layout = learn_layout(write, ask, tokenizer.get_added_vocab(), self.endings[0])
        except BadRow:
            self._declares = _are_answers(blocks, [""])
            if self._finds and not self._declares:
                raise
            return
        self._layout, self.stops = layout, layout.stops
        self._declares = _are_answers(blocks, layout.endings)
        if has_blocks and not self._declares:
            self.notes.append(
                "The chat template's {% generation %} blocks are not used, as they do not each "
                "hold one answer and its end token."
            )
        if layout.stops is None:
            self.endings += layout.endings

    def adapted(self, conversation: Conversation) -> Conversation:
        return as_the_template_takes_it(conversation, partial(self._with_messages, conversation))

    def text(self, conversation: Conversation) -> str:
        return self._render(conversation).text

    def prompt(self, conversation: Conversation) -> str:
        """The text up to where the next answer begins."""
        return self._render(self.adapted(conversation), asks=True).text

    def write(self, conversation: Conversation) -> Written:
        text, spans = self._render(conversation, declares=self._declares)
        if self._finds and not self._declares:
            write = partial(self._with_messages, conversation)
            spans = find_answers(text, conversation, write, self._layout)
        return Written(text, spans)

    def _with_messages(
        self, conversation: Conversation, messages: list[Message], asks: bool = False
    ) -> str:
        return self._render(conversation._replace(messages=messages), asks=asks).text

    def _render(
        self, conversation: Conversation, asks: bool = False, declares: bool = False
    ) -> Written:
        # apply_chat_template calls this too, but does not return the blocks' character ranges.
        from transformers.utils.chat_template_utils import render_jinja_template

        documents = {"documents": conversation.documents} if conversation.documents else {}
        try:
            texts, spans = render_jinja_template(
                [list(map(self._reshape, conversation.messages))],
                conversation.tools,
                chat_template=self._source,
                return_assistant_tokens_mask=declares,
                add_generation_prompt=asks,
                **self._variables | documents,
            )
        except Exception as error:  # a template is a program, and may raise anything
            raise _Refused(" ".join(str(error).split())[:300]) from None
        return Written(texts[0], _joined(spans[0]) if declares else [])


class _Refused(BadRow):
    """A template raised an error."""

    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The chat template refuses the conversation: {cause}\n"
            "Mend it, or give dataset.template another template."
        )
        self.cause = cause


def _joined(blocks: list[Span]) -> list[Span]:
    """The blocks with adjacent ones joined, as a template may write an answer in several."""
    spans: list[Span] = []
    for start, end in blocks:
        if spans and spans[-1][1] == start:
            spans[-1] = (spans[-1][0], end)
        elif start < end:
            spans.append((start, end))
    return spans


def _are_answers(blocks: list[str], endings: list[str]) -> bool:
    """Whether these blocks of the trial conversation are its answers, each with its ending."""
    whole = [b for b in blocks if any(MARK + ending in b for ending in endings)]
    return len(whole) == len(blocks) == 2 and TRIAL[0]["content"] not in "".join(blocks)
