"""Parses a table column's distinct texts as numbers or booleans, and refuses ambiguous ones."""

import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TEXT = pa.large_string()
# Missing in any column. Words such as "none" may be a category, and are missing only in numbers.
MISSING = frozenset(["", *r"NA ? \N NaT NaN nan NAN null NULL Null N/A n/a N/a #N/A <NA>".split()])
NO_VALUE = {word.lower() for word in MISSING} | {
    *"none nil missing n.a. n.a n.d. -nan - -- --- – — . .. #na".split(),
    *"#div/0! #value! #ref! #num! #name? #null! #nv".split(),
}
_TRUE = ("true", "yes", "wahr", "vrai")
_FALSE = ("false", "no", "falsch", "faux")
_INFINITY = "(?i:inf|infinity)"
_DEBIT = r"^(?:\(([\d,]+\.\d+)\)|([\d.,]+[.,]\d+)-)$"  # (1.50) and 1.50-, as accounts write -1.50
_UNIT = r"^(?P<before>[$€£¥₹]?) ?(?P<number>[+-]?[\d.,' ]*\d)(?P<after> ?[%€$£]| [^\d\s]{1,8}|)$"
_TIGHT_UNIT = r"^(?P<before>)(?P<number>[+-]?[\d.,]*\d)(?P<after>[kcm]?[gml]|lbs?|°[CF]?|m?s)$"


class Unclear(Exception):
    """A text that cannot be read, or can be read in two ways. `Sheet` makes the message.

    `place` is the text's index, `fault` completes "The cell ...", and `way_out` is advice. `strays`
    is a mask of the texts that are nothing like the column's kind, such as words among numbers.
    """

    def __init__(
        self,
        place: int | np.integer,
        fault: str,
        way_out: str = "",
        strays: np.ndarray | None = None,
    ) -> None:
        self.place, self.fault, self.way_out, self.strays = int(place), fault, way_out, strays
        self.words: list[str] = []  # the strays as the file has them


@dataclass
class Style:
    """A column's number or date format. Parsing fills it in; checkpoints keep it for new data."""

    unit: str | None = None  # "" for bare numbers
    decimal: str | None = None
    order: str | None = None  # of day, month and year


def mask(flags: pa.Array) -> np.ndarray:
    """Arrow's booleans as NumPy's, with False for null."""
    return np.array(pc.fill_null(flags, False), bool)


def matches(texts: pa.Array, pattern: str) -> np.ndarray:
    """Whether each text matches the pattern as a whole."""
    return mask(pc.match_substring_regex(texts, f"^(?:{pattern})$"))


def among(texts: pa.Array, words: Collection[str]) -> np.ndarray:
    return mask(pc.is_in(texts, pa.array(list(words), TEXT)))


def blanked(values: pa.Array, where: np.ndarray) -> pa.Array:
    """The values, with null `where` the mask is True."""
    return pc.if_else(where, pa.scalar(None, values.type), values) if where.any() else values


def trimmed(texts: pa.Array) -> pa.Array:
    """The texts without spaces and invisible marks around them, and with accents composed."""
    return normalised(pc.utf8_trim_whitespace(pc.utf8_trim(texts, "\0\ufeff\u200b")), "NFC")


def normalised(texts: pa.Array, form: Literal["NFC", "NFKC"]) -> pa.Array:
    """The texts in a Unicode normal form. Arrow's own function does not always compose accents."""
    if not (foreign := mask(pc.invert(pc.string_is_ascii(texts)))).any():
        return texts
    mended = [
        unicodedata.normalize(form, text).replace("\xa0", " ")
        for text in texts.filter(foreign).to_pylist()
    ]
    return pc.replace_with_mask(texts, pa.array(foreign), pa.array(mended, TEXT))


def booleans(texts: pa.Array, declared: bool) -> pa.Array | None:
    """The texts as booleans, or None if they are something else and not `declared`."""
    words = pc.utf8_lower(texts)
    true = among(words, [*_TRUE, "t", "y", "1", "1.0", "on"])
    false = among(words, [*_FALSE, "f", "n", "0", "0.0", "off"])
    stray = ~true & ~false & mask(texts.is_valid())
    if declared and stray.any():
        raise Unclear(stray.argmax(), "is neither true nor false", strays=stray)
    if not declared:
        seen = set() if stray.any() else set(words.drop_null().to_pylist())
        # A lone F or N is more likely a category's letter.
        if not (seen & {*_TRUE, *_FALSE} or seen in ({"t", "f"}, {"y", "n"})):
            return None
    return pa.array(true, mask=~true & ~false)


