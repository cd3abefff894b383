"""The memory that batches are built in.

Collates, gathers and transforms ask `reserve` for it. In a worker it is the shared memory that is
handed over, and in the consumer's process a block from a `Recycler`.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

RECYCLED_BYTES = 1 << 20  # below this, malloc reuses memory by itself
_BLOCKS = 8
ALIGNMENT = 64
_CPU = torch.device("cpu")
_NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bBhiqefd"}


class _Destination(threading.local):
    """Where batches are built. A worker points `allocate` at its shared memory."""

    allocate: Callable[[int], np.ndarray | None] | None = None


destination = _Destination()


class Recycler:
    """Memory for batches that are built in the consumer's process.

    A large allocation gets fresh pages from the system, and filling those takes several times as
    long. So a block is used again, once the array that all its views keep alive is gone.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[np.ndarray, weakref.ref[np.ndarray]]] = []  # the latest first
        self._lock = threading.Lock()  # threads may each have a pass over one loader

    def __reduce__(self) -> tuple[type["Recycler"], tuple[()]]:
        return Recycler, ()

    def release(self) -> None:
        """Give the memory back. A batch that is still held keeps its own."""
        with self._lock:
            self._blocks = []

    def allocate(self, nbytes: int) -> np.ndarray | None:
        """A block of `nbytes`, or None if so few are not worth recycling."""
        if nbytes < RECYCLED_BYTES:
            return None
        with self._lock:
            return self._lease(nbytes)

    def _lease(self, nbytes: int) -> np.ndarray:
        fitting = (
            at
            for at, (block, lease) in enumerate(self._blocks)
            if lease() is None and nbytes <= len(block) <= nbytes * 1.25
        )
        at = next(fitting, None)
        block = _aligned_bytes(nbytes) if at is None else self._blocks.pop(at)[0]
        owner = np.frombuffer(block.data, np.uint8, nbytes)
        if at is None:
            # Where sizes vary, idle blocks would pile up. One stays, to outlast a short last batch.
            spare = next((each for each in self._blocks if each[1]() is None), None)
            self._blocks = [each for each in self._blocks if each is spare or each[1]() is not None]
        self._blocks = [(block, weakref.ref(owner)), *self._blocks[: _BLOCKS - 1]]
        return owner


def reserve(nbytes: int) -> np.ndarray | None:
    """`nbytes` of the current destination, or None if the caller should allocate them itself."""
    return destination.allocate(nbytes) if destination.allocate else None


def large_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised bytes, from the current destination or else from NumPy.

    NumPy asks for huge pages, which are several times as fast to fill for the first time.
    """
    room = reserve(nbytes)
    return _aligned_bytes(nbytes) if room is None else room


def large_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor, in the memory that `large_bytes` would give."""
    nbytes = math.prod(shape) * dtype.itemsize
    if (room := reserve(nbytes)) is None:
        if nbytes < RECYCLED_BYTES:  # in fewer steps than by way of NumPy
            return torch.empty(shape, dtype=dtype, device=_CPU)
        room = _aligned_bytes(nbytes)
    return tensor_in(room, shape, dtype)


def tensor_in(room: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that views these bytes."""
    if dtype in _NUMPY_DTYPES:  # in a quarter of the time of torch's views
        return torch.from_numpy(np.ndarray(shape, _NUMPY_DTYPES[dtype], room))
    return torch.from_numpy(room).view(dtype).view(*shape)


def _aligned_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised bytes, aligned as torch's memory is.

    NumPy's large arrays begin 16 bytes into a page. Copying whole pages there, as from a mapped
    file, takes six times as long on AMD's CPUs.
    """
    spacious = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -spacious.ctypes.data % ALIGNMENT
    return spacious[start : start + nbytes]


@contextmanager
def built_in(memory: Callable[[int], np.ndarray | None]) -> Iterator[None]:
    """Make `memory` the destination of batches inside the block."""
    allocate, destination.allocate = destination.allocate, memory
    try:
        yield
    finally:
        destination.allocate = allocate
