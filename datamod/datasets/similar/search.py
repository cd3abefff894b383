"""Clusters near-duplicate rows by their hash signatures, in roughly linear time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from datamod.indices import Indices
from datamod.randomness.permutations import permutation

COLUMNS = 32  # values in a signature
_NEIGHBOURS = 6  # how many of the next signatures in sorted order each is compared with
_AT_ONCE = 1 << 12  # pairs

Test = Callable[[np.ndarray, np.ndarray], np.ndarray]  # a bool for each of some pairs


class Clusters(NamedTuple):
    codes: Indices  # each row's cluster
    links: Indices  # [2, N]: pairs that were found near. Chains of them make the clusters.
    is_telling: np.ndarray  # false for a blank image or a few words, which repeat by chance

    @classmethod
    def of(
        cls, hashes: np.ndarray, link: Callable[[Indices], tuple[Indices, Indices]]
    ) -> "Clusters":
        """The clusters of rows with these content `hashes`. Equal ones are joined at once.

        `link` gets one row for each distinct hash. It returns the positions of the rows that are
        telling (see `is_telling`), and near pairs as positions among the telling rows.
        """
        _, firsts, places = np.unique(hashes, return_index=True, return_inverse=True)
        telling, links = link(firsts)
        repeats = np.flatnonzero(firsts[places] != np.arange(len(hashes)))
        links = np.c_[firsts[telling[links]], [firsts[places[repeats]], repeats]]
        return cls(_components(links, len(hashes)), links, np.isin(places, telling))


def near_pairs(signatures: np.ndarray, size: int, may_be_near: Test, are_near: Test) -> Indices:
    """Enough pairs of `size` rows, as [2, N], to join those that are near.

    The signatures are sorted by each of their columns in turn, and each is compared with the next
    few only, however large a cluster is. `may_be_near` takes signatures, and `are_near` their
    numbers. Signature `n` belongs to row `n % size`.
    """
    links, codes = np.empty((2, 0), np.int64), np.arange(size)
    for first in range(COLUMNS if size > 1 else 0):
        others = (first + 1 + permutation(COLUMNS - 1, first)[:]) % COLUMNS
        columns = [first, *others[: 8 // signatures.itemsize - 1]]
        keys = signatures.take(columns, axis=1).view(">u8")[:, 0].astype(np.uint64)
        order, found = keys.argsort(kind="stable"), [links]
        for start in range(0, len(order), _AT_ONCE):
            own = order[start : start + _AT_ONCE + _NEIGHBOURS]
            near, clusters = signatures[own], codes[own % size]
            for step in range(1, _NEIGHBOURS + 1):
                is_new = clusters[:-step] != clusters[step:]
                at = np.flatnonzero(is_new & may_be_near(near[:-step], near[step:]))
                if len(at):
                    pairs = np.stack([own[at], own[at + step]])
                    found.append(pairs[:, are_near(*pairs)] % size)
        links = np.concatenate(found, axis=1)
        codes = _components(links, size)
    return links


def _components(links: Indices, size: int) -> Indices:
    """For each row, the first row of its connected component."""
    from scipy.sparse import coo_array, csgraph

    graph = coo_array((np.ones(links.shape[1], bool), tuple(links)), (size, size))
    labels = csgraph.connected_components(graph, directed=False)[1]
    return np.unique(labels, return_index=True)[1][labels]
