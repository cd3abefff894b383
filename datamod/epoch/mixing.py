"""The sampling order of a weighted mixture of datasets ("parts"), which can resume at any draw.

The order is one endless sequence of draws, cut into epochs. Each part has an arc of a circle, as
wide as its share. Every draw turns a pointer by a fixed angle, and goes to the part that it points
at. That part gives its next row; one pass through all its rows is a "lap". The number of draws that
have fallen in an arc can be computed in logarithmic time, so any draw is found without those before
it.

A part that is read in blocks has "lanes", as it does outside a mixture: interleaved sequences of
rows from separate blocks. A draw takes the next row of its lane, so that a rank keeps to its own
blocks.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import lru_cache
from itertools import accumulate, count, pairwise
from typing import NamedTuple

import numpy as np

from datamod.aliases import State
from datamod.errors import StateError
from datamod.indices import Indices
from datamod.randomness.permutations import BLOCK, Order
from datamod.randomness.seeding import derive
from datamod.samplers import ArraySampler
from datamod.state_codec import require_version

VERSION = 2  # version 1 has no lanes, and is still written if no part has any
_CIRCLE = 1 << 40  # the positions on the circle
# With n ranks, each sees the pointer turn by n times this angle. The value was found by a search,
# so that 1,000 turns spread evenly for each of the world sizes that the tests list.
_ANGLE = 421_277_274_099


class Phase(NamedTuple):
    """The shares of the parts from one draw on, until the next phase starts."""

    start: int  # in draws since the run began, over all ranks
    widths: tuple[int, ...]  # of the parts' arcs; their sum is the circle

    @classmethod
    def of(cls, start: int, weights: Sequence[Fraction]) -> "Phase":
        ends = [end * _CIRCLE // sum(weights) for end in accumulate(weights)]
        return cls(start, tuple(end - before for before, end in pairwise([0, *ends])))


class MixedPart(NamedTuple):
    """One part of a mixture, and the sampler that orders its rows."""

    first_row: int  # the part's offset in the concatenation of all parts
    sampler: ArraySampler  # one epoch of this sampler is one lap
    lanes: int = 1  # position p of a lap is in lane p % lanes


class PartsSampler(ArraySampler):
    """A sampler that draws from each source in the shares of the current phase.

    An epoch has `draws` draws. The first phase must start at draw 0.
    """

    def __init__(
        self, sources: Mapping[str, MixedPart], phases: Sequence[Phase], draws: int, seed: int
    ) -> None:
        self.sources, self._draws, self._seed, self._epoch = dict(sources), draws, seed, 0
        self.phases = self._planned = list(phases)
        self._has_lanes = any(part.lanes > 1 for part in sources.values())

    @property
    def lanes(self) -> int:
        """The GCD of the parts' lane counts. If the world size divides it, ranks share no lanes."""
        own = (part.lanes for part in self.sources.values() if part.lanes > 1)
        return (math.gcd(*own) or 1) if self._has_lanes else 1

    def __len__(self) -> int:
        return self._draws

    def set_epoch(self, epoch: int) -> None:
        self._epoch = epoch

    def describe(self) -> str:
        """The sampler's fingerprint. It omits the shares, which may change and are in `history`."""
        parts = ", ".join(
            f"{name}: {each.sampler.describe()}" for name, each in self.sources.items()
        )
        return f"parts({len(self)} of {parts})"

    def order(self, key: int) -> Order:
        """The order of the epoch given to `set_epoch`. `key` is unused, since laps span epochs."""
        dial, first = _dial(tuple(self.phases), self._seed), self._epoch * len(self)
        readers = [self._reader(name) for name in self.sources]
        in_lanes = {
            number: _Lanes(dial, number, len(part.sampler), part.lanes, len(self))
            for number, part in enumerate(self.sources.values())
            if self._has_lanes and part.lanes > 1
        }

        def rows_between(start: int, stop: int) -> Indices:
            owners, rows = dial.owners(start, stop), np.empty(stop - start, np.int64)
            for part in range(len(readers)):
                if len(own := np.flatnonzero(owners == part)):
                    before = dial.visits(part, range(start))
                    turns = before + np.arange(len(own))
                    if part in in_lanes:
                        turns = in_lanes[part].turns(start + own, before)
                    rows[own] = readers[part](turns)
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

    def history(self) -> State:
        """The phases as plain data, for a checkpoint."""
        phases = [[phase.start, list(phase.widths)] for phase in self.phases]
        return {"version": VERSION if self._has_lanes else 1, "phases": phases}

    def continue_from(self, history: State, draw: int) -> bool:
        """Use the saved `history` before `draw` and the configured phases from there on.

        Returns whether the shares at `draw` differ from the saved ones.
        """
        self._has_lanes = any(part.lanes > 1 for part in self.sources.values())
        if not draw:
            self.phases = self._planned
            return False
        saved = self._parse(history)
        self._has_lanes &= history["version"] > 1  # a lap must end in the order that it began in
        current = _in_force(self._planned, draw)
        self.phases = [phase for phase in saved if phase.start < draw]
        if current.widths != self.phases[-1].widths:
            self.phases.append(current._replace(start=draw))
        self.phases += [phase for phase in self._planned if phase.start > draw]
        return current.widths != _in_force(saved, draw).widths

    def _parse(self, history: State) -> list[Phase]:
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

    def _reader(self, name: str) -> Callable[[Indices], Indices]:
        """A function from positions in the source's consecutive laps to the mixture's rows."""
        (first_row, sampler, _), key = self.sources[name], derive(self._seed, "part", name)
        order_of = lru_cache(1)(lambda lap: sampler.checked_order(derive(key, lap)))
        size = len(sampler)

        def read(turns: Indices) -> Indices:
            laps = np.split(turns, np.flatnonzero(np.diff(turns // size)) + 1)
            rows = [order_of(int(lap[0]) // size).at(lap % size) for lap in laps]
            return first_row + np.concatenate(rows)

        return read


class _Lanes:
    """Maps the draws of one part to positions in its laps of `size` rows, lane by lane.

    An epoch has `period` draws. The lanes get the part's draws almost equally often. At the end of
    a lap, a lane that has run out takes from another, so that the lap still has every row once.
    """

    def __init__(self, dial: "_Dial", part: int, size: int, lanes: int, period: int) -> None:
        self._dial, self._part, self._size, self._period = dial, part, size, period
        self._due = (size - np.arange(lanes) + lanes - 1) // lanes  # the rows in each lane
        # Lanes a large power of two apart are the likeliest to belong to the same rank.
        self._nearest = sorted(range(lanes), key=lambda gap: -math.gcd(gap, lanes & -lanes))
        self._lap_starts: dict[int, int] = {}

    def turns(self, draws: Indices, before: int) -> Indices:
        """The positions in the laps for consecutive `draws` of the part, after `before` others."""
        lap, due, lanes = before // self._size, self._due.tolist(), len(self._due)
        start, taken = self._known_before(int(draws[0]), lap)
        every = np.concatenate([*self._dial.draws_of(self._part, start, int(draws[0])), draws])
        turns, left = [], self._size - sum(taken)
        for lane in (every % self._period % lanes).tolist():
            if not left:
                lap, taken, left = lap + 1, [0] * lanes, self._size
            if taken[lane] == due[lane]:
                others = ((lane + gap) % lanes for gap in self._nearest)
                lane = next(other for other in others if taken[other] < due[other])
            turns.append(lap * self._size + taken[lane] * lanes + lane)
            taken[lane] += 1
            left -= 1
        return np.array(turns[-len(draws) :])

    def _known_before(self, draw: int, lap: int) -> tuple[int, list[int]]:
        """A draw up to `draw` at which no lane had run out in this lap, and the lanes' counts."""
        if lap not in self._lap_starts:
            self._lap_starts[lap] = bisect_left(
                range(draw), lap * self._size, key=lambda n: self._dial.visits(self._part, range(n))
            )
        start, step = self._lap_starts[lap], BLOCK // 8
        while ((taken := self._taken(start, draw)) > self._due).any():
            draw, step = max(draw - step, start), 2 * step
        return draw, taken.tolist()

    def _taken(self, start: int, stop: int) -> Indices:
        """Each lane's count of the part's draws from `start` to `stop`. Epochs begin in lane 0."""
        taken, lanes = np.zeros_like(self._due), len(self._due)
        for first in range(start - start % self._period, stop, self._period):
            draws = range(max(first, start), min(first + self._period, stop))
            taken += np.roll(_by_lane(self._dial, self._part, draws, lanes), draws.start - first)
        return taken


@lru_cache(1 << 14)  # a lap may last many epochs
def _by_lane(dial: "_Dial", part: int, draws: range, lanes: int) -> list[int]:
    return [dial.visits(part, draws[lane::lanes]) for lane in range(lanes)]


class _Dial:
    """The circle and its pointer, which assign each draw to a part."""

    def __init__(self, phases: Sequence[Phase], seed: int) -> None:
        self._phases, self._offset = phases, derive(seed, "mixture")
        self.starts = [phase.start for phase in phases]

    def owners(self, start: int, stop: int) -> Indices:
        """The part of each draw from `start` to `stop`, which must lie in one phase."""
        widths = _in_force(self._phases, start).widths
        circle, angle, place = self._pointer(widths, start)
        places = (place + angle * np.arange(stop - start)) % circle
        return np.searchsorted(np.cumsum(widths), places, "right")

    def draws_of(self, part: int, start: int, stop: int) -> Iterator[Indices]:
        """Yield arrays of the draws from `start` to `stop` that go to the part."""
        cuts = {*range(start, stop, BLOCK), *(n for n in self.starts if start < n < stop), stop}
        for first, end in pairwise(sorted(cuts)):
            yield first + np.flatnonzero(self.owners(first, end) == part)

    def visits(self, part: int, draws: range) -> int:
        """How many of the draws go to the part."""
        total, cuts = 0, [*(bisect_left(draws, start) for start in self.starts), len(draws)]
        for (_, widths), (first, end) in zip(self._phases, pairwise(cuts)):
            if first == end:
                continue
            circle, angle, place = self._pointer(widths, draws.start + first * draws.step)
            # The pointer is in an arc if it has crossed its start once more than its end.
            for sign, mark in ((1, sum(widths[:part])), (-1, sum(widths[: part + 1]))):
                passes = _floor_sum(end - first, angle * draws.step, place + circle - mark, circle)
                total += sign * passes
        return total

    def _pointer(self, widths: Sequence[int], draw: int) -> tuple[int, int, int]:
        """The circle's size, the angle of one turn, and the pointer's position at `draw`.

        The angle is coprime with the size, so the pointer visits every position once in a cycle.
        Widths that equal the parts' sizes therefore give each part exactly that many draws.
        """
        circle = sum(widths)
        angle = next(n for n in count(_ANGLE * circle // _CIRCLE) if math.gcd(n, circle) == 1)
        return circle, angle, (self._offset + draw * angle) % circle


_dial = lru_cache(8)(_Dial)


def _in_force(phases: Sequence[Phase], draw: int) -> Phase:
    return phases[bisect_right(phases, draw, key=lambda phase: phase.start) - 1]


def _floor_sum(terms: int, step: int, first: int, divisor: int) -> int:
    """The sum of (first + n * step) // divisor for n below `terms`, by Euclid's algorithm."""
    total = 0
    while terms:
        total += terms * (terms - 1) // 2 * (step // divisor) + terms * (first // divisor)
        step, first = step % divisor, first % divisor
        # What is left counts the grid points under a line, so swap the axes and count again.
        terms, first = divmod(first + terms * step, divisor)
        step, divisor = divisor, step
    return total
