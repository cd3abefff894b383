"""Dropping the rows at the edges of a split that would leak held-out data into training."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np

from datamod.aliases import Cell
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, conflict, show
from datamod.indices import Indices
from datamod.system.durations import duration


@dataclass(frozen=True)
class Timeline:
    """The positions in time of rows that overlap, such as sliding windows.

    Time steps are numbered through all series. A row's input is the `before` steps up to its entry
    in `places`, and its target is the `after` steps from there on.
    """

    places: Indices  # ascending
    before: int
    after: int
    starts: np.ndarray  # the time of each row's first target
    ends: np.ndarray  # the time of each row's last target
    step: np.timedelta64 | float  # the mean time from one step to the next


def kept_apart(parts: Parts, timeline: Timeline) -> Parts:
    """`parts` without the rows whose input or target overlaps a target of a later split."""
    parts = dict(parts)
    for part, later in combinations(PARTS, 2):
        places, held = timeline.places[parts[part]], timeline.places[parts[later]]
        first = np.searchsorted(held, places - timeline.before - timeline.after, "right")
        is_clear = first == np.searchsorted(held, places + timeline.after)
        if len(places) and not is_clear.any():
            raise ConfigError(
                f"All {len(places):,} windows of the {part} split reach into the targets of the "
                f"{later} split.\nGive {part} a longer stretch of time, or lower dataset.horizon."
            )
        parts[part] = parts[part][is_clear]
    return parts


def with_gap(
    parts: Parts,
    times: np.ndarray,
    cutoffs: dict[str, Cell],
    gap: int | str,
    timeline: Timeline | None,
) -> Parts:
    """`parts` without the rows that end within `gap` of the start of a later part, or after it.

    A string `gap` is a duration. A number counts the timeline's steps, or without a timeline the
    distinct `times`.
    """
    parts, ends = dict(parts), times if timeline is None else timeline.ends
    if isinstance(gap, str) and times.dtype.kind != "M":
        clash = f"split.gap={gap} is a length of time, but split.by holds numbers"
        raise ConfigError(conflict(clash, "Give a number of steps"))
    for part, later in combinations(PARTS, 2):
        if not (len(rows := parts[part]) and len(parts[later])):
            continue
        start = times[parts[later]].min() if cutoffs[later] is None else cutoffs[later]
        own = ends[rows]
        if isinstance(gap, str):
            is_clear = start - own > np.timedelta64(duration(gap))
        elif timeline is not None and gap:  # plus half a step, because months vary in length
            is_clear = (start - own) / timeline.step > gap + 0.5
        else:
            earlier = np.unique(times[times < start])
            is_clear = own < np.append(earlier, start)[max(len(earlier) - gap, 0)]
        if not is_clear.any():
            lower = f"split.gap={show(gap)}" if gap else "dataset.horizon"
            raise ConfigError(
                f"None of the {part} split's {len(rows):,} rows ends early enough before the "
                f"{later} split.\nGive {part} a longer stretch of time, or lower {lower}."
            )
        parts[part] = rows[is_clear]
    return parts
