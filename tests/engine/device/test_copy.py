"""The logic of delivery to a device, with stand-ins. tests/gpu runs it on CUDA."""

import numpy as np
import pytest
import torch
from torch.nn.utils.rnn import pack_sequence

from datamod import DataLoader, DataModule, DataPipeline
from datamod.collate import Pad
from datamod.engine.device.copy import narrowed
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, Ragged
from tests import samples
from tests.support import Apply, Pair, Record, Stream, assert_same, flat, lists, noisy


def add_noise(batch):
    return batch + torch.rand(batch.shape)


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


@pytest.mark.slow
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("dataset", [Apply(23, noisy), Stream(23, noisy), np.arange(23.0)])
def test_copying_ahead_changes_no_batch_and_no_resume(gpu, dataset, workers):
    settings = {"batch_size": 4, "seed": 1, "num_workers": workers, "batch_transform": add_noise}
    expected = lists(DataLoader(dataset, **settings))
    first, second = (DataLoader(dataset, device="cpu", **settings) for _ in range(2))
    batches = iter(first)
    head = lists([next(batches), next(batches)])
    second.load_state_dict(first.state_dict())
    assert head + lists(second) == head + lists(batches) == expected
    assert gpu.queue


class Once(torch.utils.data.IterableDataset):
    def __init__(self, count):
        self.rows = iter(range(count))

    def __iter__(self):
        return self.rows


@pytest.mark.parametrize("source", ["stream", "sampler"])
def test_a_break_loses_no_batch_of_what_can_be_read_only_once(gpu, source):
    def passes(kind, **settings):
        given = {"dataset": Apply(9), "sampler": iter(range(9))}
        loader = kind(**{"dataset": Once(9)} if source == "stream" else given, **settings)
        return flat([next(iter(loader))]), flat(loader)

    theirs = passes(torch.utils.data.DataLoader, batch_size=2)
    assert passes(DataLoader, batch_size=2, device="cpu") == theirs == ([0, 1], [*range(2, 9)])
    assert gpu.queue


def test_batches_of_a_known_order_are_copied_one_ahead(gpu):
    next(iter(DataLoader(Apply(9), 2, shuffle=True, seed=0, device="cpu")))
    assert len(gpu.queue) == 2


def test_a_gather_is_built_in_pinned_memory_with_no_further_copy(gpu):
    dataset = ArrayDataset(np.arange(12.0).reshape(6, 2), np.arange(6))
    assert_same(list(DataLoader(dataset, 3, device="cpu")), list(DataLoader(dataset, 3)))
    assert len(gpu.sizes("use")) == 4 and not gpu.sizes("pin")


@pytest.mark.parametrize("workers", [0, 1])
def test_an_error_ahead_waits_for_its_turn(gpu, workers):
    dataset = Apply(4, lambda row: 6 // (2 - row))
    batches = iter(DataLoader(dataset, num_workers=workers, device="cpu"))
    assert flat([next(batches), next(batches)]) == [3, 6]
    with pytest.raises(ZeroDivisionError):
        next(batches)
    assert flat(batches) == [-6]


def test_resident_arrays_are_copied_once_and_give_the_same_batches(gpu):
    values = np.arange(40.0).reshape(20, 2)
    dataset = torch.utils.data.Subset(ArrayDataset(x=values, y=np.arange(20)), range(3, 20, 2))
    settings = {"batch_size": 4, "shuffle": True, "seed": 0}
    plain = DataLoader(dataset, **settings)
    expected = [list(plain), list(plain)]
    resident = DataLoader(dataset, device="cpu", resident=True, **settings)
    assert_same(list(resident), expected[0])
    values[:] = 0
    assert_same(list(resident), expected[1])


def test_a_resident_run_is_one_gather_and_each_batch_owns_its_memory(gpu):
    dataset = ArrayDataset(np.arange(400.0).reshape(200, 2), np.arange(200))
    settings, gathers = {"batch_size": 3, "shuffle": True, "seed": 0}, []

    class Counting(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, arguments=(), keywords=None):
            gathers.append(function is torch.Tensor.index_select)
            return function(*arguments, **keywords or {})

    with Counting():
        batches = list(DataLoader(dataset, device="cpu", resident=True, **settings))
    assert_same(batches, list(DataLoader(dataset, **settings)))
    assert 0 < sum(gathers) <= 8 < len(batches)
    assert all(x.untyped_storage().nbytes() == x.nbytes for batch in batches for x in batch)


def test_one_look_in_inference_mode_leaves_resident_batches_fit_for_training(gpu):
    batches = iter(DataLoader(np.arange(9.0), device="cpu", resident=True, seed=0))
    with torch.inference_mode():
        next(batches)
    assert [batch.is_inference() for batch in batches] == [False] * 8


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


@pytest.mark.parametrize("cache", [False, True])
def test_images_cross_as_uint8_and_are_normalised_on_the_device(gpu, cache):
    samples.WRITERS["image_folder"]()
    dataset = {"name": "image_folder", "path": "images", "cache": cache}
    pipeline = DataPipeline(dataset, transform={"name": "imagenet", "size": 16}, device="cpu")
    for split in ("train", "val"):
        assert next(iter(pipeline.loader(split)))["image"].dtype == torch.float32
    assert {copy.dtype for copy, *_ in gpu.queue if copy.ndim == 4} == {torch.uint8}


def test_a_resident_pipeline_saves_and_loads_its_state():
    first, second = (DataPipeline(np.arange(50), loader="gpu", resident=True) for _ in range(2))
    batches = iter(first.loader("train"))
    next(batches)
    second.load_state_dict(first.state_dict())
    assert lists(second.loader("train")) == lists(batches) != []


@pytest.mark.slow
def test_without_a_gpu():
    assert_same(
        list(DataModule(loader="gpu", resident=True).val_dataloader()),
        list(DataModule().val_dataloader()),
    )
    with pytest.raises(ConfigError, match="device=auto"):
        DataLoader(Apply(3), device="cuda")


def test_float64_is_narrowed_only_for_mps():
    wide, mps = torch.zeros(2, dtype=torch.float64), torch.device("mps")
    assert narrowed(wide, mps).dtype == torch.float32
    assert narrowed(wide, torch.device("cuda")) is wide
    assert narrowed(wide.long(), mps).dtype == torch.int64
