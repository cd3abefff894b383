"""Without workers, a large batch's memory is used again, but never while anything points to it."""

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
