"""Without workers, a large batch's memory is used again, but never while anything points to it."""

import copy
import weakref

import numpy as np
import pytest
import torch

from datamod import DataLoader
from tests.support import Apply

SIDE = 1 << 17


def filled(row):
    return torch.full((SIDE,), float(row))


DATASETS = {
    "tensors": Apply(48, filled),
    "arrays": Apply(48, lambda row: filled(row).numpy()),
    "gathered": np.arange(48, dtype=np.float32).repeat(SIDE).reshape(48, SIDE),
}


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("keep", [lambda batch: batch, lambda batch: batch[1:, 5].numpy()])
def test_what_is_kept_stays_as_it_was(name, keep):
    kept = [keep(batch) for batch in DataLoader(DATASETS[name], 4, seed=0)]
    assert [float(each.reshape(-1)[-1]) for each in kept] == list(range(3, 48, 4))


@pytest.mark.parametrize("name", DATASETS)
def test_what_is_let_go_is_used_again(name):
    places, others = set(), []
    for batch in DataLoader(DATASETS[name], 4, seed=0):
        places.add(batch.data_ptr())
        assert batch.untyped_storage().nbytes() == batch.nbytes and batch.data_ptr() % 64 == 0
        others.append(np.empty(batch.nbytes, np.uint8))  # takes what malloc would hand out again
    assert len(places) == 2


def blocks_of(loader):
    return [weakref.ref(block.obj) for block, _ in loader._datamod.memory.recycler._blocks]


@pytest.mark.parametrize("name", DATASETS)
def test_later_epochs_take_no_new_memory_and_spare_what_is_kept(name):
    loader = DataLoader(DATASETS[name], 20, seed=0)  # its last batch is short
    kept = next(iter(loader))
    for epoch in range(4):
        if epoch == 2:
            blocks = blocks_of(loader)
        assert [float(batch[0, 0]) for batch in loader] == [0, 20, 40]
    assert len(blocks_of(loader)) == len(blocks) > 0 and all(b() is not None for b in blocks)
    assert kept[:, 0].tolist() == list(range(20))


@pytest.mark.parametrize("closes", [False, True])
def test_a_loader_that_is_closed_or_dropped_gives_its_memory_back(closes):
    loader = DataLoader(DATASETS["tensors"], 4, seed=0)
    for last in loader:  # noqa: B007
        pass
    blocks = blocks_of(loader)
    assert not blocks_of(copy.deepcopy(loader))
    if closes:
        loader.close()
    else:
        del loader
    assert sorted(block() is None for block in blocks) == [False, True]
    assert last[:, 0].tolist() == [44, 45, 46, 47]


@pytest.mark.parametrize("name", DATASETS)
@pytest.mark.parametrize("workers", [0, 1])
def test_what_a_batch_transform_is_given_is_used_again_unless_it_is_kept(name, workers):
    kept, others = [], []

    def look(batch):
        others.append(np.empty(batch.nbytes, np.uint8))
        if len(others) <= 2:
            kept.append(batch[0])
        return batch.data_ptr(), [float(row[0]) for row in kept]

    loader = DataLoader(DATASETS[name], 4, seed=0, num_workers=workers, batch_transform=look)
    places, firsts = zip(*loader)
    assert len(set(places)) == 3 and firsts[-1] == [0, 4]
