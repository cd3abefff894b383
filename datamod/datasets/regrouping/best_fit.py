"""Best-fit-decreasing packing, from lengths alone. Saved state relies on its exact result."""

from array import array
from bisect import bisect_left, insort
from itertools import pairwise

import numpy as np

from datamod.indices import Indices

# A pool's last pack is half empty on average, so pools are measured in packs and not in samples.
POOL_PACKS = 4096
_SHIFT = 32


def best_fit(lengths: Indices, size: int, pool_packs: int = POOL_PACKS) -> tuple[Indices, Indices]:
    """The items' positions, pack after pack, and the number of items in each pack.

    Lengths are from 1 to `size`. Only neighbours share a pack: those in one pool, which holds about
    `pool_packs` × `size` tokens. Packs, and the items in each, keep the order of the items.
    """
    ends = lengths.cumsum()
    pools = max(round(int(ends[-1]) / (pool_packs * size)), 1) if len(ends) else 0
    cuts = [int(np.searchsorted(ends, int(ends[-1]) * n // pools)) for n in range(1, pools)]
    order, counts = np.empty(len(lengths), np.int64), [np.zeros(0, np.int64)]
    for start, stop in pairwise(sorted({0, *cuts, len(lengths)})):
        packs = _fill(lengths[start:stop], size)
        firsts = np.full(packs.max() + 1, len(packs))
        np.minimum.at(firsts, packs, np.arange(len(packs)))
        order[start:stop] = start + firsts[packs].argsort(kind="stable")
        counts.append(np.bincount(packs)[firsts.argsort()])
    return order, np.concatenate(counts)


def _fill(lengths: Indices, size: int) -> Indices:
    """Each item's pack. The longest goes first, into the fullest pack that has room for it."""
    longest_first = (-lengths).argsort(kind="stable")
    # A pack is one int, with its free room above its number, so that a sorted list finds it.
    needs = (lengths[longest_first] << _SHIFT).tolist()
    roomy: list[int] = []
    chosen, empty, least = array("q"), size << _SHIFT, needs[-1]
    for need in needs:
        if roomy and roomy[-1] >= need:
            pack = roomy.pop(bisect_left(roomy, need)) - need
        else:
            pack, empty = empty - need, empty + 1
        chosen.append(pack)
        if pack >= least:
            insort(roomy, pack)
    packs = np.empty(len(lengths), np.int64)
    packs[longest_first] = np.frombuffer(chosen, np.int64) & ((1 << _SHIFT) - 1)
    return packs
