"""The keys of datasets that are read from tables."""

from dataclasses import dataclass

from datamod.config.schema.base import FieldList, Files


@dataclass
class Tabular(Files):
    """How a table's file is read. Each key is found from the file unless it is set."""


@dataclass
class Table(Tabular):
    """Rows of CSV, TSV, Parquet, Arrow or JSON Lines files."""

    columns: FieldList = None
    drop: FieldList = None
