"""Copying each large sample into its batch as soon as it has been read.

The sample is then still in the CPU's cache, and the next sample reuses its memory. Stacking at the
end would hold a whole batch of samples, each in newly allocated pages. Each copy evicts Python's
own data from the CPU's cache, so as much as possible is computed beforehand.
"""

from collections.abc import Callable
from ctypes import Array, c_char
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from datamod import batch_memory
from datamod.aliases import Batch, Sample
from datamod.nested import Key

_LARGE = 64 * 1024  # bytes; smaller fields are left to the collate
_MAX_FIELDS = 16  # a longer tuple or list is not searched for large fields
# torch works on up to this many elements on one thread. A larger sample may lie in the caches of
# several cores, from which one thread would copy it at half the speed.
_ONE_THREAD = 32_768
_COPIED = ()  # the placeholder for a field that has been copied; nothing is quicker to collate


class Stage:
    """Collects the samples of one batch, and moves their large fields into it as they come."""

    def __init__(self, fields: list["_TensorRows | _ArrayRows"], is_bare: bool) -> None:
        self._fields = fields
        self._is_bare = is_bare  # the sample is the field itself, and `put` wraps it in a list

    def put(self, sample: Sample) -> Sample:
        """Copy the sample's large fields into the batch, and return the rest for `collate`."""
        kind = type(sample)
        if self._is_bare:
            parts: Sample = [sample]
        elif kind is tuple or kind is list:
            parts = [*sample]
        elif kind is dict:
            parts = sample.copy()
        else:
            return sample
        for rows in self._fields:
            try:
                value = parts[rows.key]
            except (LookupError, TypeError):  # the collate will say how the samples differ
                continue
            if rows.copy_in(value):
                rows.owners.append(parts)
                parts[rows.key] = _COPIED
            # The value does not fit the batch. Copy it, because the dataset may reuse its buffer.
            elif type(value) is Tensor:
                parts[rows.key] = value.clone()
            elif type(value) is np.ndarray:
                parts[rows.key] = value.copy()
        return parts

    def collate(self, samples: list[Sample], collate: Callable[[list[Sample]], Batch]) -> Batch:
        """The finished batch. `samples` are the results of `put`."""
        for rows in self._fields:
            if len(rows.owners) < rows.count:
                return self._collate_anew(samples, collate)
        batch: Batch = [None] if self._is_bare else collate(samples)
        for rows in self._fields:
            batch[rows.key] = rows.tensor
        return batch[0] if self._is_bare else batch

    def _collate_anew(
        self, samples: list[Sample], collate: Callable[[list[Sample]], Batch]
    ) -> Batch:
        """Collate the copied rows again, because a sample was skipped or differs from the first."""
        for rows in self._fields:
            for parts, row in zip(rows.owners, rows.batch):
                parts[rows.key] = row
        return collate([parts[0] for parts in samples] if self._is_bare else samples)


def stage_for(first: Sample, count: int) -> Stage | None:
    """A stage for the batch that begins with this sample, or None if it has no large field."""
    kind, is_bare = type(first), False
    if (kind is tuple or kind is list) and len(first) <= _MAX_FIELDS:
        items = enumerate(first)
    elif kind is dict:
        items = first.items()
    else:
        items, is_bare = enumerate([first]), True
    fields: list[_TensorRows | _ArrayRows] = []
    for key, value in items:
        if type(value) is Tensor:
            if value.numel() * value.itemsize >= _LARGE and _is_plain(value):
                fields.append(_TensorRows(key, value, count))
        elif type(value) is np.ndarray and value.nbytes >= _LARGE and _holds_numbers(value):
            fields.append(_ArrayRows(key, value, count))
    return Stage(fields, is_bare) if fields else None


class _TensorRows:
    """One field of a batch. `owners` has the sample that each filled row came from."""

    def __init__(self, key: Key, like: Tensor, count: int) -> None:
        self.key, self.count = key, count
        self.owners: list[Sample] = []
        self._dtype, self._shape, self._nbytes = like.dtype, like.shape, like.nbytes
        self.batch = self.tensor = batch_memory.large_tensor((count, *self._shape), self._dtype)
        self._address = self.batch.data_ptr()
        # On one thread, copying raw bytes is a fifth faster. It would miss a lazy conj(), and the
        # tangent of forward-mode autograd.
        is_only_bytes = not self._dtype.is_complex and unpack_dual(like).tangent is None
        is_serial = like.numel() <= _ONE_THREAD or torch.get_num_threads() == 1
        self._moves_bytes = is_serial and is_only_bytes
        self._row_at: Callable[[int], Any] = _bytes_type(self._nbytes).from_address

    def copy_in(self, value: Sample) -> bool:
        """Copy `value` into the next row, or return False if it is unlike the first."""
        row = len(self.owners)
        if type(value) is not Tensor or value.dtype is not self._dtype or row == self.count:
            return False
        is_dense = self._moves_bytes and value.is_cpu and value.is_contiguous()
        if is_dense and not value.is_neg() and (source := value.data_ptr()):  # 0 for lazy zeros
            if fits := value.shape == self._shape and not value.requires_grad:
                row_at = self._row_at
                row_at(self._address + row * self._nbytes).raw = row_at(source)
        elif fits := _is_plain(value) and value.shape == self._shape:
            self.batch[row] = value
        return fits


class _ArrayRows:
    """Like `_TensorRows`, for NumPy arrays."""

    def __init__(self, key: Key, like: np.ndarray, count: int) -> None:
        self.key, self.count = key, count
        self.owners: list[Sample] = []
        self._form, shape = (like.dtype, like.shape), (count, *like.shape)
        self.batch = np.ndarray(shape, like.dtype, batch_memory.large_bytes(like.nbytes * count))

    @property
    def tensor(self) -> Tensor:
        return torch.from_numpy(self.batch)

    def copy_in(self, value: Sample) -> bool:
        if type(value) is not np.ndarray or (value.dtype, value.shape) != self._form:
            return False
        self.batch[len(self.owners)] = value
        return True


@lru_cache(maxsize=64)  # ctypes itself keeps a type only until the next garbage collection
def _bytes_type(nbytes: int) -> type[Array[c_char]]:
    return c_char * nbytes


def _holds_numbers(value: np.ndarray) -> bool:
    return value.dtype.kind in "biufc" and value.dtype.isnative


def _is_plain(value: Tensor) -> bool:
    if value.layout is not torch.strided or value.is_nested or value.is_quantized:
        return False
    # Stacking keeps a 4-D sample's channels-last order, which a row of the batch would lose.
    return value.is_cpu and not value.requires_grad and (value.ndim < 4 or value.is_contiguous())
