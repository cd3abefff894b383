"""The keys of the text dataset."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Literal

from datamod.config.schema.base import (
    ComposedOptions,
    Count,
    FieldList,
    FieldName,
    FieldOptions,
    Location,
)
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.schema.files.tables import TabularOptions
from datamod.errors import conflict, show

_APART = (  # keys of a text that exclude each other
    ("column", "columns"),
    ("columns", "tags"),
    ("columns", "target"),
    ("tags", "target"),
    ("tags", "prefix"),
)


@dataclass
class TextKeys(FieldOptions):
    """A text or ready token ids, as a list of ids."""

    kind = "text"

    tokenizer: Location | None = None
    max_length: Count | None = None
    vocab_size: Count | None = None
    min_count: Count = 1
    lowercase: bool = True
    end_token: str | None = None
    marks: FieldList = None
    keep_padding: bool = False
    model_inputs: bool = True
    columns: list[FieldName] | None = None  # the two texts of a pair
    tags: FieldName | None = None  # the column that has a class for each word
    target: bool | None = None  # a model learns to write it; true for a field named labels
    prefix: str | None = None  # it is put before each text, as T5's tasks are

    def wanted(self, name: str) -> list[FieldName]:
        return list(self.columns or super().wanted(name))

    @property
    def is_target(self) -> bool:
        return bool(self.target)

    def faults(self, key: str) -> Iterable[str]:
        if self.columns is not None and len(self.columns) != 2:
            yield (
                f"{key}.columns={show(self.columns)} is no pair of texts.\n"
                "Name two columns, or one with column."
            )
        for first, second in _APART:
            values = getattr(self, first), getattr(self, second)
            if not any(value is None or value is False for value in values):
                yield conflict(f"{key} has both {first} and {second}", "Remove one of them")


@dataclass
class TextOptions(ComposedOptions, PackingOptions, TabularOptions):
    """Texts or token ids, from a table, a file of lines or flat token files."""

    proposing = (
        "text",
        "tokenizer",
        "vocab_size",
        "min_count",
        "lowercase",
        "max_length",
        "window",
        "dtype",
        "end_token",
        "document",
    )

    text: FieldName | None = None
    tokenizer: Location | None = None
    vocab_size: Count | None = None
    min_count: Count = 1
    lowercase: bool = True
    max_length: Count | None = None
    window: Count | None = None
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    end_token: str | None = None
    document: Literal["line", "file"] = "line"

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.window is not None and self.pack is not None:
            yield conflict(
                f"{key}.window={self.window} cuts across documents, but {key}.pack={self.pack} "
                "keeps them apart",
                "Remove one of them",
            )
