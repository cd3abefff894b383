"""Draws audio waveforms and time-series windows as SVG lines for the HTML report."""

from collections.abc import Callable, Iterable, Mapping

import numpy as np

from datamod.aliases import Sample
from datamod.datasets.reader import Fitted
from datamod.datasets.ready.scan import named_values
from datamod.indices import Indices
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected
from datamod.inspection.render.shown import Curves, Examples

_SHOWN, _SECONDS = 12, 3.0  # the most samples to show, and the time limit for reading them
_WIDTH, _HEIGHT = 320, 100  # as in page.html
_MOST_LINES = 4  # for one field
_Drawing = tuple[list[tuple[str, str]], str]  # `Curves.lines`, and a caption on their scale


def gather_curves(inspected: Inspected, positions: Indices | None) -> Examples | None:
    """Returns the transformed training samples at `positions`; None unless audio or series."""
    if positions is None:
        return None
    rows = inspected.factory.numbers("train")
    read = inspected.samples(inspected.factory.view("train"), positions, _SHOWN, _SECONDS)
    return curves_of(inspected, ((int(rows[at]), named_values(sample)) for at, sample in read))


def curves_of(
    inspected: Inspected, samples: Iterable[tuple[int, Mapping[str, Sample]]]
) -> Examples | None:
    """Returns curves as `gather_curves` does, for (row, fields) pairs already read."""
    data, found = inspected.data, []
    if data.input.kind not in _KINDS:
        return None
    (draw, note), names = _KINDS[data.input.kind], map(data.field_name, ("input", "target"))
    fields = [name for name in names if name is not None]
    for row, values in samples:
        arrays = [as_array(values[name]) for name in fields if hasattr(values.get(name), "shape")]
        if not arrays or arrays[0].ndim != 2 or not arrays[0].size:
            return None
        lines, about = draw(data.input_state, *arrays)
        if (code := inspected.classes_of(np.array([row]))) is not None:
            about = f"{inspected.class_names[code[0]]}; {about}"
        place = ", ".join(data.reader.readable(row).values())
        found.append(Curves(lines, [about, place or f"row {row}"]))
    return Examples(note=note, curves=found) if found else None


def _waveform(fitted: Fitted, audio: np.ndarray, *_: object) -> _Drawing:
    channels = np.nan_to_num(audio[:_MOST_LINES].astype(float), posinf=0, neginf=0)
    peak, length = np.abs(channels).max(), audio.shape[1]
    lanes = channels / (2.2 * peak or 1) - np.arange(len(channels))[:, None]
    lines = [("input", _points(lane, 0, length, 0.5 - len(lanes), 0.5)) for lane in lanes]
    rate = fitted.get("sample_rate")
    return lines, f"{f'{length / rate:.3g} s' if rate else f'{length:,} steps'}, peak {peak:.2g}"


def _window(fitted: Fitted, past: np.ndarray, label: np.ndarray | None = None) -> _Drawing:
    """Returns the lines and value range of a window's past and forecast, in the label's units.

    The past of each label is the input column at the same index, with its scaling undone.
    """
    label = np.empty((0, 1)) if label is None else label.reshape((*label.shape[:1], -1))
    count = min(label.shape[-1], past.shape[1], _MOST_LINES)
    known = past[:, :count].astype(float)
    for column, fit in zip(known.T, fitted.get("columns", ())):
        column[:] = column * fit["scale"] + fit["centre"]
    whole = np.nan_to_num(np.vstack([known, label[..., :count]]), posinf=0, neginf=0)
    low, high, last = whole.min(), whole.max(), len(past) - 1
    lines = [("input", _points(each[: last + 1], 0, len(each), low, high)) for each in whole.T]
    lines += [("target", _points(each[last:], last, len(each), low, high)) for each in whole.T]
    return lines, f"{low:.5g} to {high:.5g}"


def _points(values: np.ndarray, first: int, total: int, low: float, high: float) -> str:
    """Returns the SVG points of `values`, which start at step `first` of `total`.

    Where many values share a pixel, their range is drawn.
    """
    places = np.arange(len(values))
    if total > 4 * _WIDTH:
        places = places[:: total // _WIDTH]
        ends = np.minimum.reduceat(values, places), np.maximum.reduceat(values, places)
        places, values = places.repeat(2), np.stack(ends, 1).ravel()
    xs = (first + places) * _WIDTH / max(total - 1, 1)
    ys = _HEIGHT * ((high - values) / (high - low) if high > low else np.full(len(values), 0.5))
    return " ".join(f"{x:.1f},{y:.1f}" for x, y in zip(xs, ys))


_KINDS: dict[str, tuple[Callable[..., _Drawing], str]] = {
    "audio": (_waveform, "Training clips after their transforms, each scaled to its peak."),
    "series": (
        _window,
        "Training windows in the label's units: its past in blue, and what is to be forecast in "
        "amber. The time is that of the last known step.",
    ),
}
