"""What tables and texts share: rows that come from a sheet, and that the cache can keep."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.file_labels import Labels, Several
from datamod.datasets.identity import whole_checksums
from datamod.datasets.reader import DatasetReader
from datamod.datasets.tables.io.origins import Origins, sort_into_parts
from datamod.datasets.tables.io.sheet import Sheet

if TYPE_CHECKING:
    from datamod.config.schema.tables import TabularOptions

Contents = tuple[dict[str, np.ndarray], dict[str, Any]]  # an entry's arrays and metadata


def sheet_contents(sheet: Sheet, label: Any, labels: Labels | None) -> Contents:
    """The part of an entry that `SheetReader` reads. The styles need every column read first."""
    origins = sheet.origins()
    arrays = {"rows": origins.rows}
    if origins.row_parts is not None:
        arrays["row_parts"] = origins.row_parts
    if labels:
        arrays |= {"labels": labels.values, "missing": labels.missing}
    return arrays, {
        "names": sheet.names,
        "files": origins.files,
        "corrected": sheet.corrected,
        "styles": sheet.styles(),
        "label": label,
        "classes": labels.classes if labels else None,
        "several": labels.several if labels else None,
    }


class SheetReader(DatasetReader):
    size: int
    _option: "TabularOptions"
    uses_cache = True
    label: str | None = "label"

    def _read_sheet(self) -> Sheet:
        raise NotImplementedError

    @cached_property
    def _sheet(self) -> Sheet:
        """With a cache entry, the files are read only if a column that it lacks is asked for."""
        return self._read_sheet()

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_sheet"}

    def _adopt(self, entry: Entry, files: list[Path]) -> None:
        arrays, meta = entry.arrays, entry.meta
        self._meta = meta
        self._origins = Origins(arrays["rows"], meta["files"], arrays.get("row_parts"))
        self.corrected = meta.get("corrected", False)
        self.files, self.parts = list(sort_into_parts(files, [])), self._origins.parts()
        self.size, self.column_names = len(arrays["rows"]), meta["names"]
        self.notes: list[str] = list(meta["notes"])
        if "labels" in arrays:
            values, missing = np.array(arrays["labels"]), np.array(arrays["missing"])
            several = Several(*meta["several"]) if meta.get("several") else None
            self.labels = Labels(values, meta["classes"], missing, several)
        else:
            self.label = None

    def fingerprint(self) -> Iterator[bytes]:
        return whole_checksums(self.files, self._option.cache)

    def release(self) -> None:
        vars(self).pop("_sheet", None)

    def places(self) -> dict[str, Sequence[Any]]:
        return self._origins.places()
