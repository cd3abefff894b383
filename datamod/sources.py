"""Containers for data that the engine can gather, share or shard efficiently."""

import pickle
from array import array
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset, IterableDataset, get_worker_info
from torch.utils.data._utils import worker as torch_worker

from datamod.errors import ConfigError
from datamod.mapped import Cast
from datamod.ragged import Ragged, row_number
from datamod.seeding import derive, private_globals

__all__ = ["ArrayDataset", "PackedList", "Ragged", "ShardedStream"]

_SAMPLES_PER_SEED = 8
_MAX_FIELDS = 16  # a longer list is a sequence of values


class PackedList(Sequence[Any]):
    """A read-only list kept in one buffer, which forked workers share instead of copying.

    Reading a Python object changes its reference count, so a worker ends up with its own copy
    of every page of a plain list's items.
    """

    def __init__(self, items: Iterable[Any]) -> None:
        self._bytes, self._ends = bytearray(), array("q", [0])
        for item in items:
            if type(item) is str:
                self._bytes += b"s" + item.encode("utf-8", "surrogatepass")
            else:
                self._bytes += b"p" + pickle.dumps(item, pickle.HIGHEST_PROTOCOL)
            self._ends.append(len(self._bytes))

    def __len__(self) -> int:
        return len(self._ends) - 1

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[row] for row in range(len(self))[index]]
        row = row_number(index, len(self))
        start = self._ends[row]
        raw = self._bytes[start + 1 : self._ends[row + 1]]
        is_text = self._bytes[start] == ord("s")
        return raw.decode("utf-8", "surrogatepass") if is_text else pickle.loads(raw)


class ArrayDataset(Dataset[Any]):
    """Columns of equal length. Samples are tuples, or dicts if the columns are named.

    Arrays, memmaps, tensors and `Ragged` columns are used as they are. A list becomes an array,
    a `Ragged` or a `PackedList`, whichever holds it.
    """

    def __init__(self, /, *columns: Any, **named: Any) -> None:
        if bool(columns) == bool(named):
            raise ConfigError(
                "ArrayDataset takes at least one column: either all by position, as in "
                "ArrayDataset(x, y), or all by name, as in ArrayDataset(image=x, label=y)."
            )
        given: Any = named.items() or enumerate(columns)
        held = {key: _as_column(key, column) for key, column in given}
        lengths = {key: len(column) for key, column in held.items()}
        if len(set(lengths.values())) > 1:
            raise ConfigError(f"The columns of an ArrayDataset must be equally long: {lengths}.")
        self.columns: tuple[Any, ...] | dict[str, Any] = held if named else tuple(held.values())

    def __len__(self) -> int:
        columns = self.columns
        return len(next(iter(columns.values())) if isinstance(columns, dict) else columns[0])

    def __getitem__(self, index: Any) -> Any:
        if isinstance(self.columns, dict):
            return {name: _own(column[index]) for name, column in self.columns.items()}
        return tuple(_own(column[index]) for column in self.columns)


def _as_column(key: Any, column: Any) -> Any:
    if not hasattr(column, "__len__") or getattr(column, "ndim", 1) == 0:
        raise ConfigError(f"Column {key!r} is a {type(column).__name__} with no rows to index.")
    if isinstance(column, np.ndarray | torch.Tensor | Ragged | PackedList | Cast | ArrayDataset):
        return column
    try:
        values = np.asarray(column) if not isinstance(next(iter(column), 0), str) else None
    except ValueError:
        return Ragged(column)
    return PackedList(column) if values is None or values.dtype.kind in "OUS" else values


def _own(value: Any) -> Any:
    """A copy, so that a transform that works in place cannot change the dataset."""
    if isinstance(value, torch.Tensor):
        return value.clone()
    if isinstance(value, np.ndarray) and value.base is not None:
        return np.array(value)
    return str(value) if isinstance(value, np.str_) else value


class ShardedStream(IterableDataset[Any]):
    """Gives each worker every n-th sample of `stream`, so that each sample arrives once.

    Every worker still reads the whole stream. It reads it with the same global generators as the
    others and without worker info, so a stream that shuffles or shards itself is still right.
    """

    def __init__(self, stream: Iterable[Any]) -> None:
        self.dataset = stream
        self._passes: Counter[int] = Counter()  # persistent workers may keep one seed for all

    def __len__(self) -> int:
        return len(self.dataset)  # type: ignore[arg-type]

    def __iter__(self) -> Iterator[Any]:
        if (info := get_worker_info()) is None:
            yield from self.dataset
            return
        shared_seed = info.seed - info.id
        self._passes[shared_seed] += 1
        key = derive(shared_seed, self._passes[shared_seed])
        stream = chain.from_iterable([self.dataset])  # calls iter() at the first read
        stretch = _SAMPLES_PER_SEED * info.num_workers
        for number in count():
            torch_worker._worker_info = None
            try:
                with private_globals(derive(key, number)):
                    samples = list(islice(stream, info.id, stretch, info.num_workers))
            finally:
                torch_worker._worker_info = info
            if not samples:
                return
            yield from samples


class Transformed(Dataset[Any]):
    """One split's view of a shared dataset: its samples, passed through `transform`."""

    def __init__(self, dataset: Any, transform: Callable[[Any], Any]) -> None:
        self.dataset, self.transform = dataset, transform

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self._apply(self.dataset[index])

    @property
    def __getitems__(self) -> Callable[[list[Any]], list[Any]] | None:
        if read := getattr(self.dataset, "__getitems__", None):
            return lambda indices: [self._apply(sample) for sample in read(indices)]
        return None

    def _apply(self, sample: Any) -> Any:
        if sample is None:
            return None
        is_own = getattr(type(self.dataset), "_gives_copies", False)
        return self.transform(sample if is_own else _copied(sample))


def _copied(sample: Any) -> Any:
    """Datasets often give out their own memory, which a transform may go on to change in place."""
    if type(sample) in (tuple, list) and len(sample) <= _MAX_FIELDS:
        return type(sample)(map(_copied, sample))
    if type(sample) is dict:
        return {key: _copied(value) for key, value in sample.items()}
    return sample.copy() if type(sample) in (list, np.ndarray) else _own(sample)


class TransformedStream(Transformed, IterableDataset[Any]):
    def __iter__(self) -> Iterator[Any]:
        return map(self._apply, self.dataset)


def untransformed(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, Transformed) else dataset
