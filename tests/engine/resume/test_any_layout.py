"""Any data, sampler and batching, stopped again and again and resumed on other layouts."""

import json
from itertools import chain, cycle, islice

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from datamod import DataLoader, samplers
from datamod.batch_samplers import BucketBatchSampler
from datamod.errors import StateError
from tests.support import Apply, GlobalShuffle, StatefulSampler, Stream, flat, lists

SAMPLERS = {
    "sequential": samplers.SequentialSampler,
    "random": samplers.RandomSampler,
    "weighted": lambda rows: samplers.WeightedRandomSampler(np.add(rows, 1), len(rows) + 2),
    "subset": lambda rows: samplers.SubsetRandomSampler(rows[::2]),
    "own": GlobalShuffle,
    "stateful": StatefulSampler,
}
legs = st.fixed_dictionaries(
    {
        "ranks": st.integers(1, 3),
        "size": st.integers(1, 5),
        "workers": st.sampled_from([0] * 11 + [2]),
        "steps": st.integers(0, 6),
    }
)


def modelled_step(order, position, ranks, size, training, drop_last, has_head):
    """Each rank's draws, and the next position."""
    group = order[position : position + ranks * size]
    if drop_last and len(group) < ranks * size:
        group = []
    end = position + len(group)
    if training and group:
        group = group + list(
            islice(cycle(order[:ranks] if has_head else group), -len(group) % ranks)
        )
    return [group[rank::ranks] for rank in range(ranks)], end


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(
    rows=st.integers(1, 40),
    is_array=st.booleans(),
    name=st.sampled_from(list(SAMPLERS)),
    batching=st.sampled_from(["plain", "drop_last", "evaluation", "bucket"]),
    run=st.lists(legs, min_size=2, max_size=5),
)
def test_every_row_is_where_a_model_of_the_plan_puts_it(rows, is_array, name, batching, run):
    can_seek, is_bucketed = name not in ("own", "stateful"), batching == "bucket"
    training, drop_last = batching != "evaluation", batching == "drop_last"

    def loader(rank=0, ranks=1, size=1, workers=0, drop_last=False):
        sampler = SAMPLERS[name](range(rows))
        how = {"sampler": sampler, "batch_size": size, "drop_last": drop_last}
        if is_bucketed:
            how = {"batch_sampler": BucketBatchSampler(sampler, np.arange(rows) % 7, 3)}
        place = {"rank": rank, "world_size": ranks, "training": training, "num_workers": workers}
        return DataLoader(np.arange(rows) if is_array else Apply(rows), **how, **place, seed=1)

    order = lists(loader())  # a row for each draw, or a batch under a batch sampler
    if name not in ("weighted", "subset"):
        assert sorted(row for draw in order for row in draw) == list(range(rows))
    position, state = 0, None
    for leg in [*run[:-1], run[-1] | {"steps": 99}]:
        ranks, size = (leg if can_seek else run[0])["ranks"], 1 if is_bucketed else leg["size"]
        loaders = [loader(rank, ranks, size, leg["workers"], drop_last) for rank in range(ranks)]
        for each in loaders if state else ():
            each.load_state_dict(state)
            each.set_epoch(0)
        passes = [iter(each) for each in loaders]
        has_head = is_bucketed or name != "stateful"
        for _ in range(leg["steps"]):
            shares, position = modelled_step(
                order, position, ranks, size, training, drop_last, has_head
            )
            got = [flat(islice(batches, 1)) for batches in passes]
            assert got == [[row for draw in share for row in draw] for share in shares]
        state = json.loads(json.dumps(loaders[0].state_dict()))
        for each in loaders:
            each.close()
        if state["over"]:
            break
    assert position == len(order) or drop_last


@pytest.mark.parametrize("dataset", [np.arange(101), Stream(101)])
def test_a_rank_with_no_share_of_what_is_left_to_evaluate_gets_nothing(dataset):
    def loader(rank):
        return DataLoader(dataset, 10, rank=rank, world_size=2, training=False)

    list(islice(stopped := loader(0), 5))
    for rank, rest in enumerate([[100], []]):
        (resumed := loader(rank)).load_state_dict(stopped.state_dict())
        assert flat(resumed) == rest
        assert flat(resumed) == list(range(rank, 101, 2))


def test_without_a_seed_the_batch_size_may_change_too():
    stopped, resumed = (DataLoader(np.arange(20), size, shuffle=True) for size in (3, 4))
    batches = iter(stopped)
    list(islice(batches, 2))
    resumed.load_state_dict(stopped.state_dict())
    rest = lists(resumed)
    assert [len(batch) for batch in rest] == [4, 4, 4, 2] and list(chain(*rest)) == flat(batches)


def bucketed(size):
    sampler = BucketBatchSampler(samplers.RandomSampler(range(12)), np.arange(12), size)
    return DataLoader(np.arange(12), batch_sampler=sampler, seed=0)


@pytest.mark.parametrize("make", [bucketed, lambda size: DataLoader(Stream(12), size, seed=0)])
def test_where_the_position_counts_batches_their_size_changes_only_between_epochs(make):
    batches = iter(stopped := make(3))
    next(batches)
    with pytest.raises(StateError, match="batching"):
        make(4).load_state_dict(stopped.state_dict())
    list(batches)
    (resumed := make(4)).load_state_dict(stopped.state_dict())
    (fresh := make(4)).set_epoch(1)
    assert lists(resumed) == lists(fresh)
