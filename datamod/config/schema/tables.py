"""The keys of datasets that are read from tables."""

from dataclasses import dataclass
from typing import Annotated, Literal

from datamod.config.schema.base import DatasetOptions, FieldList, Whole
from datamod.config.value_types import Rule

_DELIMITER_NAMES = ("comma", "semicolon", "tab", "pipe", "space")
Delimiter = Annotated[
    str,
    Rule(
        lambda v: v in _DELIMITER_NAMES or (len(v) == 1 and v.isascii() and v not in '"\r\n\0'),
        f"one character, or {', '.join(_DELIMITER_NAMES)}",
    ),
]


@dataclass
class TabularOptions(DatasetOptions):
    """How a table's file is read. Each key is found from the file unless it is set."""

    encoding: str | None = None
    delimiter: Delimiter | None = None
    quoted: bool | None = None
    header: bool | None = None
    skip_rows: Whole | None = None
    skip_footer: Whole | None = None
    decimal: Literal["point", "comma"] | None = None
    date_format: str | None = None
    missing: str | float | list[str | float] | None = None
    categorical: FieldList = None


@dataclass
class TableOptions(TabularOptions):
    """Rows of CSV, TSV, Parquet, Arrow or JSON Lines files."""

    columns: FieldList = None
    drop: FieldList = None
    numeric: FieldList = None
    boolean: FieldList = None
    dates: FieldList = None
