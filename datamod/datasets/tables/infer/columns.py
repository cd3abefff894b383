"""Infers one column's kind and converts it, for `Sheet.values`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import loosely
from datamod.datasets.tables.infer import numbers as cells
from datamod.datasets.tables.infer.dates import STAMP, dates
from datamod.datasets.tables.infer.numbers import TEXT, Style, Unclear, among, blanked

ColumnKind = Literal["numeric", "boolean", "date", "categorical"]
_KINDS: dict[pa.DataType, ColumnKind] = {pa.bool_(): "boolean", STAMP: "date", TEXT: "categorical"}


@dataclass(frozen=True)
class Spelling:
    """How the files write missing values, decimal marks and dates."""

    missing: list[str] | None
    decimal: str | None
    decimal_hints: frozenset[str]
    date_format: str | None


def kind_of(values: pa.Array) -> ColumnKind | None:
    """The kind of a typed column, or None for lists, bytes and the like."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return "numeric"
    return _KINDS.get(values.type)


def typed(column: pa.Array, kind: ColumnKind | None, spelling: Spelling, style: Style) -> pa.Array:
    """The column as `kind`, or else as what it looks like. Lists and bytes stay as they are.

    Raises `Unclear`, with a row as its `place`. What it finds out about the format goes into
    `style`.
    """
    if pa.types.is_null(column.type):
        column = column.cast(TEXT)
    own = kind_of(column)
    if own == "numeric":
        floats = np.array(column.cast(pa.float64(), safe=False))
        column = blanked(column, np.isnan(floats) | np.isin(floats, codes_for_missing(spelling)))
    if own is None or (own != "categorical" and kind in (None, own)):
        return column
    # Each distinct text is read once.
    encoded = column.cast(TEXT).dictionary_encode()
    places = encoded.indices
    counts = np.bincount(np.array(places.drop_null()), minlength=len(encoded.dictionary))
    try:
        return _read(encoded.dictionary, counts, kind, spelling, style).take(places)
    except Unclear as error:
        error.place = pc.index(places, error.place).as_py()
        if error.strays is not None:
            error.words = cells.trimmed(encoded.dictionary.filter(error.strays)).to_pylist()
        raise


def codes_for_missing(spelling: Spelling) -> list[float]:
    """The numbers among `dataset.missing`, such as -999, and NaN for its words."""

    def number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return math.nan

    return [number(text) for text in spelling.missing or ()]


def _read(
    texts: pa.Array, counts: np.ndarray, kind: ColumnKind | None, spelling: Spelling, style: Style
) -> pa.Array:
    """Converts a column's distinct `texts`, which occur `counts` times each."""
    texts = cells.trimmed(texts)
    missing = cells.MISSING if spelling.missing is None else ["", *spelling.missing]
    words = blanked(texts, among(texts, missing))
    if kind == "categorical":
        return words
    # A long text cannot be a number or a date, so it is truncated to save time.
    short = pc.utf8_slice_codeunits(words, 0, 400)
    texts = blanked(cells.normalised(short, "NFKC"), among(pc.utf8_lower(short), cells.NO_VALUE))
    if kind is None and texts.null_count == len(texts):
        return words
    is_declared = kind is not None
    if kind in (None, "boolean") and (found := cells.booleans(texts, is_declared)) is not None:
        # Beside yes and no, "none" is a third answer.
        return found if is_declared or texts.null_count == words.null_count else words
    if kind in (None, "numeric"):
        found = cells.numbers(
            texts, counts, spelling.decimal, spelling.decimal_hints, is_declared, style
        )
        if found is not None:
            return typed(found, None, spelling, style)
    found = dates(texts, counts, spelling.date_format, is_declared, style)
    return words if found is None else found


def as_numpy(values: pa.Array) -> np.ndarray:
    """A typed column in NumPy. Missing values are NaN, NaT, or None in an array of objects."""
    if values.type == TEXT:  # equal texts share one object
        encoded = values.dictionary_encode()
        words = np.array([*encoded.dictionary.to_pylist(), None], object)
        return words[np.array(encoded.indices.fill_null(-1))]
    if values.null_count and values.type == pa.bool_():
        values = values.cast(pa.float64())
    elif values.null_count and has_long_numbers(values):
        return np.array(values.to_pylist(), object)
    return np.array(values.to_numpy(zero_copy_only=False))


def has_long_numbers(values: pa.Array) -> bool:
    """Whether the column has whole numbers that floats would round, such as ids."""
    if not pa.types.is_integer(values.type):
        return False
    return any(abs(end.as_py() or 0) >= 2**53 for end in pc.min_max(values).values())


def near_duplicates(words: list[str]) -> tuple[str, str] | None:
    """The first two categories that are probably the same one spelt in two ways; or None."""
    seen: dict[str, str] = {}
    for word in words[:10_000]:
        if (first := seen.setdefault(loosely(word), word)) != word:
            return first, word
    return None
