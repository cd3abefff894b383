"""The rows of one or more files as named columns, each typed when it is first asked for."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.column_names import Names, is_part_column, listed, names_parts, parts_of_rows
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.infer.arrow_types import BYTES, plain
from datamod.datasets.tables.infer.columns import (
    ColumnKind,
    Spelling,
    as_numpy,
    kind_of,
    near_duplicates,
    typed,
)
from datamod.datasets.tables.infer.dates import STAMP, first_in_a_wrong_century
from datamod.datasets.tables.infer.numbers import (
    MISSING,
    TEXT,
    Style,
    Unclear,
    among,
    blanked,
    mask,
    trimmed,
)
from datamod.datasets.tables.io.origins import Origins, short_names
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.page import Page
from datamod.datasets.tables.io.stray_words import Stray, StrayWords, stray_words_error
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError

DECLARING: dict[str, ColumnKind] = {
    "categorical": "categorical",
    "numeric": "numeric",
    "boolean": "boolean",
    "dates": "date",
}
_CLASS_NAMES = b"class_names"  # in an Arrow field's metadata


def class_field(name: str, names: Sequence[Any], kind: pa.DataType | None = None) -> pa.Field:
    """The Arrow field of a column of class numbers, or of lists of them, with their names."""
    return pa.field(name, kind or pa.int64(), metadata={_CLASS_NAMES: json.dumps(list(names))})


def spelling_of(option: TabularOptions, decimals: frozenset[str] = frozenset()) -> Spelling:
    """`decimals` are the marks that the files give reason to expect."""
    missing = None
    if option.missing is not None:
        missing = trimmed(pa.array(list(map(str, listed(option.missing))), TEXT)).to_pylist()
    decimal = {"point": ".", "comma": ",", None: None}[option.decimal]
    return Spelling(missing, decimal, decimals, option.date_format)


class Sheet(Names):
    """Named columns of cells. `of` makes one from Arrow, and `read_sheet` from files."""

    @classmethod
    def of(
        cls,
        table: pa.Table,
        where: Callable[[int], str] = "Row {}".format,
        option: TabularOptions | None = None,
        context: ReadContext | None = None,
        parts: Parts | None = None,
    ) -> Self:
        """The table's columns as they are. `where` names a row, and `option` spells the cells."""
        page = Page(Path("rows"), table.column_names, table.columns, np.arange(len(table)))
        sheet = cls([page], option or TabularOptions(), context or ReadContext(), False)
        sheet._where = where
        for field in table.schema:
            if field.metadata and _CLASS_NAMES in field.metadata:
                names = page.tag_names if pa.types.is_nested(field.type) else sheet.class_names
                names[field.name] = json.loads(field.metadata[_CLASS_NAMES])
        if parts is not None:
            sheet._row_parts = np.zeros(len(table), np.int8)
            for part, rows in parts.items():
                sheet._row_parts[rows] = PARTS.index(part)
        return sheet

    def __init__(
        self,
        pages: list[Page],
        option: TabularOptions,
        context: ReadContext,
        finds_parts: bool = True,
    ) -> None:
        super().__init__(_column_names(pages))
        self._pages = pages
        self._where: Callable[[int], str] | None = None
        self._dropped = listed(getattr(option, "drop", None))
        self.class_names: dict[str, list[Any]] = {}  # of the columns that hold class numbers
        self.partition_names = pages[0].partition_names
        self._lacking: dict[str, Path] = {}  # columns that a held-out part is without
        self._pieces = [self._aligned(page) for page in pages]
        self._starts = np.cumsum([0, *(len(page.rows) for page in pages)])
        self._typed: dict[tuple[str, ColumnKind | None], pa.Array] = {}
        self.notes = abridged([note for page in pages for note in page.notes])
        self._spelling = spelling_of(option, frozenset().union(*(page.decimals for page in pages)))
        self._is_fitted = context.fitted is not None
        self._styles: dict[str, Style] = {}
        self.use_styles((context.fitted or {}).get("styles", {}))
        self.declared: dict[str, ColumnKind] = {}
        for key, kind in DECLARING.items():
            for name in self.find_all(f"dataset.{key}", getattr(option, key, None), context):
                if self.declared.setdefault(name, kind) != kind:
                    raise ConfigError(
                        f"The column {name} is declared both {self.declared[name]} and {kind}.\n"
                        f"Remove it from dataset.{key}."
                    )
        self.corrected = any(page.corrected for page in pages)
        for number in range(len(pages)):
            self._take_class_names(number)
        self.part_column: str | None = None
        self._row_parts: np.ndarray | None = None
        if finds_parts and not context.predicts:
            self._find_parts([*listed(option.label), *context.reserved])

    def add(self, name: str, values: pa.Array) -> None:
        """Give it a further column."""
        super().__init__([*self.names, name])
        for pieces, start, stop in zip(self._pieces, self._starts, self._starts[1:]):
            pieces[name] = pa.chunked_array([values[int(start) : int(stop)]])

    def use_styles(self, styles: Mapping[str, Any]) -> None:
        """Read these columns as `styles()` has found them written elsewhere."""
        self._styles |= {self.get(name) or name: Style(**each) for name, each in styles.items()}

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

    def _take_class_names(self, number: int) -> None:
        """A file that numbers its classes otherwise than those before it is renumbered."""
        for written, own in self._pages[number].class_names.items():
            if (name := self.get(written)) is None:
                continue
            names = self.class_names[name] = list(
                dict.fromkeys([*self.class_names.get(name, ()), *own])
            )
            if names[: len(own)] != own:
                places = {each: place for place, each in enumerate(names)}
                codes = pc.index_in(
                    self._pieces[number][name].cast(pa.int64()), pa.array(range(len(own)))
                )
                self._pieces[number][name] = pa.chunked_array(
                    [[places[each] for each in own]]
                ).take(codes)
                self.corrected = True

    def tag_names(self, name: str) -> list[Any] | None:
        """The names that the files give the class numbers in a column of lists."""
        named = [page for page in self._pages if name in page.tag_names]
        for page in named[1:]:
            if page.tag_names[name] != named[0].tag_names[name]:
                raise ConfigError(
                    f"{page.path} numbers the classes of {name} otherwise than {named[0].path}.\n"
                    "Write all with the same class names."
                )
        return named[0].tag_names[name] if named else None

    def _find_parts(self, used: Sequence[Any]) -> None:
        """Take the rows' parts from a column such as split, unless it is dropped or `used`."""
        taken = set(map(self.get, [*used, *self._dropped]))
        found = [
            name for name in self.names if is_part_column(name) and names_parts(self._words(name))
        ]
        if not found or taken.intersection(found):
            return
        if len(found) > 1:
            raise ConfigError(
                f"The columns {' and '.join(found)} each divide the rows into parts.\n"
                f"Choose one, as with split=given split.by={found[0]}."
            )
        self.part_column = found[0]
        self._read_parts(found[0])

    def _words(self, name: str) -> list[str]:
        raw = self.raw(name)
        return raw.drop_null().unique().to_pylist() if raw.type == TEXT else []

    def _read_parts(self, name: str) -> None:
        encoded = self.raw(name).fill_null("").dictionary_encode()
        words, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
        of_files = self.origins().parts()
        self._row_parts = parts_of_rows(name, words, codes, of_files, self.where)
        if of_files is None or self._row_parts[of_files["train"]].any():
            self.corrected = True
            self.notes.append(f"The column {name} says which rows are train, val and test.")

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

    def styles(self) -> dict[str, Any]:
        """How the columns that have been read are written, for a checkpoint."""
        return {name: asdict(style) for name, style in self._styles.items() if style != Style()}

    def _locate(self, row: int) -> tuple[int, int]:
        """The page that has the row, and the row's place in it."""
        number = int(np.searchsorted(self._starts, row, "right")) - 1
        return number, int(row - self._starts[number])

    def where(self, row: int) -> str:
        if self._where is not None:
            return self._where(row)
        number, place = self._locate(row)
        page = self._pages[number]
        is_clear = sum(each.path.name == page.path.name for each in self._pages) == 1
        return f"{page.path.name if is_clear else page.path}, row {page.rows[place]}"

    def raw(self, name: str) -> pa.Array:
        """The column as the files have it, with no text read as a number, a date or a gap."""
        pieces = [plain(page[name]) for page in self._pieces]
        try:
            tables = [pa.table({name: piece}) for piece in pieces]
            whole = pa.concat_tables(tables, promote_options="permissive").column(0)
        except pa.ArrowException:  # the files disagree on the type
            chunks = [chunk for piece in pieces for chunk in _as_text(piece, name).chunks]
            whole = pa.chunked_array(chunks, TEXT)
        return whole.combine_chunks()

    def holds_lists(self, name: str) -> bool:
        return any(pa.types.is_nested(page[name].type) for page in self._pieces)

    def text(self, name: str) -> pa.Array:
        """Strings as they are written; null where the cell is empty."""
        raw = self.raw(name)
        if raw.type == BYTES:
            raise ConfigError(f"{self.why_unusable(name)}\nMend it, or choose another column.")
        texts = _as_text(raw, name)
        return blanked(texts, mask(pc.equal(texts, "")))

    def cell(self, name: str, row: int) -> str:
        number, place = self._locate(row)
        cell = self._pieces[number][name][place : place + 1]
        if pa.types.is_time(cell.type):  # Python's times have no nanoseconds
            cell = plain(cell)
        value = cell[0].as_py()
        if isinstance(value, bytes):
            return value.decode(errors="backslashreplace")
        return "" if value is None else str(value)

    def values(self, name: str, kind: ColumnKind | None = None) -> pa.Array:
        """Numbers, booleans, timestamps, strings or lists; null where a value is missing."""
        kind = kind or self.declared.get(name)
        if (name, kind) not in self._typed:
            self._typed[name, kind] = self.read(name, kind)
        return self._typed[name, kind]

    def read(self, name: str, kind: ColumnKind | None) -> pa.Array:
        """As `values`, without keeping the result."""
        raw = self.raw(name)
        try:
            values = typed(raw, kind, self._spelling, self._styles.setdefault(name, Style()))
        except Unclear as error:
            raise self._unclear(name, kind, error) from None
        if values.type == STAMP and raw.type != STAMP:
            self._check_century(name, values, raw.cast(TEXT))
        return values

    def _unclear(self, name: str, kind: ColumnKind | None, error: Unclear) -> ConfigError:
        cell = self.cell(name, error.place)[:60]
        fault = f"{self.where(error.place)}: {cell!r} in the column {name} {error.fault}."
        if error.words:
            stray = Stray(name, fault, error.words, kind is not None, error.place == 0)
            return self.stray_words([stray])
        way_out = "Mend the cell, or list it in dataset.missing if it stands for no value."
        if kind is None:
            override = self.as_written_override(name)
            way_out += f" To read the column as categories, add: {override}"
        return ConfigError(f"{fault}\n{error.way_out or way_out}")

    def stray_words(self, strays: Sequence[Stray]) -> StrayWords:
        missing = self._spelling.missing
        if missing is None:  # a list replaces the usual words, so it must repeat those in use
            missing = sorted(self._usual_gaps - {""})
        return stray_words_error(strays, missing, self._categorical())

    @cached_property
    def _usual_gaps(self) -> set[str]:
        found: set[str] = set()
        for piece in (plain(piece) for page in self._pieces for piece in page.values()):
            if piece.type == TEXT:
                words = trimmed(piece.unique())
                found.update(words.filter(among(words, MISSING)).to_pylist())
        return found

    def _categorical(self) -> list[str]:
        return [name for name, kind in self.declared.items() if kind == "categorical"]

    def _check_century(self, name: str, values: pa.Array, texts: pa.Array) -> None:
        if (row := first_in_a_wrong_century(values, texts)) is None:
            return
        year = values[row].as_py().year
        cell = f"{self.where(row)}: {self.cell(name, row)!r} in the column {name}"
        if not self._is_fitted and "%y" not in (self._spelling.date_format or ""):
            raise ConfigError(
                f"{cell} may be in {year - 100} or in {year}.\nWrite years with four digits, or "
                "set a dataset.date_format with %y, which reads 00 to 68 as 2000 to 2068."
            )
        if (
            note := f"{cell} is read as the year {year}, which is in the future."
        ) not in self.notes:
            self.notes.append(note)

    def is_as_written(self, name: str) -> bool:
        """Whether the settings or a checkpoint say that each of its texts is a category."""
        return self._is_fitted or self.declared.get(name) == "categorical"

    def drop_override(self, names: Sequence[str]) -> str:
        return list_override("dataset.drop", [*self._dropped, *names])

    def as_written_override(self, name: str) -> str:
        return list_override("dataset.categorical", [*self._categorical(), name])

    def require_one_spelling(self, name: str, words: list[str]) -> None:
        """For labels and series, where a second spelling would make two of one."""
        longer = [word for word in words if len(word) > 1]  # the letters a and A are two classes
        if not self.is_as_written(name) and (twins := near_duplicates(longer)):
            raise ConfigError(
                f"The column {name} has both {twins[0]!r} and {twins[1]!r}.\nIf they are one, "
                f"spell them alike. If they are two, add: {self.as_written_override(name)}"
            )

    def why_unusable(self, name: str) -> str:
        """A sentence on a column that is of none of the four kinds."""
        raw = self.raw(name)
        if raw.type != BYTES:
            return f"The column {name} holds {raw.type}, not one value for each row."
        row = next(row for row, cell in enumerate(raw) if not _is_utf8(cell.as_py() or b""))
        return f"{self.where(row)}: the column {name} holds bytes that are not UTF-8 text."

    def column(self, key: str, name: Any) -> np.ndarray:
        """Numbers, text or datetime64. Gaps are NaN, NaT, or None in an array of objects."""
        return as_numpy(self.single(key, self.find(key, name)))

    def numbers(self, key: str, name: str) -> np.ndarray:
        """float64, with NaN for gaps. The first cell that is no number is refused."""
        self.require_in_all_parts(name)
        if kind_of(values := self.values(name)) not in ("numeric", "boolean"):
            values = self.single(key, name, "numeric")
        return np.array(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def single(self, key: str, name: str, kind: ColumnKind | None = None) -> pa.Array:
        """As `values`, for a setting that has no use for lists."""
        if kind_of(values := self.values(name, kind)) is None:
            raise ConfigError(f"{self.why_unusable(name)}\nChoose another column for {key}.")
        return values


def _is_utf8(raw: bytes) -> bool:
    return raw.decode(errors="replace").encode() == raw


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
