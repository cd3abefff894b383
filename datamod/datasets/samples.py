"""The dataset that a `ComposedReader` builds: dicts, from a column of values for each field."""

from collections.abc import Collection, Mapping
from copy import copy
from typing import Protocol

import numpy as np
from torch.utils.data import Dataset

from datamod.aliases import Sample
from datamod.sources import ArrayDataset, PackedList, Ragged
from datamod.sources.containers import own_copy
from datamod.sources.mapped import Cast
from datamod.sources.ragged import row_number


class MapDataset(Protocol):
    """A map-style dataset, as PyTorch means it."""

    def __len__(self) -> int: ...

    def __getitem__(self, row: int, /) -> Sample: ...


class Lazy:
    """A column whose values are computed on demand, in a worker. Each is a new array."""

    lengths: np.ndarray | None = None  # each row's length on its varying axis, if known undecoded
    least_seconds = 0.0  # a lower bound on the time to compute one value, for num_workers=auto

    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, row: int) -> Sample:
        raise NotImplementedError

    def unread(self, row: int) -> Sample:
        """The value, or an `Unread` placeholder for an image that is cheaper to decode in part."""
        return self[row]


SampleColumn = np.ndarray | Ragged | Cast | PackedList | ArrayDataset | Lazy


class Samples(Dataset[dict[str, Sample]]):
    """Like an `ArrayDataset`, for columns of which some are lazy."""

    gives_copies = True  # samples are fresh copies, so a transform may change them in place
    unread_names: Collection[str] = ()

    def __init__(self, columns: Mapping[str, SampleColumn]) -> None:
        self.columns = dict(columns)
        self._size = len(next(iter(columns.values())))

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, index: int) -> dict[str, Sample]:
        row = row_number(index, self._size)
        return {name: self.value(name, row) for name in self.columns}

    def value(self, name: str, row: int) -> Sample:
        column = self.columns[name]
        if not isinstance(column, Lazy):
            return own_copy(column[row])
        return column.unread(row) if name in self.unread_names else column[row]

    def leaving_unread(self, names: Collection[str]) -> "Samples":
        """The same samples, in which the images of these names may be `Unread`."""
        samples = copy(self)
        samples.unread_names = names
        return samples

    @property
    def lengths(self) -> np.ndarray | None:
        """Each row's length in the first field that varies, if known. Batch samplers use it."""
        known = (getattr(column, "lengths", None) for column in self.columns.values())
        return next((each for each in known if each is not None), None)

    @property
    def least_seconds(self) -> float:
        return sum(each.least_seconds for each in self.columns.values() if isinstance(each, Lazy))


def samples_of(columns: Mapping[str, SampleColumn]) -> Samples | ArrayDataset:
    """`Samples` if a column is lazy; else an `ArrayDataset`, which is read a batch at a time."""
    has_lazy = any(isinstance(column, Lazy) for column in columns.values())
    return Samples(columns) if has_lazy else ArrayDataset(**columns)
