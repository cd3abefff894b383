"""The rows of one or more files as named columns, each typed when it is first asked for."""

from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import Names, listed
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.infer.columns import Kind, Spelling, as_numpy, kind_of, plain, typed
from datamod.datasets.tables.infer.numbers import TEXT, Style, Unclear, blanked, mask
from datamod.datasets.tables.io.files import Page
from datamod.datasets.tables.io.names import typed_name
from datamod.datasets.tables.io.origins import Origins, short_names
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.tables import TabularOptions

DECLARING: dict[str, Kind] = {
    "categorical": "categorical",
    "numeric": "numeric",
    "boolean": "boolean",
    "dates": "date",
}


class Sheet(Names):
    def __init__(self, pages: list[Page], option: "TabularOptions", context: ReadContext) -> None:
        super().__init__(_column_names(pages))
        self._pages = pages
        self._lacking: dict[str, Path] = {}  # columns that a held-out part is without
        self._pieces = [self._aligned(page) for page in pages]
        self._starts = np.cumsum([0, *(len(page.rows) for page in pages)])
        self._typed: dict[tuple[str, Kind | None], pa.Array] = {}
        self.notes = abridged([note for page in pages for note in page.notes])
        self._spelling = Spelling(
            None if option.missing is None else [str(word) for word in listed(option.missing)],
            {"point": ".", "comma": ",", None: None}[option.decimal],
            frozenset().union(*(page.decimals for page in pages)),
            option.date_format,
        )
        trained = (context.fitted or {}).get("styles", {})
        self._styles = {self.get(name) or name: Style(**each) for name, each in trained.items()}
        self.declared: dict[str, Kind] = {}
        for key, kind in DECLARING.items():
            for name in self.find_all(f"dataset.{key}", getattr(option, key, None), context):
                if self.declared.setdefault(name, kind) != kind:
                    raise ConfigError(
                        f"The column {name} is declared both {self.declared[name]} and {kind}.\n"
                        f"Remove it from dataset.{key}."
                    )

    def __len__(self) -> int:
        return int(self._starts[-1])

    def _aligned(self, page: Page) -> dict[str, pa.ChunkedArray]:
        pieces = {self.get(name) or name: piece for name, piece in zip(page.names, page.columns)}
        is_whole = len(pieces) == len(page.names)
        gaps = pa.chunked_array([pa.nulls(len(page.rows))])
        lacks = [name for name in self.names if name not in pieces]
        if page.is_sparse and lacks:
            page.notes.append(f"{page.path.name} has no values for {', '.join(lacks[:10])}.")
            pieces, lacks = pieces | dict.fromkeys(lacks, gaps), []
        if _is_held_out(page):  # it may lack the label, and its further columns are of no use
            self._lacking |= dict.fromkeys(lacks, page.path)
            pieces, lacks = {name: pieces.get(name, gaps) for name in self.names}, []
        if pieces.keys() != self._exact or not is_whole:
            adds = [name for name in page.names if name not in self._exact and not self.get(name)]
            raise ConfigError(
                f"{page.path} has other columns than {self._pages[0].path}: it lacks {lacks[:10]} "
                f"and adds {adds[:10]}.\nGive all files the same columns, or narrow dataset.path."
            )
        return pieces

    def require_in_all_parts(self, name: str) -> None:
        if name in self._lacking:
            raise ConfigError(
                f"{self._lacking[name]} lacks the column {name}.\nAdd it; of the columns that are "
                "used, a val or test file may lack only the label."
            )

    def origins(self) -> Origins:
        names = short_names([page.path for page in self._pages])
        counted = [[name, page.part, len(page.rows)] for name, page in zip(names, self._pages)]
        return Origins(np.concatenate([page.rows for page in self._pages]), counted)

    def styles(self) -> dict[str, Any]:
        """How the columns that have been read are written, for a checkpoint."""
        return {name: asdict(style) for name, style in self._styles.items() if style != Style()}

    def _locate(self, row: int) -> tuple[int, int]:
        """The page that has the row, and the row's place in it."""
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, int(row - self._starts[number])

    def where(self, row: int) -> str:
        number, place = self._locate(row)
        page = self._pages[number]
        is_clear = sum(each.path.name == page.path.name for each in self._pages) == 1
        return f"{page.path.name if is_clear else page.path}, row {page.rows[place]}"

    def _raw(self, name: str) -> pa.Array:
        pieces = [plain(page[name]) for page in self._pieces]
        try:
            tables = [pa.table({name: piece}) for piece in pieces]
            whole = pa.concat_tables(tables, promote_options="permissive").column(0)
        except pa.ArrowException:  # the files disagree on the type
            chunks = [chunk for piece in pieces for chunk in _as_text(piece, name).chunks]
            whole = pa.chunked_array(chunks, TEXT)
        return whole.combine_chunks()

    def text(self, name: str) -> pa.Array:
        """Strings as they are written; null where the cell is empty."""
        texts = _as_text(self._raw(name), name)
        return blanked(texts, mask(pc.equal(texts, "")))

    def cell(self, name: str, row: int) -> str:
        number, place = self._locate(row)
        value = self._pieces[number][name][place].as_py()
        return "" if value is None else str(value)

    def values(self, name: str, kind: Kind | None = None) -> pa.Array:
        """Numbers, booleans, timestamps, strings or lists; null where a value is missing."""
        kind = kind or self.declared.get(name)
        if (name, kind) not in self._typed:
            self._typed[name, kind] = self.read(name, kind)
        return self._typed[name, kind]

    def read(self, name: str, kind: Kind | None) -> pa.Array:
        """As `values`, without keeping the result."""
        try:
            return typed(
                self._raw(name), kind, self._spelling, self._styles.setdefault(name, Style())
            )
        except Unclear as error:
            way_out = error.way_out or (
                "Mend the cell, list it in dataset.missing if it stands for no value, or read the "
                f"column as categories with dataset.categorical=[{typed_name(name)}]."
            )
            raise ConfigError(
                f"{self.where(error.place)}: {self.cell(name, error.place)[:60]!r} in the column "
                f"{name} {error.fault}.\n{way_out}"
            ) from None

    def column(self, key: str, name: Any) -> np.ndarray:
        """Numbers, text or datetime64. Gaps are NaN, NaT, or None in an array of objects."""
        return as_numpy(self.single(key, self.find(key, name)))

    def single(self, key: str, name: str, kind: Kind | None = None) -> pa.Array:
        """As `values`, for a setting that has no use for lists."""
        if kind_of(values := self.values(name, kind)) is None:
            raise ConfigError(
                f"{key}={name} holds {values.type}, not one value for each row.\n"
                "Choose another column."
            )
        return values


def _column_names(pages: list[Page]) -> list[str]:
    """Those of the first file; in JSON, also the keys that only later training files have."""
    if not all(page.is_sparse for page in pages):
        return pages[0].names
    first = Names(pages[0].names)
    names = (name for page in pages if not _is_held_out(page) for name in page.names)
    return list(dict.fromkeys(first.get(name) or name for name in names))


def _is_held_out(page: Page) -> bool:
    return page.part in ("val", "test")


def abridged(notes: list[str], limit: int = 20) -> list[str]:
    more = len(notes) - limit
    return [*notes[:limit], f"{more:,} more such notes are not shown."] if more > 0 else notes


def _as_text(column: Any, name: str) -> Any:
    try:
        return column.cast(TEXT)
    except pa.ArrowException:
        raise ConfigError(
            f"The column {name} holds {column.type}, which is not text.\nChoose another column."
        ) from None
