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
    tokenizer: Location | None = None
    processor: Location | None = None  # in place of the tokenizer, for conversations with images
    processor_args: dict[str, Any] | None = None
    images: FieldName | None = None  # their column, or none
    root: Location | None = None  # where their relative paths start, if not beside the table
    template: Location | None = None
    template_args: dict[str, Any] | None = None
    train_on: Literal["answers", "last", "all"] = "answers"
    max_length: Count | None = None
    messages: FieldName | None = None
    prompt: FieldName | None = None
    completion: FieldName | None = None
    chosen: FieldName | None = None
    rejected: FieldName | None = None
    drop: FieldList = None  # columns, and keys of messages, that are not to be obeyed
    template_drops: Droppable | list[Droppable] | None = None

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
    """Conversations. `column` holds their messages, or their ready ids if it is input_ids."""

    kind = "chat"


@dataclass
class ChatOptions(_Conversations, ComposedOptions, PackingOptions, TabularOptions):
    """Conversations, or prompts and completions, for fine-tuning a language model."""

    proposing = tuple(key.name for key in fields(_Conversations))

    cache: bool = True

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        for name in ("label", "num_classes"):
            if (value := getattr(self, name)) is not None:
                yield (
                    f"{key}.{name}={show(value)} has no effect, as the labels of a chat are its "
                    f"own tokens.\nRemove it; {key}.completion names a column of answers."
                )
