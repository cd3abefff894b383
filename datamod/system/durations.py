"""Lengths of time as users type them."""

import re
from datetime import timedelta

_UNITS = {"w": 604_800, "d": 86_400, "h": 3600, "min": 60, "s": 1, "ms": 0.001}  # in seconds
_DURATION = re.compile(rf"(\d{{1,6}}(?:\.\d+)?) ?({'|'.join(_UNITS)})", re.IGNORECASE | re.ASCII)


def duration(text: str) -> timedelta | None:
    """Parses text such as 30min, 12h or 7d, and returns None for any other."""
    match = _DURATION.fullmatch(text.strip())
    return timedelta(seconds=float(match[1]) * _UNITS[match[2].lower()]) if match else None


def spelled(length: timedelta) -> str:
    """Returns a duration as text, in the largest unit that divides it."""
    seconds = length.total_seconds()
    unit = next((name for name, size in _UNITS.items() if seconds % size == 0), "s")
    return f"{seconds / _UNITS[unit]:.10g}{unit}"
