import random
from itertools import zip_longest

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.epoch.plan import NotRows
from tests.orders import ORDERS, ROWS, Styled


@pytest.mark.slow
@pytest.mark.parametrize("order", sorted(set(ORDERS) - {"distributed"}))
@pytest.mark.parametrize("world_size", [1, 3, 13])
@pytest.mark.parametrize("training", [False, True])
def test_a_whole_epoch_is_what_the_ranks_read(order, world_size, training):
    def make(rank):
        ranks = {"rank": rank, "world_size": world_size}
        return DataLoader(np.arange(ROWS), seed=2, training=training, **ORDERS[order](), **ranks)

    read = [[np.ravel(batch).tolist() for batch in make(rank)] for rank in range(world_size)]
    plan = make(0).plan()
    epoch = plan.whole_epoch(0)
    planned = [rows.tolist() for rows in np.split(epoch.rows, epoch.sizes.cumsum())[:-1]]
    assert planned == [batch for step in zip_longest(*read) for batch in step if batch is not None]
    drawn, is_whole = make(0).plan().draws(0)
    assert is_whole and epoch.is_whole
    assert len(epoch.rows) == len(drawn.values) - epoch.dropped + epoch.repeated
    steps = [plan.for_rank(rank).steps_in(epoch.draws) for rank in range(world_size)]
    assert steps == list(map(len, read))
    assert (plan.rank, plan.width) == (0, make(0).plan().width)


@pytest.mark.parametrize("sampler", [None, range(5000)])
def test_an_epoch_that_is_cut_short_says_so(sampler):
    epoch = DataLoader(range(5000), 10, sampler=sampler, seed=0).plan().whole_epoch(0, most=1024)
    assert epoch.rows.tolist() == list(range(1020)) and not epoch.is_whole


def test_keys_that_are_not_rows_and_ranks_that_do_not_exist_are_refused():
    plan = DataLoader({"a": 1}, sampler=["a"], seed=0).plan()
    with pytest.raises(NotRows):
        plan.whole_epoch(0)
    with pytest.raises(ValueError, match="rank=1"):
        plan.for_rank(1)


@pytest.mark.parametrize("seed", [0, None])
@pytest.mark.parametrize("style", ["distributed", "in place", "pass count", "global generator"])
def test_asking_a_plan_leaves_the_run_as_it_was(style, seed):
    def run(ask):
        torch.manual_seed(0)
        random.seed(0)
        is_distributed = style == "distributed"
        sampler = data.DistributedSampler(range(ROWS), 1, 0) if is_distributed else Styled(style)
        loader, batches = DataLoader(range(ROWS), 4, sampler=sampler, seed=seed), []
        for _ in range(3):
            for batch in loader:
                batches.append(batch.tolist())
                ask(loader)
        return batches

    assert run(lambda loader: loader.plan().whole_epoch(0)) == run(lambda loader: None)


def test_a_plan_does_not_use_up_a_sampler_that_is_an_iterator():
    loader = DataLoader(range(4), 4, sampler=iter(range(4)), seed=0)
    with pytest.raises(TypeError, match="would use up"):
        loader.plan().draws(0)
    assert [batch.tolist() for batch in loader] == [[0, 1, 2, 3]]


@pytest.mark.parametrize("in_blocks", [False, True])
@pytest.mark.parametrize("order", ["sequential", "shuffled", "drop_last", "unbatched", "bucket"])
def test_the_length_of_a_loaders_sampler_is_what_it_yields(order, in_blocks):
    parts = LoaderParts(DataLoader(range(ROWS), seed=0, **ORDERS[order]()))
    for rank in range(3):
        sampler = parts.changed(rank=rank, world_size=3, in_blocks=in_blocks).loader.sampler
        assert len(sampler) == sum(1 for _ in sampler)


def test_counting_a_batch_samplers_rows_does_not_advance_it():
    class Passes:
        count = 0

        def __iter__(self):
            self.count += 1
            yield [self.count]

    loader = DataLoader(range(4), batch_sampler=Passes(), seed=0)
    assert len(loader.sampler) == 1 and [batch.item() for batch in loader] == [1]
