"""The private parts of torch are still there, and do what we rely on."""

import warnings
from datetime import timedelta

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod.compat import torch as compat


def test_a_sampler_can_be_set_past_the_guard():
    loader = data.DataLoader(range(3), batch_size=None)
    with pytest.raises(ValueError, match="sampler"):
        loader.sampler = [2]
    compat.set_past_guard(loader, "sampler", [2])
    assert list(loader) == [2]


def test_the_registry_is_the_one_that_torch_collates_by(monkeypatch):
    assert compat.COLLATE_REGISTRY[int] is compat.collate_ints
    assert compat.COLLATE_REGISTRY[torch.Tensor] is compat.collate_tensors
    assert compat.COLLATE_REGISTRY[np.ndarray] is compat.collate_arrays
    monkeypatch.setitem(compat.COLLATE_REGISTRY, int, lambda values, collate_fn_map: sum(values))
    assert data.default_collate([1, 2]) == 3


@pytest.mark.parametrize("given", [None, 7])
def test_a_random_sampler_tells_whether_its_length_was_given(given):
    assert compat.given_num_samples(data.RandomSampler(range(3), num_samples=given)) == given


def test_worker_info_can_be_set_watched_and_hidden(monkeypatch):
    monkeypatch.setattr(compat.WatchedWorkerInfo, "id_was_read", False)
    with compat.no_worker_info():
        compat.set_worker_info(1, 2, 3, "rows")
        info = data.get_worker_info()
        assert (info.num_workers, info.seed, info.dataset) == (2, 3, "rows")
        assert not compat.WatchedWorkerInfo.id_was_read
        assert info.id == 1 and compat.WatchedWorkerInfo.id_was_read
        with compat.no_worker_info():
            assert data.get_worker_info() is None
        assert data.get_worker_info() is info
    assert data.get_worker_info() is None


def test_numpy_is_seeded_as_in_torchs_workers():
    def drawn(_):
        info = data.get_worker_info()
        seed = compat.worker_numpy_seed(info.seed - info.id, info.id)
        return np.random.rand() == np.random.RandomState(seed).rand()

    assert list(data.DataLoader(range(2), num_workers=2, collate_fn=drawn)) == [True, True]


def test_a_storage_is_wrapped_and_unwrapped_without_a_copy_or_a_warning():
    untyped = torch.ones(3).untyped_storage()
    with warnings.catch_warnings(action="error"):
        typed = compat.typed_storage(untyped, torch.int32)
        assert compat.untyped_storage(typed) is untyped
    assert typed.dtype is torch.int32


def test_a_process_group_tells_its_timeout():
    dist, timeout = torch.distributed, timedelta(hours=3)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    try:
        assert compat.timeout_of(dist.group.WORLD) == timeout
    finally:
        dist.destroy_process_group()


def test_the_default_store_is_the_process_groups():
    dist = torch.distributed
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        assert [compat.default_store().add("count", 2) for _ in range(2)] == [2, 4]
    finally:
        dist.destroy_process_group()
