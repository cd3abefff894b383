"""Batch samplers that regroup any inner sampler's draws by length, class or group.

Each reshuffles every epoch and has the same `len()` in every epoch, which Lightning relies on.
If the inner sampler gives the same rows each epoch, none is lost. If its rows vary, as with
replacement, the number of steps stays fixed and the number of draws may vary.
"""

import copy
import heapq
from collections.abc import Iterable, Iterator, Sized
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike
from torch.utils import data

from datamod.errors import ConfigError, require_count, require_flag
from datamod.indices import Indices
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.permutations import permutation, shuffled
from datamod.randomness.seeding import derive, draw_seed
from datamod.samplers import RandomSampler, SequentialSampler, SubsetRandomSampler, as_array_sampler
from datamod.sources.ragged import Ragged, spans
from datamod.state_codec import digest

__all__ = [
    "BucketBatchSampler",
    "GroupedBatchSampler",
    "PerClassBatchSampler",
    "TokenBudgetBatchSampler",
]

_POOL_BATCHES = 100  # BucketBatchSampler sorts the rows of this many batches at a time
_MIXING_ROUNDS = 4  # PerClassBatchSampler's rounds of random swaps, for each class in a batch


class ArrayBatchSampler(data.BatchSampler):
    """The base of batch samplers whose epoch follows from a seed, so a resume needs no replay.

    It subclasses torch's BatchSampler and has a `sampler`, because Lightning rebuilds no other.
    """

    sampler: Any

    def __iter__(self) -> Iterator[list[int]]:
        batches = self._regroup(np.fromiter(self.sampler, np.int64), draw_seed())
        return (batches[step].tolist() for step in range(len(batches)))

    def epoch_batches(self, key: int) -> Ragged:
        """The epoch's batches as a ragged array. `key` is derived from the seed and the epoch."""
        return self._regroup(self._draws(key), derive(key, "batches"))

    def over(self, rows: Indices, sampler: Iterable[int]) -> Self:
        """A copy for the subset `rows` of the dataset. `sampler` draws positions in that subset."""
        narrowed = copy.copy(self)
        vars(narrowed).pop("_steps", None)
        for name in {"lengths", "_codes"} & set(vars(self)):
            setattr(narrowed, name, _look_up(getattr(self, name), rows, "values"))
        narrowed.sampler = sampler
        return narrowed

    def _draws(self, key: int) -> Indices:
        if (ours := as_array_sampler(self.sampler)) is not None:
            return ours.checked_order(key)[:]
        with HeldGenerators(sampler=self.sampler).seeded(key, restore=True):
            return np.fromiter(self.sampler, np.int64)

    def _regroup(self, draws: Indices, key: int) -> Ragged:
        raise NotImplementedError

    def describe(self) -> str:
        """A text of all that decides the batches, apart from the key and the inner sampler."""
        raise NotImplementedError

    def _refuse_sharded_draws(self) -> None:
        if getattr(self.sampler, "num_replicas", 1) > 1:
            raise ConfigError(
                f"{type(self).__name__} over a DistributedSampler would give the ranks unequal "
                "step counts, and hang them.\nGive it the unsharded sampler, and pass rank and "
                "world_size to datamod.DataLoader, or use datamod.DataModule."
            )


