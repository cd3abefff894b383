"""The containers that users hold their data in."""

import pickle
from array import array
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from datamod.aliases import Cell, Sample
from datamod.compat.torch import no_worker_info
from datamod.errors import ConfigError
from datamod.nested import Key
from datamod.randomness.seeding import derive, private_globals
from datamod.sources.mapped import Cast, file_of
from datamod.sources.ragged import Ragged, row_number
from datamod.sources.sliding import Sliding

UserColumn: TypeAlias = Any  # an array, a tensor, a list, or whatever else has rows to index
_SAMPLES_PER_SEED = 8  # the samples that a `ShardedStream` worker takes between reseedings


class PackedList(Sequence[Cell]):
    """A read-only list kept in one buffer, which forked workers share instead of copying.

    Reading a Python object changes its reference count, so a worker ends up with its own copy
    of every page of a plain list's items.

    Args:
        items: strings, or any objects that can be pickled.
    """

    def __init__(self, items: Iterable[Cell]) -> None:
        self._bytes, self._ends = bytearray(), array("q", [0])
        for item in items:
            if type(item) is str:
                self._bytes += b"s" + item.encode("utf-8", "surrogatepass")
            else:
                self._bytes += b"p" + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            self._ends.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Key) -> Sample:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = row_number(index, len(self))
        start = self._ends[row]
        raw = self._bytes[start + 1 : self._ends[row + 1]]
        is_text = self._bytes[start] == ord("s")
        return raw.decode("utf-8", "surrogatepass") if is_text else pickle.loads(raw)


class ArrayDataset(Dataset[Sample]):
    """Columns of equal length. Samples are tuples, or dicts if the columns are named.

    Arrays, memmaps, tensors and `Ragged` columns are used as they are. A list becomes an array, a
    `Ragged` or a `PackedList`, whichever suits its items.

    Args:
        *columns: the columns by position.
        **named: or else the columns by name.
    """

    # Memory-mapped tensors. Unlike a `Mapped` array, a tensor does not check its file for changes.
    _mapped_tensors: Sequence[torch.Tensor] = ()

    def __init__(self, /, *columns: UserColumn, **named: UserColumn) -> None:
        if bool(columns) == bool(named):
            raise ConfigError(
                "ArrayDataset takes at least one column: either all by position, as in "
                "ArrayDataset(x, y), or all by name, as in ArrayDataset(image=x, label=y)."
            )
        given: Iterable[tuple[str | int, UserColumn]] = named.items() or enumerate(columns)
        held = {key: _as_column(key, column) for key, column in given}
        lengths = {key: len(column) for key, column in held.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"The columns of an ArrayDataset must be equally long: {lengths}.")
        self.columns: tuple[UserColumn, ...] | dict[Key, UserColumn] = (
            held if named else tuple(held.values())
        )
        if mapped := [each for each in held.values() if torch.is_tensor(each) and file_of(each)]:
            self._mapped_tensors = mapped

    def __len__(self) -> int:
        columns = self.columns
        return len(next(iter(columns.values())) if isinstance(columns, dict) else columns[0])

    def __getitem__(self, index: Key) -> Sample:
        for tensor in self._mapped_tensors:
            if file := file_of(tensor):  # a tensor sent to another process is a copy, with no file
                file.check()
        if isinstance(self.columns, dict):
            return {name: own_copy(column[index]) for name, column in self.columns.items()}
        return tuple(own_copy(column[index]) for column in self.columns)


def _as_column(key: str | int, column: UserColumn) -> UserColumn:
    if not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise ConfigError(f"Column {key!r} is a {type(column).__name__} with no rows to index.")
    ours = Ragged | PackedList | Cast | Sliding | ArrayDataset
    if isinstance(column, np.ndarray | torch.Tensor | ours):
        return column
    try:
        if isinstance(next(iter(column), None), str):
            return PackedList(column)
        values = np.asarray(column)
    except ValueError:
        return Ragged(column)
    return PackedList(column) if values.dtype.kind in "OUS" else values


def own_copy(value: Sample) -> Sample:
    """A copy, so that a transform that works in place cannot change the dataset."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray) and value.base is not None:
        return np.array(value)
    return str(value) if isinstance(value, np.str_) else value


class ShardedStream(IterableDataset[Sample]):
    """Gives each worker every n-th sample of `stream`, so that each sample arrives once.

    Every worker still reads the whole stream. All workers read with the same global seeds and
    without worker info, so a stream that shuffles or shards itself is still right.

    Args:
        stream: the samples. It is iterated once in each epoch.
    """

    def __init__(self, stream: Iterable[Sample]) -> None:
        self.dataset = stream
        self._passes: Counter[int] = Counter()  # by seed, which persistent workers may reuse

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Sample]:
        if (info := get_worker_info()) is None:
            yield from self.dataset
            return
        shared_seed = info.seed - info.id
        self._passes[shared_seed] += 1
        key = derive(shared_seed, self._passes[shared_seed])
        stream = chain.from_iterable([self.dataset])  # calls iter() at the first read
        stretch = _SAMPLES_PER_SEED * info.num_workers
        for number in count():
            with no_worker_info(), private_globals(derive(key, number)):
                samples = list(islice(stream, info.id, stretch, info.num_workers))
            if not samples:
                return
            yield from samples
