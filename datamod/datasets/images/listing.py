"""`FileListing`: the files of an image or audio dataset, as a folder or a manifest gives them."""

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
    numbers: np.ndarray  # each row's index into `names`, or -1


@dataclass
class FileListing:
    """A dataset's images or clips, one for each row, and what is known without opening them."""

    root: str
    names: PackedList  # paths from `root`, with forward slashes
    notes: list[str] = field(default_factory=list)
    parts: Parts | None = None
    classes: FolderClasses | None = None
    masks: PackedList | None = None  # the paths of segmentation masks, in the form of `names`
    sheet: Sheet | None = None  # a manifest's cells
    columns: dict[str, np.ndarray] = field(default_factory=dict)  # if there is no manifest
    path_column: str = "path"
    mask_column: str = "mask"
    files: list[str] = field(default_factory=list)  # the manifests and split lists that were read
    corrected: bool = False  # as `DatasetReader.corrected`

    def paths(self, names: Iterable[str]) -> PackedList:
        return PackedList(os.path.join(self.root, name) for name in names)
