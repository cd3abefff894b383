"""Workers' slots, while copies from them are still queued."""

import pytest
import torch

from datamod import DataLoader
from datamod.errors import DataWarning
from tests.support import Apply, assert_same, kill_once


def filled(row):
    return torch.full((4096,), row + 1), row


def on_gpu(gpu, function=filled, **settings):
    gpu.lags = True
    return DataLoader(Apply(60, function), 2, num_workers=2, device="cpu", **settings)


def assert_whole(gpu, batches):
    gpu.catch_up()
    assert_same(batches, list(DataLoader(Apply(60, filled), 2)))


def test_late_copies_bring_the_right_bytes_also_after_a_break(gpu):
    with on_gpu(gpu, persistent_workers=True) as loader:
        first = next(iter(loader))
        assert_whole(gpu, list(loader))
        assert_same(first, next(iter(DataLoader(Apply(2, filled), 2))))


def test_a_killed_workers_batches_outlast_their_copies(gpu, tmp_path):
    def fatal(row):
        if row == 31:
            kill_once(tmp_path / "killed")
        return filled(row)

    with pytest.warns(DataWarning, match="redoing"):
        batches = list(on_gpu(gpu, fatal))
    assert_whole(gpu, batches)
