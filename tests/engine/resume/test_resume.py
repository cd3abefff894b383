import io
import json
import random
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils import data

from datamod import DataLoader
from datamod.errors import DataWarning, StateError
from tests.orders import (
    ORDERS,
    ROWS,
    ByEpoch,
    Styled,
    StyledWithState,
)
from tests.support import (
    Apply,
    GlobalShuffle,
    StatefulStream,
    Stream,
    flat,
    lists,
    noisy,
)


def stored(state):
    """Through JSON, and through a weights-only checkpoint."""
    torch.save(json.loads(json.dumps(state)), file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def forever(loader):
    while True:
        yield from loader


def history(loader, epochs=3):
    """All batches, and each state with the number of batches that were behind it."""
    batches, states = [], [(0, stored(loader.state_dict()))]
    for _ in range(epochs):
        for batch in loader:
            batches.append(batch.tolist())
            states.append((len(batches), stored(loader.state_dict())))
        states.append((len(batches), stored(loader.state_dict())))
    return batches, states


def resumes_everywhere(make_saver, make_resumer):
    batches, states = history(make_saver())
    for done, state in states:
        loader = make_resumer()
        loader.load_state_dict(state)
        assert stored(loader.state_dict()) == state
        rest = len(batches) - done
        assert lists(islice(forever(loader), rest)) == batches[done:]
        if rest:
            loader = make_resumer()
            loader.load_state_dict(state)
            assert lists(loader), (
                "a state saved after an epoch's last batch must not give an empty pass"
            )


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_resume_from_every_step_with_another_worker_count(order):
    def make(workers):
        return lambda: DataLoader(
            Apply(ROWS, noisy), num_workers=workers, seed=7, **ORDERS[order]()
        )

    resumes_everywhere(make(2), make(0))


@pytest.mark.slow
@pytest.mark.parametrize("dataset", [Apply(8, noisy), Stream(8, noisy)])
def test_seeded_iterators_share_persistent_workers_and_keep_their_own_places(dataset):
    shared, separate = (
        DataLoader(dataset, 2, num_workers=2, persistent_workers=keep, seed=0)
        for keep in (True, False)
    )
    assert [lists(pair) for pair in zip(shared, shared)] == [
        lists(pair) for pair in zip(separate, separate)
    ]


@pytest.mark.slow
def test_resume_into_persistent_workers():
    def make(**arguments):
        return lambda: DataLoader(Apply(8, noisy), 3, True, seed=1, **arguments)

    resumes_everywhere(make(), make(num_workers=2, persistent_workers=True))


@pytest.mark.slow
@pytest.mark.parametrize("order", ORDERS)
def test_workers_do_not_change_the_data_and_the_callers_generators_stay_untouched(order):
    def epochs(global_seed, **arguments):
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(global_seed)
        expected = noisy(0).tolist()
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(global_seed)
        loader = DataLoader(Apply(ROWS, noisy), seed=3, **ORDERS[order](), **arguments)
        found = [lists(loader), lists(loader)]
        assert noisy(0).tolist() == expected
        return found

    inline = epochs(0)
    assert inline == epochs(1, num_workers=1) == epochs(2, num_workers=2, persistent_workers=True)
    assert inline[0] != inline[1]


def test_draws_differ_between_generators_steps_epochs_ranks_and_neighbouring_seeds():
    draws = []
    for seed, rank in [(0, 0), (0, 1), (1, 0)]:
        loader = DataLoader(Apply(8, noisy), 2, seed=seed, rank=rank, world_size=2)
        draws += [*loader, *loader]
    values = torch.cat(draws)[:, 1:].float()
    assert len(values.unique()) == values.numel()


def test_epochs_count_on_by_themselves_and_can_be_replayed():
    loader = DataLoader(np.arange(10), 5, True, seed=0)
    iter(loader)  # an iterator that is never read uses up no epoch
    epochs = [flat(loader) for _ in range(4)]
    assert len(set(map(tuple, epochs))) == 4
    loader.set_epoch(1)
    assert [flat(loader), flat(loader)] == epochs[1:3]
    loader.sampler.set_epoch(0)
    assert list(loader.sampler) == flat(loader) == epochs[0]


def test_the_epoch_reaches_the_users_sampler_and_theirs_is_kept():
    sampler = ByEpoch()
    loader = DataLoader(np.arange(ROWS), sampler=sampler, seed=0, rank=0, world_size=2)
    loader.sampler.set_epoch(3)
    list(loader)
    assert sampler.epoch == 3
    sampler.set_epoch(8)
    assert flat(loader)[0] == ROWS - 8


def test_a_loop_that_sets_the_epoch_resumes_exactly():
    def make():
        return DataLoader(Apply(5, noisy), 2, True, seed=0)

    batches, states = history(make())
    for done, state in states:
        loader, seen = make(), []
        loader.load_state_dict(state)
        for epoch in range(state["epoch"], 3):
            loader.set_epoch(epoch)
            seen += lists(loader)
        assert seen == batches[done:]
    loader.load_state_dict(states[1][1])
    loader.set_epoch(2)
    with pytest.warns(DataWarning, match="rest of that epoch"):
        assert lists(loader) == batches[6:]


@pytest.mark.parametrize("order", ORDERS)
def test_a_resume_reads_no_skipped_sample_and_its_state_is_small(order):
    reads = []
    saver, resumer = (
        DataLoader(Apply(ROWS, lambda n: reads.append(n) or n), seed=0, **ORDERS[order]())
        for _ in range(2)
    )
    list(islice(saver, 2))
    resumer.load_state_dict(saver.state_dict())
    reads.clear()
    assert torch.cat([torch.as_tensor(batch).flatten() for batch in resumer]).tolist() == reads
    assert len(json.dumps(saver.state_dict())) < 1000


@pytest.mark.parametrize("kind", [Stream, StatefulStream])
@pytest.mark.parametrize(
    ("rows", "workers"), [(7, 0), (8, 0), pytest.param(9, 2, marks=pytest.mark.slow)]
)
def test_streams_resume_from_every_step(kind, rows, workers):
    def make():
        return DataLoader(kind(rows, noisy), 2, num_workers=workers, seed=0)

    resumes_everywhere(make, make)


class StreamWithNoise(StatefulStream):
    def __init__(self):
        super().__init__(7, lambda n: n + self.rng.random() + self.other.random())
        self.rng, self.other = np.random.default_rng(), random.Random()


def test_a_stateful_streams_generators_resume_with_it():
    def make():
        return DataLoader(StreamWithNoise(), 2, seed=0)

    resumes_everywhere(make, make)


def test_a_stateful_stream_is_not_read_again():
    saver, resumer = (DataLoader(StatefulStream(10), 2) for _ in range(2))
    list(islice(saver, 3))
    resumer.load_state_dict(saver.state_dict())
    assert flat(resumer) == [6, 7, 8, 9] and resumer.dataset.reads == 4


@given(
    st.sampled_from(
        sorted(
            set(ORDERS)
            - {"global generator", "bucket", "token_budget", "per_class"}
            - {"grouped", "grouped, weighted"}
        )
    ),
    st.integers(1, 2),
    st.booleans(),
)
def test_without_a_seed_the_epoch_still_resumes(order, steps, own_generator):
    def make():
        generator = torch.Generator().manual_seed(random.getrandbits(30)) if own_generator else None
        return DataLoader(np.arange(ROWS)[:, None], generator=generator, **ORDERS[order]())

    batches = iter(saver := make())
    list(islice(batches, steps))
    (resumer := make()).load_state_dict(stored(saver.state_dict()))
    assert lists(resumer) == lists(batches)


def test_a_sampler_that_does_not_repeat_is_caught():
    class Unseeded(GlobalShuffle):
        def __iter__(self):
            return iter(np.random.default_rng().permutation(self.rows).tolist())

    for seed, complaint in ((0, pytest.raises(StateError)), (None, pytest.warns(DataWarning))):
        loader = DataLoader(np.arange(99), 9, sampler=Unseeded(range(99)), seed=seed)
        next(iter(loader))
        loader.load_state_dict(loader.state_dict())
        with complaint:
            list(loader)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"dataset": data.Subset(range(21), range(10))},
            "dataset length: saved with 20, but now 21",
        ),
        ({"dataset": data.Subset(range(20), range(1, 11))}, "split: saved with"),
        ({"shuffle": False}, "sampler: saved with random.* now sequential"),
        ({"drop_last": True}, "batching: saved with .*drop_last=False.* now .*drop_last=True"),
        ({"seed": 1}, "seed: saved with 0, but now 1"),
    ],
)
def test_state_of_a_different_loader_is_refused(change, message):
    arguments = {
        "dataset": data.Subset(range(20), range(10)),
        "batch_size": 2,
        "shuffle": True,
        "seed": 0,
    }
    next(iter(saver := DataLoader(**arguments)))
    with pytest.raises(StateError, match=message):
        DataLoader(**arguments | change).load_state_dict(saver.state_dict())


