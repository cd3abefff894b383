"""Allocates the memory of batches, so that they need no extra copy and no fresh pages.

Collates, gathers and transforms call `reserve`. A worker gets the shared memory that is sent to
the main process. The main (consumer) process itself gets a block from a `Recycler`.
"""

import math
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import torch

RECYCLED_BYTES = 1 << 20  # below this, malloc reuses memory by itself
_BLOCKS = 8  # the most blocks that a Recycler keeps
ALIGNMENT = 64  # bytes, as in torch's allocator
_CPU = torch.device("cpu")
_NUMPY_DTYPES = {torch.from_numpy(np.empty(0, code)).dtype: np.dtype(code) for code in "?bBhiqefd"}


class _Destination(threading.local):
    """Each thread's allocator for batches. A worker points `allocate` at its shared memory."""

    allocate: Callable[[int], np.ndarray | None] | None = None


destination = _Destination()


class Recycler:
    """A pool of reusable memory blocks for batches that are built in the main process.

    A large allocation gets fresh pages from the OS, which take several times as long to fill. So a
    block is reused once no tensor views it, which a weak reference to the views' base array shows.
    """

    def __init__(self) -> None:
        self._blocks: list[tuple[memoryview, weakref.ref[np.ndarray]]] = []  # the latest first
        self._lock = threading.Lock()  # several threads may iterate over one loader

    def __reduce__(self) -> tuple[type["Recycler"], tuple[()]]:
        return Recycler, ()

    def release(self) -> None:
        """Free the pool's blocks. A batch that is still referenced keeps its memory."""
        with self._lock:
            self._blocks = []

    def allocate(self, nbytes: int) -> np.ndarray | None:
        """A block of `nbytes`, or None if that is too small to be worth recycling."""
        if nbytes < RECYCLED_BYTES:
            return None
        with self._lock:
            return self._lease(nbytes)

    def _lease(self, nbytes: int) -> np.ndarray:
        blocks = self._blocks
        for at, (block, lease) in enumerate(blocks):
            if lease() is None and nbytes <= len(block) <= nbytes * 1.25:
                del blocks[at]
                break
        else:
            block = _aligned_bytes(nbytes).data
            # If sizes vary, idle blocks pile up. Keep only one, to reuse after a short last batch.
            spare = next((each for each in blocks if each[1]() is None), None)
            blocks[:] = [each for each in blocks if each is spare or each[1]() is not None]
            del blocks[_BLOCKS - 1 :]
        owner = np.frombuffer(block, np.uint8, nbytes)
        blocks.insert(0, (block, weakref.ref(owner)))
        return owner


def reserve(nbytes: int) -> np.ndarray | None:
    """`nbytes` from this thread's allocator, or None if the caller should allocate them itself."""
    return destination.allocate(nbytes) if destination.allocate else None


def large_bytes(nbytes: int) -> np.ndarray:
    """Uninitialised bytes, from this thread's allocator or else from NumPy.

    NumPy asks for huge pages, which are several times as fast to fill for the first time.
    """
    room = reserve(nbytes)
    return _aligned_bytes(nbytes) if room is None else room


def large_tensor(shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """An uninitialised CPU tensor, in the memory that `large_bytes` would give."""
    nbytes = math.prod(shape) * dtype.itemsize
    if (room := reserve(nbytes)) is None:
        if nbytes < RECYCLED_BYTES:  # for small tensors torch.empty takes fewer calls
            return torch.empty(shape, dtype=dtype, device=_CPU)
        room = _aligned_bytes(nbytes)
    return tensor_in(room, shape, dtype)


def tensor_in(room: np.ndarray, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """A tensor that views these bytes."""
    if dtype in _NUMPY_DTYPES:  # four times as fast as torch's view()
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
    """Make `memory` this thread's allocator for batches, inside the `with` block."""
    allocate, destination.allocate = destination.allocate, memory
    try:
        yield
    finally:
        destination.allocate = allocate
