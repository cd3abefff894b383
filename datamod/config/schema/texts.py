"""The keys of the text dataset."""

from dataclasses import dataclass
from typing import Literal

from datamod.config.schema.base import Count, FieldName, Location
from datamod.config.schema.tables import TabularOptions


@dataclass
class TextOptions(TabularOptions):
    """Texts or token ids, from a table, a file of lines or a flat token file."""

    text: FieldName | None = None
    tokenizer: Location | None = None
    vocab_size: Count | None = None
    min_count: Count = 1
    lowercase: bool = True
    max_length: Count | None = None
    window: Count | None = None
    dtype: Literal["uint8", "uint16", "uint32", "int16", "int32", "int64"] | None = None
