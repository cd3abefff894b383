"""Which file each row of a table comes from, and whether it is train, val or test (its part)."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamod.aliases import Cell
from datamod.datasets.column_names import parts_of_files, rows_by_part, rows_of_parts
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError


def sort_into_parts(files: Sequence[Path], notes: list[str]) -> dict[Path, str]:
    """The files to read, each with its part: "" if they do not come in parts."""
    if (parts := parts_of_files(short_names(files), notes)) is None:
        return dict.fromkeys(files, "")
    return {file: part for part in PARTS for file, own in zip(files, parts) if own == part}


def short_names(files: Sequence[Path]) -> list[str]:
    """The files' paths from the deepest folder that holds them all."""
    whole = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([file.parent for file in whole])
    return [file.relative_to(root).as_posix() for file in whole]


def only_part_column(found: list[str], taken: Iterable[str | None]) -> str | None:
    """The column of `found` that gives the splits; None if any is `taken` for another use."""
    if not found or set(taken).intersection(found):
        return None
    if len(found) > 1:
        raise ConfigError(
            f"The columns {' and '.join(found)} each divide the rows into parts.\n"
            f"Choose one, as with split=given split.by={found[0]}."
        )
    return found[0]


class Origins(NamedTuple):
    """The source of each row, in a form that the cache can keep without the table."""

    rows: np.ndarray  # each row's number in its file
    files: list[Any]  # each file's name, part and number of rows; JSON values, for the cache
    row_parts: np.ndarray | None = None  # each row's place in PARTS, if a column gives the parts

    def parts(self) -> Parts | None:
        if self.row_parts is not None:
            return rows_of_parts(self.row_parts)
        _, part_names, counts = zip(*self.files)
        return rows_by_part(part_names, counts)

    def where(self, row: int) -> str:
        ends = np.cumsum([count for _, _, count in self.files])
        return f"{self.files[np.searchsorted(ends, row, 'right')][0]}, row {self.rows[row]}"

    def places(self) -> dict[str, Sequence[Cell]]:
        names = [name for name, _, count in self.files for _ in range(count)]
        return ({"file": names} if len(self.files) > 1 else {}) | {"file_row": self.rows.tolist()}
