"""The cells of conversations, as a record for each row."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from datamod.datasets.fields.chat.columns import Columns, leaves
from datamod.datasets.fields.chat.records import Record
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError

_BLOCK = 1024  # rows that are Python objects at a time


def records(sheet: Sheet, columns: Columns) -> Iterator[Record]:
    table = pa.table({part: cells_of(sheet, name) for part, name in columns.items()})
    for start in range(0, len(table), _BLOCK):
        yield from map(_without_gaps, table.slice(start, _BLOCK).to_pylist())


def cells_of(sheet: Sheet, name: str) -> pa.Array:
    """Texts as they are written, or else lists, records or bytes."""
    if name not in sheet.names:
        fields = {each.partition(".")[2]: sheet.raw(each) for each in leaves(sheet.names, name)}
        return pa.StructArray.from_arrays(fields.values(), list(fields))
    try:
        return sheet.text(name)
    except ConfigError:
        return sheet.raw(name)


def _without_gaps(value: Any) -> Any:
    """Parquet gives each record the keys of all the others, which a template would write out."""
    if isinstance(value, dict):
        return {key: _without_gaps(item) for key, item in value.items() if item is not None}
    return list(map(_without_gaps, value)) if isinstance(value, list) else value
