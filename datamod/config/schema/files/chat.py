"""The keys of conversations: of the field, and of the dataset that proposes it."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from itertools import combinations
from typing import Any, Literal

from datamod.config.schema.base import (
    ComposedOptions,
    Count,
    FieldList,
    FieldName,
    FieldOptions,
    Location,
    Options,
)
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.schema.files.tables import TabularOptions
from datamod.errors import conflict, show

Droppable = Literal["reasoning", "system", "tools", "documents", "text"]


@dataclass(kw_only=True)
class _Conversations(Options):
    """The keys that the field and the dataset share."""

    tokenizer: Location | None = None
    """A model's name on the Hugging Face Hub, or its folder."""
    processor: Location | None = None
    """The same, in place of `tokenizer`, for conversations with images."""
    processor_args: dict[str, Any] | None = None
    """Settings for the processor, such as `{max_pixels:401408}`."""
    images: FieldName | None = None
    """The column of images, or `none`. Unset, found by name."""
    root: Location | None = None
    """Where the images' relative paths start, if not beside the table."""
    template: Location | None = None
    """A Jinja file, the name of one of the tokenizer's templates, or `none`. Unset, the
    tokenizer's."""
    template_args: dict[str, Any] | None = None
    """Variables for the template, such as `{enable_thinking:false}`."""
    train_on: Literal["answers", "last", "all"] = "answers"
    """What takes a loss: all `answers`, the `last` answer, or `all` tokens. Answers that are turned
    off never do."""
    max_length: Count | None = None
    """Cuts each conversation, or each side of a pair, to so many tokens."""
    messages: FieldName | None = None
    """The column of messages. Unset, this and the next four are found by name."""
    prompt: FieldName | None = None
    """The column of prompts."""
    completion: FieldName | None = None
    """The column of their answers."""
    chosen: FieldName | None = None
    """The column of a preference pair's better answer."""
    rejected: FieldName | None = None
    """The column of its worse answer."""
    drop: FieldList = None
    """Columns, and flags, media or reasoning among a message's keys, to read the file without."""
    template_drops: Droppable | list[Droppable] | None = None
    """What the template may leave out: any of `reasoning`, `system`, `tools`, `documents` and
    `text`. Otherwise such a row is refused."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.processor is not None and self.tokenizer is not None:
            clash = f"{key}.processor has a tokenizer of its own, but {key}.tokenizer names one"
            yield conflict(clash, f"Remove {key}.tokenizer")
        for name in ("processor_args", "images", "root"):
            if self.processor is None and getattr(self, name) is not None:
                yield f"{key}.{name} has no effect without {key}.processor.\nRemove it."
        named = {
            name: f"{key}.{name}={value}"
            for name in ("column", "messages", "prompt", "completion", "chosen", "rejected")
            if (value := getattr(self, name, None)) is not None
        }
        for one, other in combinations(named, 2):
            if one not in ("prompt", "chosen"):
                clash = f"{named[one]} and {named[other]} both name the text"
                yield conflict(clash, "Remove one of them")
                break
        if self.chosen is not None and self.chosen == self.rejected:
            yield f"{named['chosen']} and {named['rejected']} are one column.\nName two."


@dataclass(kw_only=True)
class ChatKeys(_Conversations, FieldOptions):
    """A conversation, written by a chat template, as `input_ids` and `labels`.

    `column` holds its messages, or ready ids if it is `input_ids`.
    """

    kind = "chat"


@dataclass
class ChatOptions(_Conversations, ComposedOptions, PackingOptions, TabularOptions):
    """Conversations, prompts with completions, or preference pairs, from any table.

    It takes no `label`.
    """

    proposing = tuple(key.name for key in fields(_Conversations))

    cache: bool = True
    """Tokenise once, and keep the tokens on disk."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        for name in ("label", "num_classes"):
            if (value := getattr(self, name)) is not None:
                yield (
                    f"{key}.{name}={show(value)} has no effect, as the labels of a chat are its "
                    f"own tokens.\nRemove it; {key}.completion names a column of answers."
                )
