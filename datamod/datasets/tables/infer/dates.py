"""Parses a table column's distinct texts as dates. Times with an offset become UTC."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.infer.numbers import TEXT, Style, Unclear, is_mostly, mask, matches

STAMP = pa.timestamp("us")
_MONTHS = "january february march april may june july august september october november december"
_NAMES = [name[:length] for name in _MONTHS.split() for length in (3, 4, 9)]
_PIECE = rf"\d{{1,4}}|{'|'.join(sorted(set(_NAMES)))}"
_GAP = r"(?:st|nd|rd|th)?(?:[-/. ]|[,.] )"
_DATE = (
    rf"^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? )?"
    rf"(?P<a>{_PIECE}){_GAP}(?P<b>{_PIECE}){_GAP}(?P<c>\d{{1,4}})"
    r"(?:(?:t|,? +)(?P<hour>\d\d?):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?P<half>[ap]m)? ?(?:z|utc|gmt)?"
    r" ?(?:(?P<sign>[+-])(?P<hours>\d\d):?(?P<minutes>\d\d)?)?)?$"
)
# Versions such as 1.2.10, and telephone numbers.
_NO_DATE = r"\d+\.\d+\.\d|(\d\.\d+|\d+\.\d)\.\d\d|\d+ \d+ \d+|(.*\D)?\d{3}(\D\d+)*"
_MONTH_FORMATS = ("%b %Y", "%B %Y", "%Y %b", "%Y %B", "%Y %m", "%m %Y", "%Ym%m", "%Y m%m")
_QUARTER = re.compile(r"(\d{4}) ?q([1-4])|q([1-4]) ?(\d{4})")
_ORDERS = {"dmy": "%d/%m/%Y", "mdy": "%m/%d/%Y", "ymd": "%Y/%m/%d"}


def dates(
    texts: pa.Array, counts: np.ndarray, form: str | None, declared: bool, style: Style
) -> pa.Array | None:
    """The texts as timestamps, or None if they are mostly something else and not `declared`.

    `counts` says how often each text occurs, and `form` is dataset.date_format. Raises `Unclear`
    for a stray text, and where day and month could be either way round.
    """
    present = mask(texts.is_valid())
    if form and any(parse_date(text, form) for text in texts.drop_null()[:5].to_pylist()):
        found = pa.array([parse_date(text, form) for text in texts.to_pylist()], STAMP)
        if found.null_count == texts.null_count:
            return found
        fits = mask(found.is_valid())
        if declared or is_mostly(fits, present, counts):
            raise Unclear((present & ~fits).argmax(), f"does not fit dataset.date_format={form}")
    texts = pc.replace_substring_regex(pc.utf8_lower(texts), r"^(\d{4}-(0[1-9]|1[0-2]))$", r"\1-01")
    if declared and (others := present & ~matches(texts, _DATE)).any():
        starts = pa.array(map(_start_of_period, texts.filter(others).to_pylist()), TEXT)
        texts = pc.replace_with_mask(texts, pa.array(others), starts)
    alike = matches(texts, _DATE) & (matches(texts, ".*:.*") | ~matches(texts, _NO_DATE))
    if not (declared or is_mostly(alike, present, counts)):
        return None
    fields = _fields(texts)
    readings = {order: _days(fields, order) for order in _orders(form)}
    valid = {order: alike & ~np.isnat(days) for order, days in readings.items()}
    best = max(valid, key=lambda order: counts[valid[order]].sum())
    if style.order in valid and valid[style.order][present].all():
        best, readings = style.order, {style.order: readings[style.order]}
    time, is_time = _time(fields)
    if (stray := present & ~(valid[best] & is_time)).any():
        if not declared and counts[valid[best]].sum() < counts[present].sum() / 2:
            return None
        place = stray.argmax()
        words = present & ~matches(texts, r"(?s:.*\d.*)")
        fault = "is not a date, or not in the order of the others"
        if parse_date(texts[place].as_py(), "%b-%y"):
            way_out = "If it is a month and a year, set dataset.date_format=%b-%y."
            raise Unclear(place, "is not a whole date", way_out)
        raise Unclear(place, fault, strays=words if words[place] else None)
    for order, days in readings.items():
        if valid[order][present].all() and (differs := present & (days != readings[best])).any():
            place = differs.argmax()
            raise Unclear(
                place,
                f"may be {readings[best][place]} or {days[place]}",
                f"Give the order, as in dataset.date_format={_ORDERS[best]} or "
                f"dataset.date_format={_ORDERS[order]}.",
            )
    if any((days != readings[best])[present].any() for days in readings.values()):
        style.order = best
    return pa.array(readings[best] + time, STAMP, mask=~present)


def clock_times(texts: pa.Array) -> np.ndarray:
    """The time since midnight of 13:30, 1:30 PM, 13.30.00 or the whole hour 13; else NaT."""
    texts = pc.replace_substring_regex(pc.utf8_lower(texts), r"^(\d\d?)( ?[ap]m)?$", r"\1:00\2")
    texts = pc.replace_substring_regex(texts, r"^(\d\d?)\.(\d\d)\.(\d\d)$", r"\1:\2:\3")
    texts = pc.replace_substring_regex(texts, r"^(\d)", r"1970-01-01 \1")
    time, is_time = _time(_fields(texts))
    is_time &= matches(texts, _DATE) & matches(texts, "1970-01-01 .*")
    return np.where(is_time, time, np.timedelta64("NaT", "us"))


def first_in_a_wrong_century(found: pa.Array, texts: pa.Array) -> int | None:
    """The first row whose year has two digits and lies in the future, as 64 for 1964 does."""
    now = pa.scalar(datetime.now(UTC).replace(tzinfo=None), STAMP)
    is_future = mask(pc.greater(found, now))
    rows = np.flatnonzero(is_future)
    years = pc.year(found.filter(is_future)).cast(pa.string()).to_pylist()
    for row, year, text in zip(rows, years, texts.filter(is_future).to_pylist()):
        if year not in text:
            return int(row)
    return None


def _start_of_period(text: str) -> str:
    """The first day of a month, an ISO week or a quarter. Other text stays as it is."""
    words = re.sub(r"[-/., ]+", " ", text)
    if quarter := _QUARTER.fullmatch(words):
        return f"{quarter[1] or quarter[4]}-{3 * int(quarter[2] or quarter[3]) - 2:02}-01"
    if week := re.fullmatch(r"(\d{4}) ?w(\d\d?)", words):
        with suppress(ValueError):
            return date.fromisocalendar(int(week[1]), int(week[2]), 1).isoformat()
    if len(words) < 16 and re.search(r"\d{4}", words):
        for form in _MONTH_FORMATS:
            if month := parse_date(words, form):
                return month.date().isoformat()
    return text


def parse_date(text: str | None, form: str) -> datetime | None:
    """The date in a strptime format, or None. A week without a weekday gives its first day."""
    if re.search("%[VWU]", form) and not re.search("%[aAuwdj]", form):
        text, form = f"{text} {0 if '%U' in form else 1}", f"{form} %w"
    try:
        found = datetime.strptime(text or "", form)
    except (ValueError, re.error):
        return None
    return found.astimezone(UTC).replace(tzinfo=None) if found.tzinfo else found


def _orders(form: str | None) -> list[str]:
    """The orders of day, month and year to try: that of `form` if it has one, or else all."""
    order = "".join(re.findall("%([dmyY])", form or "")).lower()
    return [order] if order in _ORDERS else list(_ORDERS)


def _fields(texts: pa.Array) -> dict[str, pa.Array]:
    pieces = pc.extract_regex(texts, _DATE)
    return dict(zip((field.name for field in pieces.type), pieces.flatten()))


def _digits(texts: pa.Array) -> np.ndarray:
    """The pieces as numbers, with 0 for one that is absent or a word."""
    only = pc.if_else(pc.match_substring_regex(texts, r"^\d"), texts, pa.scalar("0", TEXT))
    return np.array(pc.replace_substring(only, ",", ".").cast(pa.float64()).fill_null(0))


def _days(fields: dict[str, pa.Array], order: str) -> np.ndarray:
    """The dates, or NaT for an invalid day. `order` applies only where the text is ambiguous."""
    a, b, c = (_digits(fields[name]).astype(np.int64) for name in "abc")
    name_a, name_b = (
        np.array(pc.index_in(fields[name], pa.array(_NAMES, TEXT)).fill_null(-1)) // 3 + 1
        for name in "ab"
    )
    is_open = (name_a == 0) & (name_b == 0)
    year_first = (a > 99) | (is_open & (c <= 99) & (order == "ymd"))
    month_first = ~year_first & ((name_a > 0) | (is_open & (order == "mdy")))
    year = np.where(year_first, a, c)
    month = np.where(month_first, a + name_a, b + name_b)
    day = np.where(year_first, c, np.where(month_first, b, a))
    year = np.where(year > 99, year, year + np.where(year < 69, 2000, 1900))  # as POSIX has it
    months = ((year - 1970) * 12 + month - 1).astype("datetime64[M]")
    days = months.astype("datetime64[D]") + (day - 1).astype("timedelta64[D]")
    is_real = (month >= 1) & (month <= 12) & (days.astype("datetime64[M]") == months)
    return np.where(is_real, days, np.datetime64("NaT", "D"))


def _time(fields: dict[str, pa.Array]) -> tuple[np.ndarray, np.ndarray]:
    """The time since midnight in UTC, and a mask of the times that are valid."""
    hour, minute, second, hours, minutes = (
        _digits(fields[name]) for name in ("hour", "minute", "second", "hours", "minutes")
    )
    is_real = (hour <= 24) & (minute < 60) & (second < 61)
    half = fields["half"]
    hour = np.select([matches(half, "am"), matches(half, "pm")], [hour % 12, hour % 12 + 12], hour)
    offset = (hours * 60 + minutes) * np.where(matches(fields["sign"], "-"), -1, 1)
    seconds = (hour * 60 + minute - offset) * 60 + second
    return np.round(seconds * 1e6).astype(np.int64).astype("timedelta64[us]"), is_real
