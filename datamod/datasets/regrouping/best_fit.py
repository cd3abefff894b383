"""The bin packing behind dataset.pack. Checkpoints rely on its exact result."""

from array import array
from bisect import bisect_left, bisect_right, insort
from collections import Counter
from itertools import pairwise

import numpy as np

from datamod.indices import Indices

# A pool's last pack is half empty on average, so pools are measured in packs and not in samples.
POOL_PACKS = 4096
_SHIFT = 32  # the low bits that hold a pack's number, in `_longest_first`
_GOOD_ENOUGH = 1.002  # try no second method within this factor of the fewest possible packs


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
        packs = _tightest(lengths[start:stop], size)
        firsts = np.full(packs.max() + 1, len(packs))
        np.minimum.at(firsts, packs, np.arange(len(packs)))
        order[start:stop] = start + firsts[packs].argsort(kind="stable")
        counts.append(np.bincount(packs)[firsts.argsort()])
    return order, np.concatenate(counts)


def _tightest(lengths: Indices, size: int) -> Indices:
    """The pack of each item, by whichever of the two methods needs fewer packs."""
    packs = _longest_first(lengths, size)
    if packs.max() + 1 <= -(-lengths.sum() // size) * _GOOD_ENOUGH:
        return packs
    return min(packs, _by_swapping(lengths, size), key=np.max)


def _longest_first(lengths: Indices, size: int) -> Indices:
    """Best-fit-decreasing: the longest goes first, into the fullest pack that has room for it."""
    longest_first = (-lengths).argsort(kind="stable")
    # A pack is one int: free room in the high bits, its number in the low, for bisecting by room.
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


def _by_swapping(lengths: Indices, size: int) -> Indices:
    """Each item's pack, for lengths so alike that no item fits the gaps which best fit leaves.

    A pack takes the items as they come, and then closes its gap by trading some for longer ones.
    """
    coming = lengths[::-1].tolist()  # a stack; items that were taken out of turn stay in it
    stock = Counter(coming)
    in_stock = [0, *sorted(stock)]

    def take(length: int) -> int:
        stock[length] -= 1
        if not stock[length]:
            del in_stock[bisect_left(in_stock, length)]
        return length

    def longest(limit: int) -> int:
        return in_stock[bisect_right(in_stock, limit) - 1]

    taken, counts = array("q"), []
    while in_stock[-1]:
        own, room = [], size
        while coming and (coming[-1] <= room or not stock[coming[-1]]):
            if stock[length := coming.pop()]:
                own.append(take(length))
                room -= length
        while length := longest(room):
            own.append(take(length))
            room -= length
        for place, length in enumerate(own):
            if room and (longer := longest(length + room)) > length:
                own[place], room = take(longer), room + length - longer
                if not stock[length]:
                    insort(in_stock, length)
                stock[length] += 1
                coming.append(length)
        taken.extend(own)
        counts.append(len(own))
    # Items of one length are handed out in their order.
    places = np.frombuffer(taken, np.int64).argsort(kind="stable")
    packs = np.empty(len(lengths), np.int64)
    packs[lengths.argsort(kind="stable")] = np.arange(len(counts)).repeat(counts)[places]
    return packs
