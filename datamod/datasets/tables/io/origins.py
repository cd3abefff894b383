"""Which file and part each row comes from."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamod.datasets.column_names import rows_by_part, split_part
from datamod.epoch.splits import PARTS, Parts


def sort_into_parts(files: Sequence[Path], notes: list[str]) -> dict[Path, str]:
    """The files to read, each with its part: "" unless train and another part are named."""
    named = {file: _part_of(name) for file, name in zip(files, short_names(files))}
    found = set(named.values()) - {""}
    if "train" not in found or len(found) == 1:
        if found - {"train"} and len(set(named.values())) > 1:
            notes.append("No file is named train, so all are joined, and split together.")
        return dict.fromkeys(files, "")
    if others := [file.name for file in files if not named[file]]:
        notes.append(f"Left out, as they are not train, val or test: {', '.join(others[:10])}.")
    return {file: part for part in PARTS for file in files if named[file] == part}


def short_names(files: Sequence[Path]) -> list[str]:
    """From the folder that holds them all."""
    whole = [Path(os.path.abspath(file)) for file in files]
    root = os.path.commonpath([file.parent for file in whole])
    return [file.relative_to(root).as_posix() for file in whole]


def _part_of(name: str) -> str:
    return next(filter(None, (split_part(piece)[0] for piece in name.split("/"))), "")


class Origins(NamedTuple):
    rows: np.ndarray  # each row's number in its file
    files: list[Any]  # each file's name, part and number of rows; JSON values, for the cache

    def parts(self) -> Parts | None:
        _, homes, counts = zip(*self.files)
        return rows_by_part(homes, counts)

    def places(self) -> dict[str, Sequence[Any]]:
        names = [name for name, _, count in self.files for _ in range(count)]
        return ({"file": names} if len(self.files) > 1 else {}) | {"file_row": self.rows.tolist()}
