"""The CPU as a device with streams, whose copies happen as late as CUDA would be allowed to."""

import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from datamod.engine import routing
from datamod.engine.device import cuda


class LateGpu:
    """It also plays both streams. A copy gives zeros until something has waited for it."""

    def __init__(self):
        self.queue, self.done, self.awaited = [], 0, 0
        self.lags = False  # the consumer's stream too, so batches are whole only after catch_up()
        self.calls, self.locked = [], {}

    def run_until(self, place):
        while self.done < place:
            target, address, _ = self.queue[self.done]
            ctypes.memmove(target.data_ptr(), address, target.nbytes)
            self.done += 1

    def catch_up(self):
        self.run_until(self.awaited)

    def synchronize(self):
        self.run_until(len(self.queue))

    def is_reading(self, address, nbytes):
        return any(0 <= at - address < nbytes for _, at, _ in self.queue[self.done :])

    def is_locked(self, address):
        return any(0 <= address - start < size for start, size in self.locked.items())

    def record_event(self):
        return len(self.queue)

    def wait_event(self, event):
        self.awaited = max(self.awaited, event)
        if not self.lags:
            self.catch_up()

    def start_copy(self, tensor, device):
        # torch's allocator keeps its own blocks for a copy, but nobody keeps a locked slot.
        guard = None if self.is_locked(tensor.data_ptr()) else tensor
        self.queue.append((torch.zeros_like(tensor), tensor.data_ptr(), guard))
        return self.queue[-1][0]

    def pinned_copy(self, tensor):
        self.calls.append(("pin", tensor.nbytes))
        return tensor.clone()

    def used_on(self, tensor, stream):
        self.calls.append(("use", tensor.nbytes))

    def lock_pages(self, address, nbytes):
        assert not self.is_locked(address)
        self.calls.append(("lock", nbytes))
        self.locked[address] = nbytes
        return True

    def unlock_pages(self, address):
        assert not self.is_reading(address, self.locked[address])
        ctypes.string_at(address, 1)  # it must still be mapped
        del self.locked[address]

    def sizes(self, call):
        return [nbytes for name, nbytes in self.calls if name == call]


@pytest.fixture
def gpu(monkeypatch):
    late = LateGpu()
    monkeypatch.setattr(routing, "resolve_device", lambda name: name and torch.device(name))
    monkeypatch.setattr(cuda, "has_streams", lambda device: True)
    monkeypatch.setattr(cuda, "on_stream", nullcontext)
    monkeypatch.setattr(cuda, "pinned_bytes", lambda n: torch.empty(n, dtype=torch.uint8))
    monkeypatch.setattr(cuda, "copying_thread", lambda: ThreadPoolExecutor(1))
    for name in ("side_stream", "current_stream"):
        monkeypatch.setattr(cuda, name, lambda device: late)
    for name in ("start_copy", "pinned_copy", "used_on", "lock_pages", "unlock_pages"):
        monkeypatch.setattr(cuda, name, getattr(late, name))
    yield late
    if late.locked:
        gc.collect()
    assert not late.locked
