"""Handing batches from a worker to its parent in reusable shared memory.

A worker builds each batch in a "slot", a segment of shared memory, and the parent's tensors point
straight into it. Each side reaches the slot through a fresh array that all views of it keep alive,
so a slot is written again only when both of those arrays have been freed.
"""

import ctypes
import hashlib
import mmap
import os
import pickle
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.connection import Connection

import numpy as np

from datamod.batch_memory import ALIGNMENT
from datamod.engine.messages import Fetched
from datamod.engine.transport import pickling
from datamod.engine.transport.exceptions import Answer
from datamod.engine.transport.shared_memory import Segment, receive_segment
from datamod.errors import DataWarning

Prepared = tuple[bytes | pickling.FlatBatch, list[np.ndarray]]
# (payload, slot, size, buffers). `payload` is None if it travels as the last buffer. `slot` is -1
# if no slot is used. `size` is a new slot's size, or the bytes that could not be allocated.
# `buffers` has the buffers' ranges in the slot, or without a slot the buffers themselves.
Envelope = tuple[bytes | pickling.FlatBatch | None, int, int, list[pickling.Buffer]]
# Smaller buffers go through the pipe, so that keeping a batch's labels does not hold its slot.
_SMALL = 16 * 1024
_LARGE = 8 << 20  # while the consumer holds a slot above this size, a busy worker gets no new task
# If the consumer keeps more batches than this, further batches are copied out of their slots: each
# slot costs a file descriptor, and outlives its worker.
_KEPT_PER_WORKER = 8
_KEPT_PER_PROCESS = 48
_kept: list[weakref.ref[np.ndarray]] = []  # the batches in slots, over all workers
# A process that the user forks may go on reading a batch that the parent has dropped, so the slots
# that are held at that moment are never written again.
_inboxes: weakref.WeakSet["Inbox"] = weakref.WeakSet()
_own_fork = threading.local()


@contextmanager
def forking_a_worker() -> Iterator[None]:
    """Mark a fork as the loader's own, so that the slots in use stay reusable."""
    _own_fork.active = True
    try:
        yield
    finally:
        _own_fork.active = False


def _retire_held_slots() -> None:
    if not getattr(_own_fork, "active", False):
        for inbox in list(_inboxes):
            inbox.retire_held_slots()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_retire_held_slots)


class _Slot:
    def __init__(self, number: int, size: int) -> None:
        self.number, self.segment = number, Segment(size)
        self.address = _address(self.segment.memory)
        self.owner: Callable[[], np.ndarray | None] = lambda: None

    def open(self) -> np.ndarray:
        owner = np.frombuffer(self.segment.memory, np.uint8)
        self.owner = weakref.ref(owner)
        return owner


