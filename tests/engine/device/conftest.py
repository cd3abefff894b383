"""The CPU as a device with streams, whose copies happen as late as CUDA would be allowed to."""

import ctypes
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
        self.calls = []

    def run_until(self, place):
        while self.done < place:
            target, source = self.queue[self.done]
            ctypes.memmove(target.data_ptr(), source.data_ptr(), target.nbytes)
            self.done += 1

    def catch_up(self):
        self.run_until(self.awaited)

    def record_event(self):
        return len(self.queue)

    def wait_event(self, event):
        self.awaited = max(self.awaited, event)
        if not self.lags:
            self.catch_up()

    def start_copy(self, tensor, device):
        self.queue.append((torch.zeros_like(tensor), tensor))
        return self.queue[-1][0]

    def pinned_copy(self, tensor):
        self.calls.append(("pin", tensor.nbytes))
        return tensor.clone()

    def used_on(self, tensor, stream):
        self.calls.append(("use", tensor.nbytes))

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
    for name in ("start_copy", "pinned_copy", "used_on"):
        monkeypatch.setattr(cuda, name, getattr(late, name))
    return late
