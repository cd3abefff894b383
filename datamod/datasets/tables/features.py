"""Turns table columns into model inputs, with scaling and categories fitted to training rows."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from datamod.datasets.column_names import bare_number
from datamod.errors import ConfigError, conflict

ColumnFit = dict[str, Any]  # the fitted statistics of one column; JSON values only
MAX_SCORE = 100.0  # scaled numbers are clipped to this
_FAR = 4  # standard deviations; values in far too large a unit are only mean / std away
_DAY = 86_400e6  # in microseconds
_CYCLES = {"day": _DAY, "week": 7 * _DAY, "year": 365.2425 * _DAY}
_HUGE = 1e300  # differences of such numbers are still finite


class Parsed(NamedTuple):
    """One feature column, before it is scaled or coded."""

    name: str
    kind: str
    stored: np.ndarray  # float64 bits, microseconds of dates, or indices into `words` (-1: missing)
    is_whole: bool = False
    words: list[str] = []  # noqa: RUF012  (never changed)

    @property
    def numbers(self) -> np.ndarray:
        """The values as float64, with NaN for missing cells. Dates are microseconds."""
        if self.kind == "date":
            return np.where(np.isnat(self.stored.view("datetime64[us]")), np.nan, self.stored)
        values = self.stored.view(np.float64)
        return np.where(np.isfinite(values), values.clip(-_HUGE, _HUGE), np.nan)

    @property
    def gaps(self) -> np.ndarray:
        return self.stored < 0 if self.kind == "categorical" else np.isnan(self.numbers)


def fit(column: Parsed) -> ColumnFit:
    """A column's encoding, fitted to its training rows: categories, scaling or span of dates."""
    fitted: ColumnFit = {"name": column.name, "kind": column.kind}
    if column.kind == "categorical":
        seen = np.unique(column.stored)
        words = {_category(column.words[code]) for code in seen[seen >= 0]}
        return fitted | {"categories": sorted(words)}
    values = column.numbers
    values = values[~np.isnan(values)]
    values = values if len(values) else np.zeros(1)
    if column.kind == "boolean":
        return fitted | {"fill": float(values.mean())}
    if column.kind == "date":
        first, last = float(values.min()), float(values.max())
        # Beyond the part of a cycle that training has seen, a model would only guess.
        cycles = [c for c, span in _CYCLES.items() if last - first >= 0.99 * span]
        if not np.ptp(values % _DAY) and "day" in cycles:
            cycles.remove("day")
        return fitted | {"first": first, "last": last, "cycles": cycles}
    return fitted | _scaling(values)


def fit_together(parts: Sequence[Sequence[Parsed]], key: str) -> list[ColumnFit]:
    """One fit for each column, over all parts of a mixture. The setting `key` lists the columns."""
    named = [{column.name: column for column in part} for part in parts]
    for number, own in enumerate(named, 1):
        if differing := sorted(own.keys() ^ named[0].keys()):
            has, lacks = (number, 1) if differing[0] in own else (1, number)
            clash = f"part {has} learns from {differing[0]}, which part {lacks} lacks"
            raise ConfigError(conflict(clash, f"List the columns of all parts in {key}"))
    return [fit(_end_to_end([own[name] for own in named])) for name in named[0]]


def _end_to_end(columns: list[Parsed]) -> Parsed:
    first = columns[0]
    if other := next((each.kind for each in columns if each.kind != first.kind), None):
        clash = f"the column {first.name} is {first.kind} in one part, and {other} in another"
        raise ConfigError(conflict(clash, "Declare its kind for all parts"))
    if first.kind != "categorical":
        return first._replace(stored=np.concatenate([column.stored for column in columns]))
    seen = [own.words[code] for own in columns for code in np.unique(own.stored) if code >= 0]
    return first._replace(stored=np.arange(len(seen)), words=seen)


