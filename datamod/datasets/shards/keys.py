"""Hashes the keys of rows for split=hash, so that a row's split follows from its key alone.

Keys are spelt as text first, so the hash is the same in any file format and any release.
"""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from datamod.aliases import Cell
from datamod.datasets.tables.infer.arrow_types import plain
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import RowSet
from datamod.randomness.permutations import random_bits, uniform
from datamod.randomness.seeding import derive

_TEXT = pa.large_string()
_AT_ONCE = 1 << 16  # rows


def as_text(value: Cell) -> str:
    """A value's canonical text: 7.0 is 7, True is true, and None and NaN are empty."""
    if type(value) is str:
        return value if value.isascii() else value.encode(errors="replace").decode()
    if value is None or value != value:
        return ""
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**63:
        return str(int(value))
    return str(value).lower() if isinstance(value, bool) else str(value)


def gaps(count: int) -> pa.Array:
    """A column of texts that are all empty."""
    return pa.repeat(pa.scalar("", _TEXT), count)


def column_as_text(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    """A column as large strings, spelt as `as_text` does."""
    column = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_duration(column.type):
        column = plain(pa.chunked_array([column])).combine_chunks()
    if pa.types.is_timestamp(column.type) or pa.types.is_date(column.type):
        column = column.cast(pa.timestamp("us"), safe=False)
    if not pa.types.is_floating(column.type):
        return column.cast(_TEXT).fill_null("")
    values = column.cast(pa.float64()).to_numpy(zero_copy_only=False)
    is_whole = (values == np.round(values)) & (np.abs(values) < 2.0**63)
    whole = pa.array(np.where(is_whole, values, 0).astype(np.int64)).cast(_TEXT)
    spelled = pa.array(values, from_pandas=True).cast(_TEXT)
    return pc.if_else(is_whole, whole, spelled).fill_null("")


def text_buffers(texts: pa.Array) -> tuple[np.ndarray, np.ndarray]:
    """The bytes of a large_string array, and the bounds of each string in them."""
    _, offsets, content = texts.buffers()
    bounds = np.frombuffer(offsets, np.int64)[texts.offset :][: len(texts) + 1]
    return np.frombuffer(content or b"", np.uint8)[bounds[0] : bounds[-1]], bounds - bounds[0]


def hash_texts(texts: pa.Array) -> NDArray[np.uint64]:
    """A 64-bit hash of each text: the sum of a random number for each byte and its position."""
    content, bounds = text_buffers(texts)
    places = np.arange(len(content)) - bounds[:-1].repeat(np.diff(bounds))
    sums = np.zeros(len(content) + 1, np.uint64)
    np.cumsum(random_bits(1, places * 256 + content), out=sums[1:])
    return np.diff(sums[bounds])


def column_hashes(key: str, column: np.ndarray) -> NDArray[np.uint64]:
    """The hash of each value of a column in memory. `key` is the setting that names it."""
    if column.ndim != 1:
        raise ConfigError(f"{key} must have one value for each row, not shape {column.shape}.")
    hashes = np.empty(len(column), np.uint64)
    for start in range(0, len(column), _AT_ONCE):
        values = column[start : start + _AT_ONCE]
        if values.dtype == object:
            values = np.array([as_text(value) for value in values.tolist()], object)
        texts = column_as_text(pa.array(values))
        if (gap := pc.index(texts, "").as_py()) >= 0:
            raise ConfigError(
                f"{key} has no value in row {start + gap}.\nFill it in, or leave out such rows "
                "with 'dataset.where={COLUMN:{not:null}}'."
            )
        hashes[start : start + _AT_ONCE] = hash_texts(texts)
    return hashes


def by_hash(
    rows: Any, hashes: Callable[[int, int], np.ndarray], shares: Mapping[str, float], seed: int
) -> Parts:
    """Splits the rows by their `hashes(start, stop)`, in these shares of val and test.

    Test and val take opposite ends of the hashes, so resizing one leaves the other as it is.
    """
    low, high, key = shares["test"], 1 - shares["val"], derive(seed, "split", "hash")

    def between(least: float, most: float) -> Any:
        def keeps(start: int, stop: int) -> NDArray[np.bool_]:
            chances = uniform(key, hashes(start, stop))
            return (chances >= least) & (chances < most)

        return rows.where(keeps) if isinstance(rows, RowSet) else rows[keeps(0, rows[-1] + 1)[rows]]

    spans = {"train": (low, high), "val": (high, 1.0), "test": (0.0, low)}
    parts = {part: between(*span) for part, span in spans.items() if shares.get(part, 1)}
    if part := next((part for part, taken in parts.items() if not len(taken)), None):
        raise ConfigError(
            f"split=hash leaves the {part} split empty: the {len(rows):,} rows have too few keys.\n"
            "Choose another split.by or split.seed, or other shares."
        )
    return parts
