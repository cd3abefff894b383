"""Workers' slots, while copies from them are still queued."""

import os
import threading

import numpy as np
import pytest
import torch

from datamod import DataLoader
from datamod.engine.device import locked_slots
from datamod.engine.transport.slots import Inbox
from datamod.errors import ConfigError, DataWarning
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
        for slot in (inbox._memories[number] for number in free if number >= 0):
            assert not gpu.is_reading(slot.address, slot.size)
        return free

    monkeypatch.setattr(Inbox, "released", checked)
    gpu.lags = True


def assert_whole(gpu, batches, function=filled):
    gpu.catch_up()
    assert_same(batches, list(DataLoader(Apply(60, function), 2)))


@pytest.mark.parametrize("names", ["", "copy_thread", "locked_slots"])
def test_late_copies_bring_the_right_bytes_also_after_a_break(gpu, experiments, names):
    experiments(names)
    with on_gpu(persistent_workers=True) as loader:
        first = next(iter(loader))
        assert_whole(gpu, list(loader))
        assert_same(first, next(iter(DataLoader(Apply(2, filled), 2))))
    assert (threading.current_thread() in gpu.pinning_threads) == (names != "copy_thread")


def test_slots_are_locked_once_and_nothing_large_is_copied_on_the_host(gpu, experiments):
    experiments("locked_slots")
    with on_gpu(persistent_workers=True) as loader:
        for _ in range(3):
            assert_whole(gpu, list(loader))
        assert 2 <= len(gpu.sizes("lock")) == len(gpu.locked) <= 8
    assert BYTES not in gpu.sizes("pin")
    assert not gpu.locked


def test_a_slot_that_is_outgrown_is_unlocked(gpu, experiments):
    def growing(row):
        return torch.full((WIDTH * (1 + row // 2),), row + 1)

    experiments("locked_slots")
    with on_gpu(growing, persistent_workers=True) as loader:
        assert_whole(gpu, list(loader), growing)
        assert len(gpu.locked) <= 8 < len(gpu.sizes("lock"))


def test_the_consumer_never_gets_a_view_of_a_locked_slot(gpu, experiments):
    def mixed(rows):
        array = np.full(WIDTH, rows[0])
        return (torch.tensor(array), None) if rows[0] < 30 else (None, array)

    experiments("locked_slots")
    for _, array in on_gpu(int, collate_fn=mixed):
        assert array is None or not gpu.is_locked(array.ctypes.data)
    assert gpu.sizes("lock")


def test_a_killed_workers_slots_outlast_their_copies(gpu, experiments, tmp_path):
    def fatal(row):
        if row == 31:
            kill_once(tmp_path / "killed")
        return filled(row)

    experiments("locked_slots")
    with pytest.warns(DataWarning, match="redoing"):
        batches = list(on_gpu(fatal))
    assert_whole(gpu, batches)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="forks")
def test_a_fork_that_drops_the_loader_leaves_cuda_alone(gpu, experiments):
    experiments("locked_slots")
    with on_gpu(persistent_workers=True) as loader:
        list(loader)
        locked = dict(gpu.locked)
        if (child := os.fork()) == 0:
            for unlock in list(locked_slots._unlockers.values()):
                unlock()
            os._exit(gpu.locked != locked)
        assert locked and os.waitpid(child, 0)[1] == 0


def test_an_unknown_experiment_is_refused(experiments):
    experiments("copy_thread, locked_slot")
    with pytest.raises(ConfigError, match="locked_slots"):
        list(on_gpu())
