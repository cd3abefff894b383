"""What a folder or a manifest says about its files."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datamod.datasets.tables import Sheet
from datamod.epoch.splits import Parts
from datamod.sources import PackedList


class FolderClasses(NamedTuple):
    names: list[str]
    numbers: np.ndarray  # each row's place among them, or -1


@dataclass
class FileListing:
    """The images or clips of a dataset, one for each row, with what is known of them unopened."""

    root: str
    names: PackedList  # paths from `root`, with forward slashes
    notes: list[str] = field(default_factory=list)
    parts: Parts | None = None
    classes: FolderClasses | None = None
    masks: PackedList | None = None  # as `names`
    sheet: Sheet | None = None  # a manifest's cells
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # where there is no manifest
    path_column: str = "path"
    mask_column: str = "mask"
    files: list[str] = field(default_factory=list)  # that say what the rows are, such as a manifest
    corrected: bool = False  # as `DatasetReader.corrected`

    def paths(self, names: Iterable[str]) -> PackedList:
        return PackedList(os.path.join(self.root, name) for name in names)
