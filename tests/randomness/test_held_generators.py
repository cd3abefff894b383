import dataclasses
import random
import warnings
from collections import deque
from types import SimpleNamespace

import numpy as np
import pytest
from torch.utils.data import ConcatDataset

from datamod import DataLoader
from datamod.engine.autotune.holdings import Holdings
from datamod.errors import DataWarning
from datamod.randomness import search
from datamod.randomness.held_generators import HeldGenerators


class Draws:
    def __init__(self, held, reach=lambda rng: rng, rows=8):
        self.held, self.reach, self.frames = held, reach, [f"{n}.jpg" for n in range(rows)]

    def __len__(self):
        return len(self.frames)

    def __getitem__(self, row):
        return self.reach(self.held).random()


@dataclasses.dataclass(slots=True)
class Slots:
    rng: object
    unset: int = dataclasses.field(init=False)


class Steps(list):
    pass


def in_a_lists_attribute(rng):
    steps = Steps()
    steps.rng = rng
    return Draws(steps, lambda steps: steps.rng)


def nested(rng):
    for _ in range(20):
        rng = Draws(rng)
    return rng


def innermost(held):
    return innermost(held.held) if isinstance(held, Draws) else held


HOLDERS = {
    "slots": lambda rng: Draws(Slots(rng()), lambda held: held.rng),
    "many parts": lambda rng: ConcatDataset([Draws(rng(), rows=1) for _ in range(101)]),
    "long parts": lambda rng: ConcatDataset([Draws([rng()], min, rows=100) for _ in range(60)]),
    "a long dict": lambda rng: Draws({n: rng() for n in range(200)}, lambda held: held[199]),
    "a deque": lambda rng: Draws(deque([rng()]), min),
    "an array": lambda rng: Draws(np.array([rng()]), min),
    "a class": lambda rng: Draws(type("Noise", (), {"rng": rng()})(), lambda held: held.rng),
    "a list's attribute": lambda rng: in_a_lists_attribute(rng()),
    "deep": lambda rng: Draws(nested(rng()), innermost),
}


def draws(dataset, **arguments):
    loader = DataLoader(dataset, len(dataset) // 4, seed=0, **arguments)
    with warnings.catch_warnings(action="error", category=DataWarning):
        return [value for _ in range(2) for batch in loader for value in batch.tolist()]


@pytest.mark.parametrize("holder", HOLDERS)
def test_the_seed_decides_a_generators_draws_wherever_it_is_held(holder):
    first, second = (draws(HOLDERS[holder](np.random.default_rng)) for _ in range(2))
    assert first == second and len(set(first)) == len(first)


def test_workers_draw_alike_from_far_generators():
    make = HOLDERS["many parts"]
    assert draws(make(random.Random), num_workers=2) == draws(make(random.Random))


def test_a_generator_keeps_its_path_when_a_shorter_one_is_found():
    rng = random.Random()
    held = SimpleNamespace(short=Slots(rng), long=[[[rng]]])
    assert list(HeldGenerators(dataset=held).by_path) == ["dataset.long[0][0][0]"]


@pytest.mark.parametrize(
    "held",
    [
        lambda: [(n, "a") for n in range(500)] + [(0, {"noise": Slots(random.Random())})],
        lambda: np.array([None] * 500 + [random.Random()]),
        lambda: [Slots(None) for _ in range(3000)] + [Slots(random.Random())],
        lambda: [np.random.default_rng(n) for n in range(1001)],
    ],
)
def test_generators_that_the_search_passed_over_are_warned_of_once(held):
    loader = DataLoader(Draws(held(), lambda held: random), 8, seed=0)
    with pytest.warns(DataWarning, match=r"dataset\.held.* cut short") as caught:
        list(loader), list(loader)
    assert len(caught) == 1


def test_a_search_that_runs_out_of_room_says_so(monkeypatch):
    monkeypatch.setattr(search, "_MAX_VALUES", 10)
    assert HeldGenerators(dataset=nested(random.Random())).missed().startswith("dataset.held.held")


def test_long_data_is_passed_over_without_a_warning():
    rng, rows = random.Random(), [{"path": str(n), "box": [n]} for n in range(5000)]
    rows += [rows, rng, np.random.rand, random.SystemRandom()]
    assert len(draws(Draws((rng, rows), lambda held: held[0]))) == 16


def test_a_change_in_a_slot_outdates_the_workers_copies():
    held = Slots(1)
    before = Holdings(held)
    assert before.matches(Holdings(held))
    held.rng = 2
    assert not before.matches(Holdings(held))
