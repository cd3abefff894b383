"""The memory that batches are built in. In a worker it is the slot that is handed over."""

import math
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch


class _Destination(threading.local):
    """Where batches are built. A worker points `allocate` at its shared memory."""

    allocate: Callable[[int], np.ndarray | None] | None = None
    staged: Sequence[tuple[Any, list[Any]]] = ()  # batches that are filled already, and their rows


destination = _Destination()


def reserve(nbytes: int) -> np.ndarray | None:
    return destination.allocate(nbytes) if destination.allocate else None


def large_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Empty, in the memory that is handed over or else from NumPy.

    NumPy asks for huge pages, which are several times as fast to fill for the first time.
    """
    nbytes = math.prod(shape) * dtype.itemsize
    room = reserve(nbytes)
    return (
        torch.from_numpy(np.empty(nbytes, np.uint8) if room is None else room)
        .view(dtype)
        .view(*shape)
    )


@contextmanager
def built_in(memory: Callable[[int], np.ndarray | None] | None) -> Iterator[None]:
    allocate, destination.allocate = destination.allocate, memory
    try:
        yield
    finally:
        destination.allocate = allocate
