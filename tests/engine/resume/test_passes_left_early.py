"""Sources that go on from pass to pass, which must lose no rows at a `break` or resume."""

import json
from contextlib import nullcontext
from copy import copy
from itertools import count, islice
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.errors import DataWarning
from tests.support import Apply, OffsetOnce, StatefulSampler, flat

ROWS = Apply(99)
ONE_SHOT = {
    "iterator": lambda: {"sampler": iter(range(99)), "batch_size": 2},
    "generator": lambda: {"sampler": (row for row in count()), "batch_size": 2, "drop_last": True},
    "batches": lambda: {"batch_sampler": ([row, row + 1] for row in count(0, 2))},
}


def passes(loader, steps, number):
    return [flat(islice(loader, steps)) for _ in range(number)]


def short_passes(loader, steps):
    return [row for rows in passes(loader, steps, 3) for row in rows]


@pytest.mark.parametrize("steps", [1, 6])
@pytest.mark.parametrize("workers", [0, "auto"])
@pytest.mark.parametrize("source", ONE_SHOT)
def test_a_sampler_that_can_be_read_only_once_gives_torchs_rows(source, workers, steps):
    ours = DataLoader(ROWS, **ONE_SHOT[source](), seed=0, num_workers=workers, worker_safe=True)
    theirs = data.DataLoader(ROWS, **ONE_SHOT[source]())
    assert short_passes(ours, steps) == short_passes(theirs, steps) == list(range(6 * steps))
    assert ours.route().backend == "inline" and not ours.route().is_tuned


class Counting(data.IterableDataset):
    def __init__(self):
        self.rows = count()

    def __iter__(self):
        return self.rows


def test_so_does_such_a_stream():
    assert short_passes(DataLoader(Counting(), 2, seed=0), 4) == list(range(24))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_with_state_is_rewound(workers):
    ours = DataLoader(ROWS, 2, sampler=StatefulSampler(ROWS), seed=0, num_workers=workers)
    assert short_passes(ours, 4) == list(StatefulSampler(ROWS))[:24]


@pytest.mark.parametrize("workers", [0, 2])
def test_a_sampler_that_holds_an_offset_for_one_pass_begins_anew(workers):
    ours = DataLoader(ROWS, 2, sampler=OffsetOnce(12), seed=0, num_workers=workers)
    assert short_passes(ours, 4) == short_passes(
        data.DataLoader(ROWS, 2, sampler=OffsetOnce(12)), 4
    )


class LoadsLate(OffsetOnce):
    """It too takes up its state at the next pass, but goes on from pass to pass."""

    def __iter__(self):
        self.offset = self.offset or self.given
        return super().__iter__()


@pytest.mark.parametrize("workers", [0, 2])
def test_one_that_loads_late_and_goes_on_loses_nothing(workers):
    ours = DataLoader(ROWS, 2, sampler=LoadsLate(99), seed=0, num_workers=workers)
    assert short_passes(ours, 4) == list(range(24))


def with_an_object_as_state(kind):
    class Boxed(kind):
        def state_dict(self):
            return SimpleNamespace(**super().state_dict())

        def load_state_dict(self, state):
            super().load_state_dict(vars(state))

    return Boxed


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "rows"), [(StatefulSampler, ROWS), (OffsetOnce, 99), (LoadsLate, 99)]
)
def test_state_that_is_not_plain_data_is_rewound_too(kind, rows, workers):
    sampler = with_an_object_as_state(kind)(rows)
    ours = DataLoader(ROWS, 2, sampler=sampler, seed=0, num_workers=workers)
    assert short_passes(ours, 4) == short_passes(data.DataLoader(ROWS, 2, sampler=kind(rows)), 4)
    assert "unsaved" not in json.dumps(ours.state_dict())


class LapsInLength:
    """Its `__len__` is a pass of its own, and it must run to its end to count a lap."""

    laps = 0

    def __len__(self):
        return sum(1 for _ in self)

    def __iter__(self):
        yield from range(4 * self.laps, 4 * self.laps + 4)
        self.laps += 1


def test_any_other_sampler_runs_to_its_end_and_is_not_asked_for_its_length():
    loader = DataLoader(ROWS, 2, sampler=LapsInLength(), seed=0)
    assert short_passes(loader, 2) == list(range(12)) and loader.state_dict()["over"]


class CountsLaps:
    """It has no length, and counts a lap only if it runs to its end."""

    laps = 0

    def __iter__(self):
        yield from range(6 * self.laps, 6 * self.laps + 6)
        self.laps += 1


