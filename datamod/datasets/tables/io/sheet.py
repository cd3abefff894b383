"""`Sheet`: a table's columns, each read as numbers, dates and so on when it is first asked for."""

import json
from collections.abc import Callable, Sequence
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.base import FieldName
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.column_names import is_part_column, listed, names_parts, parts_of_rows
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.infer.arrow_types import plain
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
    trimmed,
)
from datamod.datasets.tables.io.origins import only_part_column
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.page import Page
from datamod.datasets.tables.io.raw_sheet import RawSheet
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


def class_field(name: str, names: Sequence[Cell], kind: pa.DataType | None = None) -> pa.Field:
    """The Arrow field of a column of class numbers, or of lists of them, with class names."""
    return pa.field(name, kind or pa.int64(), metadata={_CLASS_NAMES: json.dumps(list(names))})


def spelling_of(option: TabularOptions, decimals: frozenset[str] = frozenset()) -> Spelling:
    """The settings on how values are written. `decimals` are the marks seen in the files."""
    missing = None
    if option.missing is not None:
        missing = trimmed(pa.array(list(map(str, listed(option.missing))), TEXT)).to_pylist()
    decimal = {"point": ".", "comma": ",", None: None}[option.decimal]
    return Spelling(missing, decimal, decimals, option.date_format)


class Sheet(RawSheet):
    """A table in memory. `of` makes one from Arrow, and `read_sheet` from files.

    `option` says how values are spelt and which kinds are declared. With `finds_parts`, a column
    such as `split` divides the rows into train, val and test.
    """

    @classmethod
    def of(
        cls,
        table: pa.Table,
        where: Callable[[int], str] = "Row {}".format,
        option: TabularOptions | None = None,
        context: ReadContext | None = None,
        parts: Parts | None = None,
    ) -> Self:
        """A sheet of an Arrow table.

        `where` names a row in messages, and `parts` are its splits.
        """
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
        super().__init__(pages)
        self._dropped = listed(getattr(option, "drop", None))
        self._typed: dict[tuple[str, ColumnKind | None], pa.Array] = {}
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
        self.part_column: str | None = None
        if finds_parts and not context.predicts:
            self._find_parts([*listed(option.label), *context.reserved])

    def use_styles(self, styles: State) -> None:
        """Has columns read in the units and formats that `styles()` found in other files."""
        self._styles |= {self.get(name) or name: Style(**each) for name, each in styles.items()}

    def _find_parts(self, used: Sequence[FieldName]) -> None:
        """Takes the rows' splits from a column such as `split`, unless it is dropped or `used`."""
        found = [n for n in self.names if is_part_column(n) and names_parts(self._words(n))]
        name = self.part_column = only_part_column(found, map(self.get, [*used, *self._dropped]))
        if name is None:
            return
        encoded = self.raw(name).fill_null("").dictionary_encode()
        words, codes = encoded.dictionary.to_pylist(), np.asarray(encoded.indices)
        of_files = self.origins().parts()
        self._row_parts = parts_of_rows(name, words, codes, of_files, self.where)
        if of_files is None or self._row_parts[of_files["train"]].any():
            self.corrected = True
            self.notes.append(f"The column {name} says which rows are train, val and test.")

    def _words(self, name: str) -> list[str]:
        raw = self.raw(name)
        return raw.drop_null().unique().to_pylist() if raw.type == TEXT else []

    def styles(self) -> State:
        """How the columns that have been read are written, for a checkpoint."""
        return {name: asdict(style) for name, style in self._styles.items() if style != Style()}

    def values(self, name: str, kind: ColumnKind | None = None) -> pa.Array:
        """A column as `kind`, or as what it looks like; null where a value is missing."""
        kind = kind or self.declared.get(name)
        if (name, kind) not in self._typed:
            self._typed[name, kind] = self.read(name, kind)
        return self._typed[name, kind]

    def read(self, name: str, kind: ColumnKind | None) -> pa.Array:
        """As `values`, without caching the result."""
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
        """The error for words among numbers or dates, with the settings that would mend it."""
        missing = self._spelling.missing
        if missing is None:  # dataset.missing replaces the defaults, so offer those in use too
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
        note = f"{cell} is read as the year {year}, which is in the future."
        if note not in self.notes:
            self.notes.append(note)

    def is_as_written(self, name: str) -> bool:
        """Whether the settings or a checkpoint make each of the column's texts a category."""
        return self._is_fitted or self.declared.get(name) == "categorical"

    def drop_override(self, names: Sequence[str]) -> str:
        return list_override("dataset.drop", [*self._dropped, *names])

    def as_written_override(self, name: str) -> str:
        return list_override("dataset.categorical", [*self._categorical(), name])

    def require_one_spelling(self, name: str, words: list[str]) -> None:
        """Refuses two `words` that are probably one label or series, typed in two ways."""
        longer = [word for word in words if len(word) > 1]  # the letters a and A are two classes
        if not self.is_as_written(name) and (twins := near_duplicates(longer)):
            raise ConfigError(
                f"The column {name} has both {twins[0]!r} and {twins[1]!r}.\nIf they are one, "
                f"spell them alike. If they are two, add: {self.as_written_override(name)}"
            )

    def column(self, key: str, name: FieldName) -> np.ndarray:
        """A column as a NumPy array. Missing values are NaN, NaT, or None among objects."""
        return as_numpy(self.single(key, self.find(key, name)))

    def numbers(self, key: str, name: str) -> np.ndarray:
        """A column as float64, with NaN where missing. Refuses a cell that is no number."""
        self.require_in_all_parts(name)
        if kind_of(values := self.values(name)) not in ("numeric", "boolean"):
            values = self.single(key, name, "numeric")
        return np.array(values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False))

    def single(self, key: str, name: str, kind: ColumnKind | None = None) -> pa.Array:
        """As `values`, but refuses lists and bytes. `key` is the setting that names the column."""
        if kind_of(values := self.values(name, kind)) is None:
            raise ConfigError(f"{self.why_unusable(name)}\nChoose another column for {key}.")
        return values
