"""Copying batches to pinned memory, from which a GPU reads them without holding up the host."""

import warnings
from collections.abc import Callable
from functools import partial
from typing import NoReturn

import torch

from datamod.engine.device import cuda
from datamod.engine.messages import Fetched
from datamod.engine.transport.exceptions import Answer, Failure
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


def pinned(fetched: Fetched) -> Fetched:
    """`fetched`, with `pin_memory()` called on each part of the batch that has that method."""
    batch, report = fetched
    return map_leaves(batch, "pin_memory", lambda leaf: leaf.pin_memory()), report


def pinned_answer(answer: Answer) -> Answer:
    return answer if isinstance(answer, Failure) else pinned(answer)


class PinningThread:
    """Pins a worker's batch while the consumer works on the one before."""

    def __init__(self) -> None:
        self._thread = cuda.copying_thread()

    def start(self, answer: Callable[[], Answer]) -> Callable[[], Answer]:
        """Start pinning, and return a function that gives the pinned answer or raises its error."""
        try:  # call `answer` in this thread, because it reserves the worker's shared memory
            unpinned = answer()
        except Exception as error:
            return partial(raise_error, error)
        try:
            return self._thread.submit(pinned_answer, unpinned).result
        except RuntimeError:  # the main thread has ended, and with it all thread pools
            return partial(pinned_answer, unpinned)


def raise_error(error: Exception) -> NoReturn:
    """For `partial`, to raise an error when its batch is due."""
    raise error
