"""How long a batch holds the slot that it came in."""

import mmap
import weakref
from typing import Any

import numpy as np

viewed: set["Lease"] = set()  # those of this process whose batches still have views


class MappedSlot:
    """A worker's slot, as its parent sees it."""

    def __init__(self, memory: mmap.mmap) -> None:
        self.memory, self.size = memory, len(memory)
        self.address: int = np.frombuffer(memory, np.uint8).ctypes.data


class Lease:
    """The slot may be written again once the views are gone and the event, if any, has passed."""

    def __init__(self, slot: MappedSlot) -> None:
        self.slot = slot
        self._event: Any = None

    def follow(self, owner: np.ndarray) -> None:
        """`owner` is the fresh array that every view of the batch keeps alive."""
        viewed.add(self)
        forget = viewed.discard  # at exit the module's names may go before the batch does
        self._owner = weakref.ref(owner, lambda _: forget(self))

    def release_after(self, event: Any) -> None:
        self._event = event

    def holds(self) -> bool:
        return self in viewed or (self._event is not None and not self._event.query())


def lease_at(address: int) -> Lease | None:
    leases = viewed.copy()  # the collector may end one at any moment
    return next(
        (each for each in leases if 0 <= address - each.slot.address < each.slot.size), None
    )
