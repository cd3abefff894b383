"""Reads Parquet and Arrow files, and refuses those that would unpack to a huge size."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.io.content import FEWER_ROWS
from datamod.datasets.tables.io.page import Page, page_of
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from pyarrow.parquet import ColumnChunkMetaData

STARTS = (b"PAR1\x15", b"ARROW1\0", b"\xff\xff\xff\xff")
MAX_RATIO = 5000  # the highest ratio of memory to file size, for a table over _ANY_RATIO bytes
_ANY_RATIO = 1 << 30
_SMALL_FILE = 8 << 20  # for a larger file, MAX_RATIO allows more memory than most machines have
_BATCH_ROWS = 4096  # a cap, because the metadata hides the size of dictionary-encoded text
_CELL_BYTES = 8
_ROW_BYTES = 64  # memory for a row's number, label and index in its split
_PACKED_BUFFER = re.compile(rb"\x28\xb5\x2f\xfd|\x04\x22\x4d\x18")  # Zstandard or LZ4


def read_binary(data: bytes, path: Path) -> Page:
    with _reading(path):
        is_arrow = data.startswith((b"ARROW1", b"\xff\xff\xff\xff"))
        table = _read_arrow(data, path) if is_arrow else _read_parquet(data, path)
        columns = list(map(_validated, table.columns))
        table = pa.table(columns, table.column_names, metadata=table.schema.metadata)
        _check_size(sum(map(_full_size, table.columns)) + len(table) * _ROW_BYTES, data, path)
    return page_of(path, table, np.arange(1, len(table) + 1), is_sparse=False)


def read_in_batches(path: Path, nbytes: int) -> Iterator[tuple[pa.Table, float]]:
    """Yields a file as small tables, each with its share of the file's bytes, for progress.

    Parquet comes in tables of about `nbytes`, and Arrow in the batches that it was written in.
    """
    with _reading(path), path.open("rb") as file:
        for batch, share in _batches(file, nbytes):
            table = pa.table(batch)
            columns = list(map(_validated, table.columns))
            yield pa.table(columns, table.column_names), share * path.stat().st_size


def _batches(file: BinaryIO, nbytes: int) -> Iterator[tuple[pa.RecordBatch, float]]:
    from pyarrow import parquet

    start, size = file.read(6), file.seek(0, 2)
    file.seek(0)
    if start.startswith(b"PAR1"):
        reader = parquet.ParquetFile(file, buffer_size=nbytes, pre_buffer=False)
        about = reader.metadata
        for number in range(about.num_row_groups):
            group = about.row_group(number)
            rows = nbytes * group.num_rows // max(group.total_byte_size, 1)
            for batch in reader.iter_batches(min(max(rows, 1), _BATCH_ROWS), [number]):
                yield batch, len(batch) / about.num_rows
    elif start == b"ARROW1":
        count = (reader := pa.ipc.open_file(file)).num_record_batches
        yield from ((reader.get_batch(number), 1 / count) for number in range(count))
    else:
        done = 0
        for batch in pa.ipc.open_stream(file):
            yield batch, (file.tell() - done) / size
            done = file.tell()


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except (pa.ArrowException, OSError) as error:
        raise ConfigError(
            f"{path} is not a whole Parquet or Arrow file: {str(error).strip()}\n"
            "Copy or export it again."
        ) from None


def _read_parquet(data: bytes, path: Path) -> pa.Table:
    from pyarrow import parquet

    about = parquet.read_metadata(pa.BufferReader(data))
    groups = map(about.row_group, range(about.num_row_groups))
    chunks = [group.column(place) for group in groups for place in range(group.num_columns)]
    unpacked = sum(chunk.total_uncompressed_size for chunk in chunks)
    cells = sum(map(_stated_bytes, chunks))
    _check_size(max(unpacked, cells) + about.num_rows * _ROW_BYTES, data, path)
    require_memory(unpacked, path, FEWER_ROWS)
    if len(data) <= _SMALL_FILE:  # the metadata hides the size of dictionary-encoded text
        texts = list({c.path_in_schema for c in chunks if c.physical_type == "BYTE_ARRAY"})
        if texts:
            encoded = parquet.ParquetFile(pa.BufferReader(data), read_dictionary=texts).read(texts)
            _check_size(sum(map(_full_size, encoded.columns)), data, path)
    return parquet.ParquetFile(pa.BufferReader(data)).read()


def _stated_bytes(chunk: "ColumnChunkMetaData") -> int:
    """The least that a chunk takes in memory: 8 bytes for a cell, or 1 for an item of a list."""
    is_list = ".list." in chunk.path_in_schema
    return chunk.num_values if is_list else chunk.num_values * _CELL_BYTES


def _read_arrow(data: bytes, path: Path) -> pa.Table:
    if len(data) <= _SMALL_FILE:  # Arrow has no API for this, but a buffer's size precedes it
        starts = (found.start() for found in _PACKED_BUFFER.finditer(data, 8))
        sizes = (int.from_bytes(data[at - 8 : at], "little") for at in starts if at % 8 == 0)
        _check_size(sum(size for size in sizes if size < 1 << 40), data, path)
    reader = pa.ipc.open_file(data) if data.startswith(b"ARROW1") else pa.ipc.open_stream(data)
    return reader.read_all()


def _validated(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The checked column. Text that is not UTF-8 becomes bytes, a fault only if it is used."""
    try:
        column.validate(full=True)
    except pa.ArrowInvalid:
        as_bytes = {pa.string(): pa.binary(), pa.large_string(): pa.large_binary()}.get(column.type)
        if as_bytes is None:
            raise
        column = pa.chunked_array([chunk.view(as_bytes) for chunk in column.chunks], as_bytes)
        column.validate(full=True)
    return column


def _full_size(column: pa.ChunkedArray) -> int:
    """About the bytes that the column takes once its dictionary is decoded."""
    size = len(column) * _CELL_BYTES
    kind = column.type.value_type if pa.types.is_dictionary(column.type) else None
    if kind in (pa.string(), pa.large_string(), pa.binary(), pa.large_binary()):
        for chunk in column.chunks:
            size += pc.sum(pc.binary_length(chunk.dictionary).take(chunk.indices)).as_py() or 0
    return size


def _check_size(nbytes: int, data: bytes, path: Path) -> None:
    limit = max(_ANY_RATIO, MAX_RATIO * len(data))
    if nbytes > limit:
        raise ConfigError(
            f"{path} unpacks to more than {limit >> 20:,} MiB, the limit for a file of its size.\n"
            "If that is right, save it without compression and dictionaries, or as CSV."
        )
