"""Views that give each split its own rows and transform over one shared dataset."""

from array import array
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils import data

from datamod.aliases import Sample
from datamod.errors import ConfigError
from datamod.indices import Indices, RowSet
from datamod.nested import Key
from datamod.sources.containers import own_copy

# Whatever a loader is given to read. It need not derive from torch's Dataset.
UserDataset: TypeAlias = Any
_MAX_FIELDS = 16  # a longer list is a sequence of values


class Transformed(data.Dataset[Sample]):
    """One split's view of a shared dataset: its samples, passed through `transform`."""

    def __init__(self, dataset: UserDataset, transform: Callable[[Sample], Sample]) -> None:
        self.dataset, self.transform = dataset, transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Key) -> Sample:
        return self._apply(self.dataset[index])

    @property
    def __getitems__(self) -> Callable[[list[Key]], list[Sample]] | None:
        if read := getattr(self.dataset, "__getitems__", None):
            return lambda indices: [self._apply(sample) for sample in read(indices)]
        return None

    def _apply(self, sample: Sample) -> Sample:
        if sample is None:
            return None
        is_own = getattr(type(self.dataset), "gives_copies", False)
        return self.transform(sample if is_own else _copied(sample))


def _copied(sample: Sample) -> Sample:
    """A copy of the sample: a dataset may give out its own memory, and a transform change it."""
    if type(sample) in (tuple, list) and len(sample) <= _MAX_FIELDS:
        return type(sample)(map(_copied, sample))
    if type(sample) is dict:
        return {key: _copied(value) for key, value in sample.items()}
    return sample.copy() if type(sample) in (list, np.ndarray) else own_copy(sample)


class TransformedStream(Transformed, data.IterableDataset[Sample]):
    """A `Transformed` of an iterable dataset."""

    def __iter__(self) -> Iterator[Sample]:
        return map(self._apply, self.dataset)


class TransformedUnread(Transformed):
    """For a transform that decodes the image fields in `takes_unread` itself, after choosing crops.

    `dataset` still gives fully decoded images to any other code that reads it.
    """

    def __init__(self, dataset: UserDataset, transform: Any) -> None:
        super().__init__(dataset, transform)
        self._view = Transformed(_leaving_unread(dataset, transform.takes_unread), transform)

    def __getitem__(self, index: Key) -> Sample:
        return _drawing_only_if_read(self._view.__getitem__, index)

    @property
    def __getitems__(self) -> Callable[[list[Key]], list[Sample]] | None:
        read = self._view.__getitems__
        return read and partial(_drawing_only_if_read, read)


def _leaving_unread(dataset: UserDataset, names: list[str]) -> UserDataset:
    if type(dataset) is data.ConcatDataset:
        return data.ConcatDataset(_leaving_unread(part, names) for part in dataset.datasets)
    return dataset.leaving_unread(names) if hasattr(dataset, "leaving_unread") else dataset


def _drawing_only_if_read(read: Callable[[Key], Sample], index: Key) -> Sample:
    """`read(index)`. For a damaged file, it undoes the random draws that chose the crop."""
    before = torch.get_rng_state()
    try:
        return read(index)
    except ConfigError:
        torch.set_rng_state(before)
        raise


class FarRows(data.Dataset[Sample]):
    """A dataset whose rows are remote, and so worth prefetching."""

    def prefetcher(self, share: float) -> Any:
        """An `engine.fetch.ahead.Prefetcher` that may fill this share of its cache, or None."""
        raise NotImplementedError


def untransformed(dataset: UserDataset) -> UserDataset:
    """The dataset under a `Transformed`, or the dataset itself."""
    return dataset.dataset if isinstance(dataset, Transformed) else dataset


class PackedRows(array):  # type: ignore[type-arg]
    """A split's row numbers: packed like an ndarray, but Python ints, as datasets expect."""


def split_view(
    dataset: UserDataset, rows: Indices | None, transform: Callable[[Sample], Sample] | None
) -> UserDataset:
    """The dataset of one split: its `rows`, or all, through `transform`.

    It is a view and not a sampler, so even a sampler that Lightning swaps in stays inside it.
    """
    if rows is None:
        kind = TransformedStream if isinstance(dataset, data.IterableDataset) else Transformed
        if kind is Transformed and getattr(transform, "takes_unread", None):
            kind = TransformedUnread
        return dataset if transform is None else kind(dataset, transform)
    numbers: Any = rows if isinstance(rows, RowSet) else PackedRows("q", rows.astype("q").tobytes())
    return data.Subset(split_view(dataset, None, transform), numbers)
