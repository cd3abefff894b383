"""Copying each large sample into its batch as soon as it has been read.

The sample is then still in the CPU's cache, and the next one reuses its memory. Stacking at the end
would hold a whole batch of samples, each in fresh pages from the system. Each copy leaves the cache
cold for Python, so as much as possible is computed beforehand.
"""

from collections.abc import Callable
from ctypes import memmove
from typing import Any

import numpy as np
import torch
from torch import Tensor

from datamod import batch_memory

_LARGE = 64 * 1024
_MAX_FIELDS = 16
_ONE_THREAD = 32_768  # torch copies up to this many elements on one thread
_COPIED = 0  # a placeholder for a field that has been copied; it is quick to collate


class Stage:
    """Collects the samples of one batch, and moves their large fields into it as they come."""

    def __init__(self, first: Any, keys: list[Any], count: int) -> None:
        self._is_bare = type(first) in _ROWS  # such a sample is kept in a list of one
        parts = [first] if self._is_bare else first
        self._fields = [(key, _ROWS[type(parts[key])](parts[key], count)) for key in keys]
        self._count, self._copied = count, 0

    def put(self, sample: Any) -> Any:
        """Copy the sample's large fields into the batch, and return the rest for `collate`."""
        kind = type(sample)
        if self._is_bare:
            parts = [sample]
        elif kind is tuple or kind is list:
            parts = list(sample)
        elif kind is dict:
            parts = sample.copy()
        else:
            return sample
        for key, rows in self._fields:
            try:
                value = parts[key]
            except (LookupError, TypeError):  # the collate will say how the samples differ
                continue
            if rows.copy_in(value, len(rows.owners)):
                rows.owners.append(parts)
                parts[key] = _COPIED
                self._copied += 1
            # it does not fit, so copy it: the dataset may reuse its buffer
            elif type(value) in _ROWS:
                parts[key] = value.copy() if type(value) is np.ndarray else value.clone()
        return parts

    def collate(self, samples: list[Any], collate: Callable[[Any], Any]) -> Any:
        """The finished batch. `samples` are the results of `put`."""
        if self._copied == self._count * len(self._fields):
            batch = [None] if self._is_bare else collate(samples)
            for key, rows in self._fields:
                is_tensor = type(rows) is _TensorRows
                batch[key] = rows.batch if is_tensor else torch.from_numpy(rows.batch)
            return batch[0] if self._is_bare else batch
        for key, rows in self._fields:  # some sample was skipped, or is unlike the first
            for parts, row in zip(rows.owners, rows.batch):
                parts[key] = row
        return collate([parts[0] for parts in samples] if self._is_bare else samples)


def stage_for(first: Any, count: int) -> Stage | None:
    """A stage for the batch that begins with this sample, or None if it has no large field."""
    kind = type(first)
    if kind is dict:
        fields = first.items()
    elif (kind is tuple or kind is list) and len(first) <= _MAX_FIELDS:
        fields = enumerate(first)
    else:
        fields = [(0, first)]
    keys = []
    for key, value in fields:
        if type(value) in _ROWS and _is_large(value):
            keys.append(key)
    return Stage(first, keys, count) if keys else None


class _TensorRows:
    """One field of a batch. `owners` has the sample that each filled row came from."""

    def __init__(self, like: Tensor, count: int) -> None:
        self._dtype, self._shape, self._nbytes = like.dtype, like.shape, like.nbytes
        self.batch = batch_memory.large_tensor((count, *like.shape), like.dtype)
        self.owners: list[Any] = []
        # memmove saves over 1 µs a sample, but would miss a complex one's pending conj().
        self._moves_bytes = like.numel() <= _ONE_THREAD and not like.is_complex()
        start = self.batch.data_ptr()
        self._addresses = range(start, start + count * self._nbytes, self._nbytes)

    def copy_in(self, value: Any, row: int) -> bool:
        if type(value) is not Tensor or value.dtype is not self._dtype or value.requires_grad:
            return False
        if self._moves_bytes and value.is_cpu and value.is_contiguous():
            if fits := value.shape == self._shape:
                memmove(self._addresses[row], value.data_ptr(), self._nbytes)
        elif fits := _is_plain(value) and value.shape == self._shape:
            self.batch[row].copy_(value)
        return fits


class _ArrayRows:
    """Like `_TensorRows`, for NumPy arrays."""

    def __init__(self, like: np.ndarray, count: int) -> None:
        self._form, shape = (like.dtype, like.shape), (count, *like.shape)
        self.batch = np.ndarray(shape, like.dtype, batch_memory.large_bytes(like.nbytes * count))
        self.owners: list[Any] = []

    def copy_in(self, value: Any, row: int) -> bool:
        if type(value) is not np.ndarray or (value.dtype, value.shape) != self._form:
            return False
        self.batch[row] = value
        return True


_ROWS: dict[type, Any] = {Tensor: _TensorRows, np.ndarray: _ArrayRows}


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _LARGE and value.dtype.kind in "biufc" and value.dtype.isnative
    return value.numel() * value.itemsize >= _LARGE and _is_plain(value) and not value.is_quantized


def _is_plain(value: Any) -> bool:
    if type(value) is not Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    # Stacking keeps a 4-D sample's channels-last order, which a row of the batch would lose.
    return value.is_cpu and not value.requires_grad and (value.ndim < 4 or value.is_contiguous())
