"""Reads each row's time for `dataset=series`: from one column, a date and a time, or row order."""

import numpy as np
import pyarrow as pa

from datamod.config.schema.base import FieldList
from datamod.config.schema.files.tables import SeriesOptions
from datamod.datasets.column_names import listed
from datamod.datasets.reader import Fitted
from datamod.datasets.tables import Sheet
from datamod.datasets.tables.infer.columns import ColumnKind, as_numpy, kind_of
from datamod.datasets.tables.infer.dates import clock_times, parse_date
from datamod.datasets.tables.infer.numbers import mask
from datamod.errors import ConfigError
from datamod.indices import Indices

_KEY = "dataset.time"
_DIGIT_FORMATS = {6: "%Y%m", 8: "%Y%m%d", 10: "%Y%m%d%H", 12: "%Y%m%d%H%M"}  # by their length


def time_columns(sheet: Sheet, wish: FieldList) -> list[str]:
    """The columns that `dataset.time` names: one, a day and a clock, or none."""
    if wish == "none" and not sheet.get(wish):
        return []
    return [sheet.find(_KEY, name) for name in listed(wish)]


def filled(sheet: Sheet, key: str, name: str, kind: ColumnKind | None = None) -> pa.Array:
    """A column's values. Refuses a missing value."""
    sheet.require_in_all_parts(name)
    values = sheet.single(key, name, kind)
    if values.null_count:
        raise ConfigError(
            f"{sheet.where(int(mask(values.is_null()).argmax()))} has no value in the column "
            f"{name}, which {key} names.\nFill it in, or remove the row."
        )
    return values


def read_times(
    sheet: Sheet, option: SeriesOptions, series: Indices, fitted: Fitted | None
) -> np.ndarray:
    """Each row's time, as a number or datetime64. Without a column, its place in its series."""
    names = time_columns(sheet, option.time)
    if not names:
        rows = np.argsort(series, kind="stable")
        counted = np.empty_like(rows)
        counted[rows] = np.arange(len(rows)) - np.searchsorted(series[rows], series[rows])
        return counted
    if len(names) == 2:
        return _days(sheet, names[0]) + _clock(sheet, names[1])
    (name,) = names
    values = filled(sheet, _KEY, name)
    if kind_of(values) == "numeric" and option.date_format and (not fitted or fitted["dates"]):
        if parse_date(sheet.cell(name, 0).strip().removesuffix(".0"), option.date_format):
            values, sheet.corrected = filled(sheet, _KEY, name, "date"), True
    elif kind_of(values) not in ("numeric", "date"):
        values = filled(sheet, _KEY, name, "date")  # its error names the cell that is no date
    times = as_numpy(values)
    if times.dtype.kind == "f" and np.isinf(times).any():
        raise ConfigError(
            f"{sheet.where(int(np.isinf(times).argmax()))} has an infinite time.\nRemove the row."
        )
    return times.astype(np.int64) if times.dtype.kind in "iu" else times


def _days(sheet: Sheet, name: str) -> np.ndarray:
    days = as_numpy(filled(sheet, _KEY, name, "date"))
    if (has_time := days != days.astype("datetime64[D]")).any():
        row = int(has_time.argmax())
        raise ConfigError(
            f"{sheet.where(row)}: {sheet.cell(name, row)!r} in the column {name} has a time of day "
            f"already.\nSet {_KEY} to that column alone."
        )
    return days


def _clock(sheet: Sheet, name: str) -> np.ndarray:
    """The time since midnight, from clock times or whole hours."""
    texts = filled(sheet, _KEY, name, "categorical")
    encoded = texts.dictionary_encode()
    times = clock_times(encoded.dictionary)[np.asarray(encoded.indices)]
    if (unread := np.isnat(times)).any():
        row = int(unread.argmax())
        raise ConfigError(
            f"{sheet.where(row)}: {sheet.cell(name, row)!r} in the column {name} is no time of "
            f"day.\n{_KEY} takes the day first, and then a time such as 13:30 or a whole hour."
        )
    return times


def require_plain_numbers(times: np.ndarray, option: SeriesOptions) -> None:
    """Refuses integer times that may be dates: 202412 to 202501 is a hole only as numbers."""
    if times.dtype.kind != "i":
        return
    distinct = np.unique(times).astype(str)
    form = _DIGIT_FORMATS.get(len(distinct[0]))
    if form and all(text[:2] in ("19", "20") and parse_date(text, form) for text in distinct):
        raise ConfigError(
            f"{_KEY}={option.time} holds {distinct[0]} to {distinct[-1]}, which may be dates or "
            f"numbers.\nFor dates, set dataset.date_format={form}. For numbers, give their step "
            "as dataset.max_step."
        )