class Outbox:
    """The worker's end of the transport, which owns the slots and sends batches in them."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._slots: dict[int, _Slot] = {}
        self._free: list[int] = []
        self._expected = 0  # bytes that the last batch took
        self._lacking = 0  # the size of the latest slot that could not be allocated
        self._slot: _Slot | None = None
        self._memory: np.ndarray | None = None
        self._used = 0

    def release(self, numbers: list[int]) -> None:
        """Take back slots from the parent. A negative number `~n` discards slot n."""
        for number in numbers:
            if number < 0:
                del self._slots[~number]
            else:
                self._free.append(number)

    def allocate(self, nbytes: int) -> np.ndarray | None:
        """`nbytes` of the current slot for a collate to fill, or None to use ordinary memory."""
        if nbytes < _SMALL:
            return None
        if self._memory is None:
            # User code that keeps what it collates would tie up one slot after another.
            free = self._free
            if len(free) > 4 and sum(self._slots[n].owner() is not None for n in free) > 4:
                return None
            self._open(max(nbytes, self._expected))
        return self._take(nbytes)

    def prepare_batch(self, fetched: Fetched) -> Prepared:
        """Serialise a batch and its report for `send`, without the pickler if it is flat."""
        batch, report = fetched
        return (report is None and pickling.flatten(batch, _SMALL)) or self.prepare(fetched)

    def prepare(self, value: object) -> tuple[bytes, list[np.ndarray]]:
        """The pickle of `value`, and the large buffers that were left out of it."""
        large: list[np.ndarray] = []

        def keep_inside(buffer: pickle.PickleBuffer) -> bool:
            raw = buffer.raw()
            if raw.nbytes >= _SMALL:
                large.append(np.frombuffer(raw, np.uint8))
            return raw.nbytes < _SMALL

        return pickling.dumps(value, keep_inside), large

    def digest(self, value: object) -> bytes:
        """The SHA-256 of the pickled `value`."""
        payload, large = self.prepare(value)
        return hashlib.sha256(b"".join([payload, *map(bytes, large)])).digest()

    def send(self, payload: bytes | pickling.FlatBatch, large: list[np.ndarray]) -> None:
        """Send a prepared value. Its large buffers go in a slot, or by pipe if there is none."""
        inside: bytes | pickling.FlatBatch | None = payload
        # A full pipe would stop the worker from running ahead.
        if type(payload) is bytes and len(payload) >= 4 * _SMALL:
            inside, large = None, [*large, np.frombuffer(payload, np.uint8)]
        places = self._place(large) if large else []
        slot = self._slot if places else None
        message: Envelope
        if slot is not None and places:
            size = slot.segment.size if slot.segment.handle else 0
            message = inside, slot.number, size, places
        else:
            message = inside, -1, self._lacking, [bytearray(each.data) for each in large]
            if self._slot is not None:
                self._free.append(self._slot.number)
        self._expected = self._used
        self._slot, self._memory, self._used = None, None, 0
        self._connection.send_bytes(pickle.dumps(message, 5))
        if slot is not None and slot.segment.handle:
            slot.segment.send(self._connection)

    def _place(self, buffers: list[np.ndarray]) -> list[tuple[int, int]] | None:
        """Put the buffers in the slot and return their ranges, or None if memory is lacking."""
        starts = list(map(self._offset, buffers))
        if None in starts:  # some were not built in the slot
            needed = sum(_aligned(len(each)) for each, at in zip(buffers, starts) if at is None)
            if self._memory is None or self._used + needed > len(self._memory):
                self._open(self._used + sum(_aligned(len(buffer)) for buffer in buffers))
                starts = [None] * len(buffers)
        places = []
        for buffer, start in zip(buffers, starts):
            if start is None:
                start, room = self._used, self._take(len(buffer))
                if room is None:
                    return None
                room[:] = buffer
            places.append((start, start + len(buffer)))
        return places

    def _offset(self, buffer: np.ndarray) -> int | None:
        if self._memory is None:
            return None
        offset = _address(buffer) - self._slot.address  # type: ignore[union-attr]
        return offset if 0 <= offset < len(self._memory) else None

    def _take(self, nbytes: int) -> np.ndarray | None:
        start = self._used
        if self._memory is None or start + nbytes > len(self._memory):
            return None
        self._used = _aligned(start + nbytes)
        return self._memory[start : start + nbytes]

    def _open(self, nbytes: int) -> None:
        """Make a slot of at least `nbytes` the current one, or none if memory cannot be had."""
        slot, outgrown = self._slot, self._slot is not None
        if slot is None:
            for number in reversed(self._free):  # the last freed is likeliest to be in cache
                if self._slots[number].owner() is None:
                    self._free.remove(number)
                    slot = self._slots[number]
                    break
        self._slot, self._memory, self._used = slot, None, 0
        if slot is None or outgrown or slot.segment.size < nbytes:
            number = max(self._slots, default=-1) + 1 if slot is None else slot.number
            try:
                size = _aligned(nbytes + nbytes // 4, mmap.PAGESIZE)
                self._slot = slot = self._slots[number] = _Slot(number, size)
            except (OSError, MemoryError):
                self._lacking = nbytes
                return
        self._memory = slot.open()


class MappedSlot:
    """A worker's slot, as its parent sees it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory, self.address = memory, _address(memory)
        # The array that the views of the slot's batch keep alive, if any.
        self.owner: Callable[[], np.ndarray | None] = lambda: None
        # For device/locked_slots.py: `unlock` is set while the memory is page-locked.
        self.may_lock = True
        self.unlock: Callable[[], object] | None = None


