"""Columns of a Hugging Face dataset that are read from its memory-mapped files on demand."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, overload

import pyarrow as pa

from datamod.aliases import Sample
from datamod.datasets.rows.base import Media, NamedBytes
from datamod.datasets.samples import Lazy, SampleColumn, Samples
from datamod.sources.containers import own_copy
from datamod.sources.mapped import WatchedFile
from datamod.sources.ragged import row_number

if TYPE_CHECKING:
    from datasets import Dataset

RowsReader = Callable[[list[int]], Mapping[str, SampleColumn]]  # a field's values for these rows


class MappedTable:
    """A dataset's Arrow table. Workers are sent the names of its files, and not their content."""

    def __init__(self, dataset: "Dataset", files: list[WatchedFile]) -> None:
        self._dataset, self._files = dataset, files

    @property
    def table(self) -> pa.Table:
        """The table. Raises if its files have changed, because they would give other rows."""
        for file in self._files:
            file.check()
        return self._dataset.data.table


class FileCells(Sequence[Media]):
    """The files of a column such as Image or Audio, whose cells hold bytes or else a path."""

    def __init__(self, mapped: MappedTable, column: str) -> None:
        self._mapped, self._column, self._size = mapped, column, len(mapped.table)

    def __len__(self) -> int:
        return self._size

    @overload
    def __getitem__(self, row: int) -> Media: ...
    @overload
    def __getitem__(self, row: slice) -> Sequence[Media]: ...
    def __getitem__(self, row: int | slice) -> Media | Sequence[Media]:
        if isinstance(row, slice):
            return [self[each] for each in range(len(self))[row]]
        cell = self._mapped.table[self._column][row].as_py()
        content, path = (
            (cell["bytes"], cell.get("path")) if isinstance(cell, dict) else (cell, None)
        )
        if content is None and path:
            return str(path)
        return NamedBytes(content or b"", f"in row {row} of the column {self._column}")


class OnDisk(Lazy):
    """A column that is read on demand: the value `name` among those that `read` gives."""

    def __init__(self, read: RowsReader, name: str, size: int) -> None:
        self.read, self.name, self._size = read, name, size

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, row: int) -> Sample:
        return own_copy(self.read([row])[self.name][0])


class SamplesInBatches(Samples):
    """Reads each field that is on disk once for a whole batch."""

    def __getitems__(self, indices: Sequence[int]) -> list[dict[str, Sample]]:
        rows = [row_number(index, len(self)) for index in indices]
        reads = {each.read for each in self.columns.values() if isinstance(each, OnDisk)}
        batch = {name: values for read in reads if rows for name, values in read(rows).items()}
        return [
            {
                name: own_copy(batch[name][place])
                if isinstance(column, OnDisk)
                else self.value(name, row)
                for name, column in self.columns.items()
            }
            for place, row in enumerate(rows)
        ]
