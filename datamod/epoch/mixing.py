"""The order of a mixture: one endless run of draws, which the epochs only cut into lengths.

Each part has a stretch of a circle, as wide as its share. Every draw turns a pointer on by the same
angle, and goes to the part that it points at. That part gives its next row, and begins a new lap
when it has given them all. How often the pointer has been in a stretch is a sum that takes
logarithmic time, so any draw is found without those before it.
"""

import math
from bisect import bisect_right
from collections.abc import Callable, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, count, pairwise
from typing import Any, NamedTuple

import numpy as np

from datamod.errors import StateError
from datamod.indices import Indices
from datamod.randomness.permutations import BLOCK, Order
from datamod.randomness.seeding import derive
from datamod.samplers import ArraySampler
from datamod.state_codec import require_version

VERSION = 1
_CIRCLE = 1 << 40
# A rank sees every n-th draw, and so n times this angle. It was searched for, so that 1,000 turns
# spread evenly for each of the world sizes that the tests list.
_ANGLE = 421_277_274_099


class Phase(NamedTuple):
    start: int  # in draws since the run began, over all ranks
    widths: tuple[int, ...]  # of the parts' stretches; their sum is the circle

    @classmethod
    def of(cls, start: int, weights: Sequence[Fraction]) -> "Phase":
        ends = [end * _CIRCLE // sum(weights) for end in accumulate(weights)]
        return cls(start, tuple(end - before for before, end in pairwise([0, *ends])))


class MixedPart(NamedTuple):
    first_row: int  # among the rows of all parts
    sampler: ArraySampler  # one of its epochs is a lap


class PartsSampler(ArraySampler):
    """Draws from each source in the shares of the phase. The first phase starts at 0."""

    def __init__(
        self, sources: Mapping[str, MixedPart], phases: Sequence[Phase], draws: int, seed: int
    ) -> None:
        self.sources, self._draws, self._seed, self._epoch = dict(sources), draws, seed, 0
        self.phases = self._planned = list(phases)

    def __len__(self) -> int:
        return self._draws

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def describe(self) -> str:
        """Without the shares, which may change: `history` has those."""
        parts = ", ".join(
            f"{name}: {each.sampler.describe()}" for name, each in self.sources.items()
        )
        return f"parts({len(self)} of {parts})"

    def order(self, key: int) -> Order:
        """A lap goes on from one epoch into the next, so `set_epoch` decides, and not `key`."""
        dial, first = _Dial(self.phases, self._seed), self._epoch * len(self)
        readers = [self._reader(name) for name in self.sources]

        def rows_between(start: int, stop: int) -> Indices:
            owners, rows = dial.owners(start, stop), np.empty(stop - start, np.int64)
            for part, before in enumerate(dial.counts_before(start)):
                if len(own := np.flatnonzero(owners == part)):
                    rows[own] = readers[part](before, before + len(own))
            return rows

        def at(positions: Indices) -> Indices:
            draws, rows = first + positions, np.empty_like(positions)
            by_time = draws.argsort(kind="stable")
            runs = draws[by_time] // BLOCK + np.searchsorted(dial.starts, draws[by_time], "right")
            for run in filter(len, np.split(by_time, np.flatnonzero(np.diff(runs)) + 1)):
                start, last = draws[run[[0, -1]]].tolist()
                rows[run] = rows_between(start, last + 1)[draws[run] - start]
            return rows

        return Order(len(self), at)

    def history(self) -> dict[str, Any]:
        phases = [[phase.start, list(phase.widths)] for phase in self.phases]
        return {"version": VERSION, "phases": phases}

    def continue_from(self, history: Any, draw: int) -> bool:
        """Keep the draws before `draw` as they were. True if the shares from there on differ."""
        if not draw:
            self.phases = self._planned
            return False
        saved = self._parse(history)
        current = _in_force(self._planned, draw)
        self.phases = [phase for phase in saved if phase.start < draw]
        if current.widths != self.phases[-1].widths:
            self.phases.append(current._replace(start=draw))
        self.phases += [phase for phase in self._planned if phase.start > draw]
        return current.widths != _in_force(saved, draw).widths

    def _parse(self, history: Any) -> list[Phase]:
        require_version(history, VERSION, "mixture")
        try:
            phases = [Phase(int(start), tuple(map(int, each))) for start, each in history["phases"]]
            starts = [phase.start for phase in phases]
            if starts[0] or starts != sorted(set(starts)):
                raise ValueError(f"its phases start at {starts}")
            for _, widths in phases:
                if len(widths) != len(self.sources) or min(widths) < 0 or not sum(widths):
                    raise ValueError(f"{widths} are not the shares of {len(self.sources)} parts")
        except (LookupError, TypeError, ValueError) as error:
            raise StateError(f"This mixture state is damaged ({error!r}).") from None
        return phases

    def _reader(self, name: str) -> Callable[[int, int], Indices]:
        """Gives the rows of a span of the source's own draws."""
        (first_row, sampler), key = self.sources[name], derive(self._seed, "part", name)
        order_of = lru_cache(1)(lambda lap: sampler.checked_order(derive(key, lap)))
        size = len(sampler)

        def read(start: int, stop: int) -> Indices:
            laps = range(start // size, (stop - 1) // size + 1)
            spans = (order_of(n)[max(start - n * size, 0) : stop - n * size] for n in laps)
            return first_row + np.concatenate(list(spans))

        return read


class _Dial:
    """Which part each draw goes to."""

    def __init__(self, phases: Sequence[Phase], seed: int) -> None:
        self._phases, self._offset = phases, derive(seed, "mixture")
        self.starts = [phase.start for phase in phases]
        self._counts = [[0] * len(phases[0].widths)]  # as each phase starts
        for number, following in enumerate(phases[1:]):
            self._counts.append(self._counts_in(number, following.start))

    def owners(self, start: int, stop: int) -> Indices:
        """Of draws in one phase."""
        widths = _in_force(self._phases, start).widths
        circle, angle, place = self._pointer(widths, start)
        places = (place + angle * np.arange(stop - start)) % circle
        return np.searchsorted(np.cumsum(widths), places, "right")

    def counts_before(self, draw: int) -> list[int]:
        return self._counts_in(bisect_right(self.starts, draw) - 1, draw)

    def _counts_in(self, number: int, draw: int) -> list[int]:
        start, widths = self._phases[number]
        circle, angle, place = self._pointer(widths, start)
        # The pointer is in a stretch if it has passed its start once more often than its end.
        passes = [
            _floor_sum(draw - start, angle, place + circle - mark, circle)
            for mark in accumulate(widths, initial=0)
        ]
        return [n + one - other for n, (one, other) in zip(self._counts[number], pairwise(passes))]

    def _pointer(self, widths: Sequence[int], draw: int) -> tuple[int, int, int]:
        """It visits every place once before any again, so widths of the parts' sizes are exact."""
        circle = sum(widths)
        angle = next(n for n in count(_ANGLE * circle // _CIRCLE) if math.gcd(n, circle) == 1)
        return circle, angle, (self._offset + draw * angle) % circle


def _in_force(phases: Sequence[Phase], draw: int) -> Phase:
    return phases[bisect_right(phases, draw, key=lambda phase: phase.start) - 1]


def _floor_sum(terms: int, step: int, first: int, divisor: int) -> int:
    """The sum of (first + n * step) // divisor for n below `terms`, by Euclid's steps."""
    total = 0
    while terms:
        total += terms * (terms - 1) // 2 * (step // divisor) + terms * (first // divisor)
        step, first = step % divisor, first % divisor
        # What is left counts the grid points under a line, which can be counted sideways too.
        terms, first = divmod(first + terms * step, divisor)
        step, divisor = divisor, step
    return total
