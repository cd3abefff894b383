"""The name under which release 0.1's docs gave the table's reader."""

from datamod.datasets.tables.reader import TableReader as TableSource

__all__ = ["TableSource"]
