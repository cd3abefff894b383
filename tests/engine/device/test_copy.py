"""The logic of delivery to a device, with stand-ins. tests/gpu runs it on CUDA."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from datamod import DataLoader, DataModule
from datamod.collate import Pad
from datamod.engine import lifetime, loader
from datamod.engine.device import copy
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, Ragged
from tests.support import ROOT, Apply, Pair, Record, Stream, assert_same, flat, lists, noisy, run


def add_noise(batch):
    return batch + torch.rand(batch.shape)


@pytest.fixture
def copies(monkeypatch):
    """Treats the CPU as a device with streams, and lists how each tensor got to pinned memory."""
    seen = []
    monkeypatch.setattr(loader, "resolve_device", lambda name: name and torch.device(name))
    monkeypatch.setattr(lifetime, "has_streams", lambda device: True)
    monkeypatch.setattr(copy, "_side_stream", lambda device: torch.cpu.Stream())
    monkeypatch.setattr(copy, "_pinned_bytes", lambda n: torch.empty(n, dtype=torch.uint8))
    monkeypatch.setattr(copy, "_pin", lambda tensor: seen.append("pin") or tensor.clone())
    monkeypatch.setattr(copy, "_used_on", lambda tensor, stream: seen.append("use"))
    return seen


def test_every_tensor_moves_and_containers_stay():
    def sample():
        return {"a": Pair(torch.ones(2), "x"), "b": Record([torch.ones(1)]), "c": (3,)}

    (batch,) = DataLoader([0], collate_fn=lambda _: sample(), device="meta")
    assert batch["a"].x.is_meta and batch["b"].x[0].is_meta
    assert (type(batch["a"]), batch["a"].y, type(batch["b"]), batch["c"]) == (
        Pair,
        "x",
        Record,
        (3,),
    )


def test_a_batch_types_own_to_is_preferred():
    (batch,) = DataLoader([torch.ones(2)], collate_fn=pack_sequence, device="meta")
    assert batch.data.is_meta and batch.batch_sizes.is_cpu


def test_the_transform_runs_on_the_device_and_not_in_workers():
    settings = {"num_workers": 1, "batch_transform": lambda batch: batch.device.type}
    assert list(DataLoader(Apply(2), device="meta", **settings)) == ["meta", "meta"]
    assert list(DataLoader(Apply(2), **settings)) == ["cpu", "cpu"]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Apply(23, noisy), Stream(23, noisy), np.arange(23.0)])
def test_copying_ahead_changes_no_batch_and_no_resume(copies, dataset, workers):
    settings = {"batch_size": 4, "seed": 1, "num_workers": workers, "batch_transform": add_noise}
    expected = lists(DataLoader(dataset, **settings))
    first, second = (DataLoader(dataset, device="cpu", **settings) for _ in range(2))
    batches = iter(first)
    head = lists([next(batches), next(batches)])
    second.load_state_dict(first.state_dict())
    assert head + lists(second) == head + lists(batches) == expected
    assert copies


def test_a_gather_is_built_in_pinned_memory_with_no_further_copy(copies):
    dataset = ArrayDataset(np.arange(12.0).reshape(6, 2), np.arange(6))
    assert_same(list(DataLoader(dataset, 3, device="cpu")), list(DataLoader(dataset, 3)))
    assert copies == ["use"] * 4


def test_an_error_ahead_waits_for_its_turn(copies):
    batches = iter(DataLoader(Apply(4, lambda row: 6 // (2 - row)), device="cpu"))
    assert flat([next(batches), next(batches)]) == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert flat(batches) == [-6]


def test_resident_arrays_are_copied_once_and_give_the_same_batches(copies):
    values = np.arange(40.0).reshape(20, 2)
    dataset = torch.utils.data.Subset(ArrayDataset(x=values, y=np.arange(20)), range(3, 20, 2))
    settings = {"batch_size": 4, "shuffle": True, "seed": 0}
    plain = DataLoader(dataset, **settings)
    expected = [list(plain), list(plain)]
    resident = DataLoader(dataset, device="cpu", resident=True, **settings)
    assert_same(list(resident), expected[0])
    values[:] = 0
    assert_same(list(resident), expected[1])


def test_a_resident_gather_names_a_row_that_is_out_of_range():
    with pytest.raises(IndexError):
        list(DataLoader(np.arange(3), sampler=[7], device="meta", resident=True))


@pytest.mark.parametrize(
    ("dataset", "settings", "words"),
    [
        (Apply(3), {"device": "meta", "resident": True}, "own __getitem__"),
        (Ragged([[1]]), {"device": "meta", "resident": True, "collate_fn": Pad()}, "pads"),
        (Apply(3), {"resident": True}, "Set device"),
        (Apply(3), {"device": "gpu"}, "not a device"),
        (Apply(3), {"batch_transform": "flip"}, "cannot be called"),
    ],
)
def test_refusals(dataset, settings, words):
    with pytest.raises(ConfigError, match=words):
        list(DataLoader(dataset, **settings))


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_without_a_gpu():
    assert_same(
        list(DataModule(loader="gpu", resident=True).val_dataloader()),
        list(DataModule().val_dataloader()),
    )
    with pytest.raises(ConfigError, match="device=auto"):
        DataLoader(Apply(3), device="cuda")
    assert "Skipped" in run(ROOT / "benchmarks/gpu.py")
    assert "resident:" in run(ROOT / "benchmarks/gpu.py", "--smoke")
