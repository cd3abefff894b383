"""Dividing rows into training, validation and test parts.

A split depends on its own seed only. The test part is cut first, so it stays the same when the
validation size or the fold changes.
"""

import warnings
from collections.abc import Callable
from itertools import islice

import numpy as np

from datamod.aliases import Cell
from datamod.epoch.group_folds import stratified_group_folds
from datamod.errors import ConfigError, Faults, show
from datamod.indices import Indices
from datamod.randomness.permutations import permutation
from datamod.randomness.seeding import derive

PARTS = ("train", "val", "test")
Parts = dict[str, Indices]
Cut = Callable[[Indices, int, str], Indices]  # (rows, count, part) -> about `count` of the rows


def held_counts(total: int, val: float, test: float) -> dict[str, int]:
    """The size of the test and validation parts. A float is a share of `total`, an int a count."""
    counts = {"test": _count("test", test, total), "val": _count("val", val, total)}
    if sum(counts.values()) >= total:
        raise ConfigError(
            f"split.val={show(val)} and split.test={show(test)} leave the training split empty: "
            f"there are {total} rows.\nHold out fewer."
        )
    return counts


def hold_out(rows: Indices, val: float, test: float, cut: Cut) -> Parts:
    """Split `rows` into the three parts by `cut`. `val` and `test` are shares or counts."""
    parts = {}
    for part, count in held_counts(len(rows), val, test).items():
        parts[part] = np.sort(cut(rows, count, part)) if count else np.empty(0, rows.dtype)
        rows = _without(rows, parts[part]) if count else rows
    return {"train": rows, **parts}


def _without(rows: Indices, taken: Indices) -> Indices:
    """`rows` without `taken`. `np.setdiff1d` would take three times the memory of the rows."""
    is_left = np.ones(rows.max() + 1, bool)
    is_left[taken] = False
    return rows[is_left[rows]]


def _count(part: str, size: float, total: int) -> int:
    count = round(size * total) if isinstance(size, float) else size
    if size and not count:
        raise ConfigError(
            f"split.{part}={size} of {total} rows leaves the {part} split empty.\n"
            f"Raise it, or set split.{part}=0 to go without."
        )
    return count


def at_random(seed: int, labels: Indices | None = None, must_stratify: bool = False) -> Cut:
    """A cut of random rows, stratified by `labels` where possible.

    When it stratifies, a class with one row stays in training. `must_stratify` puts all remaining
    classes in both splits, or raises.
    """

    def cut(rows: Indices, count: int, part: str) -> Indices:
        if labels is not None:
            codes = labels[rows]
            sizes = np.bincount(codes)
            shared, classes = rows[sizes[codes] > 1], np.count_nonzero(sizes > 1)
            if 0 < classes <= min(count, len(shared) - count):
                from sklearn.model_selection import StratifiedShuffleSplit

                splitter = StratifiedShuffleSplit(
                    1, test_size=count, random_state=_state(seed, part)
                )
                kept, held = (shared[at] for at in next(splitter.split(shared, labels[shared])))
                if must_stratify:
                    _give_every_class(held, kept, labels)
                    _give_every_class(kept, held, labels)
                return held
            if must_stratify:
                raise ConfigError(
                    f"split.stratify=true needs a row of every class on both sides, but {count} of "
                    f"{len(rows)} rows go to {part}, and {classes} classes have two rows or more.\n"
                    f"Change split.{part}, or set split.stratify=false."
                )
        return rows[permutation(len(rows), derive(seed, "split", part))[:count]]

    return cut


def _give_every_class(side: Indices, other: Indices, labels: Indices) -> None:
    """Swap rows of `side`'s largest class with `other`, for a row of each class `side` lacks."""
    for lacking in np.setdiff1d(labels[other], labels[side]):
        give = np.argmax(labels[side] == np.bincount(labels[side]).argmax())
        take = np.argmax(labels[other] == lacking)
        side[give], other[take] = other[take], side[give]


def by_group(seed: int, groups: Indices) -> Cut:
    """A cut of whole groups in random order, skipping any that would overshoot too far."""

    def cut(rows: Indices, count: int, part: str) -> Indices:
        _, codes, sizes = np.unique(groups[rows], return_inverse=True, return_counts=True)
        _require_two(len(sizes), "groups", part)
        chosen: list[int] = []
        missing = count
        for group in permutation(len(sizes), derive(seed, "split", part))[:].tolist():
            if missing <= 0 or len(chosen) == len(sizes) - 1:
                break
            if sizes[group] < 2 * missing:  # adding the group brings the size nearer to `count`
                chosen.append(group)
                missing -= sizes[group]
        return rows[np.isin(codes, chosen or [sizes.argmin()])]

    return cut