class CountsStarts:
    starts = 0

    def __iter__(self):
        self.starts += 1
        return iter(range(self.starts, self.starts + 6))


class TooShort(CountsLaps):
    def __len__(self):
        return 1


class Slices:
    """Each pass takes the next rows of an endless chain of shuffles."""

    def __init__(self):
        self.rows = (row for _ in count() for row in torch.randperm(50).tolist())

    def __iter__(self):
        return islice(self.rows, 6)


class SizedSlices(Slices):
    def __len__(self):
        return 6


class Endless:
    row = 0

    def __iter__(self):
        while True:
            self.row += 1
            yield self.row


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("done", [1, 3])
@pytest.mark.parametrize(
    "sampler", [CountsLaps, CountsStarts, TooShort, Slices, SizedSlices, Endless, count]
)
def test_a_resume_between_passes_goes_on_as_the_run_would_have(sampler, done, steps):
    run, resumed = (DataLoader(ROWS, 2, sampler=sampler(), seed=0) for _ in "ab")
    passes(run, steps, done)
    resumed.load_state_dict(state := run.state_dict())
    with nullcontext() if state["over"] else pytest.warns(DataWarning, match="rest of that epoch"):
        resumed.set_epoch(done)
        assert passes(resumed, steps, 2) == passes(run, steps, 2)


def test_state_that_a_replay_cannot_bring_back_gets_a_warning():
    run, resumed = (DataLoader(ROWS, 2, sampler=Slices(), seed=0) for _ in "ab")
    passes(run, 1, 1), passes(run, 3, 1)
    resumed.load_state_dict(run.state_dict())
    with pytest.warns(DataWarning, match="did not bring Slices back"):
        assert len(list(resumed)) == 3


@pytest.mark.parametrize("steps", [1, 3])
@pytest.mark.parametrize("sampler", [CountsLaps, CountsStarts, Slices])
@pytest.mark.filterwarnings("ignore:.*rest of that epoch:datamod.errors.DataWarning")
def test_a_loader_that_loads_its_own_latest_state_goes_on(sampler, steps):
    run, again = (DataLoader(ROWS, 2, sampler=sampler(), seed=0) for _ in "ab")
    passes(run, steps, 2), passes(again, steps, 2)
    again.load_state_dict(again.state_dict())
    again.set_epoch(2)
    assert passes(again, steps, 2) == passes(run, steps, 2)


def test_a_sampler_that_the_user_has_restored_is_left_so():
    run = DataLoader(ROWS, 2, sampler=(sampler := CountsLaps()), seed=0)
    passes(run, 3, 3)
    resumed = DataLoader(ROWS, 2, sampler=copy(sampler), seed=0)
    resumed.load_state_dict(run.state_dict())
    with pytest.warns(DataWarning, match="that you have not restored"):
        assert flat(resumed) == flat(run)


class Weighted:
    def __init__(self):
        self.weights = np.ones(99)

    def __len__(self):
        return 6

    def __iter__(self):
        self.drawn = np.random.choice(99, 6, p=self.weights / self.weights.sum())
        return iter(self.drawn.tolist())


def test_weights_that_a_callback_shares_still_reach_the_sampler_after_a_resume():
    before, after = Weighted(), Weighted()
    run, resumed = (DataLoader(ROWS, 2, sampler=each, seed=0) for each in (before, after))
    weights, before.weights[50:] = after.weights, 0
    passes(run, 3, 2)
    resumed.load_state_dict(run.state_dict())
    list(resumed)
    weights[1:] = 0
    assert flat(resumed) == [0] * 6


class ShufflesInPlace:
    def __init__(self, rows):
        self.rows = rows.copy()

    def __len__(self):
        return 6

    def __iter__(self):
        np.random.shuffle(self.rows[:999])
        return iter(self.rows[:6].astype(int).tolist())


@pytest.mark.parametrize(
    ("size", "dtype"), [(3_000_000, int), (99, object), (99, str), (99, [("row", int)])]
)
def test_any_order_that_is_shuffled_in_place_is_rewound(size, dtype):
    rows = (np.arange(size) % 99).astype(dtype)
    run, resumed = (DataLoader(ROWS, 2, sampler=ShufflesInPlace(rows), seed=0) for _ in "ab")
    passes(run, 3, 2)
    resumed.load_state_dict(run.state_dict())
    assert flat(resumed) == flat(run)
