"""Samplers that work on index arrays, with torch's constructor arguments.

In a loader with a `seed`, a sampler's epoch is a pure function of that seed and the epoch, so
ranks agree on it and a resume can seek in it. Anywhere else, torch's loader included, it draws
from its `generator` or the global one, and gives the same indices as torch's class of that name.
"""

import inspect
import reprlib
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from functools import lru_cache
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch.utils import data

from datamod.compat.torch import given_num_samples
from datamod.errors import ConfigError, is_integer, require_count, require_flag
from datamod.indices import Floats, Indices, as_indices
from datamod.randomness import permutations
from datamod.randomness.permutations import Order
from datamod.randomness.seeding import derive, draw_seed
from datamod.state_codec import digest

__all__ = [
    "ArraySampler",
    "BatchSampler",
    "MixtureSampler",
    "Order",
    "RandomSampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]


class ArraySampler(data.Sampler[int]):
    """The base of samplers that a loader can shard over ranks and resume without replaying.

    A subclass defines `__len__`, `order` and `describe`, and leaves `__iter__` alone.
    """

    generator: torch.Generator | None = None

    def __len__(self) -> int:
        """The number of draws in an epoch, over all ranks."""
        raise NotImplementedError(_lacks(self, "__len__()", "the number of draws in an epoch"))

    def order(self, key: int) -> Order | Indices:
        """Return the epoch's `len(self)` row numbers, as an integer array or an `Order`.

        Args:
            key: a seed for this epoch. All randomness must come from it, as in
                `np.random.default_rng(key)`: each rank, and a resumed run, computes the order anew.
        """
        raise NotImplementedError(_lacks(self, "order(key)", "the row numbers of an epoch"))

    def describe(self) -> str:
        """Return a text of the settings that decide the order. A resume fails if it changes."""
        raise NotImplementedError(_lacks(self, "describe()", "a text that names its settings"))

    # What follows is for the loader.

    def __init_subclass__(cls, **keywords: object) -> None:
        super().__init_subclass__(**keywords)
        if _own_order(cls) and "unseeded_blocks" not in vars(cls):  # or `order` would be ignored
            cls.unseeded_blocks = ArraySampler.unseeded_blocks  # type: ignore[method-assign]

    def __iter__(self) -> Iterator[int]:
        for block in self.unseeded_blocks():
            yield from block.tolist()

    def unseeded_blocks(self) -> Iterator[Indices]:
        """Yield an epoch's indices in chunks, consuming the generator as torch's sampler does."""
        yield from self.checked_order(draw_seed(self.generator)).blocks()

    def checked_order(self, key: int) -> Order:
        """Return `order(key)` as an `Order`, and raise if it does not fit `len(self)`."""
        kind = type(self)
        order = next(filter(None, map(_own_order, kind.__mro__))).__get__(self, kind)(key)
        if not isinstance(order, Order):
            if (rows := as_indices(order)) is None:
                raise ConfigError(
                    f"{kind.__name__}.order(key) returned {reprlib.repr(order)}.\n"
                    "Return a flat array of whole row numbers, or an Order."
                )
            order = Order.of(rows)
        if len(order) != len(self):
            raise ConfigError(
                f"{kind.__name__}.order(key) returned {len(order)} rows, but its len() is "
                f"{len(self)}.\nMake them agree: the steps of an epoch are counted from len()."
            )
        return order


def _own_order(cls: Any) -> Any:
    """The `order(key)` method that `cls` itself defines, or None. Other `order`s are ignored."""
    method = cls.order if "order" in vars(cls) else None
    return vars(cls)["order"] if callable(method) and _takes_key(method) else None


@lru_cache(maxsize=64)  # reading a signature takes as long as making a small batch
def _takes_key(method: Callable[..., object]) -> bool:
    return list(inspect.signature(method).parameters) != ["self"]


def _lacks(sampler: ArraySampler, method: str, result: str) -> str:
    return f"{type(sampler).__name__} has no {method}.\nDefine it to return {result}."


class SequentialSampler(ArraySampler, data.SequentialSampler):
    """Every row once, in order.

    Args:
        data_source: the dataset, of which only the length is used.
    """

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __len__(self) -> int:
        return len(self.data_source)

    def order(self, key: int) -> Order:
        return Order(len(self), lambda positions: positions)

    def unseeded_blocks(self) -> Iterator[Indices]:
        yield from self.checked_order(0).blocks()

    def describe(self) -> str:
        return f"sequential({len(self)})"


class RandomSampler(ArraySampler, data.RandomSampler):
    """Rows in a new shuffle each epoch.

    Args:
        data_source: the dataset, of which only the length is used.
        replacement: draw each row independently, so that some repeat and others are missed.
        num_samples: the draws in an epoch, by default as many as there are rows.
        generator: draws the order wherever there is no loader's seed.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if not isinstance(replacement, bool):
            raise TypeError(f"replacement should be a boolean value, but got {replacement=}.")
        if num_samples is None and not len(data_source):
            raise ConfigError(
                "There is nothing to shuffle, as the dataset is empty: num_samples should be a "
                "positive integer value, but got num_samples=0."
            )
        self.data_source, self.replacement, self.generator = data_source, replacement, generator
        self._num_samples = num_samples
        if num_samples is not None:
            self._num_samples = require_count("num_samples", num_samples)

    def __len__(self) -> int:
        return self.num_samples

    def order(self, key: int) -> Order:
        count = len(self.data_source)
        if not self.replacement:
            return permutations.cycled_permutations(count, len(self), key)
        return Order(
            len(self),
            lambda at: (permutations.random_bits(key, at) % np.uint64(count)).view(np.int64),
        )

    def unseeded_blocks(self) -> Iterator[Indices]:
        count, draws = len(self.data_source), len(self)
        generator = self.generator or torch.Generator().manual_seed(draw_seed())
        if self.replacement:
            # Other code may share a given generator, so draw 32 at a time, as torch does.
            pace = 32 if self.generator else permutations.BLOCK
            for first in range(0, draws, pace):
                size = (min(pace, draws - first),)
                yield torch.randint(count, size, generator=generator, device="cpu").numpy()
            return
        for lap in range(draws // count + 1):
            wanted = min(count, draws - lap * count)
            if wanted or self.generator:  # torch draws a last permutation even if it is unused
                shuffle = torch.randperm(count, generator=generator, device=generator.device)
                yield from Order.of(shuffle[:wanted].cpu().numpy()).blocks()

    def describe(self) -> str:
        return f"random({len(self)} of {len(self.data_source)}, replacement={self.replacement})"


class SubsetRandomSampler(ArraySampler, data.SubsetRandomSampler):
    """Some of the rows, in a new shuffle each epoch.

    Args:
        indices: the row numbers, or other keys of the dataset.
        generator: draws the order wherever there is no loader's seed.
    """

    def __init__(self, indices: Any, generator: torch.Generator | None = None) -> None:
        self.indices, self.generator = indices, generator

    def __len__(self) -> int:
        return len(self.indices)

    def _keys(self) -> Indices:
        indices = self.indices
        if isinstance(indices, np.ndarray | torch.Tensor) or all(map(is_integer, indices)):
            keys = np.asarray(indices)
            if keys.ndim == 1 and keys.dtype.kind in "iu":
                return keys.astype(np.int64, copy=False)
        return np.fromiter(indices, dtype=object, count=len(self))  # a dataset may take any key

    def order(self, key: int) -> Order:
        keys, shuffle = self._keys(), permutations.permutation(len(self), key)
        return Order(len(self), lambda positions: keys[shuffle.at(positions)])

    def unseeded_blocks(self) -> Iterator[Indices]:
        shuffle = torch.randperm(len(self), generator=self.generator).cpu().numpy()
        yield from Order.of(self._keys()[shuffle]).blocks()

    def describe(self) -> str:
        return f"subset({len(self)}, indices {digest(self._keys())})"


class WeightedRandomSampler(ArraySampler, data.WeightedRandomSampler):
    """Rows drawn in proportion to their weights.

    Args:
        weights: one for each row. A row with weight zero is never drawn.
        num_samples: the draws in an epoch.
        replacement: whether a row may come more than once in an epoch.
        generator: draws the order wherever there is no loader's seed.
    """

    def __init__(
        self,
        weights: Sequence[float] | np.ndarray | torch.Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: torch.Generator | None = None,
    ) -> None:
        self.num_samples = require_count("num_samples", num_samples)
        self.replacement = require_flag("replacement", replacement)
        self.weights, self.generator = torch.from_numpy(_as_floats(weights)), generator
        self._checked_weights()

    def __len__(self) -> int:
        return self.num_samples

    def _checked_weights(self) -> Floats:
        # Checked again each epoch, because curricula change `weights` as they go.
        weights = check_weights(self.weights)
        if not self.replacement and len(self) > (drawable := np.count_nonzero(weights)):
            raise ConfigError(
                f"num_samples={len(self)} cannot be drawn with replacement=false: only {drawable} "
                f"rows have a weight above zero.\nLower num_samples, or set replacement=true."
            )
        return weights

    def order(self, key: int) -> Order:
        weights = self._checked_weights()
        if self.replacement:
            return permutations.weighted_draws(
                weights, len(self), lambda at: permutations.uniform(key, at)
            )
        return permutations.weighted_race(
            weights, len(self), permutations.exponential(key, len(weights))
        )

    def unseeded_blocks(self) -> Iterator[Indices]:
        weights = self._checked_weights()
        if self.replacement and len(self) > 1:  # torch draws one sample as if without replacement
            chances = torch.empty(len(self), dtype=torch.float64).uniform_(generator=self.generator)
            order = permutations.weighted_draws(weights, len(self), chances.cpu().numpy().take)
        else:
            waits = torch.empty(len(weights), dtype=torch.float64)
            waits.exponential_(generator=self.generator)
            order = permutations.weighted_race(weights, len(self), waits.cpu().numpy())
        yield from order.blocks()

    def describe(self) -> str:
        # In float32, so that a last-bit difference between two machines' pow() is no mismatch.
        weights = digest(_as_floats(self.weights).astype(np.float32))
        return f"weighted({len(self)}, replacement={self.replacement}, weights {weights})"


class MixtureSampler(ArraySampler):
    """A mixture of the datasets of a ConcatDataset, each with its share of the epoch.

    Within an epoch, a dataset gives all of its rows before it gives one twice.

    Args:
        datasets: the ConcatDataset, or the sizes of its parts.
        weights: one for each dataset, in proportion to its share.
        num_samples: the draws in an epoch, by default as many as there are rows.
        generator: draws the order wherever there is no loader's seed.
    """

    def __init__(
        self,
        datasets: data.ConcatDataset | Sequence[int],
        weights: Sequence[float],
        num_samples: int | None = None,
        generator: torch.Generator | None = None,
    ) -> None:
        if isinstance(datasets, data.ConcatDataset):
            datasets = np.diff([0, *datasets.cumulative_sizes]).tolist()
        self.sizes, self.weights = [int(size) for size in datasets], check_weights(weights)
        if len(self.weights) != len(self.sizes):
            raise ConfigError(
                f"There are {len(self.weights)} weights for {len(self.sizes)} datasets.\n"
                "Give one weight for each dataset."
            )
        for number, (size, weight) in enumerate(zip(self.sizes, self.weights)):
            if weight and not size:
                raise ConfigError(f"Dataset {number} has no rows to draw.\nSet its weight to 0.")
        draws = sum(self.sizes) if num_samples is None else num_samples
        self.num_samples, self.generator = require_count("num_samples", draws), generator

    def __len__(self) -> int:
        return self.num_samples

    def order(self, key: int) -> Order:
        # Stochastic rounding gives even a tiny share its expected count over many epochs.
        ends = np.cumsum(self.weights / self.weights.max())
        offset = permutations.uniform(derive(key, "rounding"), np.arange(1))
        bounds = np.r_[0, np.floor(ends / ends[-1] * len(self) + offset)].astype(np.int64)
        bounds = np.minimum(bounds, len(self))
        starts, slots = np.cumsum([0, *self.sizes]), permutations.permutation(len(self), key)
        parts = [
            permutations.cycled_permutations(size, int(draws), derive(key, "part", number))
            for number, (size, draws) in enumerate(zip(self.sizes, np.diff(bounds)))
        ]

        def at(positions: Indices) -> Indices:
            slot, rows = slots.at(positions), np.empty_like(positions)
            owners = np.searchsorted(bounds, slot, side="right") - 1
            for owner in np.unique(owners):
                chosen = owners == owner
                rows[chosen] = starts[owner] + parts[owner].at(slot[chosen] - bounds[owner])
            return rows

        return Order(len(self), at)

    def describe(self) -> str:
        return f"mixture({len(self)} of {self.sizes}, weights {self.weights.tolist()})"


class BatchSampler(data.BatchSampler):
    """Batches of one size, cut from a sampler's draws as they come.

    Args:
        sampler: any iterable of indices.
        batch_size: the indices in a batch.
        drop_last: leave out the last batch if it is short.
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler = sampler
        self.batch_size = require_count("batch_size", batch_size)
        self.drop_last = require_flag("drop_last", drop_last)

    def __iter__(self) -> Iterator[list[Any]]:
        draws = chain(self.sampler)  # islice calls iter(), which would restart some samplers
        while batch := list(islice(draws, self.batch_size)):
            if len(batch) == self.batch_size or not self.drop_last:
                yield batch


def _as_floats(weights: ArrayLike | torch.Tensor) -> Floats:
    if isinstance(weights, torch.Tensor):
        weights = weights.detach().to("cpu", torch.float64).numpy()
    try:
        return np.require(weights, np.float64, ["C", "W", "E"])
    except (TypeError, ValueError) as error:
        raise ConfigError(f"weights must be a flat list of numbers ({error}).") from None


def check_weights(weights: ArrayLike | torch.Tensor, name: str = "weights") -> Floats:
    """Return the weights as floats, or raise a ConfigError that calls them `name`."""
    values = _as_floats(weights)
    if values.ndim != 1 or not len(values):
        raise ConfigError(
            f"{name} should be a 1d sequence of numbers, but have shape {values.shape}."
        )
    smallest, largest = values.min(), values.max()
    if not (smallest >= 0 and largest < np.inf):  # NaN fails both
        bad = np.flatnonzero(~np.isfinite(values) | (values < 0))
        raise ConfigError(
            f"{name} must not be negative, NaN or infinite, but entry {bad[0]} is "
            f"{values[bad[0]]} ({len(bad)} in all).\nUse 0 for rows that should never be drawn."
        )
    if not largest:
        raise ConfigError(f"{name} are all zero, so nothing can be drawn.\nRaise at least one.")
    return values


def as_array_sampler(sampler: object, seeded: bool = True) -> ArraySampler | None:
    """`sampler` as an `ArraySampler`, converting torch's samplers; None for a custom iteration."""
    if isinstance(sampler, ArraySampler):
        return sampler if type(sampler).__iter__ is ArraySampler.__iter__ else None
    if type(sampler) is data.SequentialSampler:
        return SequentialSampler(sampler.data_source)
    if type(sampler) is data.RandomSampler:
        return RandomSampler(
            sampler.data_source, sampler.replacement, given_num_samples(sampler), sampler.generator
        )
    # Without a seed these two stay torch's, with their quirks: tensor keys, drawing zero weights.
    if seeded and type(sampler) is data.SubsetRandomSampler:
        return SubsetRandomSampler(sampler.indices)
    if seeded and type(sampler) is data.WeightedRandomSampler:
        return WeightedRandomSampler(sampler.weights, sampler.num_samples, sampler.replacement)
    return None
