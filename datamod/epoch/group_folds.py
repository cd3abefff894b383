"""Stratified group k-fold: folds of whole groups, with each class spread as evenly as possible.

The folds match scikit-learn 1.9's StratifiedGroupKFold; its earlier releases gave other folds.
Rounding errors break its ties, so every sum here must add the same numbers in the same order.
"""

from itertools import pairwise
from typing import Literal

import numpy as np

from datamod.indices import Indices

_CELLS = 1 << 20  # the cells of the groups-by-classes table that are built at a time


def stratified_group_folds(labels: Indices, groups: Indices, folds: int, state: int) -> Indices:
    """Each row's fold, with `state` as the random seed.

    The groups with the most uneven class counts are placed first, each in the fold where it best
    evens out the classes.
    """
    _, labels, totals = np.unique(labels, return_inverse=True, return_counts=True)
    names, groups = np.unique(groups, return_inverse=True)
    groups = np.argsort(np.random.RandomState(state).permutation(len(names)))[groups]
    cells, counts = np.unique(groups * len(totals) + labels, return_counts=True)
    classes, starts = cells % len(totals), np.arange(len(names) + 1) * len(totals)
    bounds, counts = np.searchsorted(cells, starts).tolist(), counts.astype(np.float64)
    filling, fold_of = _Filling(folds, totals), np.empty(len(names), np.int64)
    deviations = _deviations(cells, counts, len(names), len(totals))
    for group in np.argsort(-deviations, kind="stable").tolist():
        own = slice(bounds[group], bounds[group + 1])
        fold_of[group] = filling.place(classes[own], counts[own])
    return fold_of[groups]


def _deviations(cells: Indices, counts: np.ndarray, groups: int, classes: int) -> np.ndarray:
    """The standard deviation of each group's class counts."""
    found, step = [], max(_CELLS // classes, 1)
    for first, last in pairwise([*range(0, groups, step), groups]):
        own = slice(*np.searchsorted(cells, [first * classes, last * classes]))
        table = np.zeros((last - first, classes))
        table.put(cells[own] - first * classes, counts[own])
        found.append(table.std(axis=1))
    return np.concatenate(found)


class _Filling:
    """The class counts of the folds, as groups are added one by one."""

    def __init__(self, folds: int, totals: Indices) -> None:
        self._totals, self._sizes = totals.astype(np.float64), [0.0] * folds
        self._counts = np.zeros((folds, len(totals)))
        self._spreads = np.zeros((folds, len(totals)))  # [trial, class]: std of the class's shares
        self._tries = np.eye(folds)[:, :, None]
        # NumPy sums a lone column pairwise, and several columns row by row.
        self._order: Literal["C", "F"] = "F" if len(totals) == 1 else "C"

    def place(self, classes: Indices, counts: np.ndarray) -> int:
        """Add a group with these `counts` of `classes` to the best fold, and return that fold."""
        folds, total = len(self._sizes), np.add.reduce
        held = self._counts.take(classes, 1)[:, None]
        shares = np.add(held, self._tries * counts, order=self._order)  # [fold, try, class]
        shares /= self._totals[classes]
        shares -= total(shares) / folds
        shares *= shares
        self._spreads[:, classes] = spreads = np.sqrt(total(shares) / folds)
        fold = self._best((total(self._spreads, 1) / len(self._totals)).tolist())
        self._spreads[:, classes] = spreads[fold]
        self._counts[fold][classes] += counts
        self._sizes[fold] += sum(counts.tolist())
        return fold

    def _best(self, costs: list[float]) -> int:
        """The fold with the lowest cost. A near tie goes to the smaller fold."""
        best = 0
        for fold, cost in enumerate(costs):
            is_near = cost - costs[best] <= 1e-8 + 1e-5 * costs[best]
            if cost < costs[best] or (is_near and self._sizes[fold] < self._sizes[best]):
                best = fold
        return best
