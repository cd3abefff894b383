"""Estimates what an order of rows would download, for the choice of a sampler and `inspect`."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from datamod.datasets.shards.blocks import Blocks
from datamod.indices import Indices

SIMULATED_DRAWS = 200_000


class Traffic(NamedTuple):
    bytes: int
    requests: int


def each_block_once(blocks: Blocks, rows: Indices) -> Traffic:
    """The traffic if each block that holds one of the rows is fetched just once."""
    needed = np.flatnonzero(np.bincount(blocks.of(rows)))
    # A compressed file is read up to its last needed block.
    if (streams := blocks.streams) is not None:
        last = np.full(streams.max() + 1, -1)
        last[streams[needed]] = needed
        needed = np.flatnonzero(np.arange(len(streams)) <= last[streams])
    return Traffic(int(blocks.fetched[needed].sum()), len(needed))


def simulated(blocks: Blocks, first_rows: Indices, draws: int, limit: int) -> Traffic:
    """The traffic of `draws` rows through an LRU cache of `limit` bytes.

    It is simulated for `first_rows`, and extrapolated from their second half.
    """
    order = blocks.of(first_rows[:SIMULATED_DRAWS])
    is_fetched, used = np.zeros(len(order), bool), 0
    held: OrderedDict[int, int] = OrderedDict()
    for draw, (block, size) in enumerate(zip(order.tolist(), blocks.stored[order].tolist())):
        if block in held:
            held.move_to_end(block)
            continue
        held[block], is_fetched[draw] = size, True
        used += size
        while used > limit and len(held) > 1:
            used -= held.popitem(last=False)[1]
    half = len(order) // 2
    scale = (draws - len(order)) / max(len(order) - half, 1)
    costs = blocks.fetched[order] * is_fetched, is_fetched
    return Traffic(*(int(cost.sum() + scale * cost[half:].sum()) for cost in costs))
