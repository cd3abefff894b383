"""Pinning, copies and transforms on a real GPU."""

import gc
import os
import signal
import threading

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader, transforms
from datamod.collate import Pad
from datamod.engine.device import cuda, resident
from datamod.engine.transport import slots
from datamod.errors import DataWarning
from datamod.sources import ArrayDataset, Ragged
from datamod.transforms import batched
from datamod.transforms.edit import Edit

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
SIZE = 1 << 18


class Filled(data.Dataset):
    def __len__(self):
        return 640

    def __getitem__(self, index):
        return {
            "x": torch.full((SIZE,), index, dtype=torch.int32),
            "row": index,
            "name": str(index),
        }


def filled_arrays():
    rows = np.arange(640)
    return ArrayDataset(x=np.repeat(rows.astype(np.int32)[:, None], SIZE, 1), row=rows)


def stall():
    """Keep the consumer's stream busy, so that its reads of a batch come late."""
    torch.cuda._sleep(20_000_000)


def assert_whole(batches):
    assert all((batch["x"] == batch["row"][:, None]).all() for batch in batches)


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("make", [Filled, filled_arrays])
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_slow_consumer_never_sees_a_wrong_byte(make, workers, how):
    wrong, rows = torch.zeros((), dtype=torch.int64, device="cuda"), []
    with DataLoader(make(), 16, shuffle=True, seed=0, num_workers=workers, **how) as loader:
        expected = list(loader.sampler)
        for batch in loader:
            assert batch["x"].is_cuda if "device" in how else batch["x"].is_pinned()
            stall()
            x, row = (batch[name].to("cuda", non_blocking=True) for name in ("x", "row"))
            wrong += (x != row[:, None]).sum()
            rows.append(row.clone())
    assert wrong.item() == 0 and torch.cat(rows).tolist() == expected


def test_late_copies_bring_the_right_bytes_also_after_a_break():
    side, batches = cuda.side_stream(torch.device("cuda", torch.cuda.current_device())), []
    with DataLoader(Filled(), 16, num_workers=2, persistent_workers=True, device="cuda") as loader:
        for steps in (5, 40):
            for _, batch in zip(range(steps), loader):
                batches.append(batch)
                with torch.cuda.stream(side):
                    stall()
    assert_whole(batches)
    assert torch.cat([batch["row"] for batch in batches]).tolist() == [*range(80), *range(640)]


class Fatal(Filled):
    def __init__(self, marker):
        self.marker = marker

    def __getitem__(self, index):
        if index == 333 and not self.marker.exists():
            self.marker.touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return super().__getitem__(index)


def test_a_killed_worker_loses_nothing(tmp_path):
    with pytest.warns(DataWarning, match="redoing"):
        batches = list(DataLoader(Fatal(tmp_path / "killed"), 16, num_workers=2, device="cuda"))
    assert_whole(batches)
    assert torch.cat([batch["row"] for batch in batches]).tolist() == list(range(640))


def test_slots_are_locked_once_and_can_be_locked_again_by_the_next_workers():
    gc.collect()  # other tests' workers
    for _ in range(3):
        with DataLoader(Filled(), 16, num_workers=2, persistent_workers=True, device="cuda") as own:
            assert_whole([*own, *own])
            memories = [slot.memory for inbox in slots._inboxes for slot in inbox._slots.values()]
            views = [torch.frombuffer(memory, dtype=torch.uint8) for memory in memories]
            assert 2 <= len(views) <= 10 and all(view.is_pinned() for view in views)
        assert not any(view.is_pinned() for view in views)


def test_pages_that_cannot_be_locked_leave_no_error_behind():
    block = np.ones(1 << 20, np.uint8)
    assert cuda.lock_pages(block.ctypes.data, block.nbytes)
    assert not cuda.lock_pages(block.ctypes.data, block.nbytes)
    assert torch.ones(3, device="cuda").sum().item() == 3
    cuda.unlock_pages(block.ctypes.data)


class Noted:
    def __init__(self, rows):
        self.thread = None

    def pin_memory(self):
        self.thread = threading.current_thread().name
        return self


def test_pinning_leaves_the_consumers_thread():
    threads = []
    for batch in DataLoader(range(8), num_workers=1, collate_fn=Noted, pin_memory=True):
        threads.append(batch.thread)
        threading.Event().wait(0.2)  # the step, during which the worker gets ahead
    assert threads[-1] == "datamod-pin_0"


class Slow(data.Dataset):
    worker_safe = True

    def __len__(self):
        return 120

    def __getitem__(self, index):
        threading.Event().wait(0.01)
        return index


def test_auto_forks_its_workers_after_cuda_has_started():
    with DataLoader(Slow(), num_workers="auto", seed=0, device="cuda") as loader:
        assert torch.cat(list(loader)).tolist() == list(range(120))
        assert loader.stats().workers and not loader.route().has_doubts


