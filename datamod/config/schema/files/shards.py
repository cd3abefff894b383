"""The keys of the dataset that is read where it lies."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    ComposedOptions,
    Count,
    DatasetOptions,
    FieldList,
    FieldName,
    Location,
    Whole,
)
from datamod.config.schema.files.images import ImageKeys, ImageRange
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.schema.files.tables import FeaturesKeys
from datamod.config.schema.files.texts import TextKeys
from datamod.config.value_types import Rule
from datamod.errors import is_integer

_SIZE = re.compile(r"(\d{1,15}(?:\.\d+)?) ?(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)


def as_bytes(size: Any) -> int:
    """The bytes in a number, or in text such as 200MB or 1.5GiB; 0 if it is neither."""
    if is_integer(size) or isinstance(size, float):
        return int(size) if 0 < size < 2**62 else 0
    if not isinstance(size, str) or not (match := _SIZE.fullmatch(size.strip())):
        return 0
    power = "kmgt".index(match[2].lower()) + 1 if match[2] else 0
    return min(int(float(match[1]) * (1024 if match[3] else 1000) ** power), 2**62)


ByteSize = Annotated[Any, Rule(lambda size: as_bytes(size) > 0, "a size such as 200MB or 1.5GiB")]
ShardPaths = Location | list[Location]


@dataclass
class ShardsOptions(ComposedOptions, PackingOptions, DatasetOptions):
    """Tar, Parquet or JSON Lines files, local or remote, read a block at a time. Blocks are always
    cached."""

    proposing: ClassVar[tuple[str, ...]] = (
        *("input", "columns", "drop", "categorical", "size", "channels", "range"),
        *("text", "tokenizer", "vocab_size", "max_length", "end_token"),
    )
    described_in = (ImageKeys, TextKeys, FeaturesKeys)

    path: ShardPaths | dict[str, ShardPaths] | None = None  # type: ignore[assignment]
    """A file, folder, glob or brace list, a list of those, or a mapping from `train`, `val` and
    `test` to them."""
    format: Literal["tar", "parquet", "jsonl"] | None = None
    """`tar`, `parquet` or `jsonl`. Unset, the files' names decide."""
    cache_limit: ByteSize = "10GB"
    """The most that this dataset's blocks take on the disk. Its index comes on top."""
    block_size: ByteSize | None = None
    """For tar and JSON Lines, such as `1MB`. Smaller blocks mix better, and take more requests.
    Unset, from `cache_limit` and the data's size."""
    index: Location | None = None
    """A folder or URL that keeps the index, so that only one machine scans the files."""
    input: FieldName | None = None
    """The field that the model gets."""
    columns: FieldList = None
    """The columns to read. Unset, all but ids and nested ones."""
    drop: FieldList = None
    """Columns to leave out."""
    categorical: FieldList = None
    size: Count | list[Count] | None = None
    channels: Channels | None = None
    range: ImageRange | None = None
    text: FieldName | None = None
    """The column to tokenise. Unset, a usual name, or the only one."""
    tokenizer: Location | None = None
    """As a text's. A vocabulary of words needs `fields`."""
    vocab_size: Count | None = None
    max_length: Count | None = None
    end_token: str | None = None
    timeout: Annotated[float, Rule(lambda n: 0 < n < 1e6, "above 0")] = 30.0
    """Seconds without a byte before a request fails."""
    retries: Whole = 6
    """Further attempts after a failed request."""

    def faults(self, key: str) -> Iterator[str]:
        yield from super().faults(key)
        parts = self.path if isinstance(self.path, Mapping) else {"train": self.path}
        for part in set(parts) - {"train", "val", "test"}:
            yield f"{key}.path has a part {part!r}.\nName its parts train, val and test."
        if not parts or [] in parts.values():
            yield f"{key}.path lists no file.\nName some."
