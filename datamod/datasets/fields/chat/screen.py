"""Reading a block of chat rows, and recording which rows are left out and why."""

from collections import Counter
from collections.abc import Callable, Iterator
from typing import TypeVar

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell
from datamod.datasets.fields.chat.columns import Columns, leaves
from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.records import Record, turned_off_by
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError
from datamod.indices import Indices

T = TypeVar("T")
_BLOCK = 1024  # rows that are converted to Python objects at a time


class Screen:
    """Reads a block's rows. A bad one is refused, or with `skips` left out and counted.

    Attributes:
        codes: for each row, why it is left out, as a code in `reasons`; 0 if it is kept.
        fault: the error message of the first row that was skipped.
    """

    def __init__(self, cells: Sheet, parts: Columns, skips: bool) -> None:
        self.cells, self.parts, self._skips = cells, parts, skips
        self.codes, self.reasons = np.zeros(len(cells), np.int8), {"": 0}
        self.counts: Counter[str] = Counter()
        self.notes: list[str] = []
        self.fault: str | None = None

    def leave_out(self, rows: Indices | list[int], reason: str) -> None:
        """Marks the rows as left out. A row that is already left out keeps its first reason."""
        code = self.reasons.setdefault(reason, len(self.reasons))
        self.codes[rows] = np.where(self.codes[rows], self.codes[rows], code)

    def read(self, read: Callable[[Record], T]) -> Iterator[T | None]:
        """What `read` makes of each row, or None if it is left out."""
        columns = {part: name for part, name in self.parts.items() if part != "input_ids"}
        for row, record in enumerate(_records(self.cells, columns)):
            result = None
            try:
                if flag := turned_off_by(record):
                    self.leave_out([row], f"are turned off by their {self.parts[flag]}")
                    self.counts["corrected"] += 1
                else:
                    result = read(record)
            except BadRow as error:
                fault = f"{self.cells.where(row)}: {error}"
                if not self._skips:
                    raise ConfigError(f"{fault} loader.on_error=skip drops such rows.") from None
                self.leave_out([row], "are malformed")
                self.fault = self.fault or fault.partition("\n")[0]
                self.counts["corrected"] += isinstance(error, Unsupported)
            yield result


def _records(sheet: Sheet, columns: Columns) -> Iterator[Record]:
    table = pa.table({part: cells_of(sheet, name) for part, name in columns.items()})
    for start in range(0, len(table), _BLOCK):
        yield from map(_without_gaps, table.slice(start, _BLOCK).to_pylist())


def cells_of(sheet: Sheet, name: str) -> pa.Array:
    """A column as texts if it can be, and otherwise as its lists, records or bytes."""
    if name not in sheet.names:
        fields = {each.partition(".")[2]: sheet.raw(each) for each in leaves(sheet.names, name)}
        return pa.StructArray.from_arrays(fields.values(), list(fields))
    try:
        return sheet.text(name)
    except ConfigError:
        return sheet.raw(name)


def _without_gaps(value: Cell) -> Cell:
    """The cell without the null keys that Parquet adds, which a template would write out."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
