"""Copying workers' batches to a GPU straight from their shared memory, which is page-locked once.

That saves a copy on the host. But torch's allocator does not guard memory that we lock, and a copy
from it goes on after the call has returned. Two rules keep a worker from overwriting a batch on its
way: the pool is asked for nothing, and so frees no slot, until our copies have ended; and the
consumer, whose copies we could not wait for, never gets a view of a locked slot.
"""

import mmap
import os
import weakref
from collections.abc import Callable, Iterator

import torch

from datamod.engine.device import cuda
from datamod.engine.device.copy import CopiedAhead
from datamod.engine.messages import Delivery, EpochSetup, Executor
from datamod.engine.transport.slots import MappedSlot
from datamod.epoch.position import Task

LOCKED_BYTES = 1 << 20  # a smaller tensor is copied to pinned memory in no time


class CopiedFromSlots(CopiedAhead):
    """`CopiedAhead` for batches from workers. `held` lists the slots that those batches are in."""

    def __init__(
        self, executor: Executor, device: torch.device, held: Callable[[], list[MappedSlot]]
    ) -> None:
        super().__init__(executor, device)
        self._held = held

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._stream.synchronize()  # a pass that was left early may still be copying
        super().start(setup, tasks, first_worker)

    def next(self) -> Delivery | None:
        delivery = super().next()
        for slot in self._held():  # by a part that stays on the host, such as a NumPy array
            slot.may_lock = False
            if slot.unlock:
                slot.unlock()
                slot.unlock = None
        return delivery

    def _read(self) -> Delivery | None:
        self._stream.synchronize()
        return super()._read()

    def _send(self, leaf: torch.Tensor) -> torch.Tensor:
        for slot in self._held() if leaf.nbytes >= LOCKED_BYTES else ():
            if 0 <= leaf.data_ptr() - slot.address < len(slot.memory) and self._lock(slot):
                return cuda.start_copy(leaf, self._device)
        return super()._send(leaf)

    def _lock(self, slot: MappedSlot) -> bool:
        """Whether the slot is locked now. Each is tried only once."""
        may_lock, slot.may_lock = slot.may_lock, False
        if may_lock and cuda.lock_pages(slot.address, len(slot.memory)):
            arguments = os.getpid(), self._stream, slot.address, slot.memory
            slot.unlock = unlock = weakref.finalize(slot, _unlock, *arguments)
            unlock.atexit = False
        return slot.unlock is not None


def _unlock(pid: int, stream: torch.cuda.Stream, address: int, memory: mmap.mmap) -> None:
    """It is given `memory` so that the pages stay mapped until it has run."""
    if pid == os.getpid():  # a fork must not touch CUDA
        stream.synchronize()
        with cuda.on_stream(stream):  # for its device
            cuda.unlock_pages(address)
