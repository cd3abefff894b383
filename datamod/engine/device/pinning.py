"""The last step before a batch reaches the consumer."""

import warnings
from collections.abc import Callable
from typing import Any

import torch

from datamod.nested import keys_of, part_of, rebuild

_PLAIN = {str, bytes, int, float, bool, type(None)}


def can_pin(pin_memory_device: str) -> bool:
    """Whether pinned memory is of use here; if not, it warns as torch does."""
    if pin_memory_device:
        warnings.warn("pin_memory_device is deprecated and ignored.", stacklevel=4)
    if torch.cuda.is_available() or (
        torch.accelerator.is_available() and not torch.backends.mps.is_available()
    ):
        return True
    warnings.warn(
        "'pin_memory' argument is set as true but no accelerator that uses pinned memory is "
        "found, so batches are not pinned.",
        stacklevel=4,
    )
    return False


def pin(batch: Any) -> Any:
    """`batch` in the same containers, with `pin_memory()` called on whatever has it."""
    return map_leaves(batch, "pin_memory", lambda leaf: leaf.pin_memory())


def map_leaves(batch: Any, method: str, change: Callable[[Any], Any]) -> Any:
    """`batch` in the same containers, with `change` applied to whatever has `method`."""
    if callable(getattr(batch, method, None)):
        return change(batch)
    if (keys := keys_of(batch)) is None:
        return batch
    parts = batch if isinstance(batch, list | tuple) else [part_of(batch, key) for key in keys]
    if set(map(type, parts)) <= _PLAIN:
        return batch
    return rebuild(batch, keys, [map_leaves(part, method, change) for part in parts])
