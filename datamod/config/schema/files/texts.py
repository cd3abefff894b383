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
    """A text or ready token ids, as ids that a batch pads."""

    kind = "text"

    tokenizer: Location | None = None
    """A `tokenizer.json`, its folder, or a name on the Hugging Face Hub. Unset, a vocabulary of
    words is built from the training rows."""
    max_length: Count | None = None
    """Keeps the first so many tokens. Special tokens stay."""
    vocab_size: Count | None = None
    """The most ids in a vocabulary of words; unset, 50,000. For ready ids it is the model's; unset,
    the highest id + 1."""
    min_count: Count = 1
    """How often a word must occur in the training rows."""
    lowercase: bool = True
    """Whether words are lower-cased."""
    end_token: str | None = None
    """The token after each text in packs and windows. Unset, the tokenizer's."""
    marks: FieldList = None
    """The columns of masks, labels or lengths beside ready ids; `[]` for none. Unset, found by
    name."""
    keep_padding: bool = False
    """Leave ready ids padded as they are stored, with no loss on the padding."""
    model_inputs: bool = True
    """Whether a field named `input_ids` also gives `attention_mask` and the model's other
    inputs."""
    columns: list[FieldName] | None = None
    """The two texts of a pair, in place of `column`. This and the next three need a tokenizer."""
    tags: FieldName | None = None
    """The column that has a class for each word."""
    target: bool | None = None
    """The model learns to write this text. Unset, true for a field named `labels`."""
    prefix: str | None = None
    """Text to put before each, such as `"summarize: "`."""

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
    described_in = (TextKeys,)

    text: FieldName | None = None
    """The column of texts or ids. Unset, a usual name, or the only one beside the label."""
    tokenizer: Location | None = None
    vocab_size: Count | None = None
    min_count: Count = 1
    lowercase: bool = True
    max_length: Count | None = None
    window: Count | None = None
    """Join the documents, and cut them into windows of so many tokens. Unset, 128 for flat token
    files. It excludes `pack`."""
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
    """The type of a .bin file's little-endian ids: `uint8`, `uint16`, `uint32`, `int16`, `int32` or
    `int64`. Unset, its header says."""
    end_token: str | None = None
    document: Literal["line", "file"] = "line"
    """What a document is in a .txt file: each `line`, or the whole `file`."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.window is not None and self.pack is not None:
            yield conflict(
                f"{key}.window={self.window} cuts across documents, but {key}.pack={self.pack} "
                "keeps them apart",
                "Remove one of them",
            )
