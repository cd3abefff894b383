"""Parses a table's feature columns into one array, for `features` to fit and encode.

It also writes the notes on columns that look like ids, dates or free text.
"""

import re
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import State
from datamod.datasets.cache import Entry
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.features import Parsed
from datamod.datasets.tables.infer.columns import (
    ColumnKind,
    has_long_numbers,
    kind_of,
    near_duplicates,
)
from datamod.datasets.tables.infer.numbers import TEXT, mask
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.page import UNNAMED
from datamod.datasets.tables.io.raw_sheet import abridged
from datamod.datasets.tables.io.sheet import Sheet
from datamod.datasets.tables.io.stray_words import Stray, StrayWords
from datamod.errors import ConfigError, Faults

Kinds = dict[str, ColumnKind | None]  # of each column; None if it is to be inferred
MAX_CATEGORIES = 1_000_000
ID_NAME = re.compile(r"(?i:\bid|_id)$|[a-z]I[dD]$")
_MAX_FAULTS = 10
_FEW_ROWS = 10  # in so few rows, any column may be all distinct by chance
_MEASURE = re.compile(r"[$€£]\s?[\d.,]+\w?|[\d.,]+ [^\d\s]{1,4}")


@dataclass(frozen=True)
class FeatureParser:
    """The `Parser` of feature columns.

    Its result has one int64 array, `cells`, with a row for each column. A row holds the bits of
    float64 numbers, the codes of categories, or the microseconds of dates.
    """

    kinds: Kinds
    styles: State  # known number and date formats, which are then not inferred
    way_out: str | None = None  # advice for unusable columns, in place of dataset.drop
    keeps_text: bool = False  # undeclared text is categorical, even if it looks like numbers

    @property
    def columns(self) -> list[str]:
        return list(self.kinds)

    @property
    def identity(self) -> object:
        return [1, [*map(list, self.kinds.items())], self.styles, self.keeps_text]

    def fixed(self, kinds: Kinds, styles: State) -> Self:
        """A copy that reads the columns as these kinds and styles, and infers nothing."""
        way_out = "Write such columns as they were in training."
        return replace(self, kinds=kinds, styles=styles, way_out=way_out)

    def parse(self, cells: Sheet) -> Entry:
        cells.use_styles(self.styles)
        size = 8 * len(self.kinds) * len(cells)
        require_memory(size, "The table of features", "Choose fewer dataset.columns.")
        stored = np.empty((len(self.kinds), len(cells)), np.int64)
        faults, columns, notes, unusable = Faults(), [], [], []
        strays: list[Stray] = []
        for into, (name, kind) in zip(stored, self.kinds.items()):
            with faults.collect():
                try:
                    values = self._values(cells, name, kind or cells.declared.get(name))
                except StrayWords as error:
                    strays += error.strays
                    continue
                if kind_of(values) is None:
                    unusable.append(name)
                    continue
                columns.append(_store(name, values, into))
                is_new = kind is None and name not in cells.declared
                notes += _remarks(columns[-1], values, is_new, is_alone=len(self.kinds) == 1)
            if len(faults) >= _MAX_FAULTS:
                break
        if strays and not (faults or unusable):
            raise cells.stray_words(strays)
        if strays:
            faults.extend(cells.stray_words(strays).faults)
        if unusable:
            causes = "\n".join(map(cells.why_unusable, unusable[:_MAX_FAULTS]))
            way_out = f"To leave such columns out, add: {cells.drop_override(unusable)}"
            faults.append(f"{causes}\n{self.way_out or way_out}")
        faults.raise_if_any()
        cells.notes += abridged(notes)
        return Entry({"cells": stored}, {"columns": columns})

    def _values(self, cells: Sheet, name: str, kind: ColumnKind | None) -> pa.Array:
        cells.require_in_all_parts(name)
        if kind is None and self.keeps_text and cells.raw(name).type == TEXT:
            kind = "categorical"
        values = cells.read(name, kind)
        if kind is None and has_long_numbers(values):
            return cells.read(name, "categorical")
        return values


