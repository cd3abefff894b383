"""Finding the arrays inside known dataset classes, for the fast path (`engine/fetch/gather.py`)."""

import math
import mmap
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch.utils import data

from datamod.aliases import Batch, Sample
from datamod.batch_memory import destination, reserve
from datamod.indices import Indices, as_indices
from datamod.nested import Key, Path, keys_of
from datamod.sources.containers import ArrayDataset, PackedList
from datamod.sources.mapped import Cast, Mapped, file_of
from datamod.sources.ragged import Flat, Ragged, prefer_numpy, spans
from datamod.sources.sliding import Sliding
from datamod.sources.views import Transformed, UserDataset
from datamod.sources.wrappers import is_internal, reads_like

_NUMBERS = frozenset(map(np.dtype, "?bhilqBHIefdFD"))  # whose scalars torch's collate can stack


@dataclass(frozen=True)
class Column:
    """One field of every sample. `take` gives a new tensor, or a `Flat` if the field is ragged."""

    take: Callable[[Indices], Batch]
    kind: tuple[Any, ...]  # dtype, shape and more: equal for columns that can share a batch
    row_bytes: float
    on_disk: bool = False
    lengths: Callable[[], Indices] | None = None  # returns all rows' lengths, if ragged
    # For a ragged column in one buffer: the buffer, and a map from rows to starts and lengths.
    buffer: np.ndarray | None = None
    locate: Callable[[Indices], tuple[Indices, Indices]] | None = None
    # `take` for each batch of a [batches, batch size] array, if that beats separate calls.
    take_each: Callable[[Indices], Iterator[torch.Tensor]] | None = None

    @property
    def is_scalar(self) -> bool:
        return self.lengths is None and not len(self.kind[1])


Tree = Column | tuple["Tree", ...] | dict[Key, "Tree"]
Guard = Callable[[], bool]
COLUMN_HOLDERS = (
    (ArrayDataset, "columns"),
    (data.TensorDataset, "tensors"),
    (data.StackDataset, "datasets"),
)


class NotArrays(Exception):
    """The dataset must be read a sample at a time. The message says why."""


def columns_of(dataset: UserDataset, guards: list[Guard] | None = None) -> Tree:
    """The dataset's columns, nested as its samples are. Checks of validity go in `guards`."""
    checks = [] if guards is None else guards

    def watched(name: str) -> UserDataset:
        value = getattr(dataset, name)
        checks.append(lambda: getattr(dataset, name) is value)
        return value

    def watch_file(array: object) -> None:
        if (file := file_of(array)) and file.holds not in checks:
            checks.append(file.holds)

    if type(dataset) is torch.Tensor:
        watch_file(dataset)
        return _tensor_column(dataset, checks)
    if type(dataset) in (np.ndarray, np.memmap, Mapped):
        watch_file(dataset)
        return _array_column(dataset)
    if type(dataset) is Cast:
        watch_file(dataset.stored)
        return _cast_column(dataset.stored, dataset.dtype)
    if type(dataset) is Sliding:
        return _sliding_column(dataset)
    if reads_like(dataset, Ragged):
        watch_file(dataset.values)
        return _ragged_column(dataset)
    for kind, attribute in COLUMN_HOLDERS:
        if reads_like(dataset, kind):
            if isinstance(parts := watched(attribute), dict):
                return {key: columns_of(part, checks) for key, part in parts.items()}
            return tuple(columns_of(part, checks) for part in parts)
    if reads_like(dataset, data.Subset):
        tree, rows = columns_of(watched("dataset"), checks), as_indices(watched("indices"))
        if rows is None:
            raise NotArrays("the Subset's indices are not integers")
        return _zip([tree], lambda columns: _subset_column(columns[0], rows))
    if reads_like(dataset, data.ConcatDataset):
        starts = np.array([0, *watched("cumulative_sizes")])
        trees = [columns_of(part, checks) for part in watched("datasets")]
        return _zip(trees, lambda columns: _concat_column(columns, starts))
    if isinstance(dataset, PackedList):
        raise NotArrays("a column holds text or objects")
    if isinstance(dataset, Transformed):
        raise NotArrays("a transform runs on each sample")
    if is_internal(dataset):
        raise NotArrays("each sample is decoded or put together when it is read")
    raise NotArrays(f"{type(dataset).__name__} has its own __getitem__")


