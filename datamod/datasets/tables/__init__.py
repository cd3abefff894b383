"""Reading tables as people save them, and turning their columns into features."""

from datamod.datasets.tables.files import SUFFIXES, is_table, table_files
from datamod.datasets.tables.sheet import Sheet, read_sheet

__all__ = ["SUFFIXES", "Sheet", "is_table", "read_sheet", "table_files"]
