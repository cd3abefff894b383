"""A conversation as text, and which of its characters are trained on."""

import re
from datetime import date
from typing import Any, NamedTuple

from datamod.datasets.chat.answers import MARK, TRIAL, Span, find_answers, learn_layout, unclear
from datamod.datasets.chat.messages import ASSISTANT, BadRow, Conversation, Message
from datamod.datasets.chat.tools import as_the_template_takes_it
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError

# Some templates write today's date, which would change the tokens under a resumed run.
_DATE, _TODAY = date(2025, 1, 1), re.compile(r"""strftime_now\(\s*(["'])(.*?)\1\s*\)""")
_DECLARES = re.compile(r"\{%[-+]?\s*generation\s*[-+]?%\}")


class Written(NamedTuple):
    text: str
    spans: list[Span]


def template_source(tokenizer: Any, wish: Any) -> str | None:
    """dataset.template: a file, the name of one of the tokenizer's, or none."""
    own = tokenizer.chat_template
    named = own if isinstance(own, dict) else {"default": own}
    if wish is None or wish == "none" or wish in named:
        return named.get(wish or "default")
    try:
        return stored_path(wish).read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise ConfigError(
            f"Cannot read dataset.template={wish}: {getattr(error, 'strerror', error)}.\n"
            f"Give a file with a Jinja template, or one of: {', '.join([*named, 'none'])}."
        ) from None


class Writer:
    """What the two ways of writing share."""

    def __init__(self, tokenizer: Any) -> None:
        self._notes: list[str] = []
        self._trimmed = self._with_specials = 0  # rows
        self._bos, self._eos = tokenizer.bos_token or "", tokenizer.eos_token or ""
        self._endings = [self._eos]
        specials = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    def write(self, conversation: Conversation, train_on: str) -> Written:
        messages = list(map(self._without_ends, conversation.messages))
        self._trimmed += messages != conversation.messages
        self._with_specials += any(self._special.search(each["content"]) for each in messages)
        text, spans = self._write(conversation._replace(messages=messages), train_on != "all")
        if train_on == "all":
            return Written(text, [(0, len(text))])
        if train_on == "answers" and all(conversation.trained):
            return Written(text, spans)
        if len(spans) != len(conversation.trained):
            raise unclear("the template does not have one {% generation %} block for each")
        spans = [span for span, is_trained in zip(spans, conversation.trained) if is_trained]
        return Written(text, spans[-1:] if train_on == "last" else spans)

    def notes(self) -> list[str]:
        said = {
            "have their own start or end token, which is not written twice.": self._trimmed,
            "spell out a special token, which is read as that token.": self._with_specials,
        }
        return self._notes + [f"{count:,} rows {what}" for what, count in said.items() if count]

    def _write(self, conversation: Conversation, finds: bool) -> Written:
        """With a span for each answer, if it `finds`."""
        raise NotImplementedError

    def _without_ends(self, message: Message) -> Message:
        """A text that has its own start or end token would get it twice."""
        content = message["content"].removeprefix(self._bos)
        for ending in filter(None, map(str.strip, self._endings)):
            if (bare := content.rstrip()).endswith(ending):
                content = bare.removesuffix(ending)
        return message | {"content": content}


class PlainWriter(Writer):
    """A prompt, its completion and the end token, for a model that has no chat template."""

    def __init__(self, tokenizer: Any) -> None:
        super().__init__(tokenizer)
        if not self._eos:
            raise ConfigError(
                "dataset.tokenizer has neither a chat template nor an end token.\n"
                "Use a language model's tokenizer, or give dataset.template a Jinja file."
            )
        opens = tokenizer("a")["input_ids"][0] == tokenizer.bos_token_id
        self._start = self._bos if opens else ""
        self._notes.append("With no chat template, each completion directly follows its prompt.")

    def _write(self, conversation: Conversation, finds: bool) -> Written:
        if [message["role"] for message in conversation.messages] != ["user", ASSISTANT]:
            raise BadRow(
                "Without a chat template, a row can only be a prompt and its completion.\n"
                "Give dataset.template a Jinja file, or use a dataset.tokenizer that has one."
            )
        prompt, completion = (message["content"] for message in conversation.messages)
        text = self._start + prompt + completion + self._eos
        return Written(text, [(len(self._start + prompt), len(text))])


class TemplateWriter(Writer):
    """It takes the answers from the template's {% generation %} blocks, or else finds them."""

    def __init__(self, tokenizer: Any, source: str, arguments: dict[str, Any], finds: bool) -> None:
        super().__init__(tokenizer)
        self._source = _TODAY.sub(lambda call: repr(_DATE.strftime(call[2])), source)
        self._arguments = {**tokenizer.special_tokens_map, **arguments}
        self._declares = False
        try:
            self._learn(tokenizer, finds)
        except BadRow as error:
            raise ConfigError(str(error)) from None

    def _learn(self, tokenizer: Any, finds: bool) -> None:
        has_blocks = finds and bool(_DECLARES.search(self._source))
        text, spans = self._render(TRIAL, None, False, has_blocks)
        blocks = [text[start:end] for start, end in spans]
        try:
            self._layout = layout = learn_layout(self._text, tokenizer.get_added_vocab())
        except BadRow:
            self._declares = _are_answers(blocks, [""])
            if finds and not self._declares:
                raise
            return
        self._declares = _are_answers(blocks, layout.endings)
        if has_blocks and not self._declares:
            self._notes.append(
                "The chat template's {% generation %} blocks are not used, as they do not each "
                "hold one answer and its end token."
            )
        if layout.ends_last:
            self._endings += layout.endings
        else:
            self._notes.append(
                "The chat template writes no end token after the last answer, so the model does "
                "not learn to stop there."
            )

    def _write(self, conversation: Conversation, finds: bool) -> Written:
        conversation = as_the_template_takes_it(conversation, self._text)
        text, spans = self._render(conversation.messages, conversation.tools, False, self._declares)
        if finds and not self._declares:
            spans = find_answers(text, conversation, self._text, self._layout)
        return Written(text, spans)

    def _text(self, messages: list[Message], tools: Any, asks: bool) -> str:
        return self._render(messages, tools, asks, declares=False).text

    def _render(self, messages: list[Message], tools: Any, asks: bool, declares: bool) -> Written:
        # What apply_chat_template calls, which keeps the blocks' places in the text to itself.
        from transformers.utils.chat_template_utils import render_jinja_template

        try:
            texts, spans = render_jinja_template(
                [messages],
                tools,
                chat_template=self._source,
                return_assistant_tokens_mask=declares,
                add_generation_prompt=asks,
                **self._arguments,
            )
        except Exception as error:  # a template is a program, and may raise anything
            cause = " ".join(str(error).split())[:300]
            if messages[0] is TRIAL[0]:
                raise ConfigError(
                    f"The chat template fails on a plain conversation: {cause}\n"
                    "Give dataset.template a Jinja file that takes a role and a text as content."
                ) from None
            raise BadRow(
                f"The chat template refuses the conversation: {cause}\n"
                "Mend it, or give dataset.template another template."
            ) from None
        return Written(texts[0], _joined(spans[0]) if declares else [])


def _joined(blocks: list[Span]) -> list[Span]:
    """A template may write one answer in several blocks."""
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
