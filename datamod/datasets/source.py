"""The names under which release 0.1's docs gave the reader's contract."""

from datamod.datasets.reader import DatasetReader as Source
from datamod.datasets.reader import ReadContext as Context

__all__ = ["Context", "Source"]