def columns_and_rows(dataset: UserDataset, guards: list[Guard]) -> tuple[Tree, Indices | None]:
    """The columns under any Subsets, and the Subsets' rows, which are then mapped once a batch."""
    if not reads_like(dataset, data.Subset) or (rows := as_indices(dataset.indices)) is None:
        return columns_of(dataset, guards), None
    guards.append(subset_guard(dataset))
    tree, outer = columns_and_rows(dataset.dataset, guards)
    if outer is None:
        return tree, rows
    with suppress(IndexError):
        return tree, outer[rows]
    return columns_of(dataset, guards), None


def subset_guard(subset: data.Subset[Sample]) -> Guard:
    """A guard that holds until the Subset is given another dataset or other indices."""
    dataset, indices = subset.dataset, subset.indices
    return lambda: subset.dataset is dataset and subset.indices is indices


def flat_columns(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Column]]:
    """Yield each column of the tree with its path."""
    if isinstance(tree, Column):
        yield path, tree
    else:
        for key in keys_of(tree) or ():
            yield from flat_columns(tree[key], (*path, key))


def _zip(trees: list[Any], join: Callable[[list[Column]], Column]) -> Tree:
    """One tree, in which each column is the `join` of the same column of all `trees`."""
    first = trees[0]
    if any(type(tree) is not type(first) for tree in trees):
        raise NotArrays("the concatenated datasets differ in their fields")
    if isinstance(first, Column):
        return join(trees)
    keys = [keys_of(tree) or () for tree in trees]
    if any(own != keys[0] for own in keys):
        raise NotArrays("the concatenated datasets differ in their fields")
    joined = {key: _zip([tree[key] for tree in trees], join) for key in keys[0]}
    return joined if isinstance(first, dict) else tuple(joined.values())


def _array_column(source: np.ndarray) -> Column:
    if source.dtype not in _NUMBERS or not source.ndim:
        raise NotArrays(f"a column holds {source.dtype}")
    array, shape = np.asarray(source), source.shape[1:]
    row_bytes = array[:1].nbytes

    def take(rows: Indices) -> torch.Tensor:
        if destination.allocate is None or (room := reserve(row_bytes * len(rows))) is None:
            return torch.from_numpy(array.take(rows, 0))
        if rows.min() < -len(array) or rows.max() >= len(array):
            raise IndexError
        # Only with a mode that skips the bounds check does NumPy write to `out` directly.
        out = room.view(array.dtype).reshape(len(rows), *shape)
        return torch.from_numpy(array.take(rows, axis=0, out=out, mode="wrap"))

    def take_each(rows: Indices) -> Iterator[torch.Tensor]:
        if destination.allocate is not None:
            return map(take, rows)
        # NumPy uses one thread. Once torch's thread pool has run, a forked child hangs in it.
        # For single numbers, indexing takes half the time of `take`.
        taken = map(array.take, rows, repeat(0)) if shape else map(array.__getitem__, rows)
        return map(torch.from_numpy, taken)

    def index(rows: Indices) -> torch.Tensor:
        return torch.from_numpy(np.ascontiguousarray(array[rows]))

    column = Column(index, (array.dtype, shape), row_bytes, _is_mapped(source))
    # `take` would first copy the whole of an array that is not contiguous and aligned.
    direct = array.flags.c_contiguous and array.flags.aligned
    return replace(column, take=take, take_each=take_each) if direct else column


def _cast_column(source: Any, dtype: np.dtype) -> Column:
    is_array = isinstance(source, np.ndarray | torch.Tensor)
    stored = np.asarray(source) if is_array else source
    return Column(
        lambda rows: torch.from_numpy(stored[rows].astype(dtype, order="C")),
        (dtype, stored.shape[1:]),
        math.prod(stored.shape[1:]) * dtype.itemsize,
        not is_array or _is_mapped(stored),
    )


