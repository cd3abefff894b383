"""The last step before a batch reaches the consumer."""

import warnings
from typing import Any

import torch

from datamod.nested import map_leaves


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
