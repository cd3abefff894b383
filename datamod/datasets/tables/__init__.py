"""Reading tables as people save them, and turning their columns into features."""

from datamod.datasets.tables.io.files import is_table, table_files
from datamod.datasets.tables.io.read import read_sheet
from datamod.datasets.tables.io.sheet import Sheet

__all__ = ["Sheet", "is_table", "read_sheet", "table_files"]