def _scaling(values: np.ndarray) -> ColumnFit:
    low, median, high = np.quantile(values, [0.05, 0.5, 0.95], method="nearest").tolist()
    if values.min() == values.max():
        return {"fill": median, "centre": median, "scale": 0.0}
    if high > low:  # drop outliers, which would squash all other values
        reach = MAX_SCORE * (high - low)
        values = values[np.abs(values - median) <= reach]
    size = np.abs(values).max()  # keeps the squares in range
    centre, scale = (values / size).mean() * size, (values / size).std() * size
    return {"fill": median, "centre": float(centre), "scale": float(scale)}


def _category(word: str) -> str:
    """A category without the .0 that pandas adds to whole numbers in a column with NaN."""
    return word[:-2] if word.endswith(".0") and re.fullmatch(r"-?\d+", word[:-2]) else word


class Codes:
    """Maps a column to category codes. 0 is a missing value, or a category unseen in training."""

    def __init__(self, fitted: ColumnFit) -> None:
        self._known = {word: code for code, word in enumerate(fitted["categories"], 1)}

    def __call__(self, column: Parsed) -> np.ndarray:
        found = [
            self._known.get(_category(word)) or self._bare.get(bare_number(word), 0)
            for word in column.words
        ]
        return np.array([*found, 0])[column.stored]

    @cached_property
    def _bare(self) -> dict[str, int]:
        """The codes without leading zeros, so that 7 finds 007, unless training has 07 too."""
        bare = list(map(bare_number, self._known))
        spellings = Counter(bare)
        return {word: code for code, word in enumerate(bare, 1) if spellings[word] == 1}


def width(fitted: ColumnFit) -> int:
    """How many of the numeric features come from this column."""
    return 0 if fitted["kind"] == "categorical" else 1 + 2 * len(fitted.get("cycles", ()))


def numbers(column: Parsed, fitted: ColumnFit) -> list[np.ndarray]:
    """A column's features: its scaled values, or a date's trend and each cycle's sin and cos."""
    values = column.numbers
    if column.kind == "date":
        first, last = fitted["first"], fitted["last"]
        # Dates are clipped to the training span, so that the network does not extrapolate the
        # trend.
        trend = (2 * values.clip(first, last) - first - last) / max(last - first, 1)
        angles = [2 * np.pi * (values / _CYCLES[cycle] % 1) for cycle in fitted["cycles"]]
        waves = [wave(angle) for angle in angles for wave in (np.sin, np.cos)]
        return [np.where(np.isnan(values), 0, feature) for feature in (trend, *waves)]
    values = np.where(np.isnan(values), fitted["fill"], values)
    if column.kind == "boolean":
        return [values]
    if not fitted["scale"]:  # the column was constant in training
        return [np.zeros_like(values)]
    with np.errstate(over="ignore"):
        return [((values - fitted["centre"]) / fitted["scale"]).clip(-MAX_SCORE, MAX_SCORE)]


def far_values(column: Parsed, fitted: ColumnFit) -> list[str]:
    """A note if most of a numeric column is unlike the training rows, as in another unit."""
    if not fitted.get("scale"):
        return []
    values = column.numbers[~column.gaps]
    count = np.count_nonzero(np.abs(values - fitted["centre"]) > _FAR * fitted["scale"])
    if 2 * count <= len(values):
        return []
    return [
        f"The column {column.name} is far from training's mean in {count:,} of {len(values):,} "
        f"values: its median is {np.median(values):.6g}, and training's was "
        f"{fitted['fill']:.6g}. Check its unit."
    ]


def in_words(fitted: ColumnFit) -> str:
    """What was fitted to a column, for `inspect`."""
    if fitted["kind"] == "categorical":
        return f"{len(fitted['categories']):,} categories"
    if fitted["kind"] == "boolean":
        return f"0 or 1; gaps are {fitted['fill']:.2g}"
    if fitted["kind"] == "date":
        first, last = (np.datetime64(int(fitted[end] // _DAY), "D") for end in ("first", "last"))
        trend, cycles = f"trend from {first} to {last}", ", ".join(fitted["cycles"])
        return f"{trend}; place in the {cycles}" if cycles else trend
    if not fitted["scale"]:
        return "always 0, as the training rows do not differ"
    return "mean {centre:.4g}, deviation {scale:.4g}; gaps are {fill:.4g}".format_map(fitted)
