"""What the formats share."""

import io
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from datamod.config.urls import split_query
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
ShardRecord = dict[str, Any]  # one row's cells
Wanted = Callable[[str], bool]  # whether the index keeps the values of the column of this name
# The kinds of each column's values. It has none if all are gaps, and "list" stands for empty lists.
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
    """What a scan does with the cells of some columns, as it has them at hand."""

    names: list[str]
    parse: Callable[[int, int, Any], Any]  # is given the first row's number, the count, the cells
    threads: int


class Scanned(NamedTuple):
    """One shard's share of the index."""

    rows: int
    arrays: dict[str, np.ndarray]
    columns: dict[str, pa.Array]  # as text, which is empty for a gap
    schema: Schema
    checksums: np.ndarray  # one for each row, or for each row group
    classes: dict[str, list[str]]  # the names of a column's numbers
    faults: dict[str, str]  # of the first row that cannot be read: by its member, or else by ""
    parsed: list[Any]  # what a `Parsing` has given for each stretch of rows


def format_of(url: str) -> str | None:
    *_, inner, last = ["", *split_query(url)[0].lower().split(".")]
    return _FORMATS.get(last) or (_FORMATS.get(inner) if last in _CODECS else None)


def codec_of(url: str) -> str | None:
    return _CODECS.get(split_query(url)[0].lower().rpartition(".")[2])


class RangedFile(io.RawIOBase):
    """Each read is a request, unless its bytes are among those that are `held` by their start."""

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
    """The whole file from its start, without its compression."""
    stream: Any = io.BufferedReader(RangedFile(storage, file), max(min(ahead, file.size or 0), 1))
    if codec := codec_of(file.url):
        stream = io.BufferedReader(pa.CompressedInputStream(stream, codec), 1 << 16)
    try:
        yield stream
    except OSError as error:
        if not codec or error.errno:
            raise
        raise damaged(file.url, str(error)) from None


def damaged(url: str, cause: str) -> ConfigError:
    return ConfigError(
        f"{url} is damaged or cut short: {cause.strip().rstrip('.')}.\n"
        "Copy or write it again, or leave it out of dataset.path."
    )