def by_time(times: np.ndarray, cutoffs: dict[str, Cell]) -> Cut:
    """A cut of the latest rows, or those from the part's cut-off on. Equal times stay together."""

    def cut(rows: Indices, count: int, part: str) -> Indices:
        if (cutoff := cutoffs.get(part)) is None:
            return _latest(rows, times[rows], count, part)
        late = rows[times[rows] >= cutoff]
        if not 0 < len(late) < len(rows):
            raise ConfigError(
                f"The cut-off {cutoff} leaves the {'training' if len(late) else part} split empty: "
                f"the times run from {times[rows].min()} to {times[rows].max()}.\n"
                "Choose one between them."
            )
        return late

    return cut


def _latest(rows: Indices, times: np.ndarray, count: int, part: str) -> Indices:
    values, sizes = np.unique(times, return_counts=True)
    _require_two(len(values), "distinct times", part)
    after_each = (len(rows) - sizes.cumsum())[:-1]
    return rows[times > values[np.abs(after_each - count).argmin()]]


def _require_two(found: int, what: str, part: str) -> None:
    if found < 2:
        raise ConfigError(
            f"split.by has too few {what} to fill both the training and the {part} split.\n"
            "Choose another column, or use split=holdout."
        )


def one_fold(
    rows: Indices, folds: int, fold: int, seed: int, labels: Indices | None, groups: Indices | None
) -> Parts:
    """The training and validation rows of fold number `fold`, stratified and grouped if asked.

    A class with fewer rows than there are folds is missing from some folds' validation.
    """
    units = len(rows) if groups is None else len(np.unique(groups[rows]))
    if folds > units:
        raise ConfigError(
            f"split.folds={folds} leaves a validation split empty: there are only {units} "
            f"{'rows' if groups is None else 'groups'}.\nLower split.folds."
        )
    if labels is not None and np.bincount(labels[rows]).max() < folds:
        labels = None
    labels, groups = (None if column is None else column[rows] for column in (labels, groups))
    state = _state(seed, "fold")
    if labels is not None and groups is not None:
        is_val = stratified_group_folds(labels, groups, folds, state) == fold
        train, val = np.flatnonzero(~is_val), np.flatnonzero(is_val)
    else:
        from sklearn.model_selection import GroupKFold, KFold, StratifiedKFold

        kind = StratifiedKFold if labels is not None else KFold if groups is None else GroupKFold
        splitter = kind(folds, shuffle=True, random_state=state)
        with warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "The least populated class|The number of unique classes"
            )
            train, val = next(islice(splitter.split(rows, labels, groups), fold, None))
    if not len(val):
        raise ConfigError(f"Fold {fold} of split.folds={folds} is empty.\nLower split.folds.")
    return {"train": rows[train], "val": rows[val]}


def check_parts(parts: Parts, total: int) -> None:
    """Raise if a user's own split has unknown, shared or repeated rows, or no training rows."""
    faults = Faults()
    for part, rows in parts.items():
        faults.extend(index_faults(f"split.{part}", rows, total))
    for first, second in (("train", "val"), ("train", "test"), ("val", "test")):
        if len(both := np.intersect1d(parts[first], parts[second])):
            faults.append(
                f"split.{first} and split.{second} share {len(both)} rows, such as row {both[0]}.\n"
                "Put each row in one part."
            )
    for part, rows in parts.items():
        ordered = np.sort(rows)
        if len(twice := ordered[1:][np.diff(ordered) == 0]):
            faults.append(f"split.{part} lists row {twice[0]} more than once.\nList it once.")
    if not len(parts["train"]):
        faults.append("The training split is empty.\nGive it rows with split.train.")
    faults.raise_if_any()


def index_faults(key: str, rows: Indices, total: int) -> list[str]:
    """The error message, if any, for rows of the setting `key` that are out of range."""
    outside = rows[(rows < 0) | (rows >= total)]
    if not len(outside):
        return []
    return [
        f"{key} has {outside[0]}, which is out of range ({len(outside)} in all): the dataset has "
        f"{total} rows.\nUse row numbers from 0 to {total - 1}."
    ]


def _state(seed: int, purpose: str) -> int:
    return derive(seed, "split", purpose) & 0xFFFFFFFF
