"""Which rows are train, val and test, by their files or by a column such as split."""

from collections.abc import Collection
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow.compute as pc

from datamod.datasets.column_names import is_part_column, names_parts, parts_of_rows
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.tables.io.origins import only_part_column
from datamod.epoch.splits import PARTS
from datamod.indices import RowSet

_MOST_WORDS = 1000  # a column with more distinct values does not name splits


def part_column(index: ShardIndex, taken: Collection[str | None]) -> str | None:
    """The column that gives each row's split, or None if it is absent or `taken` for other use."""
    texts = [name for name, kind in index.layout.kinds.items() if kind == "text"]
    found = [name for name in filter(is_part_column, texts) if _names_parts(index, name)]
    return only_part_column(found, taken)


def parts_by_file(index: ShardIndex) -> dict[str, Any]:
    """The rows of each split, by the files that they lie in."""
    counts = np.diff(index.starts)
    sizes = [int(counts[np.equal(index.shards.part_names, part)].sum()) for part in PARTS]
    spans = pairwise(np.cumsum([0, *sizes]).tolist())
    return {
        part: RowSet(*span) for part, span in zip(PARTS, spans) if part in index.shards.part_names
    }


def parts_by_column(index: ShardIndex, name: str) -> dict[str, Any] | None:
    """The rows of each split, by the column `name`. None if the files' names say the same."""
    of_shards = np.array(list(map(PARTS.index, index.shards.part_names)), np.int8)
    places, moves = np.empty(len(index), np.int8), False
    for start, stop in index.spans():
        of_files = of_shards[index.shard_of(np.arange(start, stop))]
        encoded = index.texts(name, start, stop).dictionary_encode()
        places[start:stop] = parts_of_rows(
            name,
            encoded.dictionary.to_pylist(),
            np.asarray(encoded.indices),
            {part: np.flatnonzero(of_files == place) for place, part in enumerate(PARTS)},
            lambda row, start=start: index.place(start + row),  # type: ignore[misc]
        )
        moves |= bool((places[start:stop] != of_files).any())

    def rows_in(place: int) -> RowSet:
        return RowSet(0, len(index)).where(lambda start, stop: places[start:stop] == place)

    parts = {part: rows_in(place) for place, part in enumerate(PARTS)}
    return {part: rows for part, rows in parts.items() if len(rows)} if moves else None


def _names_parts(index: ShardIndex, name: str) -> bool:
    words: set[str] = set()
    for span in index.spans():
        words.update(pc.unique(index.texts(name, *span)).to_pylist())
        if len(words) > _MOST_WORDS:
            return False
    return names_parts(words)
