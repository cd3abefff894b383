"""Reading tables as people save them, and turning their columns into features."""

from datamod.datasets.tables.files import is_table, table_files
from datamod.datasets.tables.reading import read_sheet
from datamod.datasets.tables.sheet import Sheet

__all__ = ["Sheet", "is_table", "read_sheet", "table_files"]
