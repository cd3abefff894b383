"""A shuffle for data that is fetched in blocks of rows, which needs only a few blocks at a time.

The blocks are taken evenly from all over the data, and dealt into "lanes": sequences of rows of
equal length. A lane shuffles the rows of a window of its blocks, and then goes on to the next
window. Draws take the lanes in turn, so a rank reads only its own lanes if the world size divides
the number of lanes. Planning takes time and memory for each block, and none for each row.

Planning takes time and memory for each block, and none for each row.
"""

import heapq
from collections.abc import Callable, Iterator

import numpy as np
from numpy.typing import NDArray

from datamod.indices import Floats, Indices
from datamod.randomness.permutations import Order, random_bits, uniform
from datamod.randomness.seeding import derive

OPEN_FILES = 48  # the compressed files that are open at once, over all lanes
_FEISTEL_ROUNDS = 6
_ONE = np.uint64(1)


def block_order(bounds: Indices, lanes: int, window: int, key: int) -> Order:
    """Return an order with each row once. Block b has rows `bounds[b]` up to `bounds[b + 1]`."""
    total, filled = int(bounds[-1]), np.flatnonzero(np.diff(bounds))
    blocks = filled[evenly(len(filled), derive(key, "blocks"))]
    sizes = np.diff(bounds)[blocks]
    starts, owners = _deal(sizes, lanes, window, derive(key, "lanes"))

    # The "line" is the concatenation of all lanes, as they were dealt.
    in_line = owners.repeat(np.diff(starts)).argsort(kind="stable")
    line_ends = sizes[in_line].cumsum()
    to_row = bounds[blocks[in_line] + 1] - line_ends
    by_lane = owners.argsort(kind="stable")
    lane_of, window_ends = owners[by_lane], np.add.reduceat(sizes, starts[:-1])[by_lane].cumsum()
    line_bounds = np.r_[0, window_ends][lane_of.searchsorted(np.arange(lanes + 1))]
    line_starts, held = line_bounds[:-1], np.diff(line_bounds)

    # Short lanes end with the long lanes' surplus rows, so a shared block is fetched only once.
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

    `streams` has the file of each block. A lane has whole files, and reads a few at a time. If the
    data `fits` the cache, only a lane's first blocks are in that order; the rest are taken evenly.
    """
    total, together = int(bounds[-1]), max(OPEN_FILES // lanes, 1)
    due = (total - np.arange(lanes) + lanes - 1) // lanes
    runs, widths = [], []
    for lane, own in enumerate(_lanes_of_files(bounds, streams, due, together, key)):
        first = min(together, window, len(own))
        if fits:
            own[first:] = own[first:][evenly(len(own) - first, derive(key, "blocks", lane))]
        # Windows start small for a quick start, and differ by lane so that lanes fetch in turn.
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
        # A long lane gives away the start of its last files, the cheapest part for others to read.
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
    """Assign each file to the shortest lane. The last files go largest first, to even lanes out."""
    last = max(len(sizes) - 3 * lanes, 0)
    queue, owners = [(0, lane) for lane in range(lanes)], np.empty_like(sizes)
    for file in np.r_[:last, last + np.argsort(-sizes[last:], kind="stable")].tolist():
        held, lane = queue[0]
        owners[file] = lane
        heapq.heapreplace(queue, (held + sizes.item(file), lane))
    return owners


def _parted(runs: Indices, count: int) -> tuple[Indices, Indices]:
    """The runs of the first `count` rows, and the runs of the remaining rows."""
    starts, stops = runs.T
    cuts = (stops + count - (stops - starts).cumsum()).clip(starts, stops)
    return np.c_[starts, cuts][starts < cuts], np.c_[cuts, stops][cuts < stops]


def _in_windows(slots: Indices, cuts: Indices, key: int) -> Indices:
    """The positions of `slots` after a shuffle within each window. `cuts` bound the windows."""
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
    """Return an order with each row in proportion to its weight, rounded up or down at random.

    This is systematic sampling of the cumulative weights, so a block's draws are contiguous too.
    """
    ends = np.cumsum(weights / weights.max())
    ends *= draws / ends[-1]
    ends += uniform(derive(key, "rounding"), np.arange(1))
    ends = np.minimum(ends, draws).astype(np.int64)  # the cumulative draws, including each row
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
    """Return each window's first block, and its lane, which is the lane that runs out next.

    So the blocks in use at any time are roughly consecutive in the blocks' order.
    """
    # The first windows differ in length, so that the lanes do not all fetch at once.
    firsts = np.r_[0, np.cumsum(1 + np.arange(lanes) * window // lanes)]
    starts = np.r_[firsts[:-1], firsts[-1] : len(sizes) : window]
    starts = np.append(starts[starts < len(sizes)], len(sizes))
    rows = np.add.reduceat(sizes, starts[:-1])
    # Without random delays, lanes would take strict turns and each see only some of the data.
    delays = random_bits(key, np.arange(len(rows))) % np.uint64(sizes.sum() // len(sizes) + 1)
    # Each heap entry is one int: the time at which a lane runs out * lanes + the lane's number.
    queue, held, owners = [lane - lanes for lane in range(lanes)], [0] * lanes, []
    for count, delay in zip(rows.tolist(), delays.tolist()):
        owners.append(lane := queue[0] % lanes)
        held[lane] += count
        heapq.heapreplace(queue, (held[lane] + delay) * lanes + lane)
    return starts, np.array(owners)


def _shuffle(values: Indices, counts: Indices, keys: NDArray[np.uint64]) -> Indices:
    """Permute each value within `range(count)` by a Feistel network, with its own count and key."""
    bits = np.maximum(np.frexp(counts - 1)[1], 2).astype(np.uint64)
    shuffled, left = values.astype(np.uint64), np.arange(len(values))
    while len(left):  # cycle walking: results that are out of range go through again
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
