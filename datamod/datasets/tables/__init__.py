"""Reads tables as people save them, and turns their columns into features and labels.

`io/` reads each file into a `Page` and joins the pages into a `Sheet`. `infer/` reads a column's
texts as numbers, dates or booleans. `select` and `features` make model inputs of the columns, and
`labels` makes targets.
"""

from datamod.datasets.tables.io.files import is_table, table_files
from datamod.datasets.tables.io.read import read_sheet
from datamod.datasets.tables.io.sheet import Sheet

__all__ = ["Sheet", "is_table", "read_sheet", "table_files"]
