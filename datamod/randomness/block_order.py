"""A shuffle that keeps to a few blocks of neighbouring rows at a time.

The blocks are taken evenly from all over the data, and dealt into lanes of equal length. A lane
shuffles the rows of a window of its blocks, and then goes on to the next window. Draws take the
lanes in turn, so a rank keeps to its own lanes if the world size divides their number.

Planning takes time and memory for each block, and none for each row.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from datamod.indices import Floats, Indices
from datamod.randomness.permutations import Order, random_bits, uniform
from datamod.randomness.seeding import derive

OPEN_FILES = 48  # compressed ones, over all lanes
_FEISTEL_ROUNDS = 6
_ONE = np.uint64(1)


def block_order(bounds: Indices, lanes: int, window: int, key: int) -> Order:
    """Return an order with each row once. Block b has rows `bounds[b]` up to `bounds[b + 1]`."""
    total, filled = int(bounds[-1]), np.flatnonzero(np.diff(bounds))
    blocks = filled[evenly(len(filled), derive(key, "blocks"))]
    sizes = np.diff(bounds)[blocks]
    starts, owners = _deal(sizes, lanes, window, derive(key, "lanes"))

    # The line is all lanes end to end, as they were dealt.
    in_line = owners.repeat(np.diff(starts)).argsort(kind="stable")
    line_ends = sizes[in_line].cumsum()
    to_row = bounds[blocks[in_line] + 1] - line_ends
    by_lane = owners.argsort(kind="stable")
    lane_of, window_ends = owners[by_lane], np.add.reduceat(sizes, starts[:-1])[by_lane].cumsum()
    line_bounds = np.r_[0, window_ends][lane_of.searchsorted(np.arange(lanes + 1))]
    line_starts, held = line_bounds[:-1], np.diff(line_bounds)

    # Short lanes end with what the long ones have over, so a shared block is fetched only once.
    due = (total - np.arange(lanes) + lanes - 1) // lanes
    spare, short = np.maximum(held - due, 0), np.maximum(due - held, 0)
    lane_starts, spare_ends = due.cumsum() - due, spare.cumsum()
    to_spare, spare_to_line = short.cumsum() - short - held, line_starts + held - spare_ends
    offsets = np.minimum(window_ends - line_starts[lane_of], due[lane_of])
    cuts = np.sort(np.concatenate([lane_starts, lane_starts[lane_of] + offsets, [total]]))

    def at(positions: Indices) -> Indices:
        offset, lane = np.divmod(positions, lanes)
        offset = _in_windows(lane_starts[lane] + offset, cuts, key) - lane_starts[lane]
        place = line_starts[lane] + offset
        borrowed = np.flatnonzero(offset >= held[lane])
        spared = to_spare[lane[borrowed]] + offset[borrowed]
        place[borrowed] = spared + spare_to_line[np.searchsorted(spare_ends, spared, side="right")]
        return place + to_row[np.searchsorted(line_ends, place, side="right")]

    return Order(total, at)


def streamed_order(
    bounds: Indices, lanes: int, window: int, key: int, *, streams: Indices, fits: bool
) -> Order:
    """Like `block_order`, for files that can only be read from their start, such as gzipped ones.

    `streams` has the file of each block. A lane has whole files, and goes through a few at a time.
    If the data `fits` the cache, it only begins so, and then takes its blocks evenly.
    """
    total, together = int(bounds[-1]), max(OPEN_FILES // lanes, 1)
    due = (total - np.arange(lanes) + lanes - 1) // lanes
    runs, widths = [], []
    for lane, own in enumerate(_lanes_of_files(bounds, streams, due, together, key)):
        first = min(together, window, len(own))
        if fits:
            own[first:] = own[first:][evenly(len(own) - first, derive(key, "blocks", lane))]
        # The windows grow, so that a start is quick, and differ, so that lanes fetch in turn.
        growing = np.r_[first, first * (1 + lane / lanes) * 2.0 ** np.arange(1, 32)]
        ends = np.r_[growing.clip(1, window), [window] * (len(own) // window)].astype(int).cumsum()
        runs.append(own)
        widths.append(np.diff(ends[ends < len(own)], prepend=0, append=len(own)))
    starts, stops = np.concatenate(runs).T
    line_bounds, lane_starts = np.r_[0, (stops - starts).cumsum()], due.cumsum() - due
    cuts = line_bounds[np.r_[0, np.concatenate(widths).cumsum()]]

    def at(positions: Indices) -> Indices:
        offset, lane = np.divmod(positions, lanes)
        place = _in_windows(lane_starts[lane] + offset, cuts, key)
        run = line_bounds.searchsorted(place, "right") - 1
        return starts[run] + place - line_bounds[run]  # type: ignore[no-any-return]

    return Order(total, at)


def _lanes_of_files(
    bounds: Indices, streams: Indices, due: Indices, together: int, key: int
) -> Iterator[Indices]:
    """For each lane, the start and stop of the runs that make up its `due` rows."""
    filled = np.flatnonzero(np.diff(bounds))
    _, heads, counts = np.unique(streams[filled], return_index=True, return_counts=True)
    files = evenly(len(heads), derive(key, "files"))
    rows = np.add.reduceat(np.diff(bounds)[filled], heads)
    owners = _deal_files(rows[files], len(due))
    kept, spare = [], []
    for lane, wanted in enumerate(due):
        own = files[owners == lane]
        within = np.arange(counts[own].sum()) - (counts[own].cumsum() - counts[own]).repeat(
            counts[own]
        )
        turns = (np.arange(len(own)) // together).repeat(counts[own])
        in_line = (turns + within / counts[own].repeat(counts[own])).argsort(kind="stable")
        blocks = filled[(heads[own].repeat(counts[own]) + within)[in_line]]
        runs = np.stack([bounds[blocks], bounds[blocks + 1]], axis=1)
        # A long lane gives away the heads of its last files, which cost others the least to read.
        early = np.diff(runs[turns < turns.max(initial=0)]).sum()
        before, rest = _parted(runs, min(early, wanted))
        given, after = _parted(rest, rows[own].sum() - wanted)
        kept.append(np.r_[before, after])
        spare.append(given)
    left = np.concatenate(spare)
    for runs, wanted in zip(kept, due):
        borrowed, left = _parted(left, wanted - np.diff(runs).sum())
        yield np.r_[runs, borrowed]


def _deal_files(sizes: Indices, lanes: int) -> Indices:
    """Each file's lane: the shortest. The last go by falling size, so that lanes end up alike."""
    last = max(len(sizes) - 3 * lanes, 0)
    queue, owners = [(0, lane) for lane in range(lanes)], np.empty_like(sizes)
    for file in np.r_[:last, last + np.argsort(-sizes[last:], kind="stable")].tolist():
        held, lane = queue[0]
        owners[file] = lane
        heapq.heapreplace(queue, (held + sizes.item(file), lane))
    return owners


