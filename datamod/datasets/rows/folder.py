"""Rows that are files on the disk: in folders, or listed in a manifest."""

import posixpath
from collections.abc import Iterator, Sequence

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.datasets.identity import whole_checksums
from datamod.datasets.images.listing import FileListing
from datamod.datasets.rows.base import Media
from datamod.datasets.rows.held import HeldRows
from datamod.datasets.tables.io.sheet import Sheet, class_field


class FolderRows(HeldRows):
    """A row for each file of a listing. Beside any manifest's columns it has path and folder."""

    def __init__(self, listing: FileListing, saved: State | None = None) -> None:
        self.listing = listing
        # These columns hold names, which are never read as numbers or dates.
        self.own_names = list(dict.fromkeys([*listing.columns, "path", "folder"]))
        if listing.sheet is not None:
            self.own_names = [name for name in self.own_names if not listing.sheet.get(name)]
            for name in self.own_names:
                listing.sheet.add(name, _as_arrow(self._own(name)))
        super().__init__("files", listing.root, listing.files, {}, False, saved)
        self.parts, self.notes, self.corrected = listing.parts, listing.notes, listing.corrected
        for name in (listing.path_column, listing.mask_column):
            if listing.sheet is not None and name in listing.sheet.names:
                self.drop_rows_without_path(name)

    def read_sheet(self) -> Sheet:
        if self.listing.sheet is not None:
            return self.listing.sheet
        table = pa.table({name: _as_arrow(self._own(name)) for name in self.own_names})
        if (classes := self.listing.classes) is not None:
            numbers = pa.array(classes.numbers, mask=classes.numbers < 0)
            table = table.append_column(class_field("label", classes.names), numbers)
        return Sheet.of(table, self.listing.names.__getitem__, parts=self.listing.parts)

    def _own(self, name: str) -> np.ndarray:
        if name not in ("path", "folder"):
            return self.listing.columns[name]
        paths = self.listing.names
        return np.fromiter(paths if name == "path" else map(posixpath.dirname, paths), object)

    def column(self, key: str, name: str) -> np.ndarray:
        name, classes = self.names.find(key, name), self.listing.classes
        if name == "label" and classes is not None:
            return np.array([*classes.names, None], object)[classes.numbers]
        return self._own(name) if name in self.own_names else super().column(key, name)

    def holds_numbers(self, name: str) -> bool:
        is_text = name in self.own_names and self._own(name).dtype == object
        return not is_text and super().holds_numbers(name)

    def root(self) -> str:
        return self.listing.root

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        listing = self.listing
        if root is None and (name == listing.path_column or name in {"path"} & {*self.own_names}):
            return listing.paths(listing.names)
        if root is None and name == listing.mask_column and listing.masks is not None:
            return listing.paths(listing.masks)
        return super().media(name, root)

    def where(self, row: int) -> str:
        return self.listing.names[row] if self.listing.sheet is None else super().where(row)

    def readable(self, row: int) -> dict[str, str]:
        return {"path": self.listing.names[row]}

    def places(self) -> dict[str, Sequence[Cell]]:
        return {"path": self.listing.names}

    def fingerprint(self) -> Iterator[bytes]:
        """The checksums of the manifest. The fields add those of the rows' own files."""
        return whole_checksums(self.files, False) if self.files else iter(())


def _as_arrow(values: np.ndarray) -> pa.Array:
    if values.dtype != object:
        return pa.array(values)
    # A file's name need not be valid UTF-8.
    return pa.array([str(each).encode(errors="backslashreplace") for each in values], pa.string())
