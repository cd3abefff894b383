"""Copying each large sample into its batch as soon as it has been read.

It is then still in the CPU's cache, and the next sample reuses its memory. Stacking at the end
would hold a whole batch of samples, each in pages that the system must first hand out.
"""

from typing import Any

import numpy as np
import torch

from datamod import batch_memory

_LARGE = 64 * 1024
_MAX_FIELDS = 16


class Stage:
    """Replaces a sample's large fields by their rows in the batch, which the collate then finds."""

    def __init__(self, first: Any, count: int) -> None:
        self.batches: dict[Any, tuple[Any, list[Any]]] = {
            key: (_room(value, count), []) for key, value in _fields(first) if _is_large(value)
        }
        # Cut up once: after each copy, Python finds the CPU's cache cold.
        self._free = {key: list(batch)[::-1] for key, (batch, _) in self.batches.items()}

    def put(self, sample: Any) -> Any:
        placed = {}
        for key, value in _fields(sample):
            free = self._free.get(key)
            if free and _is_large(value) and _form(value) == _form(free[-1]):
                placed[key] = row = free.pop()
                row[...] = value
                self.batches[key][1].append(row)
        if not placed or None in placed:
            return placed.get(None, sample)
        if type(sample) is dict:
            return sample | placed
        return type(sample)(placed.get(at, value) for at, value in enumerate(sample))

    def __enter__(self) -> None:
        batch_memory.destination.staged = list(self.batches.values())

    def __exit__(self, *_: object) -> None:
        batch_memory.destination.staged = ()


def _fields(sample: Any) -> Any:
    if type(sample) is dict:
        return sample.items() if None not in sample else ()
    if type(sample) in (tuple, list):
        return enumerate(sample) if len(sample) <= _MAX_FIELDS else ()
    return [(None, sample)]


def _is_large(value: Any) -> bool:
    if type(value) is np.ndarray:
        return value.nbytes >= _LARGE and value.dtype.kind in "biufc" and value.dtype.isnative
    if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
        return False
    is_plain = value.is_cpu and not (value.requires_grad or value.is_quantized)
    # Stacking keeps a channels-last order, which a row of the batch would lose.
    return is_plain and value.nbytes >= _LARGE and (value.ndim < 3 or value.is_contiguous())


def _form(value: Any) -> tuple[Any, ...]:
    return type(value), value.dtype, value.shape


def _room(like: Any, count: int) -> Any:
    shape = (count, *like.shape)
    if isinstance(like, torch.Tensor):
        return batch_memory.large_tensor(shape, like.dtype)
    room = batch_memory.reserve(like.nbytes * count)
    return np.empty(shape, like.dtype) if room is None else room.view(like.dtype).reshape(shape)
