"""Reduces Arrow's many types to one each for text, bytes, floats and dates."""

from collections.abc import Callable
from contextlib import suppress
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.infer.dates import STAMP
from datamod.datasets.tables.infer.numbers import TEXT

BYTES = pa.large_binary()


def without_extension(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column without its extension type: UUIDs as text, others as their storage."""
    kind = column.type
    if not isinstance(kind, pa.BaseExtensionType):
        return column
    stored = pa.chunked_array([chunk.storage for chunk in column.chunks], kind.storage_type)
    if kind.extension_name == "arrow.uuid":
        return _spelled(stored, lambda raw: str(UUID(bytes=raw)))
    if kind.extension_name == "arrow.bool8":
        return stored.cast(pa.bool_())
    return stored


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """The column decoded, as large_string, large_binary, float64 or timestamp where it can be."""
    given, types = column.type, pa.types
    if types.is_dictionary(given):
        return plain(column.cast(given.value_type))
    if types.is_run_end_encoded(given):
        return plain(pc.run_end_decode(column))
    if given in (pa.binary(), BYTES, pa.binary_view()) or types.is_fixed_size_binary(given):
        with suppress(pa.ArrowInvalid):  # many writers do not mark their text as such
            return column.cast(BYTES).cast(TEXT)
        is_id = types.is_fixed_size_binary(given)
        return _spelled(column, bytes.hex) if is_id else column.cast(BYTES)
    if types.is_string(given) or given == pa.string_view() or types.is_time(given):
        return column.cast(TEXT)
    if types.is_timestamp(given) or types.is_date(given):
        return column.cast(STAMP, safe=False)
    if types.is_duration(given):
        ticks = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[given.unit]
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), ticks)
    if types.is_decimal(given):
        return column.cast(TEXT).cast(pa.float64()) if given.scale else column.cast(TEXT)
    if types.is_floating(given):
        return column.cast(pa.float64())
    return column


def _spelled(column: pa.ChunkedArray, spell: Callable[[bytes], str]) -> pa.ChunkedArray:
    texts = [None if raw is None else spell(raw) for raw in column.to_pylist()]
    return pa.chunked_array([pa.array(texts, TEXT)])
