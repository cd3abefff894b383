"""The field `raw`: the cells as they are, which a batch holds in a list."""

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import RawKeys
from datamod.datasets.cache import Entry
from datamod.datasets.fields.base import ParsedField
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError
from datamod.sources import PackedList


class RawField(ParsedField[RawKeys]):
    @property
    def identity(self) -> object:
        return [1, "numeric"] if self.options.numeric else 1

    def parse(self, cells: Sheet) -> Entry:
        """The column in Arrow's stream format, which holds cells of any type."""
        table, sink = pa.table({"cells": self._column(cells)}), pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, table.schema) as writer:
            writer.write_table(table)
        return Entry({"stream": np.frombuffer(sink.getvalue(), np.uint8)}, {})

    def _column(self, cells: Sheet) -> pa.Array:
        name = self.columns[0]
        return cells.values(name, "numeric") if self.options.numeric else cells.raw(name)

    def convert(self, cell: Cell) -> Cell:
        if self.options.numeric and isinstance(cell, str):
            try:
                cell = self._column(Sheet.of(pa.table({self.columns[0]: [cell]})))[0].as_py()
            except ConfigError:
                raise ValueError("is not a number") from None
        elif isinstance(cell, np.ndarray) and not self.options.collate:
            cell = cell.tolist()
        return self.options.fill if cell is None else cell

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        table = pa.ipc.open_stream(pa.py_buffer(np.asarray(parsed.arrays["stream"]))).read_all()
        return {self.name: PackedList(self.convert(cell.as_py()) for cell in table["cells"])}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {
            self.name: FieldSpec("other") if self.options.collate else FieldSpec("other", Kind.RAW)
        }
