"""Parquet as a format of shards. A block is the wanted columns of one row group.

Only the footer and the needed column chunks are requested from the storage.
"""

import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamod.config.urls import is_url
from datamod.datasets.cache import Entry
from datamod.datasets.fields.tokens.ids import is_list
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage, changed, in_parallel
from datamod.datasets.shards.formats.base import (
    SCALARS,
    Parsing,
    RangedFile,
    Scanned,
    Schema,
    Wanted,
    damaged,
)
from datamod.datasets.shards.keys import column_as_text
from datamod.datasets.tables.io.page import hub_features, hub_tag_names
from datamod.errors import ConfigError

_MAGIC = b"PAR1"
_IMAGE_NAMES = ("image", "img", "jpg", "jpeg", "png", "webp", "image_bytes")
_GAP = 16 << 10  # bytes; reading across such a gap between columns costs less than a request
_FOOTERS = 256  # parsed footers that are cached
# Checkpoints hold checksums that follow from these two, so they must never change.
SUMMED_IN_ALL = 32 << 20  # bytes; a dataset up to this size is checksummed in full
_LEAST_SUMMED = 16 << 10  # bytes that are checksummed in each row group of a larger dataset
_THREADS = 8  # for the row groups of a remote file


def scan(
    storage: Storage, file: StoredFile, wanted: Wanted, sums_all: bool, parsing: Parsing | None
) -> Scanned:
    """Reads a file's footer and `wanted` columns, and a checksum of each row group.

    The checksum covers all of the group if `sums_all`, and else a few kB of it.
    """
    footer = _footer(storage, file)
    with _blaming(file):
        metadata = _metadata(footer)
        schema, classes = _columns(metadata.schema.to_arrow_schema())
        may_be_label = list(classes) if len(classes) == 1 and wanted("label") else []
        classes |= hub_tag_names(metadata.schema.to_arrow_schema())
        scalars = (name for name, kinds in schema.items() if set(kinds) <= set(SCALARS))
        names = [name for name in scalars if wanted(name) or name in may_be_label]
        groups = [metadata.row_group(n) for n in range(metadata.num_row_groups)]
        leaves = _leaves(metadata)
        sizes = np.zeros((2, len(groups), len(schema)), "<i8")
        for number, group in enumerate(groups):
            for place, name in enumerate(schema):
                chunks = [group.column(leaf) for leaf in leaves[name]]
                sizes[0, number, place] = sum(c.total_compressed_size for c in chunks)
                sizes[1, number, place] = sum(map(_decoded_size, chunks))

    firsts = np.cumsum([0, *(group.num_rows for group in groups)]).tolist()
    read = list(dict.fromkeys([*names, *(parsing.names if parsing else ())]))

    def look(number: int) -> tuple[int, list[pa.Array], Entry | None]:
        start, stop = _summed(groups[number], sums_all)
        with _blaming(file):
            held = {start: storage.read(file, start, stop)}
            table = _read(storage, file, metadata, number, read, held) if read else {}
            texts = [column_as_text(table[name]) for name in names]
        cells = {name: table[name] for name in read}
        parsed = parsing.parse(firsts[number], groups[number].num_rows, cells) if parsing else None
        return zlib.crc32(held[start]), texts, parsed

    filled = [number for number, group in enumerate(groups) if group.num_rows]
    threads = parsing.threads if parsing else _THREADS if is_url(file.url) else 1
    found = list(in_parallel(look, filled, threads) if threads > 1 else map(look, filled))
    arrays = {
        "footers": np.array([[len(footer), zlib.crc32(footer)]], "<i8"),
        "group_counts": np.array([len(groups)], "<i8"),
        "group_rows": np.array([group.num_rows for group in groups], "<i8"),
        "group_sizes": sizes,
    }
    texts = zip(*(own for _, own, _ in found))
    columns = {name: pa.concat_arrays(each) for name, each in zip(names, texts)}
    checksums = np.array([zlib.crc32(footer), *(crc for crc, _, _ in found)], "<u4")
    parsed = [each for _, _, each in found if each is not None]
    return Scanned(firsts[-1], arrays, columns, schema, checksums, classes, {}, parsed)


def columns_of(storage: Storage, file: StoredFile) -> tuple[Schema, dict[str, list[str]]]:
    """The kinds of a file's columns and any class names, read from its footer."""
    with _blaming(file):
        return _columns(_metadata(_footer(storage, file)).schema.to_arrow_schema())


def _columns(schema: pa.Schema) -> tuple[Schema, dict[str, list[str]]]:
    """The columns' kinds, and the class names that Hugging Face's metadata gives."""
    features = {n: each for n, each in hub_features(schema).items() if isinstance(each, dict)}
    kinds: Schema = {}
    for field in schema:
        if not field.name.startswith("__index_level_"):
            kind = _kind(field.name, field.type, features.get(field.name, {}).get("_type"))
            kinds[field.name] = [] if pa.types.is_null(field.type) else [kind]
    return kinds, {
        n: each["names"] for n, each in features.items() if "names" in each and n in kinds
    }


