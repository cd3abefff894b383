"""Reading a large column one range of rows at a time, typed as if it were read whole."""

from collections.abc import Callable

import numpy as np
import pyarrow as pa

from datamod.datasets.rows.base import Rows
from datamod.datasets.tables.infer.columns import ColumnKind, as_numpy, kind_of
from datamod.datasets.tables.infer.numbers import TEXT, trimmed
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError

_AT_ONCE = 1 << 16  # rows in one read, and about the most distinct texts that decide a type


def without_spaces(rows: Rows, cells: pa.Array | pa.ChunkedArray) -> pa.Array | pa.ChunkedArray:
    """Trims a column of texts, so that "p1 " and "p1" are one group, as they are in a table."""
    if cells.type not in (TEXT, pa.string()):
        return cells
    cells = cells.cast(TEXT)
    cells = cells.combine_chunks() if isinstance(cells, pa.ChunkedArray) else cells
    words = trimmed(cells)
    rows.corrected |= not words.equals(cells)
    return words


def typed_stretches(
    name: str, cells: Callable[[int, int], pa.Array], size: int, where: Callable[[int], str]
) -> Callable[[int, int], np.ndarray]:
    """A function like `Sheet.column` for a range of rows. `cells` gives a range's raw cells."""

    def sheet(start: int, stop: int) -> Sheet:
        return Sheet.of(pa.table({name: cells(start, stop)}), lambda row: where(start + row))

    texts: dict[str | None, None] = {}
    for start in range(0, size, _AT_ONCE):
        raw = sheet(start, min(start + _AT_ONCE, size)).raw(name)
        if raw.type != TEXT or len(texts) >= _AT_ONCE:
            break
        texts |= dict.fromkeys(raw.unique().to_pylist())
    distinct = Sheet.of(pa.table({name: pa.array(texts, TEXT)}))
    try:
        kind: ColumnKind | None = kind_of(distinct.values(name)) if texts else None
    except ConfigError:  # words among numbers, or dates in an unclear order
        kind = "categorical"

    def between(start: int, stop: int) -> np.ndarray:
        stretch = sheet(start, stop)
        stretch.use_styles(distinct.styles())
        return as_numpy(stretch.values(name, kind))

    return between