class Inbox:
    """The parent's end of the transport, which rebuilds batches and tracks the slots they hold."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._slots: dict[int, MappedSlot] = {}
        self._lent: dict[int, MappedSlot] = {}  # those that the worker has not been given back
        self._retired: set[int] = set()
        self._has_large = False
        _inboxes.add(self)

    def retire_held_slots(self) -> None:
        """Keep the slots that batches hold now from ever being written again."""
        self._retired.update(self.held())

    def holds_a_large_batch(self) -> bool:
        return self._has_large and any(len(slot.memory) > _LARGE for slot in self.held().values())

    def held(self) -> dict[int, MappedSlot]:
        """The slots of batches that are still in use, by number."""
        return {n: slot for n, slot in self._lent.copy().items() if slot.owner() is not None}

    def read(self) -> Envelope:
        """Take one message off the pipe. It raises only if the pipe is broken."""
        message = pickle.loads(self._connection.recv_bytes())
        _, slot, size, _ = message
        if slot >= 0:
            if size:
                self._slots[slot] = MappedSlot(receive_segment(self._connection, size))
                self._has_large |= size > _LARGE
            self._lent[slot] = self._slots[slot]
        return message

    def open(self, message: Envelope) -> Answer:
        """The value in a message from `read`. Its tensors hold their slot until they are freed."""
        payload, slot, size, buffers = message
        if slot >= 0:
            owner = np.frombuffer(self._slots[slot].memory, np.uint8)
            buffers = [owner[start:stop] for start, stop in buffers]
            if self._may_keep():
                self._slots[slot].owner = lease = weakref.ref(owner)
                _kept.append(lease)
            else:
                buffers = [buffer.copy() for buffer in buffers]
        elif buffers:
            _warn_of_no_memory(size)
        if isinstance(payload, tuple):
            return pickling.unflatten(payload, buffers), None
        return pickle.loads(payload or buffers.pop(), buffers=buffers)

    def _may_keep(self) -> bool:
        """Whether one more batch may stay in its slot. Live slots are counted only near a limit."""
        if len(_kept) >= _KEPT_PER_PROCESS:
            _kept[:] = [lease for lease in _kept if lease() is not None]
        has_room = len(self._lent) < _KEPT_PER_WORKER or len(self.held()) < _KEPT_PER_WORKER
        return has_room and len(_kept) < _KEPT_PER_PROCESS

    def released(self) -> list[int]:
        """The slots that were freed since the last call, for `Outbox.release`."""
        free = [number for number, slot in self._lent.items() if slot.owner() is None]
        for at, slot in enumerate(free):
            del self._lent[slot]
            if slot in self._retired:
                self._retired.remove(slot)
                del self._slots[slot]
                free[at] = ~slot
        return free


_warned = False


def _warn_of_no_memory(nbytes: int) -> None:
    global _warned
    if not _warned:
        _warned = True
        warnings.warn(
            f"A worker could not get {nbytes / 2**20:.1f} MiB of shared memory for a batch, so "
            "batches go through a pipe, which is slower.\nFree memory or temporary disk space, "
            "raise `ulimit -n`, or lower batch_size, num_workers or prefetch_factor.",
            DataWarning,
            stacklevel=2,
        )


def _address(buffer: pickling.Buffer) -> int:
    if getattr(buffer, "flags", None) and not buffer.flags.writeable:
        return int(buffer.ctypes.data)
    return ctypes.addressof(ctypes.c_char.from_buffer(buffer))  # 5 times as fast as .ctypes


def _aligned(size: int, unit: int = ALIGNMENT) -> int:
    return -(-size // unit) * unit
