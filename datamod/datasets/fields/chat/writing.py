"""Rendering a conversation with nothing lost, and finding the characters that are trained on."""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection
from typing import TYPE_CHECKING

from datamod.aliases import Cell
from datamod.datasets.fields.chat.answers import Span, Written, unclear
from datamod.datasets.fields.chat.errors import Unsupported
from datamod.datasets.fields.chat.messages import ASSISTANT, Conversation, Message
from datamod.datasets.fields.chat.omissions import omissions, omitted
from datamod.datasets.fields.chat.templates import JinjaTemplate, PlainTemplate, Sources

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Template = JinjaTemplate | PlainTemplate
_MAX_TEMPLATES = 64  # limits the cache of templates, because every row may have its own variables


class Writer:
    """Writes each conversation with the template that it calls for.

    Args:
        variables: dataset.template_args.
        may_drop: dataset.template_drops.
        reshape: gives a message the form that the template takes.
    """

    asks = False  # whether a conversation that lacks its last answer becomes a generation prompt

    def __init__(
        self,
        tokenizer: "PreTrainedTokenizerBase",
        sources: Sources,
        variables: dict[str, Cell],
        train_on: str,
        may_drop: Collection[str] = (),
        reshape: Callable[[Message], Message] = dict,
    ) -> None:
        self._tokenizer, self._sources, self._variables = tokenizer, sources, variables
        self._train_on, self._may_drop, self._reshape = train_on, may_drop, reshape
        self._templates: dict[tuple[bool, bool, str], Template] = {}
        self.notes: list[str] = []
        self.counts: Counter[str] = Counter()  # of rows; "corrected" ones differed in release 0.1
        self._bos = tokenizer.bos_token or ""
        specials = [t.content for t in tokenizer.added_tokens_decoder.values() if t.special]
        self._special = re.compile("|".join(map(re.escape, specials)) or "(?!)")

    def write(self, conversation: Conversation) -> Written:
        if (flag := conversation.prompt_flag) and self._train_on != "all":
            raise Unsupported(
                f"{flag} asks for a loss on a message that is no answer.\nRemove it there, or set "
                f"dataset.train_on=all; dataset.drop={flag} ignores it everywhere."
            )
        template = self._template(conversation)
        *before, last = conversation.messages
        is_answer = last["role"] == ASSISTANT
        if self.asks and not (is_answer and (last["content"] or "tool_calls" in last)):
            asked = conversation._replace(messages=before) if is_answer else conversation
            return Written(template.prompt(asked), [])
        messages = [self._without_ends(each, template.endings) for each in conversation.messages]
        self.counts["trimmed"] += messages != conversation.messages
        self.counts["with_specials"] += any(self._special.search(m["content"]) for m in messages)
        conversation = template.adapted(conversation._replace(messages=messages))
        written, trained = template.write(conversation), self._trained(conversation)
        for kind in omissions(conversation, written.text, template.text, trained):
            if kind not in self._may_drop:
                raise omitted(kind)
        if template.stops:
            unstopped, written = written, template.stops.added_to(written, messages[-1])
            self.counts["corrected"] += written != unstopped
        self.counts["corrected"] += conversation.corrected
        return Written(written.text, self._spans(written, trained))

    def _template(self, conversation: Conversation) -> Template:
        uses_tools = bool(conversation.tools and self._sources.tool_use)
        finds = self._train_on != "all" or any(conversation.muted)
        variables = conversation.variables or {}
        key = uses_tools, finds, json.dumps(variables, default=str)
        if key in self._templates:
            return self._templates[key]
        if len(self._templates) == _MAX_TEMPLATES:
            self._templates.clear()
        source = self._sources.tool_use if uses_tools else self._sources.default
        template: Template
        if source is None:
            template = PlainTemplate(self._tokenizer)
        else:
            tools = conversation.tools if uses_tools else None
            variables = self._variables | variables
            template = JinjaTemplate(
                self._tokenizer, source, variables, finds, tools, self._reshape
            )
        self._templates[key] = template
        self.notes += [note for note in template.notes if note not in self.notes]
        self.counts["corrected"] += uses_tools or (finds and self._train_on == "all")
        return template

    def _trained(self, conversation: Conversation) -> list[bool]:
        """For each answer, whether it is trained on under dataset.train_on."""
        trained = list(conversation.trained)
        if self._train_on == "all":
            return [not is_muted for is_muted in conversation.muted]
        if self._train_on == "last":
            said = [is_on or is_muted for is_on, is_muted in zip(trained, conversation.muted)]
            last = max((place for place, is_said in enumerate(said) if is_said), default=None)
            chosen = [is_on and place == last for place, is_on in enumerate(trained)]
            self.counts["corrected"] += any(trained) and not any(chosen)
            return chosen
        return trained

    def _spans(self, written: Written, trained: list[bool]) -> list[Span]:
        text, answers = written
        if all(trained) and self._train_on != "last":
            return [(0, len(text))] if self._train_on == "all" else answers
        if len(answers) != len(trained):
            raise unclear("the template does not have one {% generation %} block for each")
        if self._train_on != "all":
            return [span for span, is_on in zip(answers, trained) if is_on]
        gaps = [edge for span, is_on in zip(answers, trained) if not is_on for edge in span]
        edges = [0, *gaps, len(text)]
        return [(start, end) for start, end in zip(edges[::2], edges[1::2]) if start < end]

    def _without_ends(self, message: Message, endings: list[str]) -> Message:
        """The message without a start or end token of its own, which would be written twice."""
        content = message["content"].removeprefix(self._bos)
        for ending in filter(None, map(str.strip, endings)):
            if (bare := content.rstrip()).endswith(ending):
                content = bare.removesuffix(ending)
        return message | {"content": content}
