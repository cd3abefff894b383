"""Variable-length rows in one flat buffer."""

import operator
from collections.abc import Iterable, Sequence
from contextlib import suppress
from itertools import chain
from typing import Any, NamedTuple, SupportsIndex

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.errors import ConfigError
from datamod.indices import Indices

ArrayOrTensor = np.ndarray | torch.Tensor


class Flat(NamedTuple):
    """One batch's sequences, end to end."""

    values: Any  # an ndarray or a tensor, [sum(lengths), ...]
    lengths: Indices


def flatten(rows: Sequence[Sample]) -> Flat:
    """Join lists, arrays or tensors. Lists get the dtype that `torch.tensor` would give them."""
    lengths = np.fromiter(map(len, rows), np.int64, len(rows))
    kinds = set(map(type, rows))
    if kinds <= {list, tuple, range}:
        items = list(chain.from_iterable(rows))
        if items and isinstance(items[0], torch.Tensor):
            return Flat(torch.stack(items), lengths)
        values = np.array(items) if items else np.empty(0, np.int64)
        if values.dtype == np.float64 and not isinstance(items[0], np.ndarray | np.generic):
            return Flat(torch.from_numpy(values).to(torch.get_default_dtype()), lengths)
        return Flat(values, lengths)
    # An empty row has no say in the dtype: np.array([]) is float64, and would spoil token ids.
    filled = [row for row in rows if len(row)] or rows[:1]
    if all(issubclass(kind, np.ndarray) for kind in kinds):
        return Flat(np.concatenate(filled), lengths)
    return Flat(torch.cat([torch.as_tensor(row) for row in filled]), lengths)


def prefer_numpy(values: ArrayOrTensor) -> ArrayOrTensor:
    """A NumPy view if possible: NumPy indexes faster, and supports uint16 token ids."""
    if type(values) is torch.Tensor and values.is_cpu and not values.requires_grad:
        with suppress(TypeError, RuntimeError):
            return values.numpy()
    return values


def spans(starts: Indices, lengths: Indices) -> Indices:
    """The positions start, start + 1, ... of every span, end to end."""
    ends = lengths.cumsum()
    return (starts - ends + lengths).repeat(lengths) + np.arange(ends[-1] if len(ends) else 0)


def row_number(index: SupportsIndex, count: int) -> int:
    """`index` as a row from 0 up. Raises IndexError if it is out of range."""
    row = operator.index(index)
    if not -count <= row < count:
        raise IndexError(f"index {row} is out of range for {count} rows")
    return row % count


class Ragged:
    """A column of variable-length rows. Row i is `values[offsets[i]:offsets[i + 1]]`.

    Args:
        rows: lists, arrays or tensors of numbers that differ in their first axis only.
    """

    values: np.ndarray
    offsets: Indices

    def __init__(self, rows: Iterable[Sample]) -> None:
        try:
            values, lengths = flatten(list(rows))
            values = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
        except (TypeError, ValueError, RuntimeError) as error:
            raise ConfigError(
                f"Ragged takes rows of numbers that differ in their first axis only: {error}"
            ) from error
        self.values, self.offsets = values, _offsets(values, lengths)

    @classmethod
    def from_flat(cls, values: np.ndarray, lengths: Sequence[int] | np.ndarray) -> "Ragged":
        """A column that uses `values` without a copy.

        Args:
            values: all rows end to end. It may be memory-mapped.
            lengths: the length of each row.
        """
        column = cls.__new__(cls)
        column.values = np.asanyarray(values)
        column.offsets = _offsets(column.values, np.asarray(lengths, np.int64))
        return column

    @property
    def lengths(self) -> Indices:
        """The length of each row."""
        return np.diff(self.offsets)

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> np.ndarray:
        row = row_number(index, len(self))
        return np.array(self.values[self.offsets[row] : self.offsets[row + 1]])


def _offsets(values: np.ndarray, lengths: Indices) -> Indices:
    if values.dtype.kind not in "biufc":
        raise ConfigError(
            f"Ragged holds numbers, not {values.dtype}.\nUse PackedList for other objects."
        )
    if lengths.sum() != len(values) or lengths.min(initial=0) < 0:
        raise ConfigError(
            f"The lengths add up to {lengths.sum()}, but there are {len(values)} values.\n"
            "Give one length of 0 or more for each row."
        )
    return np.concatenate([[0], lengths.cumsum()])
