"""Ranks agree without talking, so one process can play them all. test_ddp.py uses real ones."""

from collections import Counter
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils import data

from datamod import DataLoader, samplers
from datamod.errors import SkipLimitError
from tests.orders import ORDERS, ROWS, SEEKING, StyledWithState
from tests.support import Apply, SizedStream, flat, lists


def on_ranks(world_size, make):
    """Each rank's batches, with different global generators on each."""
    found = []
    for rank in range(world_size):
        torch.manual_seed(rank)
        np.random.seed(rank)
        found.append([np.ravel(batch).tolist() for batch in make(rank=rank, world_size=world_size)])
    return found


def rows_in(ranks):
    return Counter(row for batches in ranks for batch in batches for row in batch)


@pytest.mark.slow
@settings(max_examples=200)
@given(st.sampled_from(sorted(set(ORDERS) - {"distributed"})), st.integers(1, 13), st.booleans())
def test_ranks_share_out_one_epoch(order, world_size, training):
    def make(**ranks):
        return DataLoader(np.arange(ROWS), seed=2, training=training, **ORDERS[order](), **ranks)

    (whole,), ranks = on_ranks(1, make), on_ranks(world_size, make)
    if "no len" not in order:
        loaders = [make(rank=rank, world_size=world_size) for rank in range(world_size)]
        assert list(map(len, loaders)) == list(map(len, ranks))
        assert [len(each.sampler) for each in loaders] == [sum(map(len, each)) for each in ranks]
    missing, extra = rows_in([whole]) - rows_in(ranks), rows_in(ranks) - rows_in([whole])
    if training or order == "drop_last":
        assert len(set(map(len, ranks))) == 1
    if order != "drop_last":
        assert not missing
        assert extra.total() <= training * (world_size - 1) * max(map(len, whole))


def test_training_repeats_the_epochs_first_draws():
    ranks = on_ranks(3, lambda **r: DataLoader(np.arange(7), 2, training=True, **r))
    assert ranks == [[[0, 3], [6]], [[1, 4], [0]], [[2, 5], [1]]]


@pytest.mark.parametrize("module", [samplers, data])
def test_weighted_and_subset_samplers_shard_exactly(module):
    weighted = module.WeightedRandomSampler([1] * 100, 100, replacement=False)
    assert rows_in(
        on_ranks(2, lambda **r: DataLoader(range(100), 5, sampler=weighted, **r))
    ) == Counter(range(100))
    subset = module.SubsetRandomSampler(range(10))
    assert rows_in(on_ranks(2, lambda **r: DataLoader(range(20), sampler=subset, **r))) == Counter(
        range(10)
    )


def test_to_10_own_orders_whole_batches_and_unpadded_evaluation():
    assert flat(DataLoader(range(8), sampler=list(range(8)), rank=0, world_size=2)) == [0, 2, 4, 6]
    batches = [[0, 1, 2], [3], [4, 5]]
    assert on_ranks(2, lambda **r: DataLoader(range(6), batch_sampler=batches, **r)) == [
        [[0, 1, 2], [4, 5]],
        [[3], [0, 1, 2]],
    ]
    assert on_ranks(2, lambda **r: DataLoader(range(5), 2, **r)) == [[[0, 2], [4]], [[1, 3]]]


@pytest.mark.parametrize(
    "wrap", [lambda s: {"sampler": s}, lambda s: {"batch_sampler": data.BatchSampler(s, 2, False)}]
)
def test_a_distributed_sampler_is_not_sharded_again(wrap):
    sampler = data.DistributedSampler(range(8), 2, 1)
    assert flat(DataLoader(range(8), rank=1, world_size=2, **wrap(sampler))) == list(sampler)


@given(st.sampled_from(sorted(set(SEEKING) - {"drop_last"})), st.integers(1, 3), st.integers(1, 4))
def test_a_position_resumes_on_another_world_size_with_the_same_rows_left(order, before, after):
    def make(**ranks):
        return DataLoader(np.arange(ROWS), seed=2, training=False, **ORDERS[order](), **ranks)

    savers = [make(rank=rank, world_size=before) for rank in range(before)]
    done = rows_in([[np.ravel(batch).tolist() for batch in islice(saver, 1)] for saver in savers])
    state = savers[0].state_dict()
    assert all(saver.state_dict() == state for saver in savers)

    def resume(**ranks):
        (loader := make(**ranks)).load_state_dict(state)
        loader.set_epoch(0)
        return loader

    assert done + rows_in(on_ranks(after, resume)) == rows_in(on_ranks(1, make))


@pytest.mark.parametrize(
    "sampler", [samplers.SubsetRandomSampler(range(0, 40, 2)), list(range(0, 40, 2))]
)
@pytest.mark.parametrize("workers", [0, 2])
def test_skipping_keeps_the_steps_equal_with_the_samplers_own_rows(sampler, workers):
    dataset = Apply(40, lambda n: n if n % 3 else None)
    loaders = [
        DataLoader(
            dataset, sampler=sampler, on_error="skip", num_workers=workers, rank=r, world_size=2
        )
        for r in (0, 1)
    ]
    ranks = list(map(lists, loaders))
    assert list(map(len, ranks)) == [10, 10]
    assert set(rows_in(ranks)) == {n for n in range(0, 40, 2) if n % 3}
    assert sum(each.skipped for each in loaders) == sum(each.replaced for each in loaders) == 7


def test_when_no_row_can_stand_in_it_stops():
    with pytest.raises(SkipLimitError, match="Every sample"):
        list(
            DataLoader(
                Apply(4, lambda n: None), shuffle=True, on_error="skip", rank=0, world_size=2
            )
        )


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("training", [True, False])
def test_streams_are_shared_out_too(workers, training):
    def make(**ranks):
        return DataLoader(SizedStream(14), 2, num_workers=workers, training=training, **ranks)

    ranks = on_ranks(3, make)
    assert set(rows_in(ranks)) == set(range(14))
    assert len(set(map(len, ranks))) == 1 if training else rows_in(ranks).total() == 14
    if not workers:
        assert [len(make(rank=rank, world_size=3)) for rank in range(3)] == list(map(len, ranks))


def test_a_sampler_that_shards_itself_is_not_sharded_again():
    class Strided(data.Sampler):
        def __init__(self, rank, world_size):
            self.rank, self.world_size = rank, world_size

        def __iter__(self):
            return iter(range(self.rank, 12, self.world_size))

    ranks = on_ranks(2, lambda **r: DataLoader(range(12), 2, sampler=Strided(**r), **r))
    assert rows_in(ranks) == Counter(range(12))


def test_ranks_agree_on_a_sampler_with_an_unseeded_generator():
    ranks = on_ranks(
        2,
        lambda **r: DataLoader(
            range(ROWS), sampler=StyledWithState("generator"), training=False, **r
        ),
    )
    assert rows_in(ranks) == Counter(range(ROWS))
