"""The part of its recording that each row of a manifest stands for."""

import math
import re
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from datamod.datasets.audio.decoding import Header
from datamod.datasets.column_names import folded, listed
from datamod.datasets.tables import Sheet
from datamod.datasets.tables.infer.columns import kind_of
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.tables import AudioFolderOptions

_UNIT = r"(time)?[(\[]?(s|secs?|seconds|ms|samples?|frames?)?[)\]]?"
_USUAL = {
    "start": re.compile(rf"(segment|clip)?(start|begin|onset|offset){_UNIT}|tmin"),
    "end": re.compile(rf"(segment|clip)?(end|stop){_UNIT}|tmax"),
    "duration": re.compile(rf"(segment|clip)?(duration|dur){_UNIT}"),
}
_SLACK = 0.05  # seconds by which a manifest's times may be rounded
_WHOLE_SLACK = 1.0  # and a duration that only describes its clip
_WHOLE_CLIPS = "dataset.start=none"


class Times(NamedTuple):
    """A column of times, with NaN for an empty cell."""

    name: str
    values: np.ndarray

    def seconds(self, rates: np.ndarray) -> np.ndarray:
        name = folded(self.name).rstrip(")]")
        if re.search("(sample|frame)s?$", name):
            return self.values / rates  # type: ignore[no-any-return]
        return self.values / 1000 if name.endswith("ms") else self.values


class Spans(NamedTuple):
    frames: np.ndarray  # [N, 2]: each row's first frame, and its number of frames
    columns: list[str]  # that give them


def read_spans(
    sheet: Sheet, option: "AudioFolderOptions", headers: dict[int, Header]
) -> Spans | None:
    """None if all rows are whole files. `headers` lacks the rows whose files cannot be read."""
    start, end, duration = _columns(sheet, option)
    if not (given := [times for times in (start, end, duration) if times]):
        return None
    rates, frames = np.full((2, len(sheet)), math.nan)
    for row, header in headers.items():
        rates[row], frames[row] = header.rate, header.frames
    whole = frames / rates
    first = np.nan_to_num(start.seconds(rates)) if start else np.zeros(len(sheet))
    lengths = end.seconds(rates) - first if end else np.full(len(sheet), math.nan)
    if duration:
        stated = duration.seconds(rates)
        if start and end and _agree(lengths / rates, stated) and not _agree(lengths, stated):
            first, lengths = first / rates, lengths / rates  # as SpeechBrain, they count frames
        lengths = np.where(np.isnan(lengths) & (stated > 0), stated, lengths)
        if not (start or end) and option.duration is None:
            _require_whole(sheet, duration.name, lengths, whole)
            return None
    # Clips that are cut already often keep their times in the recording that they came from.
    if _agree(lengths, whole) and not np.any(np.isnan(lengths) & (first > 0)):
        return None
    is_outside = (
        (first < 0) | (first >= whole) | (lengths <= 0) | (first + lengths > whole + _SLACK)
    )
    if is_outside.any():
        row = int(is_outside.argmax())
        cells = [f"{each.name}={each.values[row]:g}" for each in given]
        raise ConfigError(
            f"{sheet.where(row)} has {' and '.join(cells)}, which is no part of its file of "
            f"{whole[row]:g} s.\nGive times in seconds, or end the columns' names in _ms or "
            f"_sample. If the files are cut already, set {_WHOLE_CLIPS}."
        )
    firsts = np.fmin(np.rint(first * rates), frames - 1)
    counts = np.fmin(np.rint(lengths * rates), frames - firsts).clip(1)
    spans = np.nan_to_num(np.stack([firsts, counts], 1)).astype(np.int64)
    return Spans(spans, [times.name for times in given])


def _agree(some: np.ndarray, others: np.ndarray) -> bool:
    return not (np.abs(some - others) > _SLACK).any()


def _require_whole(sheet: Sheet, name: str, lengths: np.ndarray, whole: np.ndarray) -> None:
    """A duration without a start usually describes its file, and does not cut it."""
    if (is_short := lengths < whole - _WHOLE_SLACK).any():
        row = int(is_short.argmax())
        raise ConfigError(
            f"{sheet.where(row)} has {name}={lengths[row]:g}, but its file lasts {whole[row]:g} s."
            f"\nSet dataset.duration={name} to cut the files to it, or {_WHOLE_CLIPS} to read "
            "them whole."
        )


def _columns(sheet: Sheet, option: "AudioFolderOptions") -> list[Times | None]:
    """Of the starts, the ends and the durations."""
    if option.start == "none":
        return [None] * 3
    labels = set(map(sheet.get, listed(option.label)))
    names = [name for name in sheet.names if name not in labels]
    usual = {key: [n for n in names if form.fullmatch(folded(n))] for key, form in _USUAL.items()}
    if any("onset" in folded(name) for name in usual["start"]):  # then an offset is an end
        usual["end"] += [name for name in usual["start"] if "offset" in folded(name)]
        usual["start"] = [name for name in usual["start"] if name not in usual["end"]]
    if not (usual["start"] or usual["end"]):  # a duration such as 3:25 then only describes its file
        numeric = [n for n in usual["duration"] if kind_of(sheet.values(n)) == "numeric"]
        usual["duration"] = numeric[:1]
    return [_times(sheet, f"dataset.{key}", getattr(option, key), usual[key]) for key in _USUAL]


def _times(sheet: Sheet, key: str, wish: str | int | None, usual: list[str]) -> Times | None:
    if wish == "none" or (wish is None and not usual):
        return None
    if wish is None and len(usual) > 1:
        raise ConfigError(
            f"{' and '.join(usual)} could each give the clips' times.\nChoose with {key}."
        )
    name = usual[0] if wish is None else sheet.find(key, wish)
    values = sheet.column(key, name)
    if values.dtype.kind not in "iuf":
        if all(value is None for value in values):
            return None
        raise ConfigError(
            f"The column {name} holds times such as {sheet.cell(name, 0)!r}, which are not "
            f"numbers.\nWrite them in seconds, or set {key}=none if they choose no part of a file."
        )
    return Times(name, values.astype(np.float64))
