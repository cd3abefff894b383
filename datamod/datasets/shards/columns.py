"""Turns the cells of shards into Arrow columns for the fields, and into hashes for split=hash.

A column gets the same Arrow type in every block, whatever that block holds.
"""

import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import ArrayLike

from datamod.aliases import Cell
from datamod.datasets.cache import Draft
from datamod.datasets.shards.formats.base import CellColumn, CellKind
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.shards.keys import as_text, by_hash, hash_texts
from datamod.datasets.tables.infer.arrow_types import plain, without_extension
from datamod.datasets.tables.io.sheet import Sheet, class_field
from datamod.errors import ConfigError
from datamod.indices import RowSet
from datamod.randomness.permutations import random_bits

RowHashes = Callable[[int, int], np.ndarray]  # gives the hashes of the rows from start to stop
_TEXT = pa.large_string()
_TYPES: dict[CellKind, pa.DataType] = {
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "date": pa.timestamp("us"),
    "text": _TEXT,
}


def from_texts(texts: pa.Array, kind: CellKind) -> pa.Array:
    """A column that the index keeps as text, cast to its kind. It stays text if the cast fails."""
    texts = pc.if_else(pc.equal(texts, ""), pa.scalar(None, texts.type), texts)
    with suppress(pa.ArrowInvalid):
        return texts.cast(_TYPES[kind])
    return texts


def indexed_values(index: ShardIndex, name: str, start: int, stop: int) -> pa.Array:
    """Some rows of a column that the index keeps, with class numbers as their names."""
    values = from_texts(index.texts(name, start, stop), index.layout.kinds[name])
    if not (classes := index.meta["classes"].get(name)):
        return values
    codes = values.fill_null(-1).to_numpy()
    return pa.array(classes).take(pa.array(codes, mask=codes < 0))


def from_cells(cells: CellColumn, kind: CellKind) -> pa.Array | pa.ChunkedArray:
    """One block's column, cast to its kind where that is possible."""
    if not isinstance(cells, list):
        with suppress(pa.ArrowInvalid, KeyError):
            return plain(without_extension(cells)).cast(_TYPES[kind], safe=kind == "integer")
        return cells
    if kind in ("integer", "float", "boolean"):
        with suppress(pa.ArrowException, OverflowError):  # a tar has its numbers as text
            return pa.array(cells, _TYPES[kind])
    if kind in _TYPES:
        return from_texts(pa.array(map(as_text, cells), _TEXT), kind)
    if not any(map(_has_records, cells)):
        with suppress(pa.ArrowException, OverflowError):
            return pa.array([c.tolist() if isinstance(c, np.ndarray) else c for c in cells])
    # Keep records as JSON, because one Arrow type would reorder their keys and change their
    # numbers.
    return pa.array([None if cell is None else json.dumps(cell) for cell in cells], _TEXT)


def sheet_of(
    names: list[str],
    values: list[pa.Array],
    classes: Mapping[str, list[str]],
    where: Callable[[int], str],
) -> Sheet:
    """The columns as the `Sheet` that a field parses. `classes` has the names of class numbers."""
    fields = [
        class_field(name, classes[name], each.type)
        if name in classes
        else pa.field(name, each.type)
        for name, each in zip(names, values)
    ]
    return Sheet.of(pa.Table.from_arrays(values, schema=pa.schema(fields)), where)


def _has_records(cell: Cell) -> bool:
    return isinstance(cell, dict) or (isinstance(cell, list) and dict in map(type, cell))


def value_hashes(
    index: ShardIndex, key: str, name: str, unused: ArrayLike, tidy: Callable[[pa.Array], pa.Array]
) -> RowHashes:
    """Hashes of the column `name`, which the setting `key` names, after `tidy`.

    An empty cell is refused unless its row is among the `unused`.
    """

    def hashes(start: int, stop: int) -> np.ndarray:
        texts = index.texts(name, start, stop)
        if len(gaps := start + np.flatnonzero(pc.equal(texts, ""))):
            for row in np.setdiff1d(gaps, unused)[:1]:
                raise ConfigError(f"{key}={name} has no value in {index.place(row)}.\nFill it in.")
        return hash_texts(tidy(texts))

    return hashes


def split_by_place(
    index: ShardIndex, rows: RowSet, by: str | None, shares: Mapping[str, float], seed: int
) -> Mapping[str, RowSet]:
    """The splits by a hash of each row's file name, and of its number there unless `by` is set.

    The folder is left out, because its relative path depends on which other files there are. The
    result is stored with the index.
    """

    def build(draft: Draft) -> dict[str, object]:
        names = [name.rpartition("/")[2] for name in index.shards.names]
        of_files = hash_texts(pa.array(names, _TEXT))

        def hashes(start: int, stop: int) -> np.ndarray:
            shards = index.shard_of(numbers := np.arange(start, stop))
            return of_files[shards] + (0 if by else random_bits(0, numbers - index.starts[shards]))

        parts: dict[str, Any] = by_hash(rows, hashes, shares, seed)
        for part, own in parts.items():
            draft.save(part, own.bits)
        return {}

    settings = {"rows": rows.digest, "by": by, "shares": dict(shares), "seed": seed}
    found = index.remember("split", settings, build).arrays.items()
    return {part: RowSet(rows.start, rows.stop, np.asarray(bits)) for part, bits in found}