@pytest.mark.parametrize("dtype", [torch.uint8, torch.bool, torch.bfloat16, torch.float64])
def test_resident_batches_are_those_of_the_cpu_and_own_their_memory(dtype, monkeypatch):
    images = torch.randint(200, (1000, 3, 5)).to(dtype)
    dataset, runs = data.TensorDataset(images, torch.arange(1000), torch.zeros(1000, 0)), []
    gather = resident._gathered_apart
    monkeypatch.setattr(resident, "_gathered_apart", lambda *a: runs.append(gather(*a)) or runs[-1])
    settings = {"batch_size": 7, "shuffle": True, "seed": 0}
    there = list(DataLoader(dataset, device="cuda", resident=True, **settings))
    here = list(DataLoader(dataset, **settings))
    torch.testing.assert_close(there, here, rtol=0, atol=0, check_device=False)
    assert all(x.is_cuda and x.untyped_storage().nbytes() == x.nbytes for x, *_ in there)
    assert sum(map(len, runs)) == 3 * len(there)


def test_a_resident_batch_is_ready_on_whichever_stream_asks_for_it():
    batches = iter(DataLoader(torch.arange(1, 7), 2, seed=0, device="cuda", resident=True))
    for _ in range(20):
        stall()
    next(batches)
    with torch.cuda.stream(torch.cuda.Stream()):
        assert next(batches).tolist() == [3, 4]


@pytest.mark.slow
def test_cuda_tensors_from_a_worker_arrive_on_their_device():
    rows = [torch.ones(2).cuda()] * 2
    (batch,) = DataLoader(rows, 2, num_workers=1, multiprocessing_context="spawn")
    assert batch.is_cuda and batch.tolist() == [[1, 1], [1, 1]]


def test_kept_batches_stay_whole():
    batches = list(DataLoader(Filled(), 16, num_workers=2, device="cuda"))
    assert_whole(batches)
    assert batches[0]["name"][:2] == ["0", "1"]


def test_padded_fields_keep_their_container():
    loader = DataLoader(Ragged([[1, 2], [3]]), 2, collate_fn=Pad(mask=True), device="cuda")
    (batch,) = loader
    assert batch.values.is_cuda and batch.mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("shape", [(3, 256, 256), (3, 375, 1000), (1, 40, 1)])
@pytest.mark.parametrize("count", [1, 9])
def test_resized_crops_are_within_a_level_of_the_cpus(shape, count):
    images = torch.randint(256, (2 * count, *shape), dtype=torch.uint8)
    steps = [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip()]
    settings = {"batch_size": count, "seed": 0, "batch_transform": transforms.Compose(steps)}
    there = torch.cat([*DataLoader(images, device="cuda", **settings)])
    torch.testing.assert_close(
        there.cpu(), torch.cat([*DataLoader(images, **settings)]), rtol=0, atol=1
    )


def test_resized_crops_are_made_by_the_one_kernel():
    pytest.importorskip("triton")
    images = torch.randint(256, (8, 3, 64, 64), dtype=torch.uint8, device="cuda")
    edit = transforms.RandomResizedCrop(32).extend(Edit.of(images))
    assert batched._one_kernel.rendered(edit, images.new_empty(8, 3, 32, 32))


@pytest.mark.parametrize("resident", [False, True])
def test_transforms_on_the_gpu_match_those_on_the_cpu(resident):
    images = torch.randint(256, (64, 3, 40, 40), dtype=torch.uint8)
    steps = transforms.Compose(
        [
            transforms.RandomCrop(32, padding=4),
            transforms.RandomHorizontalFlip(),
            transforms.Normalize([0.5], [0.25]),
        ]
    )
    settings = {"batch_size": 16, "shuffle": True, "seed": 0, "batch_transform": steps}
    there = list(DataLoader(images, device="cuda", resident=resident, **settings))
    assert all(batch.is_cuda for batch in there)
    torch.testing.assert_close(torch.cat(there).cpu(), torch.cat([*DataLoader(images, **settings)]))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("how", [{"device": "cuda"}, {"pin_memory": True}])
def test_a_resume_counts_delivered_batches_not_copied_ones(workers, how):
    settings = {"shuffle": True, "seed": 0, "num_workers": workers, **how}
    first, second = (DataLoader(Filled(), 32, **settings) for _ in range(2))
    batches = iter(first)
    next(batches)
    second.load_state_dict(first.state_dict())
    resumed = list(second)
    assert_whole(resumed)
    assert len(resumed) == 19
    assert [batch["name"] for batch in resumed] == [batch["name"] for batch in batches]


def test_draws_on_the_gpu_follow_the_seed_and_leave_the_models_generator_alone():
    settings = {"seed": 0, "device": "cuda", "batch_transform": torch.randn_like}
    before = torch.cuda.get_rng_state()
    first, again = (torch.cat([*DataLoader(torch.zeros(8), 2, **settings)]) for _ in range(2))
    assert torch.equal(first, again) and len(first.unique()) == 8
    assert torch.equal(torch.cuda.get_rng_state(), before)
