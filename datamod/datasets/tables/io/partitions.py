"""Hive-style partition columns, which folders' names give, as in year=2024/part-0.parquet."""

import os
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pyarrow as pa

from datamod.datasets.column_names import Names
from datamod.datasets.tables.io.page import Page

_NULL = "__HIVE_DEFAULT_PARTITION__"


def partition_names(files: list[Path], root: Path) -> list[str]:
    """The columns that the files' folders below `root` give."""
    names = (name for file in files for name in partition_cells(file.relative_to(root)))
    return list(dict.fromkeys(names))


def add_partition_columns(pages: list[Page], root: Path) -> None:
    """Adds to each page the columns of its folders below `root`, unless it has them itself."""
    names = partition_names([page.path for page in pages], root)
    if not names:
        return
    for page in pages:
        own, found = Names(page.names), partition_cells(page.path.relative_to(root))
        page.partition_names = [name for name in names if own.get(name) is None]
        page.names = page.names + page.partition_names
        page.columns = page.columns + [
            repeated(found.get(name), len(page.rows)) for name in page.partition_names
        ]
    if added := pages[0].partition_names:
        pages[0].notes.append(f"The names of folders give the columns {', '.join(added)}.")


def partition_cells(file: str | Path) -> dict[str, str | None]:
    """The value that the folders of a relative path give each column."""
    cells = {}
    for folder in Path(file).parent.parts:
        name, equals, value = os.fsencode(folder).decode(errors="replace").partition("=")
        if name and equals:
            cells[unquote(name)] = None if value == _NULL else unquote(value)
    return cells


def repeated(text: str | None, count: int) -> pa.ChunkedArray:
    """A column with the same text in each of `count` rows."""
    if text is None:
        return pa.chunked_array([pa.nulls(count)])
    return pa.chunked_array([pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [text])])
