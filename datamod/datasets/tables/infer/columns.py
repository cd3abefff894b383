"""Giving one column its type."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import loosely
from datamod.datasets.tables.infer import numbers as cells
from datamod.datasets.tables.infer.dates import STAMP, dates
from datamod.datasets.tables.infer.numbers import TEXT, Style, Unclear, among, blanked, mask

Kind = Literal["numeric", "boolean", "date", "categorical"]


@dataclass(frozen=True)
class Spelling:
    """How the files write their values."""

    missing: list[str] | None
    decimal: str | None
    decimal_hints: frozenset[str]
    date_format: str | None


def kind_of(values: pa.Array) -> Kind | None:
    """None for lists, bytes and the like."""
    if pa.types.is_integer(values.type) or pa.types.is_floating(values.type):
        return "numeric"
    kinds: dict[pa.DataType, Kind] = {pa.bool_(): "boolean", STAMP: "date", TEXT: "categorical"}
    return kinds.get(values.type)


def plain(column: pa.ChunkedArray) -> pa.ChunkedArray:
    """One type for each kind of value, whichever of Arrow's many the file has."""
    given, types = column.type, pa.types
    if types.is_dictionary(given):
        return plain(column.cast(given.value_type))
    if types.is_string(given) or given == pa.string_view() or types.is_time(given):
        return column.cast(TEXT)
    if types.is_timestamp(given) or types.is_date(given):
        return column.cast(STAMP, safe=False)
    if types.is_duration(given):
        ticks = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}[given.unit]
        return pc.divide(column.cast(pa.int64()).cast(pa.float64(), safe=False), ticks)
    if types.is_decimal(given):
        return column.cast(TEXT).cast(pa.float64()) if given.scale else column.cast(TEXT)
    if types.is_floating(given):
        return column.cast(pa.float64())
    return column


def typed(column: pa.Array, kind: Kind | None, spelling: Spelling, style: Style) -> pa.Array:
    """The column as `kind`, or else as what it looks like. `Unclear.place` is a row."""
    if pa.types.is_null(column.type):
        column = column.cast(TEXT)
    own = kind_of(column)
    if own == "numeric":
        floats = np.array(column.cast(pa.float64(), safe=False))
        column = blanked(column, np.isnan(floats) | np.isin(floats, _codes_for_missing(spelling)))
    if own != "categorical" and (kind is None or kind == own):
        return column
    if own is None:
        raise Unclear(mask(column.is_valid()).argmax(), f"is not a single {kind} value")
    # Each distinct text is read once.
    encoded = column.cast(TEXT).dictionary_encode()
    places = encoded.indices
    counts = np.bincount(np.array(places.drop_null()), minlength=len(encoded.dictionary))
    try:
        return _read(encoded.dictionary, counts, kind, spelling, style).take(places)
    except Unclear as error:
        error.place = pc.index(places, error.place).as_py()
        raise


def _codes_for_missing(spelling: Spelling) -> list[float]:
    def number(text: str) -> float:
        try:
            return float(text)
        except ValueError:
            return math.nan

    return [number(text) for text in spelling.missing or ()]


def _read(
    texts: pa.Array, counts: np.ndarray, kind: Kind | None, spelling: Spelling, style: Style
) -> pa.Array:
    texts = pc.utf8_trim_whitespace(pc.utf8_trim(texts, "\0\ufeff\u200b"))
    missing = cells.MISSING if spelling.missing is None else ["", *spelling.missing]
    words = cells.normalised(blanked(texts, among(texts, missing)), "NFC")
    if kind == "categorical":
        return words
    # Long texts cannot be values, and are spared the work.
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
    """Gaps are NaN, NaT, or None in an array of objects."""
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
    """Whole numbers that floats would round, such as ids."""
    if not pa.types.is_integer(values.type):
        return False
    return any(abs(end.as_py() or 0) >= 2**53 for end in pc.min_max(values).values())


def near_duplicates(name: str, words: list[str]) -> list[str]:
    """A note on categories that are probably one, typed in two ways."""
    seen: dict[str, str] = {}
    for word in words[:10_000]:
        bare = loosely(word)
        if seen.setdefault(bare, word) != word:
            return [f"The column {name} has both {seen[bare]!r} and {word!r}, which stay apart."]
    return []
