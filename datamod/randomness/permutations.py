"""Random orders as pure functions of a key (a seed), computed only at the positions read.

The randomness is SplitMix64 of a counter, not a library's generator, so that a seed keeps its
order whatever NumPy and torch change.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache

import numpy as np
from numpy.typing import NDArray

from datamod.indices import Floats, Indices
from datamod.randomness.seeding import derive

BLOCK = 1 << 14  # draws computed at a time: spreads NumPy's call cost, and stays in cache
_SORTED_BITS = 20  # up to 2^20 rows a shuffle is a sort, which is exactly uniform
_FEISTEL_ROUNDS = 6


@dataclass(frozen=True)
class Order:
    """An epoch's draws, for orders that are computed only where they are read.

    Args:
        length: the number of draws in the epoch.
        at: takes an int64 array of places in the epoch, and returns an int64 array of the rows
            drawn there. It is called in any order, and must always give the same row for a place.
    """

    length: int
    at: Callable[[Indices], Indices]

    @classmethod
    def of(cls, rows: Indices) -> "Order":
        """Return the order that draws the int64 array `rows` from first to last."""
        return cls(len(rows), rows.take)

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, span: slice) -> Indices:
        return self.at(np.arange(*span.indices(self.length), dtype=np.int64))

    def blocks(self, start: int = 0) -> Iterator[Indices]:
        return (self[first : first + BLOCK] for first in range(start, self.length, BLOCK))


def random_bits(key: int, positions: NDArray[np.integer]) -> NDArray[np.uint64]:
    """Return 64 random bits for each position, by SplitMix64."""
    bits = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    bits += np.uint64(key)
    bits ^= bits >> np.uint64(30)
    bits *= np.uint64(0xBF58476D1CE4E5B9)
    bits ^= bits >> np.uint64(27)
    bits *= np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def uniform(key: int, positions: Indices) -> Floats:
    """Floats strictly between 0 and 1."""
    return ((random_bits(key, positions) >> np.uint64(12)).view(np.int64) + 0.5) * 2.0**-52


def permutation(count: int, key: int) -> Order:
    """Return a shuffle of the numbers below `count`."""
    if count > 1 << _SORTED_BITS:
        return computed_permutation(count, key)
    # Each row's number is kept in the low bits of its random number, so a sort acts as an argsort.
    tagged = np.arange(count, dtype=np.uint64)
    for first in range(0, count, BLOCK):
        rows = tagged[first : first + BLOCK]
        rows |= random_bits(key, rows) << np.uint64(_SORTED_BITS)
    tagged.sort()
    tagged &= np.uint64((1 << _SORTED_BITS) - 1)
    return Order.of(tagged.view(np.int64))


def computed_permutation(count: int, key: int) -> Order:
    """Return a shuffle that takes no memory: a Feistel network over the next power of two."""
    bits = (count - 1).bit_length()
    low_bits = np.uint64(bits // 2)
    masks = np.uint64((1 << bits // 2) - 1), np.uint64((1 << bits - bits // 2) - 1)
    keys = [derive(key, "round", number) for number in range(_FEISTEL_ROUNDS)]

    def scramble(values: NDArray[np.uint64]) -> NDArray[np.uint64]:
        halves = [values & masks[0], values >> low_bits]
        for number, round_key in enumerate(keys):
            side = number % 2
            halves[side] ^= random_bits(round_key, halves[1 - side]) & masks[side]
        return halves[1] << low_bits | halves[0]

    def at(positions: Indices) -> Indices:
        rows = scramble(positions.astype(np.uint64))
        outside = np.flatnonzero(rows >= count)
        while outside.size:
            rows[outside] = scramble(rows[outside])
            outside = outside[rows[outside] >= count]
        return rows.view(np.int64)

    return Order(count, at)


def shuffled(values: NDArray, key: int) -> NDArray:
    return values[permutation(len(values), key)[:]]


def cycled_permutations(count: int, draws: int, key: int) -> Order:
    """`draws` of `count` rows: every row once, in a new shuffle, before any comes again."""
    if draws <= count:
        return Order(draws, permutation(count, derive(key, 0)).at)
    latest: dict[int, Order] = {}

    def at(positions: Indices) -> Indices:
        laps, offsets = np.divmod(positions, count)
        by_lap, rows = np.argsort(laps, kind="stable"), np.empty_like(positions)
        numbers, firsts = np.unique(laps[by_lap], return_index=True)
        for lap, chosen in zip(numbers.tolist(), np.split(by_lap, firsts[1:])):
            if lap not in latest:
                latest.clear()
                latest[lap] = permutation(count, derive(key, lap))
            rows[chosen] = latest[lap].at(offsets[chosen])
        return rows

    return Order(draws, at)


def weighted_draws(weights: Floats, draws: int, chances: Callable[[Indices], Floats]) -> Order:
    """Return draws with replacement. `chances` gives each position a uniform number in [0, 1)."""
    ends = weights / weights.max()  # scaled first, so that huge weights cannot overflow the sum
    np.cumsum(ends, out=ends)
    ends /= ends[-1]
    # Searching from the right steps over the empty stretches of zero weights.
    return Order(draws, lambda positions: np.searchsorted(ends, chances(positions), side="right"))


def weighted_race(weights: Floats, draws: int, waits: Floats) -> Order:
    """Return draws without replacement, in order of wait / weight. It overwrites `waits`."""
    # Positive floats sort as their bits do, so each row's number is kept in the low bits of its
    # wait, and the order takes no memory of its own.
    largest, tagged = weights.max(), waits.view(np.int64)
    row_mask = (1 << len(waits).bit_length()) - 1
    with np.errstate(divide="ignore", over="ignore", invalid="ignore"):
        for first in range(0, len(waits), BLOCK):
            span = slice(first, first + BLOCK)
            wait, weight, tag = waits[span], weights[span], tagged[span]
            wait /= weight / largest
            np.fmin(wait, np.finfo(np.float64).max, out=wait)  # the tiniest weight beats a zero
            wait[weight == 0] = np.inf
            tag &= ~row_mask
            tag |= np.arange(first, first + len(tag))
    # The first batches need not wait for the whole sort.
    tagged.partition(min(BLOCK, len(tagged) - 1))
    tagged[:BLOCK].sort()
    sort_the_rest = cache(tagged[BLOCK:].sort)

    def at(positions: Indices) -> Indices:
        if positions.max(initial=0) >= BLOCK:
            sort_the_rest()
        return tagged[positions] & row_mask

    return Order(draws, at)


def exponential(key: int, count: int) -> Floats:
    """Return `count` exponentially distributed waits, for `weighted_race`."""
    waits = np.empty(count)
    for first in range(0, count, BLOCK):
        positions = np.arange(first, min(first + BLOCK, count))
        waits[first : first + BLOCK] = -np.log(uniform(key, positions))
    return waits


def regroup(blocks: Iterator[Indices], size: int) -> Iterator[Indices]:
    """Cut a stream of blocks into groups of `size`, and pull a block only once it is needed."""
    parts: list[Indices] = []
    missing = size
    for block in blocks:
        if len(block) >= missing:
            yield np.concatenate([*parts, block[:missing]]) if parts else block[:missing]
            end = len(block) - (len(block) - missing) % size
            yield from block[missing:end].reshape(-1, size)
            block, missing, parts = block[end:], size, []
        if len(block):
            parts.append(block)
            missing -= len(block)
    if parts:
        yield np.concatenate(parts)