def _sliding_column(column: Sliding) -> Column:
    items, starts, dtype = column.as_items(), column.starts, column.steps.dtype
    shape = (column.length, *column.steps.shape[1:])
    window = np.dtype((dtype, shape))

    def take(rows: Indices) -> torch.Tensor:
        return torch.from_numpy(items[starts[rows]].view(window))

    def take_each(rows: Indices) -> Iterator[torch.Tensor]:
        return (torch.from_numpy(items[each].view(window)) for each in starts[rows])

    return Column(take, (dtype, shape), items.itemsize, take_each=take_each)


def _tensor_column(tensor: torch.Tensor, guards: list[Guard]) -> Column:
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise NotArrays("a column is a sparse, nested or quantized tensor")
    if not tensor.ndim or tensor.requires_grad:
        raise NotArrays("a column is a scalar or requires gradients")
    if tensor.is_conj() or tensor.is_neg():
        raise NotArrays("a column is a conjugate view")
    if tensor.is_cpu:
        with suppress(TypeError, RuntimeError, BufferError):
            # Not numpy(), after which the user's tensor could never be resized.
            column, address = _array_column(np.from_dlpack(tensor)), tensor.data_ptr()
            guards.append(lambda: tensor.data_ptr() == address)  # share_memory_() frees that memory
            return column
    return Column(  # bfloat16, or on a GPU
        lambda rows: tensor[torch.tensor(rows)].contiguous(),
        (tensor.dtype, tensor.shape[1:], tensor.device),
        tensor[:1].nbytes,
    )


def _ragged_column(ragged: Ragged) -> Column:
    values, starts, ends = np.asarray(ragged.values), ragged.offsets[:-1], ragged.offsets[1:]

    def locate(rows: Indices) -> tuple[Indices, Indices]:
        first = starts[rows]
        return first, ends[rows] - first

    def take(rows: Indices) -> Flat:
        first, lengths = locate(rows)
        return Flat(values[spans(first, lengths)], lengths)

    kind, row_bytes = (values.dtype, None, values.shape[1:]), values.nbytes / max(len(ragged), 1)
    return Column(take, kind, row_bytes, _is_mapped(values), lambda: ragged.lengths, values, locate)


def _subset_column(column: Column, chosen: Indices) -> Column:
    take, lengths = column.take, column.lengths
    return Column(
        lambda rows: take(chosen[rows]),
        column.kind,
        column.row_bytes,
        column.on_disk,
        (lambda: lengths()[chosen]) if lengths else None,
    )


def _concat_column(parts: list[Column], starts: Indices) -> Column:
    if len({part.kind for part in parts}) > 1:
        raise NotArrays("the concatenated datasets differ in dtype or shape")

    def take(rows: Indices) -> Batch:
        rows = np.where(rows < 0, rows + starts[-1], rows)
        if rows.min() < 0 or rows.max() >= starts[-1]:
            raise IndexError
        owners = np.searchsorted(starts, rows, side="right") - 1
        pieces = [parts[n].take(rows[owners == n] - starts[n]) for n in sorted({*owners.tolist()})]
        if len(pieces) == 1:
            return pieces[0]
        back = owners.argsort(kind="stable").argsort()  # each row's place among the pieces
        if not isinstance(pieces[0], Flat):
            return torch.as_tensor(prefer_numpy(torch.cat(pieces))[back])
        values, lengths = (np.concatenate(each) for each in zip(*pieces))
        return Flat(values[spans((lengths.cumsum() - lengths)[back], lengths[back])], lengths[back])

    measures = [part.lengths for part in parts if part.lengths]
    return Column(
        take,
        parts[0].kind,
        max(part.row_bytes for part in parts),
        any(part.on_disk for part in parts),
        (lambda: np.concatenate([measure() for measure in measures])) if measures else None,
    )


def _is_mapped(array: object) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)
