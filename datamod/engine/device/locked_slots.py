"""The experiment `locked_slots`: batches go to the GPU straight from the workers' slots.

torch's allocator does not guard memory that we page-lock, so our own events must.
"""

import os
import weakref
from typing import Any

import torch

from datamod.engine.device import cuda
from datamod.engine.device.copy import CopiedAhead
from datamod.engine.messages import Delivery
from datamod.engine.transport.leases import MappedSlot, lease_at, viewed
from datamod.errors import annotate

# What unlocks each slot. Once that has run, the slot stays unlocked.
_unlockers: weakref.WeakKeyDictionary[MappedSlot, Any] = weakref.WeakKeyDictionary()


class CopiedFromSlots(CopiedAhead):
    _earlier: Any = None  # the events after the copies of the last two batches
    _latest: Any = None

    def next(self) -> Delivery | None:
        # Workers that outran the bus would otherwise fill one new slot after another.
        if self._earlier is not None:
            self._earlier.synchronize()
        self._earlier = self._latest
        delivery = super().next()
        # Such a view, as a NumPy array is, will reach code whose copies we could not wait for.
        for lease in viewed.copy():
            if unlock := _unlockers.get(lease.slot):
                unlock()
        return delivery

    def _send(self, leaf: torch.Tensor) -> torch.Tensor:
        lease = lease_at(leaf.data_ptr())
        if lease is None or not self._lock(lease.slot):
            return super()._send(leaf)
        copy = cuda.start_copy(leaf, self._device)
        self._latest = self._stream.record_event()
        lease.release_after(self._latest)
        return copy

    def _lock(self, slot: MappedSlot) -> bool:
        if slot not in _unlockers:
            try:
                cuda.lock_pages(slot.address, slot.size)
            except RuntimeError as error:
                way_out = "Remove locked_slots from DATAMOD_EXPERIMENTS."
                annotate(error, f"Raised while page-locking {slot.size:,} bytes. {way_out}")
                raise
            held = os.getpid(), self._stream, slot.address, slot.memory
            _unlockers[slot] = weakref.finalize(slot, _unlock, *held)
            _unlockers[slot].atexit = False
        return bool(_unlockers[slot].alive)


def _unlock(pid: int, stream: Any, address: int, memory: Any) -> None:
    """It is given `memory` so that the pages stay mapped until it has run."""
    if pid == os.getpid():  # a fork must not touch CUDA
        stream.synchronize()
        with cuda.on_stream(stream):  # for its device
            cuda.unlock_pages(address)
