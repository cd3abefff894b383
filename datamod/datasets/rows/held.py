"""`HeldRows`, the base of all rows whose cells fit in memory as one table (a `Sheet`)."""

import os
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import Cell, State
from datamod.datasets.cache import Draft, Entry, arrays_of, cached
from datamod.datasets.column_names import Names
from datamod.datasets.rows.base import Block, Encoder, Media, NamedBytes, Parser, Rows, Unusable
from datamod.datasets.samples import SampleColumn
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables.infer.arrow_types import BYTES
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.io.origins import Origins
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError
from datamod.sources import PackedList

Contents = tuple[dict[str, np.ndarray], dict[str, Any]]  # an entry's arrays and metadata
_BYTES = ".bytes"  # a table has the Hub's cells of files as the columns NAME.bytes and NAME.path


class HeldRows(Rows):
    """Rows in one sheet. With a cache, the sheet is read only for results that are not cached.

    A subclass defines `read_sheet`, and may set `size`, `parts` and `files` after this constructor.

    Args:
        kind, source: what the cache's listing calls these rows.
        files, settings: all that decides the sheet, for the cache's keys.
        caches: dataset.cache.
        saved: what `fit` gave a checkpoint.
    """

    is_held = True
    notes: list[str]

    def __init__(
        self,
        kind: str,
        source: str | os.PathLike[str],
        files: Sequence[str | Path],
        settings: Mapping[str, object],
        caches: bool,
        saved: State | None = None,
    ) -> None:
        self.files, self._stamped, self.source, self._caches = files, files, source, caches
        self._styles: State = dict((saved or {}).get("styles", {}))
        self._parsed: dict[str, Entry] = {}
        settings = {**settings, "styles": self._styles}
        index = arrays_of(caches, kind, source, files, settings, self._index)
        # Later cache keys include this entry, so they never mix two versions of the files.
        self._key = {"rows": index.folder and index.folder.name}
        meta = index.meta
        self.origins = Origins(index.arrays["rows"], meta["files"], index.arrays.get("row_parts"))
        self.size, self.parts = len(self.origins.rows), self.origins.parts()
        self.names, self.notes = _SheetNames(meta["names"]), list(meta["notes"])
        self.corrected = meta["corrected"]
        self.part_column: str | None = meta["part_column"]
        self.partition_names: list[str] = meta["partition_names"]

    @abstractmethod
    def read_sheet(self) -> Sheet: ...

    def root(self) -> str:
        """The folder where relative paths in the cells start."""
        folders = sorted({os.path.dirname(os.path.abspath(file)) for file in self.files})
        if len(folders) > 1:
            raise ConfigError(
                f"dataset.path={self.source} has files in several folders, such as {folders[0]} "
                f"and {folders[1]}.\nSet dataset.root to the folder that their paths start from."
            )
        return folders[0] if folders else os.getcwd()

    @cached_property
    def sheet(self) -> Sheet:
        sheet = self.read_sheet()
        sheet.use_styles(self._styles)
        return sheet

    def release(self) -> None:
        vars(self).pop("sheet", None)

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "sheet"}

    def _index(self) -> Contents:
        sheet, origins = self.sheet, self.sheet.origins()
        arrays = {"rows": origins.rows}
        if origins.row_parts is not None:
            arrays["row_parts"] = origins.row_parts
        return arrays, {
            "names": sheet.names,
            "files": origins.files,
            "notes": list(sheet.notes),
            "corrected": sheet.corrected,
            "part_column": sheet.part_column,
            "partition_names": sheet.partition_names,
        }

    def from_sheet(
        self, settings: object, read: Callable[[Sheet], Entry], columns: Sequence[str] = ()
    ) -> Entry:
        """The result of `read(sheet)`, cached under `settings`.

        The cache also keeps the notes that `read` added, and the number and date formats (styles)
        of the `columns`.
        """

        def contents() -> Contents:
            wanted = set(columns)
            sheet = self.sheet
            noted = len(sheet.notes)
            entry = read(sheet)
            styles = {name: each for name, each in sheet.styles().items() if name in wanted}
            return entry.arrays, entry.meta | {"sheet": [sheet.notes[noted:], styles]}

        key = self._key | {"settings": settings}
        entry = arrays_of(self._caches, "columns", self.source, self._stamped, key, contents)
        notes, styles = entry.meta["sheet"]
        self.notes += [note for note in notes if note not in self.notes]
        self._styles |= styles
        return entry

    def parsed(self, parser: Parser) -> list[Block]:
        settings = [type(parser).__name__, parser.columns, parser.identity]
        if (key := repr(settings)) not in self._parsed:
            self._parsed[key] = self.from_sheet(settings, parser.parse, parser.columns)
        return [Block(0, self.size, self._parsed[key])]

    def encoded(self, parser: Encoder, state: State) -> Mapping[str, SampleColumn]:
        return parser.encode(self.parsed(parser)[0].parsed, state)

    def remember(
        self, kind: str, settings: dict[str, Any], build: Callable[[Draft], dict[str, Any]]
    ) -> Entry:
        if self._caches:
            return cached(kind, self.source, self._stamped, settings | self._key, build)
        draft = _InMemory()
        meta = build(draft)
        return Entry(draft.joined(), meta)

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        from datamod.datasets.images.manifest import paths_in  # imports Pillow

        self.sheet.require_in_all_parts(name)
        cells, named = self.sheet.raw(name), name.removesuffix(_BYTES) + ".path"
        is_hub = name.endswith(_BYTES) and named in self.names.names
        if cells.type == BYTES and not (is_hub and cells.null_count):
            return _Contents(cells, name)
        root = self.root() if root is None else os.path.abspath(stored_path(root))
        if is_hub:
            if cells.null_count < len(cells):
                return _Contents(cells.cast(BYTES), name, self.sheet.text(named), root)
            name = named
        self.drop_rows_without_path(name)
        return PackedList([os.path.join(root, each) for each in paths_in(self.sheet, name, root)])

    def drop_rows_without_path(self, name: str) -> None:
        paths = pc.utf8_trim_whitespace(self.sheet.text(name).fill_null(""))
        reason = f"have no path in the column {name}"
        rows = np.flatnonzero(pc.equal(paths, ""))
        if len(rows) and all(each.reason != reason for each in self.unusable):
            fault = (
                f"{self.where(int(rows[0]))} has no path in the column {name}.\nFill it in, or "
                f"leave out such rows with 'dataset.where={{{name}:{{not:null}}}}'."
            )
            self.unusable = [*self.unusable, Unusable(rows, reason, fault)]

    def holds_numbers(self, name: str) -> bool:
        def look(sheet: Sheet) -> Entry:
            try:
                values = sheet.values(name)
            except ConfigError:  # words among the numbers
                return Entry({}, {"holds": False})
            return Entry({}, {"holds": kind_of(values) in ("numeric", "boolean")})

        return bool(self.from_sheet(["numbers", name], look).meta["holds"])

    def column(self, key: str, name: str) -> np.ndarray:
        name = self.names.find(key, name)

        def read(sheet: Sheet) -> Entry:
            values = sheet.column(key, name)
            if values.dtype != object or not self._caches:
                return Entry({"values": values}, {})
            places: dict[Cell, int] = {}
            codes = np.array([places.setdefault(each, len(places)) for each in values.tolist()])
            return Entry({"values": codes}, {"words": list(places)})

        entry = self.from_sheet(["column", name], read)
        values = np.array(entry.arrays["values"])
        return np.array(entry.meta["words"], object)[values] if "words" in entry.meta else values

    def where(self, row: int) -> str:
        return self.sheet.where(row)

    def fit(self) -> State:
        return {"styles": self._styles}

    def readable(self, row: int) -> dict[str, str]:
        return {name: self.sheet.cell(name, row) for name in self.names.names}


