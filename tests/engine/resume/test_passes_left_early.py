"""Sources that go on where their last pass stopped, which must lose no rows at a `break`."""

from itertools import count, islice

import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from tests.fitting import Recorder, trainer
from tests.support import GOING_ON, Apply, flat, noisy, short_passes


@pytest.mark.parametrize("steps", [1, 3, 6])
@pytest.mark.parametrize("sampler", GOING_ON)
def test_a_seeded_loader_loses_no_draws(sampler, steps):
    ours = DataLoader(Apply(999), 2, sampler=GOING_ON[sampler](), seed=0)
    theirs = data.DataLoader(Apply(999), 2, sampler=GOING_ON[sampler]())
    assert short_passes(ours, steps) == short_passes(theirs, steps) == list(range(6 * steps))


def test_nor_any_batch_of_a_batch_sampler():
    batches = ([row, row + 1] for row in count(0, 2))
    assert short_passes(DataLoader(Apply(99), batch_sampler=batches, seed=0), 4) == list(range(24))


class OneShot(data.IterableDataset):
    def __init__(self):
        self.rows = count()

    def __iter__(self):
        return self.rows


def test_nor_any_row_of_a_stream():
    assert short_passes(DataLoader(OneShot(), 2, seed=0), 4) == list(range(24))


@pytest.mark.filterwarnings("ignore:You defined a `validation_step`")
@pytest.mark.parametrize(("sampler", "limit"), [("rationed", 3), ("endless with a length", None)])
def test_lightning_trains_on_every_row(sampler, limit):
    model, loader = Recorder(), DataLoader(Apply(99, noisy), 2, sampler=GOING_ON[sampler](), seed=0)
    trainer(max_epochs=3, limit_train_batches=limit, limit_val_batches=0).fit(model, loader)
    rows = [int(row[0]) for batch in model.trained for row in batch]
    assert rows == list(range(3 * 2 * (limit or len(loader))))


class CountsPasses:
    """It needs to run to its end, and holds an iterator only for one pass."""

    laps = 0

    def __len__(self):
        return 4

    def __iter__(self):
        self.rows = (4 * self.laps + row for row in range(4))
        yield from self.rows
        self.laps += 1


def test_a_sampler_still_runs_to_its_end_if_the_loop_stops_at_its_length():
    loader = DataLoader(Apply(99), 2, sampler=CountsPasses(), seed=0)
    assert short_passes(loader, 2) == list(range(12))


class OddLength:
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length()

    def __iter__(self):
        return iter(range(6))


@pytest.mark.parametrize("length", [lambda: 1 // 0, lambda: int(torch.randint(1, 12, ()))])
def test_a_length_that_fails_or_draws_does_no_harm(length):
    before = torch.get_rng_state()
    batches = iter(DataLoader(Apply(6), 2, sampler=OddLength(length), seed=0))
    assert flat(islice(batches, 9)) == list(range(6))
    assert torch.equal(torch.get_rng_state(), before)
