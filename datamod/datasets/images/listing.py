"""What a folder or a manifest says about its images."""

import os
from collections.abc import Iterable
from dataclasses import dataclass, field

from datamod.datasets.file_labels import Labels
from datamod.datasets.tables import Sheet
from datamod.epoch.splits import Parts
from datamod.sources import PackedList


@dataclass
class Listing:
    root: str
    names: PackedList  # paths from `root`, with forward slashes
    labels: Labels | None
    notes: list[str] = field(default_factory=list)
    parts: Parts | None = None
    sheet: Sheet | None = None
    label_column: str | list[str] | None = None
    path_columns: tuple[str, str | None] | None = None  # of the sheet: the files', and the masks'
    files: list[str] = field(default_factory=list)  # that say what the rows are, such as a manifest
    corrected: bool = False  # as in a reader

    def paths(self) -> PackedList:
        return PackedList(os.path.join(self.root, name) for name in self.names)


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")
