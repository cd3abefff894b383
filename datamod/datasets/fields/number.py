"""The field `number`: one number for each row, unscaled."""

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import NumberKeys
from datamod.datasets.cache import Entry
from datamod.datasets.fields.base import ParsedField
from datamod.datasets.reader import FieldSpec
from datamod.datasets.samples import SampleColumn
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError


class NumberField(ParsedField[NumberKeys]):
    """Gives float32, with NaN for a missing value."""

    identity = 1

    def parse(self, cells: Sheet) -> Entry:
        values = cells.numbers(self.context.key("column", "keep"), self.columns[0])
        return Entry({"values": values.astype(np.float32)}, {})

    def convert(self, cell: Cell) -> np.float32:
        if cell is None or isinstance(cell, int | float | np.number):
            return np.float32("nan" if cell is None else cell)
        try:
            return self.parse(Sheet.of(pa.table({self.columns[0]: [cell]}))).arrays["values"][0]
        except (ConfigError, pa.ArrowException):
            raise ValueError("is not a number") from None

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        return {self.name: parsed.arrays["values"]}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {self.name: FieldSpec("other", "number", ())}