def _summed(group: pq.RowGroupMetaData, is_whole: bool) -> tuple[int, int]:
    """The byte range of a row group's checksum, around the middle of its largest column."""
    spans = [_span(group.column(leaf)) for leaf in range(group.num_columns)]
    first, end = min(spans)[0], max(spans)[1]
    size = end - first if is_whole else min(_LEAST_SUMMED, end - first)
    middle = sum(max(spans, key=lambda span: span[1] - span[0])) // 2
    start = min(max(middle - size // 2, first), end - size)
    return start, start + size


def _span(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    start = min(chunk.dictionary_page_offset or chunk.data_page_offset, chunk.data_page_offset)
    return start, start + chunk.total_compressed_size


def read_group(
    storage: Storage, file: StoredFile, footer: Sequence[int], group: int, names: Sequence[str]
) -> pa.Table:
    """The named columns of a row group. `footer` is the footer's indexed length and checksum."""
    try:
        with _blaming(file):
            return _read(storage, file, _known_metadata(storage, file, *footer), group, names, {})
    finally:
        storage.require_unchanged(file)  # Parquet rows have no checksums to reveal a change


@lru_cache(_FOOTERS)
def _known_metadata(storage: Storage, file: StoredFile, length: int, crc: int) -> pq.FileMetaData:
    footer = storage.read(file, (file.size or 0) - length, file.size or 0)
    if zlib.crc32(footer) != crc:
        raise changed(file.url)
    return _metadata(footer)


def _footer(storage: Storage, file: StoredFile) -> bytes:
    size = file.size or 0
    tail = storage.read(file, max(size - 8, 0), size)
    length = int.from_bytes(tail[:4], "little") + 8
    if tail[4:] != _MAGIC or length > size:
        raise damaged(file.url, "it does not end as a Parquet file does")
    return storage.read(file, size - length, size)


def _metadata(footer: bytes) -> pq.FileMetaData:
    return pq.read_metadata(pa.BufferReader(_MAGIC + footer))


def _leaves(metadata: pq.FileMetaData) -> dict[str, range]:
    """The numbers of each column's chunks in a row group. A nested column has several."""

    def count(kind: pa.DataType) -> int:
        kind = getattr(kind, "storage_type", kind)
        return sum(count(kind.field(n).type) for n in range(kind.num_fields)) or 1

    leaves, start = {}, 0
    for field in metadata.schema.to_arrow_schema():
        leaves[field.name] = range(start, start := start + count(field.type))
    return leaves


def _decoded_size(chunk: pq.ColumnChunkMetaData) -> int:
    """An estimate of a chunk's decoded bytes. Dictionary encoding hides the true size."""
    return int(max(chunk.total_uncompressed_size, 4 * chunk.num_values))


def _read(
    storage: Storage,
    file: StoredFile,
    metadata: pq.FileMetaData,
    group: int,
    names: Sequence[str],
    held: dict[int, bytes],
) -> pa.Table:
    """Reads columns of a row group; one that the file lacks is null. `held` is prefetched bytes."""
    leaves, chunks = _leaves(metadata), metadata.row_group(group)
    present = [name for name in names if name in leaves]
    spans: list[list[int]] = []
    for chunk in map(chunks.column, sorted(leaf for name in present for leaf in leaves[name])):
        start, stop = _span(chunk)
        if spans and 0 <= start - spans[-1][1] <= min(_GAP, (stop - start) // 16):
            spans[-1][1] = stop
        else:
            spans.append([start, stop])
    whole = RangedFile(storage, file, held)
    source = RangedFile(storage, file, {span[0]: whole.between(*span) for span in spans})
    reader = pq.ParquetFile(source, metadata=metadata, pre_buffer=False)
    table = reader.read_row_group(group, present, use_threads=False)
    gaps = pa.nulls(chunks.num_rows)
    return pa.table({name: table[name] if name in present else gaps for name in names})


def _kind(name: str, kind: pa.DataType, feature: str | None) -> str:
    if isinstance(kind, pa.FixedShapeTensorType) and len(kind.shape) > 1:
        return "array"
    types, kind = pa.types, getattr(kind, "storage_type", kind)
    if types.is_dictionary(kind):
        return _kind(name, kind.value_type, feature)
    if types.is_struct(kind) and kind.get_field_index("bytes") >= 0:
        return "image" if feature in (None, "Image") else "bytes"
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return "image" if name.lower() in _IMAGE_NAMES else "bytes"
    if is_list(kind):
        if types.is_null(kind.value_type):
            return "list"
        inner = _kind(name, kind.value_type, None)
        if inner in ("integer", "float"):
            return "integers" if inner == "integer" else "floats"
        return "array" if inner in ("integers", "floats", "array") else "other"
    if types.is_floating(kind) or types.is_decimal(kind) or types.is_duration(kind):
        return "float"
    if types.is_timestamp(kind) or types.is_date(kind):
        return "date"
    if types.is_nested(kind):
        return "other"
    return "integer" if types.is_integer(kind) else "boolean" if types.is_boolean(kind) else "text"


@contextmanager
def _blaming(file: StoredFile) -> Iterator[None]:
    try:
        yield
    except (ConfigError, MemoryError):
        raise
    except (pa.ArrowException, OSError) as error:
        raise damaged(file.url, str(error)[:300]) from None
