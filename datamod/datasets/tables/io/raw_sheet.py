"""Joins a table's files (one `Page` each) into named columns whose text is not yet parsed."""

from collections.abc import Callable
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import Cell
from datamod.datasets.column_names import Names
from datamod.datasets.tables.infer.arrow_types import BYTES, plain
from datamod.datasets.tables.infer.numbers import (
    TEXT,
    blanked,
    mask,
)
from datamod.datasets.tables.io.origins import Origins, short_names
from datamod.datasets.tables.io.page import Page
from datamod.errors import ConfigError

_MOST_NOTES = 20


class RawSheet(Names):
    """The columns of several files, end to end. `Sheet` adds the reading of text as values."""

    def __init__(self, pages: list[Page]) -> None:
        super().__init__(_column_names(pages))
        self._pages = pages
        self._where: Callable[[int], str] | None = None  # names a row in messages, if it is set
        self._row_parts: np.ndarray | None = None  # each row's split, if a column gives it
        self._lacking: dict[str, Path] = {}  # columns that a val or test file lacks, and that file
        self._pieces = [self._aligned(page) for page in pages]
        self._starts = np.cumsum([0, *(len(page.rows) for page in pages)])
        self.partition_names = pages[0].partition_names
        self.notes = abridged([note for page in pages for note in page.notes])
        self.corrected = any(page.corrected for page in pages)
        self.class_names: dict[str, list[Cell]] = {}  # of the columns that hold class numbers
        for number in range(len(pages)):
            self._take_class_names(number)

    def __len__(self) -> int:
        return int(self._starts[-1])

    def add(self, name: str, values: pa.Array) -> None:
        """Appends a column."""
        super().__init__([*self.names, name])
        for pieces, start, stop in zip(self._pieces, self._starts, self._starts[1:]):
            pieces[name] = pa.chunked_array([values[int(start) : int(stop)]])

    def raw(self, name: str) -> pa.Array:
        """The column as the files have it, with no text read as a number, a date or a null."""
        pieces = [plain(page[name]) for page in self._pieces]
        try:
            tables = [pa.table({name: piece}) for piece in pieces]
            whole = pa.concat_tables(tables, promote_options="permissive").column(0)
        except pa.ArrowException:  # the files disagree on the type
            chunks = [chunk for piece in pieces for chunk in _as_text(piece, name).chunks]
            whole = pa.chunked_array(chunks, TEXT)
        return whole.combine_chunks()

    def text(self, name: str) -> pa.Array:
        """A column as strings, as they are written; null where the cell is empty."""
        raw = self.raw(name)
        if raw.type == BYTES:
            raise ConfigError(f"{self.why_unusable(name)}\nMend it, or choose another column.")
        texts = _as_text(raw, name)
        return blanked(texts, mask(pc.equal(texts, "")))

    def cell(self, name: str, row: int) -> str:
        """One cell as text, for messages."""
        number, place = self._locate(row)
        cell = self._pieces[number][name][place : place + 1]
        if pa.types.is_time(cell.type):  # Python's times have no nanoseconds
            cell = plain(cell)
        value = cell[0].as_py()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return "" if value is None else str(value)

    def where(self, row: int) -> str:
        """A row's name in messages: its file, and its number there."""
        if self._where is not None:
            return self._where(row)
        number, place = self._locate(row)
        page = self._pages[number]
        is_clear = sum(each.path.name == page.path.name for each in self._pages) == 1
        return f"{page.path.name if is_clear else page.path}, row {page.rows[place]}"

    def holds_lists(self, name: str) -> bool:
        return any(pa.types.is_nested(page[name].type) for page in self._pieces)

    def tag_names(self, name: str) -> list[Cell] | None:
        """The names that the files give the class numbers in a column of lists."""
        named = [page for page in self._pages if name in page.tag_names]
        for page in named[1:]:
            if page.tag_names[name] != named[0].tag_names[name]:
                raise ConfigError(
                    f"{page.path} numbers the classes of {name} otherwise than {named[0].path}.\n"
                    "Write all with the same class names."
                )
        return named[0].tag_names[name] if named else None

    def why_unusable(self, name: str) -> str:
        """A sentence that says why a column of lists or bytes has no `ColumnKind`."""
        raw = self.raw(name)
        if raw.type != BYTES:
            return f"The column {name} holds {raw.type}, not one value for each row."
        row = next(row for row, cell in enumerate(raw) if not _is_utf8(cell.as_py() or b""))
        return f"{self.where(row)}: the column {name} holds bytes that are not UTF-8 text."

    def require_in_all_parts(self, name: str) -> None:
        if name in self._lacking:
            raise ConfigError(
                f"{self._lacking[name]} lacks the column {name}.\nAdd it; of the columns that are "
                "used, a val or test file may lack only the label."
            )

    def origins(self) -> Origins:
        names = short_names([page.path for page in self._pages])
        counted = [[name, page.part, len(page.rows)] for name, page in zip(names, self._pages)]
        rows = np.concatenate([page.rows for page in self._pages])
        return Origins(rows, counted, self._row_parts)

    def _locate(self, row: int) -> tuple[int, int]:
        """The page that has the row, and the row's place in it."""
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, int(row - self._starts[number])

    def _aligned(self, page: Page) -> dict[str, pa.ChunkedArray]:
        """A page's columns by the sheet's names. Refuses a page with other columns."""
        pieces = {self.get(name) or name: piece for name, piece in zip(page.names, page.columns)}
        is_whole = len(pieces) == len(page.names)
        gaps = pa.chunked_array([pa.nulls(len(page.rows))])
        lacks = [name for name in self.names if name not in pieces]
        if page.is_sparse and lacks:
            page.notes.append(f"{page.path.name} has no values for {', '.join(lacks[:10])}.")
            pieces, lacks = pieces | dict.fromkeys(lacks, gaps), []
        if _is_held_out(page):  # a val or test file may lack the label; extra columns are dropped
            self._lacking |= dict.fromkeys(lacks, page.path)
            pieces, lacks = {name: pieces.get(name, gaps) for name in self.names}, []
        if pieces.keys() != self._exact or not is_whole:
            adds = [name for name in page.names if name not in self._exact and not self.get(name)]
            raise ConfigError(
                f"{page.path} has other columns than {self._pages[0].path}: it lacks {lacks[:10]} "
                f"and adds {adds[:10]}.\nGive all files the same columns, or narrow dataset.path."
            )
        return pieces

    def _take_class_names(self, number: int) -> None:
        """Adds a page's class names, and renumbers its cells if it orders them otherwise."""
        for written, own in self._pages[number].class_names.items():
            if (name := self.get(written)) is None:
                continue
            names = list(dict.fromkeys([*self.class_names.get(name, ()), *own]))
            self.class_names[name], pieces = names, self._pieces[number]
            if names[: len(own)] != own:
                places = {each: place for place, each in enumerate(names)}
                codes = pc.index_in(pieces[name].cast(pa.int64()), pa.array(range(len(own))))
                pieces[name] = pa.chunked_array([[places[each] for each in own]]).take(codes)
                self.corrected = True


def abridged(notes: list[str]) -> list[str]:
    """The first notes, and a count of the rest."""
    more = len(notes) - _MOST_NOTES
    return [*notes[:_MOST_NOTES], f"{more:,} more such notes are not shown."] if more > 0 else notes


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="replace").encode() == raw


def _column_names(pages: list[Page]) -> list[str]:
    """The first file's columns; in JSON, also the keys that only later training files have."""
    if not all(page.is_sparse for page in pages):
        return pages[0].names
    first = Names(pages[0].names)
    names = (name for page in pages if not _is_held_out(page) for name in page.names)
    return list(dict.fromkeys(first.get(name) or name for name in names))


def _is_held_out(page: Page) -> bool:
    return page.part in ("val", "test")


def _as_text(column: pa.Array | pa.ChunkedArray, name: str) -> pa.Array | pa.ChunkedArray:
    try:
        return column.cast(TEXT)
    except pa.ArrowException:
        raise ConfigError(
            f"The column {name} holds {column.type}, which is not text.\nChoose another column."
        ) from None