def _number(mark: str) -> str:
    """The pattern of a number with this decimal mark, and any separators of thousands."""
    group = "[,' ’]" if mark == "." else "[.' ’]"
    whole = rf"\d+|[1-9]\d{{0,2}}(?:{group}\d{{3}})+|[1-9]\d?(?:{group}\d\d)+{group}\d{{3}}"
    return rf"[+-]?(?:(?:(?:{whole})(?:[{mark}]\d*)?|[{mark}]\d+)(?:[eE][+-]?\d+)?|{_INFINITY})"


def numbers(
    texts: pa.Array,
    counts: np.ndarray,
    decimal: str | None,
    hints: frozenset[str],
    declared: bool,
    style: Style,
) -> pa.Array | None:
    """The texts as int64 or float64, or None if they are something else and not `declared`.

    `counts` says how often each text occurs. `decimal` is the mark that the settings give, and
    `hints` are the marks seen elsewhere in the file. Raises `Unclear` for a stray or ambiguous
    text.
    """
    texts = pc.replace_substring_regex(pc.replace_substring(texts, "−", "-"), _DEBIT, r"-\1\2")
    texts, unit = _without_unit(texts)
    present = mask(texts.is_valid())
    marks = [decimal] if decimal else [".", ","]
    fits = {mark: matches(texts, _number(mark)) for mark in marks}
    mark = max(fits, key=lambda mark: counts[fits[mark]].sum())
    has_fractions = matches(texts, r"[+-]?\d*[.,]\d+").any()
    if not declared and not has_fractions and matches(texts, r"0\d+|\d{20,}").any():
        return None  # ids
    if (stray := present & ~fits[mark]).any():
        alike = matches(texts, f"{_number('.')}|{_number(',')}")
        if not (declared or is_mostly(alike, present, counts)):
            return None
        if alike[place := stray.argmax()]:
            raise Unclear(
                place,
                f"is not a number with a decimal {'point' if mark == '.' else 'comma'}",
                "Use one decimal mark in the column, and name it with dataset.decimal=point or "
                "dataset.decimal=comma.",
            )
        raise Unclear(place, "is not a number", strays=present & ~alike)
    if unit and style.unit not in (None, unit):
        trained = f"was in {style.unit}" if style.unit else "had no unit"
        raise Unclear(
            present.argmax(),
            f"is in {unit}, but in training the column {trained}",
            "Write the values as in training, or as bare numbers on that scale.",
        )
    if style.unit is None:
        style.unit = unit
    if not decimal and (fits["."] == fits[","]).all():
        mark = _settle(texts, hints, style.decimal)
    if decimal or len(hints) == 1 or matches(texts, ".*[.,].*").any():
        style.decimal = mark
    thousands = "," if mark == "." else "."
    bare = pc.replace_substring_regex(texts, rf"^\+|[{thousands}' ’]", "")
    if (matches(bare, r"-?\d+") == present).all():
        try:
            return bare.cast(pa.int64())
        except pa.ArrowInvalid:
            if not declared:
                return None  # ids that a float would round
    return pc.replace_substring(bare, ",", ".").cast(pa.float64())


def is_mostly(fits: np.ndarray, present: np.ndarray, counts: np.ndarray) -> bool:
    """Whether most texts fit, so that the others are typos and not another kind of column."""
    share = counts[fits].sum() / max(counts[present].sum(), 1)
    return bool(share >= 0.8 or (share >= 0.5 and (present & ~fits).sum() <= 2))


def _settle(texts: pa.Array, hints: frozenset[str], trained: str | None) -> str:
    """The decimal mark of a column such as 1,234 and 5,678, from the file or from training."""
    commas, points = matches(texts, ".*,.*"), matches(texts, r".*\..*")
    if trained and (trained in hints or not hints):
        return trained
    if len(hints) == 1 and not (trained and (commas | points).any()):
        return next(iter(hints))
    if not commas.any() and not (points.any() and hints):
        return "."
    place = int((commas | points).argmax())
    text = texts[place].as_py()
    raise Unclear(
        place,
        f"may be {text.replace(',', '.')} or {re.sub('[.,]', '', text)}",
        "Name the decimal mark with dataset.decimal=point or dataset.decimal=comma.",
    )


def _without_unit(texts: pa.Array) -> tuple[pa.Array, str]:
    """The texts without their currency or unit, and that unit, if every text has the same one."""
    texts = pc.replace_substring_regex(texts, r"^-([$€£¥₹])", r"\1-")
    first = texts.drop_null()[:1]
    for pattern in (_UNIT, _TIGHT_UNIT):
        if matches(first, pattern).any() and not matches(first, r"[^$€£¥₹]*\d").any():
            parts = pc.extract_regex(texts, pattern)
            before, number, after = parts.flatten()
            if parts.null_count == texts.null_count and all(
                pc.count_distinct(unit).as_py() == 1 for unit in (before, after)
            ):
                row = pc.index(texts.is_valid(), True).as_py()
                return number, (before[row].as_py() + after[row].as_py()).strip()
    return texts, ""
