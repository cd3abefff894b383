"""The rows of one or more files as named columns, each typed when it is first asked for."""

import re
from collections import Counter
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.naming import Names, listed
from datamod.datasets.source import Context, Labels
from datamod.datasets.tables import files, records
from datamod.datasets.tables.cells import TEXT, Style, Unclear, blanked, mask
from datamod.datasets.tables.columns import (
    Kind,
    Spelling,
    has_long_numbers,
    kind_of,
    near_duplicates,
    plain,
    typed,
)
from datamod.datasets.tables.delimited import read_delimited
from datamod.datasets.tables.files import Page
from datamod.datasets.tables.names import typed_name, with_own_names
from datamod.datasets.tables.origins import Origins, short_names, sort_into_parts
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.tables import Tabular

DECLARING: dict[str, Kind] = {
    "categorical": "categorical",
    "numeric": "numeric",
    "boolean": "boolean",
    "dates": "date",
}


def read_sheet(path: Any, option: "Tabular", context: Context | None = None) -> "Sheet":
    """`path` is a file, a glob or a folder, or a list of files."""
    found = list(map(Path, path)) if isinstance(path, list) else files.table_files(path)
    if not (pages := read_pages(found, lambda file: with_own_names(_read_page(file, option)))):
        raise ConfigError(
            f"{found[0]} has no rows.\nCheck the export, or name another dataset.path."
        )
    return Sheet(pages, option, context or Context())


def read_pages(found: list[Path], read: Callable[[Path], Page]) -> list[Page]:
    """Those that have rows, part after part."""
    notes: list[str] = []
    pages = [replace(read(file), part=part) for file, part in sort_into_parts(found, notes).items()]
    if pages := [page for page in pages if len(page.rows)]:
        pages[0].notes += notes
    return pages


def _read_page(path: Path, option: "Tabular") -> Page:
    data, suffix = files.read_bytes(path)
    if data.startswith(records.BINARY_STARTS) or suffix in files.BINARY_SUFFIXES:
        return records.read_binary(data, path)
    notes: list[str] = []
    data = files.as_utf8(data, path, option.encoding, notes)
    if suffix in files.JSON_SUFFIXES or re.match(rb'\s*(\[\s*)?\{\s*"', data):
        page = records.read_json(data, path)
    else:
        page = read_delimited(data, path, suffix, option)
    page.notes[:0] = notes
    return page


class Sheet(Names):
    def __init__(self, pages: list[Page], option: "Tabular", context: Context) -> None:
        super().__init__(pages[0].names)
        if all(page.is_sparse for page in pages):
            names = (
                self.get(name) or name
                for page in pages
                if not _is_held_out(page)
                for name in page.names
            )
            super().__init__(list(dict.fromkeys(names)))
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
        if _is_held_out(page):  # it may lack the label, and its further columns are of no use
            gaps = pa.chunked_array([pa.nulls(len(page.rows))])
            self._lacking |= {
                n: page.path for n in self.names if not (n in pieces or page.is_sparse)
            }
            pieces = {name: pieces.get(name, gaps) for name in self.names}
        if page.is_sparse and (lacks := [name for name in self.names if name not in pieces]):
            pieces |= dict.fromkeys(lacks, pa.chunked_array([pa.nulls(len(page.rows))]))
            page.notes.append(f"{page.path.name} has no values for {', '.join(lacks[:10])}.")
        if pieces.keys() != self._exact or not is_whole:
            lacks = [name for name in self.names if name not in pieces]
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

    def where(self, row: int) -> str:
        place = int(np.searchsorted(self._starts, row, "right")) - 1
        page = self._pages[place]
        is_clear = Counter(each.path.name for each in self._pages)[page.path.name] == 1
        name = page.path.name if is_clear else page.path
        return f"{name}, row {page.rows[row - self._starts[place]]}"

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
        place = int(np.searchsorted(self._starts, row, "right")) - 1
        value = self._pieces[place][name][int(row - self._starts[place])].as_py()
        return "" if value is None else str(value)

    def values(self, name: str, kind: Kind | None = None) -> pa.Array:
        """Numbers, booleans, timestamps, strings or lists; null where a value is missing."""
        if (key := (name, kind or self.declared.get(name))) not in self._typed:
            self._typed[key] = self.read(*key)
        return self._typed[key]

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
        return as_numpy(self._single(key, self.find(key, name), None))

    def _single(self, key: str, name: str, kind: Kind | None) -> pa.Array:
        if kind_of(values := self.values(name, kind)) is None:
            raise ConfigError(
                f"{key}={name} holds {values.type}, not one value for each row.\n"
                "Choose another column."
            )
        return values

    def labels(self, name: str, count: int | None, known: list[Any] | None) -> Labels:
        name = self.find("dataset.label", name)
        is_named = bool(known) and all(isinstance(each, str) for each in known or ())
        values = self._single("dataset.label", name, "categorical" if is_named else None)
        if values.null_count == len(values):
            if known is None and count != 0:
                raise ConfigError(
                    f"dataset.label={name} has no value in any row.\nChoose another column."
                )
            values = pa.nulls(len(values), pa.float64())
        if kind_of(values) == "date":
            raise ConfigError(
                f"dataset.label={name} holds dates.\nChoose another column, or read them as "
                f"classes with dataset.categorical=[{typed_name(name)}]."
            )
        if kind_of(values) == "boolean" and known is None:
            words = self.values(name, "categorical")
            if (
                set(pc.utf8_lower(distinct := words.drop_null().unique()).to_pylist())
                in (
                    {"yes", "no"},
                    {"y", "n"},
                )
                and len(distinct) == 2
            ):
                values = words  # the classes keep their names
        absent = mask(values.is_null())
        if kind_of(values) == "numeric":
            column = np.array(values.fill_null(0))
            if (wild := np.abs(column) > np.finfo(np.float32).max).any():
                row = int(wild.argmax())
                raise ConfigError(
                    f"{self.where(row)}: the label {self.cell(name, row)} is infinite or too "
                    "large.\nMend the cell, or list it in dataset.missing."
                )
        elif kind_of(values) == "boolean":
            column = mask(values)
        else:
            column = as_numpy(values)
            self.notes += near_duplicates(name, values.drop_null().unique().to_pylist())
        return Labels.of(column, count, known, absent, self.origins().parts())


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


def as_numpy(values: pa.Array) -> np.ndarray:
    if values.type == TEXT:  # equal texts share one object
        encoded = values.dictionary_encode()
        words = np.array([*encoded.dictionary.to_pylist(), None], object)
        return words[np.array(encoded.indices.fill_null(-1))]
    if values.null_count and values.type == pa.bool_():
        values = values.cast(pa.float64())
    elif values.null_count and has_long_numbers(values):
        return np.array(values.to_pylist(), object)
    return np.array(values.to_numpy(zero_copy_only=False))
