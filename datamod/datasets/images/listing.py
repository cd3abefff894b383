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

    def paths(self) -> PackedList:
        return PackedList(os.path.join(self.root, name) for name in self.names)


def some(names: Iterable[str]) -> str:
    listed = list(names)
    return ", ".join(listed[:5]) + (f" and {len(listed) - 5:,} more" if len(listed) > 5 else "")
