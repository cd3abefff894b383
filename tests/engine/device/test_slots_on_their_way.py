"""Workers' slots, while copies from them are still queued."""

import os

import numpy as np
import pytest
import torch

from datamod import DataLoader
from datamod.engine.device import cuda, locked_slots
from datamod.engine.transport import slots
from datamod.engine.transport.slots import Inbox
from datamod.errors import DataWarning
from tests.support import Apply, assert_same, kill_once

WIDTH = 4096
BYTES = 2 * WIDTH * 8


def filled(row):
    return torch.full((WIDTH,), row + 1), row


def on_gpu(function=filled, **settings):
    return DataLoader(Apply(60, function), 2, num_workers=2, device="cpu", **settings)


@pytest.fixture(autouse=True)
def no_slot_is_freed_under_a_copy(gpu, monkeypatch):
    """Wrong bytes would show only if the worker won the race."""
    released = Inbox.released

    def checked(inbox):
        free = released(inbox)
        for slot in (inbox._slots[number] for number in free if number >= 0):
            assert not gpu.is_reading(slot.address, len(slot.memory))
        return free

    monkeypatch.setattr(Inbox, "released", checked)
    monkeypatch.setattr(locked_slots, "LOCKED_BYTES", BYTES)
    gpu.lags = True


def mapped_slots():
    return [slot for inbox in slots._inboxes for slot in inbox._slots.values()]


def assert_whole(gpu, batches, function=filled):
    gpu.catch_up()
    assert_same(batches, list(DataLoader(Apply(60, function), 2)))


def test_late_copies_bring_the_right_bytes_also_after_a_break(gpu):
    with on_gpu(persistent_workers=True) as loader:
        first = next(iter(loader))
        assert_whole(gpu, list(loader))
        assert_same(first, next(iter(DataLoader(Apply(2, filled), 2))))


def test_slots_are_locked_once_and_nothing_large_is_copied_on_the_host(gpu):
    with on_gpu(persistent_workers=True) as loader:
        for _ in range(3):
            assert_whole(gpu, list(loader))
        assert 2 <= len(gpu.sizes("lock")) == len(gpu.locked) <= 8
    assert BYTES not in gpu.sizes("pin")
    assert not gpu.locked


def test_a_system_that_locks_nothing_gets_its_batches_through_pinned_memory(gpu, monkeypatch):
    tried = []
    monkeypatch.setattr(cuda, "lock_pages", lambda address, nbytes: bool(tried.append(address)))
    assert_whole(gpu, list(on_gpu()))
    assert gpu.sizes("pin").count(BYTES) == 30 and 2 <= len(tried) <= 8


def test_a_slot_that_is_outgrown_is_unlocked(gpu):
    def growing(row):
        return torch.full((WIDTH * (1 + row // 2),), row + 1)

    with on_gpu(growing, persistent_workers=True) as loader:
        assert_whole(gpu, list(loader), growing)
        assert len(gpu.locked) <= 8 < len(gpu.sizes("lock"))


def test_the_consumer_never_gets_a_view_of_a_locked_slot(gpu):
    def mixed(rows):
        array = np.full(2 * WIDTH, rows[0])
        return (torch.tensor(array), None) if rows[0] < 30 else (None, array)

    for _, array in on_gpu(int, collate_fn=mixed):
        assert array is None or not gpu.is_locked(array.ctypes.data)
    assert gpu.sizes("lock")


def test_a_loader_leaves_the_slots_of_another_alone(gpu, monkeypatch):
    """As if another thread took a batch just when this one has locked a slot."""
    other, lock = iter(on_gpu(int)), gpu.lock_pages
    monkeypatch.setattr(cuda, "lock_pages", lambda *pages: (lock(*pages), next(other))[0])
    assert_whole(gpu, list(on_gpu()))
    assert gpu.sizes("lock") and BYTES not in gpu.sizes("pin")


def test_a_killed_workers_slots_outlast_their_copies(gpu, tmp_path):
    def fatal(row):
        if row == 31:
            kill_once(tmp_path / "killed")
        return filled(row)

    with pytest.warns(DataWarning, match="redoing"):
        batches = list(on_gpu(fatal))
    assert_whole(gpu, batches)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_that_drops_the_loader_leaves_cuda_alone(gpu):
    with on_gpu(persistent_workers=True) as loader:
        list(loader)
        locked = dict(gpu.locked)
        if (child := os.fork()) == 0:
            for slot in mapped_slots():
                if slot.unlock:
                    slot.unlock()
            os._exit(gpu.locked != locked)
        assert locked and os.waitpid(child, 0)[1] == 0
