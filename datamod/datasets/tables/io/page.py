"""One file's columns, before they are joined with the other files'."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pyarrow as pa

from datamod.datasets.tables.infer.arrow_types import without_extension
from datamod.errors import ConfigError

MAX_COLUMNS = 100_000


@dataclass
class Page:
    """What one file holds."""

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray  # each row's number, as a spreadsheet or an editor counts it
    notes: list[str] = field(default_factory=list)
    is_sparse: bool = False  # a column that it lacks is empty, as in JSON
    decimals: frozenset[str] = frozenset()  # the decimal marks that the file gives reason to expect
    part: str = ""  # train, val or test, if the files come in parts
    corrected: bool = False  # release 0.1 read other rows from it, or put them in another part
    partition_names: list[str] = field(default_factory=list)  # columns that its folders give


def page_of(path: Path, table: pa.Table, rows: np.ndarray, is_sparse: bool) -> Page:
    """Each field of a nested record becomes a column."""
    while True:
        table = pa.table(list(map(without_extension, table.columns)), table.column_names)
        if not any(map(pa.types.is_struct, table.schema.types)):
            break
        table = table.flatten()
    check_width(table.num_columns, path)
    return Page(path, table.column_names, table.columns, rows, is_sparse=is_sparse)


def check_width(count: int, path: Path) -> None:
    if count > MAX_COLUMNS:
        raise ConfigError(
            f"{path} has {count:,} columns, more than the limit of {MAX_COLUMNS:,}.\n"
            "Save it as a matrix in a .npy file, and use dataset=arrays."
        )
