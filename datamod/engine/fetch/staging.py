"""Copying each large sample into its batch as soon as it has been read.

It is then still in the CPU's cache, and the next sample reuses its memory. Stacking at the end
would hold a whole batch of samples, each in pages that the system must first hand out. After each
copy Python finds the cache cold, so all that can be is worked out beforehand.
"""

from typing import Any

import numpy as np
import torch

from datamod import batch_memory

_LARGE = 64 * 1024
_MAX_FIELDS = 16
_WHOLE = object()  # the key of a sample that is itself a field


class Stage:
    """Replaces a sample's large fields by their rows in the batch, which the collate then finds."""

    def __init__(self, first: Any, count: int) -> None:
        self.fields = {
            key: (_ArrayRows if type(value) is np.ndarray else _TensorRows)(value, count)
            for key, value in _fields(first)
            if _is_large(value)
        }

    def put(self, sample: Any) -> Any:
        kind = type(sample)
        if kind is not tuple and kind is not list and kind is not dict:
            return self.fields[_WHOLE].put(sample) if _WHOLE in self.fields else sample
        parts = sample.copy() if kind is dict else list(sample)
        for key, rows in self.fields.items():
            try:
                value = parts[key]
            except (LookupError, TypeError):  # the collate will say how the samples differ
                continue
            parts[key] = rows.put(value)
        return tuple(parts) if kind is tuple else parts

    def __enter__(self) -> None:
        batch_memory.destination.staged = [(rows.batch, rows.used) for rows in self.fields.values()]

    def __exit__(self, *_: object) -> None:
        batch_memory.destination.staged = ()


class _TensorRows:
    def __init__(self, like: torch.Tensor, count: int) -> None:
        self._dtype, self._shape = like.dtype, like.shape
        self.batch = batch_memory.large_tensor((count, *like.shape), like.dtype)
        self._free = iter(self.batch.unbind())
        self.used: list[torch.Tensor] = []

    def put(self, value: Any) -> Any:
        if not (_is_plain(value) and value.dtype is self._dtype and value.shape == self._shape):
            return value
        self.used.append(row := next(self._free))
        return row.copy_(value)


class _ArrayRows:
    def __init__(self, like: np.ndarray, count: int) -> None:
        self._form, shape = (like.dtype, like.shape), (count, *like.shape)
        room = batch_memory.large_bytes(like.nbytes * count)
        self.batch = np.ndarray(shape, like.dtype, room)
        self._free = iter(list(self.batch))
        self.used: list[np.ndarray] = []

    def put(self, value: Any) -> Any:
        if type(value) is not np.ndarray or (value.dtype, value.shape) != self._form:
            return value
        self.used.append(row := next(self._free))
        row[...] = value
        return row


def _fields(sample: Any) -> Any:
    if type(sample) is dict:
        return sample.items()
    if type(sample) in (tuple, list):
        return enumerate(sample) if len(sample) <= _MAX_FIELDS else ()
    return [(_WHOLE, sample)]


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _LARGE and value.dtype.kind in "biufc" and value.dtype.isnative
    return _is_plain(value) and not value.is_quantized and value.nbytes >= _LARGE


def _is_plain(value: Any) -> bool:
    if type(value) is not torch.Tensor or value.layout is not torch.strided or value.is_nested:
        return False
    # Stacking keeps a channels-last order, which a row of the batch would lose.
    return value.is_cpu and not value.requires_grad and (value.is_contiguous() or value.ndim < 3)