def _parted(runs: Indices, count: int) -> tuple[Indices, Indices]:
    """The runs of the first `count` rows, and those of the others."""
    starts, stops = runs.T
    cuts = (stops + count - (stops - starts).cumsum()).clip(starts, stops)
    return np.c_[starts, cuts][starts < cuts], np.c_[cuts, stops][cuts < stops]


def _in_windows(slots: Indices, cuts: Indices, key: int) -> Indices:
    """Where a shuffle between each two `cuts` takes these slots."""
    after = np.searchsorted(cuts, slots, side="right")
    first = cuts[after - 1]
    keys = random_bits(derive(key, "windows"), first)
    return first + _shuffle(slots - first, cuts[after] - first, keys)  # type: ignore[no-any-return]


def weighted_block_order(
    bounds: Indices,
    weights: Floats,
    draws: int,
    lanes: int,
    window: int,
    key: int,
    each_once: Callable[[Indices, int, int, int], Order] = block_order,
) -> Order:
    """Each row as often as its weight is due, rounded up or down by chance.

    The draws are evenly apart on the line of all weights, so those of a block are neighbours too.
    """
    ends = np.cumsum(weights / weights.max())
    ends *= draws / ends[-1]
    ends += uniform(derive(key, "rounding"), np.arange(1))
    ends = np.minimum(ends, draws).astype(np.int64)  # the draws up to and with each row
    ends[np.flatnonzero(weights)[-1] :] = draws
    order = each_once(np.where(bounds, ends[bounds - 1], 0), lanes, window, key)
    return Order(draws, lambda positions: np.searchsorted(ends, order.at(positions), side="right"))


def evenly(count: int, key: int) -> Indices:
    """Return a shuffle of `range(count)` in which any stretch is spread evenly over the range."""
    turns = np.zeros(1, np.int64)
    while (nodes := len(turns)) < count:
        flips = (random_bits(key, np.arange(nodes, 2 * nodes)) >> np.uint64(63)).view(np.int64)
        turns = np.stack([turns + flips * nodes, turns + (1 - flips) * nodes], axis=1).ravel()
    by_turn = np.full(len(turns), -1)
    by_turn[turns[np.arange(count) * len(turns) // max(count, 1)]] = np.arange(count)
    return by_turn[by_turn >= 0]


def _deal(sizes: Indices, lanes: int, window: int, key: int) -> tuple[Indices, Indices]:
    """Where each window starts among the blocks, and its lane: the one that runs out next.

    So the blocks that are open at any time are about one stretch of their order.
    """
    # The first windows differ in length, so that the lanes do not all fetch at once.
    firsts = np.r_[0, np.cumsum(1 + np.arange(lanes) * window // lanes)]
    starts = np.r_[firsts[:-1], firsts[-1] : len(sizes) : window]
    starts = np.append(starts[starts < len(sizes)], len(sizes))
    rows = np.add.reduceat(sizes, starts[:-1])
    # Lanes that took their turns in step would each keep to some stretches of the data.
    delays = random_bits(key, np.arange(len(rows))) % np.uint64(sizes.sum() // len(sizes) + 1)
    # A lane is one int, with its place in time above its number, so that a heap finds it.
    queue, held, owners = [lane - lanes for lane in range(lanes)], [0] * lanes, []
    for count, delay in zip(rows.tolist(), delays.tolist()):
        owners.append(lane := queue[0] % lanes)
        held[lane] += count
        heapq.heapreplace(queue, (held[lane] + delay) * lanes + lane)
    return starts, np.array(owners)


def _shuffle(values: Indices, counts: Indices, keys: NDArray[np.uint64]) -> Indices:
    """A Feistel network for each value, over its own count and with its own key."""
    bits = np.maximum(np.frexp(counts - 1)[1], 2).astype(np.uint64)
    shuffled, left = values.astype(np.uint64), np.arange(len(values))
    while len(left):  # results past their count go through it again
        low_bits, key = bits[left] >> _ONE, keys[left]
        masks = (_ONE << low_bits) - _ONE, (_ONE << bits[left] - low_bits) - _ONE
        halves = [shuffled[left] & masks[0], shuffled[left] >> low_bits]
        for number in range(_FEISTEL_ROUNDS):
            side = number % 2
            halves[side] += random_bits(number << 56, halves[1 - side] + key)
            halves[side] &= masks[side]
        shuffled[left] = halves[1] << low_bits | halves[0]
        left = left[shuffled.view(np.int64)[left] >= counts[left]]
    return shuffled.view(np.int64)
