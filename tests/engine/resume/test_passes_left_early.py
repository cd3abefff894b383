"""Sources that go on where their last pass stopped, which must lose no rows at a `break`."""

from itertools import count, islice

import pytest
from torch.utils import data

from datamod import DataLoader
from tests.support import Apply, StatefulSampler, flat

ROWS = Apply(99)
ONE_SHOT = {
    "iterator": lambda: {"sampler": iter(range(99)), "batch_size": 2},
    "generator": lambda: {"sampler": (row for row in count()), "batch_size": 2, "drop_last": True},
    "batches": lambda: {"batch_sampler": ([row, row + 1] for row in count(0, 2))},
}


def short_passes(loader, steps):
    return [row for _ in range(3) for row in flat(islice(loader, steps))]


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
