"""The types and helpers that the tar, Parquet and JSON Lines formats share."""

import io
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, NamedTuple, TypeAlias

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell
from datamod.config.urls import split_query
from datamod.datasets.cache import Entry
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage
from datamod.errors import ConfigError

# "integers" and "floats" are lists.
# A "mixed" column has values that no one kind holds, such as numbers and lists.
CellKind = Literal[
    "image", "text", "bytes", "integer", "float", "boolean", "date", "integers", "floats",
    "array", "other", "mixed",
]  # fmt: skip
SCALARS = ("text", "integer", "float", "boolean", "date")
ShardRecord = dict[str, Cell]  # one row's cells
CellColumn: TypeAlias = (
    "pa.ChunkedArray | list[Cell]"  # one column of some rows; an Arrow array if it is from Parquet
)
Cells = Mapping[str, CellColumn]
Wanted = Callable[[str], bool]  # whether the index keeps the values of the column of this name
# The `CellKind`s in each column: none if all its cells are missing, and "list" for empty lists.
Schema = dict[str, list[str]]
SKIPPING = "Mend it. In training, but not in prediction, loader.on_error=skip leaves such rows out."
MAX_ROW_BYTES = 1 << 30
READ_AT_ONCE = 4 << 20
_CODECS = {"gz": "gzip", "tgz": "gzip", "bz2": "bz2", "zst": "zstd", "zstd": "zstd"}
_FORMATS = {
    **dict.fromkeys(("tar", "tgz"), "tar"),
    **dict.fromkeys(("parquet", "pq"), "parquet"),
    **dict.fromkeys(("jsonl", "ndjson", "json"), "jsonl"),
}


class BadShardRow(ConfigError):
    """One sample cannot be read, and the others can."""


class Parsing(NamedTuple):
    """A request to parse some columns during a scan, so that the file is read only once."""

    names: list[str]
    parse: Callable[
        [int, int, Cells], Entry
    ]  # called with the first row's number, the row count and the cells
    threads: int


class Scanned(NamedTuple):
    """What the scan of one shard has found."""

    rows: int
    arrays: dict[str, np.ndarray]
    columns: dict[str, pa.Array]  # as text; a missing cell is empty
    schema: Schema
    checksums: np.ndarray  # one for each row, or for each row group
    classes: dict[str, list[str]]  # the class names of each column of class numbers
    faults: dict[str, str]  # the first read error of each tar member, or under "" of a whole row
    parsed: list[Entry]  # the result of `Parsing.parse` for each batch of rows


def format_of(url: str) -> str | None:
    """The format that a file's extension names: tar, parquet, jsonl or None."""
    *_, inner, last = ["", *split_query(url)[0].lower().split(".")]
    return _FORMATS.get(last) or (_FORMATS.get(inner) if last in _CODECS else None)


def codec_of(url: str) -> str | None:
    """Arrow's name for the compression that a file's extension names, or None."""
    return _CODECS.get(split_query(url)[0].lower().rpartition(".")[2])


class RangedFile(io.RawIOBase):
    """A seekable file that reads by range requests. `held` maps offsets to prefetched bytes."""

    def __init__(self, storage: Storage, file: StoredFile, held: dict[int, bytes] | None = None):
        self.storage, self._file, self._held, self._at = storage, file, held or {}, 0
        self._size = file.size or 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._at = offset + (0, self._at, self._size)[whence]
        return self._at

    def read(self, size: int = -1) -> bytes:
        start, stop = self._at, self._size if size < 0 else min(self._at + size, self._size)
        self._at = max(start, stop)
        return self.between(start, stop)

    def between(self, start: int, stop: int) -> bytes:
        for first, content in self._held.items():
            if first <= start and stop <= first + len(content):
                return content[start - first : stop - first]
        for first, content in self._held.items():
            if (a := max(start, first)) < (b := min(stop, first + len(content))):
                return self.between(start, a) + self.between(a, b) + self.between(b, stop)
        return self.storage.read(self._file, start, stop)

    def readinto(self, buffer: Any) -> int:
        content = self.read(len(buffer))
        buffer[: len(content)] = content
        return len(content)


@contextmanager
def unpacked(storage: Storage, file: StoredFile, ahead: int = READ_AT_ONCE) -> Iterator[BinaryIO]:
    """Opens a file for reading from its start, decompressed, `ahead` bytes to a request."""
    stream: BinaryIO = io.BufferedReader(
        RangedFile(storage, file), max(min(ahead, file.size or 0), 1)
    )
    if codec := codec_of(file.url):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, codec), 1 << 16)
    try:
        yield stream
    except OSError as error:
        if not codec or error.errno:
            raise
        raise damaged(file.url, str(error)) from None


def damaged(url: str, cause: str) -> ConfigError:
    """The error for a shard that cannot be read to its end."""
    return ConfigError(
        f"{url} is damaged or cut short: {cause.strip().rstrip('.')}.\n"
        "Copy or write it again, or leave it out of dataset.path."
    )
