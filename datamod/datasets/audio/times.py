"""Reads a manifest's start, end and duration columns, which choose a part of each recording."""

import math
import re
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from datamod.datasets.audio.decoding import Header
from datamod.datasets.column_names import folded
from datamod.errors import ConfigError
from datamod.state_codec import digest

_SLACK = 0.05  # seconds by which times may be rounded


class Times(NamedTuple):
    """A column of times, with NaN for an empty cell."""

    name: str
    values: np.ndarray
    in_a_second: int | None  # units in a second; None if the values count frames

    @classmethod
    def of(cls, key: str, name: str, values: np.ndarray) -> Self:
        """The times of a column, in seconds unless its name ends in ms, sample or frame."""
        if values.dtype.kind not in "iuf" and (cells := [v for v in values if v is not None]):
            raise ConfigError(
                f"The column {name} holds times such as {str(cells[0])!r}, which are not numbers.\n"
                f"Write them in seconds, or set {key}=none if they choose no part of a file."
            )
        ending = folded(name).rstrip(")]")
        if re.search("(sample|frame)s?$", ending):
            return cls(name, values.astype(np.float64), None)
        return cls(name, values.astype(np.float64), 1000 if ending.endswith("ms") else 1)

    def seconds(self, row: int, rate: int) -> float:
        return float(self.values[row]) / (self.in_a_second or rate)


@dataclass
class ClipTimes:
    """A manifest's columns of times."""

    way_out: str  # how to read the files whole, for messages
    start: Times | None = None
    end: Times | None = None
    duration: Times | None = None

    def identity(self) -> list[object]:
        columns = (self.start, self.end, self.duration)
        return [each and [each.name, digest(each.values)] for each in columns]

    def span(self, row: int, header: Header, where: object) -> tuple[int, int] | None:
        """The row's first frame, and its number of frames. None if it is the whole file."""
        columns, rate = (self.start, self.end, self.duration), header.rate
        first, last, stated = (each.seconds(row, rate) if each else math.nan for each in columns)
        first = 0 if math.isnan(first) else first
        length, whole = last - first, header.frames / rate
        if abs(length / rate - stated) <= _SLACK < abs(length - stated):
            # Start and end count frames, as in SpeechBrain.
            first, length = first / rate, length / rate
        if math.isnan(length):
            length = stated if stated > 0 else whole - first
        # A clip that is cut already often keeps its times in the recording that it came from.
        if abs(length - whole) <= _SLACK and (first == 0 or first + length > whole + _SLACK):
            return None
        if not (0 <= first < whole and 0 < length <= whole - first + _SLACK):
            cells = [f"{each.name}={each.values[row]:g}" for each in columns if each]
            raise ConfigError(
                f"{where} has {' and '.join(cells)}, which is no part of its file of {whole:g} s.\n"
                "Give times in seconds, or end the columns' names in _ms or _sample. If the files "
                f"are cut already, {self.way_out}."
            )
        start = min(round(first * rate), header.frames - 1)
        return start, max(min(round(length * rate), header.frames - start), 1)
