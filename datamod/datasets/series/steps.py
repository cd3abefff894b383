"""Sorts a table's rows by series and time, and finds the holes (missing time steps)."""

from dataclasses import dataclass
from datetime import timedelta

import numpy as np

from datamod.aliases import State
from datamod.config.schema.base import FieldList
from datamod.config.schema.files.tables import SeriesOptions
from datamod.datasets.column_names import listed
from datamod.datasets.series.times import filled, read_times, require_plain_numbers, time_columns
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError, conflict, show
from datamod.indices import Indices
from datamod.system.durations import duration, spelled

_MICROSECOND = timedelta(microseconds=1)
_LEEWAY = 0.4  # the tolerance, in steps: enough for months, daylight saving and late readings
_ROUNDING = 1 + 1e-6  # since 0.4 - 0.3 is more than 0.1
_STRAYS = 0.1  # the share of distances that may be shorter than the step


@dataclass
class SeriesSteps:
    """The usable rows in order. Distances are in the time column's unit, or in microseconds."""

    rows: Indices  # each step's row number in the table
    times: np.ndarray
    behind: Indices  # for each step, how many steps directly precede it without a hole
    spacing: list[float]  # the shortest and the longest distance that is no hole
    mean: float  # of those distances
    series: Indices  # the number of each step's series
    holes: int

    @property
    def has_dates(self) -> bool:
        return self.times.dtype.kind == "M"

    @property
    def step(self) -> float | np.timedelta64:
        return np.timedelta64(max(round(self.mean), 1), "us") if self.has_dates else self.mean

    def in_words(self) -> str:
        low, high = self.spacing
        step = (low + high) / 2 if low else high
        shown = spelled(step * _MICROSECOND) if self.has_dates else f"{step:.10g}"
        return (
            f"With steps of {'' if low else 'up to '}{shown}, there are {self.holes:,} holes in "
            f"{len(np.unique(self.series)):,} series, where a row or its label is missing."
        )


def order_steps(
    sheet: Sheet, option: SeriesOptions, usable: np.ndarray, fitted: State | None
) -> SeriesSteps:
    """The rows sorted by series and time. A row that is not `usable` counts as a hole."""
    series = _series(sheet, option.by)
    times = read_times(sheet, option, series, fitted)
    if fitted and fitted["dates"] != (times.dtype.kind == "M"):
        raise ConfigError(
            f"dataset.time={option.time} holds {'numbers' if fitted['dates'] else 'dates'}, unlike "
            "in training.\nWrite the times as they were there."
        )
    rows = np.lexsort((times, series))
    times, goes_on = times[rows], np.diff(series[rows]) == 0
    distances = np.diff(times).astype(float)
    if len(twins := np.flatnonzero(goes_on & (distances == 0))):
        raise _repeated_time(sheet, option, rows[twins[0]], rows[twins[0] + 1], len(twins))
    low, high = spacing = _spacing(option, distances[goes_on], times.dtype.kind == "M", fitted)
    rows, times = rows[usable[rows]], times[usable[rows]]
    goes_on, distances = np.diff(series[rows]) == 0, np.diff(times).astype(float)
    is_step = goes_on & (low <= distances) & (distances <= high * _ROUNDING)
    mean = float(distances[is_step].mean()) if is_step.any() else high
    places = np.arange(len(rows))
    behind = places - np.maximum.accumulate(np.where(np.r_[False, is_step], 0, places))
    holes = int((goes_on & ~is_step).sum())
    if holes and not fitted and option.max_step is None:
        require_plain_numbers(times, option)
    return SeriesSteps(rows, times, behind, spacing, mean, series[rows], holes)


def _series(sheet: Sheet, by: FieldList) -> Indices:
    """The number of each row's series."""
    codes = np.zeros(len(sheet), np.int64)
    for name in (sheet.find("dataset.by", each) for each in listed(by)):
        encoded = filled(sheet, "dataset.by", name, "categorical").dictionary_encode()
        sheet.require_one_spelling(name, encoded.dictionary.to_pylist())
        joined = codes * len(encoded.dictionary) + np.asarray(encoded.indices)
        codes = np.unique(joined, return_inverse=True)[1]
    return codes


def _spacing(
    option: SeriesOptions, distances: np.ndarray, has_dates: bool, fitted: State | None
) -> list[float]:
    """The shortest and the longest distance between two rows that is one step, and no hole."""
    if (given := option.max_step) is not None:
        length = duration(given) if isinstance(given, str) else None
        if has_dates != (length is not None):
            clash = (
                f"dataset.time={option.time} holds {'dates' if has_dates else 'numbers'}, but "
                f"dataset.max_step={show(given)}"
            )
            way_out = "Give it a unit, as in 12h or 4d" if has_dates else "Give a plain number"
            raise ConfigError(conflict(clash, way_out))
        return [0, length / _MICROSECOND if length else float(given)]
    if fitted:
        return list(fitted["spacing"])
    step = float(np.quantile(distances, _STRAYS, method="lower")) if len(distances) else 1.0
    return [(1 - _LEEWAY) * step, (1 + _LEEWAY) * step]


def _repeated_time(
    sheet: Sheet, option: SeriesOptions, first: int, second: int, count: int
) -> ConfigError:
    time = " ".join(sheet.cell(name, first) for name in time_columns(sheet, option.time))
    return ConfigError(
        f"{sheet.where(first)} and {sheet.where(second)} are in one series, and both have the time "
        f"{time} ({count:,} such rows in all).\nName the columns that tell series apart with "
        "dataset.by, or merge such rows. If the clocks changed, write the times with their zone."
    )