class _SheetNames(Names):
    """Also finds NAME.bytes under NAME, which is how a table holds Hugging Face's files."""

    def get(self, name: object) -> str | None:
        return super().get(name) or super().get(f"{name}{_BYTES}")


class _Contents(Sequence[Media]):
    """The files whose bytes are in a column's cells. An empty cell falls back on `paths`."""

    def __init__(
        self, cells: pa.Array, column: str, paths: pa.Array | None = None, root: str = ""
    ) -> None:
        self._cells, self._column, self._paths, self._root = cells, column, paths, root

    def __len__(self) -> int:
        return len(self._cells)

    def __getitem__(self, row: int) -> Media:  # type: ignore[override]
        name = f"The {self._column} of row {row}"
        if content := self._cells[row].as_py():
            return NamedBytes(content, name)
        if self._paths is not None and (path := self._paths[row].as_py()):
            return os.path.join(self._root, path)
        raise ConfigError(f"{name} is empty.\nFill it in, or remove the row.")


class _InMemory(Draft):
    """A cache draft that stays in memory, for rows that have no cache."""

    def __init__(self) -> None:
        self._pieces: dict[str, list[np.ndarray]] = {}

    def save(self, name: str, array: np.ndarray) -> None:
        self._pieces[name] = [array]

    def append(self, name: str, rows: np.ndarray) -> None:
        self._pieces.setdefault(name, []).append(rows)

    def joined(self) -> dict[str, np.ndarray]:
        return {
            name: pieces[0] if len(pieces) == 1 else np.concatenate(pieces)
            for name, pieces in self._pieces.items()
        }