class BucketBatchSampler(ArrayBatchSampler):
    """Batches of rows of similar length, sorted within pools of 100 batches.

    Args:
        sampler: draws the rows.
        lengths: one for each row of the dataset.
        batch_size: the rows in a batch.
        drop_last: leave out the rows that would make a short batch.
    """

    def __init__(
        self, sampler: Iterable[int], lengths: ArrayLike, batch_size: int, drop_last: bool = False
    ) -> None:
        self.sampler, self.lengths = sampler, _as_lengths(lengths)
        self.batch_size = require_count("batch_size", batch_size)
        self.drop_last = require_flag("drop_last", drop_last)

    def _regroup(self, draws: Indices, key: int) -> Ragged:
        draws, size = shuffled(draws, derive(key, "rows")), self.batch_size
        if self.drop_last:  # before sorting, or the longest rows would always be the ones dropped
            draws = draws[: len(draws) // size * size]
        pools = np.arange(len(draws)) // (size * _POOL_BATCHES)
        rows = draws[np.lexsort((_look_up(self.lengths, draws, "lengths"), pools))]
        return _shuffled_batches(rows, np.r_[0 : len(rows) : size, len(rows)], key)

    def describe(self) -> str:
        return f"bucket({self.batch_size}, {self.drop_last}, lengths {digest(self.lengths)})"


class TokenBudgetBatchSampler(ArrayBatchSampler):
    """Batches of rows of similar length, as many as fit a budget of tokens.

    Args:
        sampler: draws the rows.
        lengths: what the collate will pad each row to, so apply its truncation and rounding.
        max_tokens: the limit on a batch's rows times its longest row.
        drop_last: on several ranks, drop the batches of a short last step instead of padding it.
        shuffle: False batches the rows in the sampler's order, which suits evaluation.
    """

    def __init__(
        self,
        sampler: Iterable[int],
        lengths: ArrayLike,
        max_tokens: int,
        drop_last: bool = False,
        shuffle: bool = True,
    ) -> None:
        self.sampler, self.lengths, self.shuffle = sampler, _as_lengths(lengths), shuffle
        self.max_tokens = require_count("max_tokens", max_tokens)
        self.drop_last = require_flag("drop_last", drop_last)
        if shuffle:
            self._refuse_sharded_draws()
        check_budget(self.lengths, self.max_tokens)

    def __len__(self) -> int:
        return self._steps

    @cached_property
    def _steps(self) -> int:
        return len(self._cut(self._draws(0), 0)[1]) - 1

    def _cut(self, draws: Indices, key: int) -> tuple[Indices, Indices]:
        if self.shuffle:
            # Sorting the whole epoch makes batch sizes depend on the lengths, not on the shuffle.
            draws = shuffled(draws, derive(key, "rows"))
            draws = draws[np.argsort(-_look_up(self.lengths, draws, "lengths"), kind="stable")]
        lengths, bounds = np.maximum(_look_up(self.lengths, draws, "lengths"), 1), [0]
        while (start := bounds[-1]) < len(draws):
            window = np.maximum.accumulate(lengths[start:][: self.max_tokens // lengths[start]])
            padded = window * np.arange(1, len(window) + 1)
            bounds.append(start + int(np.searchsorted(padded, self.max_tokens, side="right")))
        return draws, np.array(bounds)

    def _regroup(self, draws: Indices, key: int) -> Ragged:
        rows, bounds = self._cut(draws, key)
        bounds = _split_largest(bounds, len(self))
        if self.shuffle:
            return _shuffled_batches(rows, bounds, key, len(self))
        return Ragged.from_flat(rows[: bounds[len(self)]], np.diff(bounds[: len(self) + 1]))

    def describe(self) -> str:
        settings = f"{self.max_tokens}, {self.drop_last}, {self.shuffle}"
        return f"token_budget({settings}, lengths {digest(self.lengths)})"


class PerClassBatchSampler(ArrayBatchSampler):
    """Batches with a fixed number of classes and of rows from each, for metric learning.

    Rows of small classes are repeated as needed to fill the batches that large classes require.

    Args:
        sampler: draws the rows.
        labels: the class of each row of the dataset.
        classes: the number of distinct classes in a batch.
        rows: the number of rows from each of those classes.
        drop_last: on several ranks, drop the batches of a short last step instead of padding it.
    """

    def __init__(
        self,
        sampler: Iterable[int],
        labels: ArrayLike,
        classes: int,
        rows: int,
        drop_last: bool = False,
    ) -> None:
        self.sampler, self.drop_last = sampler, require_flag("drop_last", drop_last)
        self.classes, self.rows = require_count("classes", classes), require_count("rows", rows)
        self.batch_size = self.classes * self.rows
        self._codes = _as_codes(labels)
        self._refuse_sharded_draws()
        self._require_classes(self._codes.max(initial=-1) + 1)

    def __len__(self) -> int:
        return self._steps

    @cached_property
    def _steps(self) -> int:
        chunks = -(-np.bincount(_look_up(self._codes, self._draws(0), "labels")) // self.rows)
        return int(max(-(-chunks.sum() // self.classes), chunks.max()))

    def _require_classes(self, count: int) -> None:
        if count < self.classes:
            raise ConfigError(
                f"classes={self.classes} are wanted in each batch, but the sampler's rows have "
                f"only {count}.\nLower classes, or draw more rows."
            )

    def _regroup(self, draws: Indices, key: int) -> Ragged:
        draws = shuffled(draws, derive(key, "rows"))
        codes = _look_up(self._codes, draws, "labels")
        by_class, counts = draws[np.argsort(codes, kind="stable")], np.bincount(codes)
        counts = counts[counts > 0]
        self._require_classes(len(counts))
        grid = self._grid(self._chunk_counts(counts, key), key).ravel()  # a class for each chunk
        # A chunk is one class's rows in one batch. A class's chunks cycle through its rows.
        order = np.argsort(grid, kind="stable")
        nth = np.empty_like(grid)
        nth[order] = np.arange(len(grid)) - np.searchsorted(grid[order], grid[order])
        offsets = (nth[:, None] * self.rows + np.arange(self.rows)) % counts[grid, None]
        rows = by_class[(counts.cumsum() - counts)[grid, None] + offsets]
        return Ragged.from_flat(rows.ravel(), np.full(len(self), self.batch_size))

    def _chunk_counts(self, counts: Indices, key: int) -> Indices:
        """How many batches each class appears in, adjusted so that all batches are exactly full."""
        steps = len(self)
        chunks = np.minimum(-(-counts // self.rows), steps)
        order = permutation(len(chunks), derive(key, "fill"))[:]
        while missing := steps * self.classes - int(chunks.sum()):
            can_move = chunks < steps if missing > 0 else chunks > 0
            movable = order[can_move[order]]
            chunks[movable[: abs(missing)]] += np.sign(missing)
        return chunks

    def _grid(self, chunks: Indices, key: int) -> Indices:
        """The classes of each batch, as [steps, classes], with no class twice in a batch."""
        steps, order = len(self), permutation(len(chunks), derive(key, "classes"))[:]
        # Filled column by column, so a class with at most `steps` chunks repeats in no batch.
        grid = order.repeat(chunks[order]).reshape(self.classes, steps).T.copy()
        for swap in range(_MIXING_ROUNDS * self.classes):  # vary which classes share a batch
            pairs = permutation(steps, derive(key, "pairs", swap))[: steps // 2 * 2]
            (a, b), i = pairs.reshape(2, -1), swap % self.classes
            j = derive(key, "column", swap) % self.classes
            free = ~((grid[a] == grid[b, j, None]) | (grid[b] == grid[a, i, None])).any(axis=1)
            a, b = a[free], b[free]
            grid[a, i], grid[b, j] = grid[b, j], grid[a, i]
        return shuffled(grid, derive(key, "steps"))

    def describe(self) -> str:
        settings = f"{self.classes}, {self.rows}, {self.drop_last}"
        return f"per_class({settings}, labels {digest(self._codes)})"


class GroupedBatchSampler(ArrayBatchSampler):
    """Batches whose rows all belong to one group.

    Each group's rows are batched in the sampler's order, and the batches roughly keep that order.
    So a sampler's mixing ratios and its locality in shards are preserved. If the sampler's rows
    vary between epochs, each epoch has as many steps as the worst case needs, and a few batches
    are halved to make up that number.

    Args:
        sampler: draws the rows.
        groups: a number or name for each row of the dataset.
        batch_size: the most rows in a batch.
        drop_last: keep only full batches, and only as many as every epoch is sure to fill.
    """

    def __init__(
        self, sampler: Iterable[int], groups: ArrayLike, batch_size: int, drop_last: bool = False
    ) -> None:
        self.sampler, self.drop_last = sampler, require_flag("drop_last", drop_last)
        self.batch_size = require_count("batch_size", batch_size)
        if np.ndim(groups) != 1:
            raise ConfigError("groups must be one number or name for each row.")
        self._codes = _as_codes(groups)

    def __len__(self) -> int:
        return self._steps

    @cached_property
    def _steps(self) -> int:
        size = self.batch_size
        if _has_same_rows(self.sampler):
            counts = np.bincount(_look_up(self._codes, self._draws(0), "groups"))
            return int((counts // size if self.drop_last else -(-counts // size)).sum())
        draws = len(self.sampler) if isinstance(self.sampler, Sized) else len(self._draws(0))
        # A group's partial batch has from 1 to size - 1 rows, so it lacks at most size - 1.
        slack = min(int(np.count_nonzero(np.bincount(self._codes))), draws) * (size - 1)
        return max(-((slack - draws) // size), 0) if self.drop_last else (draws + slack) // size

    def _regroup(self, draws: Indices, key: int) -> Ragged:
        if not len(draws):
            return Ragged.from_flat(draws, draws)
        codes = _look_up(self._codes, draws, "groups")
        places, counts = np.argsort(codes, kind="stable"), np.bincount(codes)
        nth = spans(np.zeros_like(counts), counts)  # each draw's position within its group
        bounds = np.r_[np.flatnonzero(nth % self.batch_size == 0), len(draws)]
        if not self.drop_last:
            bounds = _split_largest(bounds, len(self))
        rows, starts, sizes = draws[places], bounds[:-1], np.diff(bounds)
        # A batch is placed where its lowest row number was drawn. In a shuffle that is random, so
        # small groups gather neither at the start of the epoch nor at its end.
        is_lowest = rows == np.minimum.reduceat(rows, starts).repeat(sizes)
        times = np.minimum.reduceat(np.where(is_lowest, places, len(draws)), starts)
        kept = np.flatnonzero(sizes == self.batch_size) if self.drop_last else np.arange(len(sizes))
        if self.drop_last:
            kept = shuffled(kept, key)[: len(self)]
        kept = kept[np.argsort(times[kept])]
        return Ragged.from_flat(rows[spans(starts[kept], sizes[kept])], sizes[kept])

    def describe(self) -> str:
        return f"grouped({self.batch_size}, {self.drop_last}, groups {digest(self._codes)})"


def _has_same_rows(sampler: object) -> bool:
    """Whether the sampler is known to give the same rows in every epoch."""
    ours = as_array_sampler(sampler)
    if type(ours) is RandomSampler:
        return not ours.replacement and len(ours) % len(ours.data_source) == 0
    is_listed = isinstance(sampler, list | tuple | range | np.ndarray)
    is_fixed = type(ours) in (SequentialSampler, SubsetRandomSampler)
    return is_listed or is_fixed or getattr(ours, "has_same_rows", False)


def check_budget(lengths: Indices, max_tokens: int) -> None:
    """Raise a ConfigError if a row is longer than `max_tokens`."""
    if len(long := np.flatnonzero(lengths > max_tokens)):
        raise ConfigError(
            f"Row {long[0]} is {lengths[long[0]]} long, which is over max_tokens={max_tokens} "
            f"({len(long)} rows are; the longest is {lengths.max()}).\nRaise max_tokens, or "
            "truncate: batch_sampler.truncate=true in config, or Pad(max_length=...) and "
            "lengths cut to match."
        )


def _as_lengths(lengths: ArrayLike) -> Indices:
    values = np.asarray(lengths)
    if values.ndim != 1 or values.dtype.kind not in "iu" or values.min(initial=0) < 0:
        raise ConfigError("lengths must be one whole number of 0 or more for each row.")
    return values.astype(np.int64, copy=False)


def _as_codes(values: ArrayLike) -> Indices:
    return np.unique(np.asarray(values), return_inverse=True)[1].astype(np.int64)


def _look_up(values: Indices, draws: Indices, name: str) -> Indices:
    if draws.max(initial=-1) >= len(values):
        raise ConfigError(
            f"The sampler drew row {draws.max()}, but there are {name} for {len(values)} rows.\n"
            f"Give {name} for every row of the dataset."
        )
    return values[draws]


def _shuffled_batches(rows: Indices, bounds: Indices, key: int, count: int | None = None) -> Ragged:
    chosen = permutation(len(bounds) - 1, key)[:count]
    sizes = np.diff(bounds)[chosen]
    return Ragged.from_flat(rows[spans(bounds[chosen], sizes)], sizes)


def _split_largest(bounds: Indices, count: int) -> Indices:
    """Halve the largest batches until there are `count`."""
    if len(bounds) > count:
        return bounds
    heap = sorted(zip((-np.diff(bounds)).tolist(), bounds.tolist()))
    while len(heap) < count and heap[0][0] < -1:
        negative_size, start = heapq.heappop(heap)
        half = -negative_size // 2
        heapq.heappush(heap, (-half, start))
        heapq.heappush(heap, (negative_size + half, start + half))
    return np.array([*sorted(start for _, start in heap), bounds[-1]])
