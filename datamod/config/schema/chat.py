"""The keys of the chat dataset."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, FieldList, FieldName, Location
from datamod.config.schema.packing import PackingOptions
from datamod.config.schema.tables import TabularOptions
from datamod.errors import conflict, show

Droppable = Literal["reasoning", "system", "tools", "documents", "text"]


@dataclass
class ChatOptions(PackingOptions, TabularOptions):
    """Conversations, or prompts and completions, for fine-tuning a language model."""

    cache: bool = True
    tokenizer: Location | None = None
    template: Location | None = None
    template_args: dict[str, Any] | None = None
    train_on: Literal["answers", "last", "all"] = "answers"
    max_length: Count | None = None
    messages: FieldName | None = None
    prompt: FieldName | None = None
    completion: FieldName | None = None
    drop: FieldList = None  # columns, and keys of messages, that are not to be obeyed
    template_drops: Droppable | list[Droppable] | None = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        for name in ("label", "num_classes"):
            if (value := getattr(self, name)) is not None:
                yield (
                    f"{key}.{name}={show(value)} has no effect, as the labels of a chat are its "
                    f"own tokens.\nRemove it; {key}.completion names a column of answers."
                )
        for name in ("prompt", "completion"):
            if self.messages is not None and (value := getattr(self, name)) is not None:
                clash = (
                    f"{key}.messages={self.messages} and {key}.{name}={value} both name the text"
                )
                yield conflict(clash, "Remove one of them")