def columns_in(parsed: Entry) -> list[Parsed]:
    """The columns in a result of `FeatureParser.parse`."""
    pairs = zip(parsed.meta["columns"], np.asarray(parsed.arrays["cells"]))
    return [Parsed(stored=stored, **column) for column, stored in pairs]


def require_few_categories(name: str, count: int) -> None:
    if count > MAX_CATEGORIES:
        raise ConfigError(
            f"The column {name} has {count:,} categories, over the limit of {MAX_CATEGORIES:,}.\n"
            f"Leave it out with {list_override('dataset.drop', [name])}"
        )


def is_index(name: str, values: pa.Array) -> bool:
    """Whether a column is the row index that pandas and R write beside the data."""
    is_countable = pa.types.is_integer(values.type) and name.startswith(UNNAMED)
    return is_countable and (name == f"{UNNAMED}0" or len(values.unique()) == len(values))


def is_id(name: str, values: pa.Array) -> bool:
    """Whether a column is named like an id and differs in each row. It could leak the label."""
    is_whole_or_text = pa.types.is_integer(values.type) or kind_of(values) == "categorical"
    is_named = is_whole_or_text and ID_NAME.search(name) is not None
    return is_named and len(values.unique()) == len(values) > _FEW_ROWS


def _store(name: str, values: pa.Array, into: np.ndarray) -> dict[str, Any]:
    """Writes a column into its row of `cells`, and returns the other fields of its `Parsed`."""
    column = {"name": name, "kind": kind_of(values), "is_whole": pa.types.is_integer(values.type)}
    if column["kind"] == "date":
        into[:] = values.to_numpy(zero_copy_only=False).view(np.int64)
    elif column["kind"] == "categorical":
        encoded = values.dictionary_encode()
        require_few_categories(name, len(encoded.dictionary))
        into[:] = encoded.indices.fill_null(-1)
        column["words"] = encoded.dictionary.to_pylist()
    else:
        floats = values.cast(pa.float64(), safe=False)
        into.view(np.float64)[:] = floats.to_numpy(zero_copy_only=False)
    return column


def _remarks(column: dict[str, Any], values: pa.Array, is_new: bool, is_alone: bool) -> list[str]:
    """A note if a column is likely no good feature. `is_new` says that its kind was inferred."""
    name, count = column["name"], len(values) - values.null_count
    drop = f"{list_override('dataset.drop', [name])} leaves it out"
    if pa.types.is_floating(values.type) and (wild := mask(pc.is_inf(values)).sum()):
        return [f"The column {name} has {wild:,} infinite values, which count as missing."]
    if not is_new:
        return []
    if not count:
        return [f"The column {name} is empty."]
    if words := column.get("words"):
        if len(words) > max(10, 0.8 * count) or len(words) > max(100, 0.5 * count):
            what = "free text" if np.mean([w.count(" ") for w in words[:100]]) > 2 else "an id"
            ways = []
            if is_alone or what == "free text":
                ways.append("dataset=text reads its words")
            if not is_alone:
                ways.append(drop)
            return [
                f"The column {name} looks like {what}, with {len(words):,} different values in "
                f"{count:,} rows, and is used as categories; {', and '.join(ways)}."
            ]
        if len(words) > 2 and all(_MEASURE.fullmatch(word) for word in words):
            return [f"The column {name} has units, as in {words[0]!r}, and is used as categories."]
        if twins := near_duplicates(words):
            return [f"The column {name} has both {twins[0]!r} and {twins[1]!r}, which stay apart."]
    if column["kind"] == "numeric":
        low, high = (end.as_py() for end in pc.min_max(values).values())
        # Excel's day numbers, or YYYYMMDD.
        is_serial = 20_000 < low <= high < 80_000 or 19_000_000 < low <= high < 22_000_000
        if is_serial and re.search(r"(?i)date|datum", name):
            return [f"The column {name} may hold dates, as in {low}, but is used as numbers."]
        counts_up = column["is_whole"] and high - low + 1 == count > _FEW_ROWS
        if counts_up and len(values.unique()) == len(values):
            return [f"The column {name} looks like an id, and is used as numbers; {drop}."]
    return []