def test_what_cannot_seek_is_refused_on_another_layout():
    next(iter(saver := DataLoader(Stream(9), num_workers=2, seed=0)))
    with pytest.raises(StateError, match="num_workers: saved with 2, but now 1"):
        DataLoader(Stream(9), num_workers=1, seed=0).load_state_dict(saver.state_dict())
    next(iter(saver := DataLoader(range(9), sampler=[1, 2, 3, 4], rank=0, world_size=2)))
    with pytest.raises(StateError, match="world_size: saved with 2, but now 1"):
        DataLoader(range(9), sampler=[1, 2, 3, 4], seed=0).load_state_dict(saver.state_dict())


def test_foreign_damaged_and_newer_state_is_refused():
    loader = DataLoader(range(4), seed=0)
    good = loader.state_dict()
    for state, message in [
        ({}, "not datamod"),
        ({"version": 1}, "damaged"),
        (good | {"position": -1}, "damaged"),
        (good | {"version": 99}, "Upgrade"),
    ]:
        with pytest.raises(StateError, match=message):
            loader.load_state_dict(state)


@pytest.mark.parametrize(
    "style",
    [
        "in place",
        "pass count",
        "generator",
        "global generator",
        "counts late",
        "no position",
        "flag",
    ],
)
def test_samplers_of_any_style_resume(style):
    def make():
        kind = Styled if style in ("in place", "pass count") else StyledWithState
        return DataLoader(np.arange(ROWS), 3, sampler=kind(style), seed=0)

    resumes_everywhere(make, make)


def test_a_loop_that_tells_the_sampler_resumes_after_a_last_batch():
    saver, resumer = (DataLoader(np.arange(4), 2, True, seed=0) for _ in range(2))
    list(islice(saver, 2))
    resumer.load_state_dict(saver.state_dict())
    resumer.sampler.set_epoch(0)
    assert lists(resumer) == []
    resumer.sampler.set_epoch(1)
    assert lists(resumer) == lists(saver)
