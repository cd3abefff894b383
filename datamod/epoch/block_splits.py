"""Validation and test splits of contiguous rows, so evaluation fetches only a few storage blocks.

The blocks are put in an order of which any prefix is spread evenly over the storage, and a held-out
part takes the first rows in that order. With labels, it takes the first rows of each class.
"""

from collections.abc import Iterator, Mapping

import numpy as np

from datamod.indices import Indices, RowSet
from datamod.randomness.block_order import evenly
from datamod.randomness.seeding import derive

FEWEST_BLOCKS = 8  # the fewest blocks that a held-out part is spread over
_ENOUGH_BLOCKS = 64  # the most blocks that a small held-out part is spread over
_AT_ONCE = 1 << 20  # the rows whose labels are counted at a time


def hold_out_blocks(
    rows: RowSet, bounds: Indices, counts: Mapping[str, int], seed: int, labels: Indices | None
) -> dict[str, RowSet]:
    """Cut a part for each of `counts` from `rows`, and return them with the rest as "train".

    `bounds` are the row numbers at the edges of the blocks.
    """
    parts: dict[str, RowSet] = {}
    for part, count in ((part, count) for part, count in counts.items() if count):
        starts, sizes = _line(rows.count_below(bounds), count, derive(seed, "split", part))
        if labels is not None and (quotas := _quotas(rows, labels, count)).any():
            places = np.concatenate(list(_by_class(rows, labels, quotas, starts, sizes)))
        else:
            places = np.r_[starts, starts + (count - sizes.cumsum() + sizes).clip(0, sizes)]
        edges = rows[np.sort(places[places < len(rows)])]
        parts[part], rows = rows.within(edges), rows.within(np.r_[0, edges])
    return parts | {"train": rows}


def _line(firsts: Indices, count: int, key: int) -> tuple[Indices, Indices]:
    """The starts and sizes of runs of rows, in the order in which they are held out.

    A small part gets the first rows of several blocks rather than all of one block.
    """
    filled = np.flatnonzero(np.diff(firsts))
    order = evenly(len(filled), key)
    some = min(max(len(order) // 8, FEWEST_BLOCKS), _ENOUGH_BLOCKS)
    # The order begins with one block from each of `some` equal stretches of the storage.
    front = np.sort(np.unique(order * some // len(order), return_index=True)[1])
    blocks = filled[np.r_[order[front], np.delete(order, front)]]
    starts, sizes = firsts[blocks], np.diff(firsts)[blocks]
    ends = sizes[:some].cumsum()
    heads = np.diff(np.round(ends * min(count / ends[-1], 1)).astype(np.int64), prepend=0)
    starts = np.r_[starts[:some], starts[:some] + heads, starts[some:]]
    return starts, np.r_[heads, sizes[:some] - heads, sizes[some:]]


def _quotas(rows: RowSet, labels: Indices, count: int) -> Indices:
    """Each class's share of `count`. Every class keeps a row to train on."""
    sizes = np.zeros(int(labels.max()) + 1, np.int64)
    for at in range(0, len(rows), _AT_ONCE):
        sizes += np.bincount(labels[rows[at : at + _AT_ONCE]], minlength=len(sizes))
    sizes[sizes == 1] = 0
    if sizes.sum() - np.count_nonzero(sizes) < count:
        return np.zeros_like(sizes)
    due = np.round(sizes.cumsum() * (count / sizes.sum())).astype(np.int64)
    return np.minimum(np.diff(due, prepend=0), (sizes - 1).clip(0))


def _by_class(
    rows: RowSet, labels: Indices, quotas: Indices, starts: Indices, sizes: Indices
) -> Iterator[Indices]:
    """Yield the alternating starts and stops of the runs of rows that fill the classes' quotas."""
    missing = quotas.sum()
    for start, size in zip(starts.tolist(), sizes.tolist()):
        if not missing:
            return
        if quotas[codes := labels[rows[start : start + size]]].any():
            by_class, ranks = codes.argsort(kind="stable"), np.empty(size, np.int64)
            ranks[by_class] = np.arange(size) - codes[by_class].searchsorted(codes[by_class])
            is_taken = ranks < quotas[codes]
            np.subtract.at(quotas, codes[is_taken], 1)
            missing -= is_taken.sum()
            yield start + np.flatnonzero(np.diff(is_taken, prepend=False, append=False))
