"""Each trap warns once. Our warnings are errors in all other tests, so none fires elsewhere."""

import random
import warnings

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.errors import DataWarning
from datamod.sources import PackedList
from tests.support import Apply, Record, SizedStream, Stream, flat, noisy

GENERATORS = {
    "Generator": (np.random.default_rng, lambda g: g.random()),
    "RandomState": (np.random.RandomState, lambda g: g.rand()),
    "Random": (random.Random, lambda g: g.random()),
    "torch": (
        lambda seed: torch.Generator().manual_seed(seed),
        lambda g: torch.rand(1, generator=g).item(),
    ),
}


class Augmented(data.Dataset):
    def __init__(self, kind, use="draws"):
        self.make, self.draw = GENERATORS[kind]
        self.steps, self.use = [Record(self.make(0))], use

    def __len__(self):
        return 4

    def __getitem__(self, index):
        if self.use == "reseeds":
            generator = self.steps[0].x
            (getattr(generator, "manual_seed", None) or generator.seed)(index + 1)
        return index if self.use == "never" else self.draw(self.steps[0].x)


def warnings_of(loader, epochs=2):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(epochs):
            list(loader)
    return [str(each.message) for each in caught if each.category is DataWarning]


def test_workers_draw_different_numbers_from_the_global_generators():
    loader = DataLoader(Apply(4, noisy), num_workers=2)
    assert len(torch.cat([*loader, *loader])[:, 1:].unique()) == 24


@pytest.mark.slow
@pytest.mark.parametrize("kind", GENERATORS)
def test_a_cloned_generator_is_named_or_with_a_seed_reseeded(kind):
    (warning,) = warnings_of(DataLoader(Augmented(kind), num_workers=2))
    assert "dataset.steps[0].x" in warning and "seed" in warning
    loaders = [DataLoader(Augmented(kind), num_workers=count, seed=0) for count in (0, 2)]
    inline, workers = (flat(loader) + flat(loader) for loader in loaders)
    assert inline == workers and len(set(inline)) == 8


def reseed(worker):
    info = data.get_worker_info()
    info.dataset.steps[0].x = info.dataset.make(info.seed % 2**32)


@pytest.mark.slow
@pytest.mark.parametrize("kind", GENERATORS)
def test_generators_that_do_not_repeat_are_healthy(kind):
    assert not warnings_of(DataLoader(Augmented(kind, "never"), num_workers=2))
    assert not warnings_of(DataLoader(Augmented(kind), num_workers=2, worker_init_fn=reseed))
    assert not warnings_of(DataLoader(Augmented(kind), num_workers=1, persistent_workers=True))
    if kind != "Generator":
        assert not warnings_of(DataLoader(Augmented(kind, "reseeds"), num_workers=2))


@pytest.mark.parametrize("stream", [Stream(4, shards=False), SizedStream(9, noisy, shards=False)])
@pytest.mark.slow
def test_a_stream_that_every_worker_repeats(stream):
    (warning,) = warnings_of(DataLoader(stream, 2, num_workers=2))
    assert "duplicated" in warning and "ShardedStream" in warning
    assert not warnings_of(DataLoader(stream, 2, num_workers=1))


@pytest.mark.parametrize(
    "stream", [Stream(8, lambda n: 0), Stream(8, lambda n: random.random(), shards=False)]
)
def test_constant_and_synthetic_streams_are_healthy(stream):
    assert not warnings_of(DataLoader(stream, 2, num_workers=2))


class Curriculum(data.Dataset):
    epoch = 0

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.epoch

    def set_epoch(self, epoch):
        self.epoch, self.scale = epoch, epoch * 2


@pytest.mark.slow
@pytest.mark.parametrize(
    "arguments", [{}, {"num_workers": 1}, {"num_workers": 2, "persistent_workers": True}]
)
@pytest.mark.parametrize("caller", ["seed", "loader", "user", "user and seed"])
def test_a_datasets_set_epoch_reaches_the_workers(caller, arguments):
    dataset, seen = Curriculum(), []
    loader = DataLoader(
        data.Subset(dataset, [0, 1]), seed=0 if "seed" in caller else None, **arguments
    )
    epochs = [0, 1, 2] if caller == "seed" else [5, 7, 9]
    for epoch in epochs:
        if caller != "seed":
            (loader if caller == "loader" else dataset).set_epoch(epoch)
        seen += set(flat(loader))
    assert seen == epochs


def test_attributes_that_persistent_workers_miss_are_named():
    dataset = Apply(2)
    dataset.transform = Record(x=32)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    assert not warnings_of(loader)
    dataset.transform.x = 64
    (warning,) = warnings_of(loader)
    assert "dataset.transform.x changed" in warning and "persistent_workers" in warning


@pytest.mark.slow
def test_a_huge_list_is_named_only_where_workers_would_copy_it():
    dataset = Apply(2)
    dataset.paths = [f"{n:0100d}" for n in range(300_000)]
    (warning,) = warnings_of(DataLoader(dataset, num_workers=1))
    assert "dataset.paths" in warning and "PackedList" in warning
    assert not warnings_of(DataLoader(dataset))
    dataset.paths, dataset.targets = PackedList(dataset.paths), [n % 10 for n in range(2_000_000)]
    assert not warnings_of(DataLoader(dataset, num_workers=1))


class SharedShuffle(data.IterableDataset):
    def __init__(self, noise):
        self.rng, self.noise = np.random.default_rng(0), noise

    def __iter__(self):
        info = data.get_worker_info()
        for row in self.rng.permutation(12)[info.id :: info.num_workers]:
            yield row + (self.rng.random() if self.noise else 0)


@pytest.mark.slow
@pytest.mark.parametrize("seed", [None, 0])
def test_a_stream_may_shuffle_alike_in_all_workers_but_repeated_noise_is_named(seed):
    loader = DataLoader(SharedShuffle(noise=False), 2, num_workers=2, seed=seed)
    first, second = flat(loader), flat(loader)
    assert sorted(first) == sorted(second) == list(range(12)) and (first != second) == (seed == 0)
    (warning,) = warnings_of(DataLoader(SharedShuffle(noise=True), 2, num_workers=2, seed=seed))
    assert "dataset.rng" in warning


def test_a_generator_that_is_seldom_used_is_named_too():
    dataset = Apply(20)
    dataset.function = lambda n: dataset.rng.random() if n > 9 else 0.0
    dataset.rng = np.random.default_rng(0)
    assert len(warnings_of(DataLoader(dataset, num_workers=2))) == 1


def test_epochs_stored_with_an_offset_and_look_alike_attributes():
    class Ahead(Curriculum):
        samples_per_epoch = 1

        def set_epoch(self, epoch):
            self.epoch = epoch + 1

    dataset, seen = Ahead(), []
    dataset.samples_per_epoch = 1
    loader = DataLoader(dataset, 2, num_workers=1, persistent_workers=True)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        seen += flat(loader)[:1]
    dataset.samples_per_epoch = 500
    with pytest.warns(DataWarning, match="samples_per_epoch"):
        assert seen + flat(loader)[:1] == [1, 2, 3, 3]


def test_a_file_opened_on_first_use_is_no_change():
    dataset = Apply(2)
    dataset.handle = None
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    list(loader)
    dataset.handle = object()
    assert not warnings_of(loader)


def test_a_change_beside_the_loaders_set_epoch_is_still_named():
    dataset = Curriculum()
    dataset.size = 1
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True)
    loader.set_epoch(1)
    list(loader)
    loader.set_epoch(2)
    dataset.size = 2
    (warning,) = warnings_of(loader)
    assert warning.startswith("dataset.size changed")


def test_a_users_call_of_a_set_epoch_that_stores_no_epoch_is_healthy():
    class Growing(Apply):
        def set_epoch(self, epoch):
            self.size = 32 + epoch

    dataset = Growing(2)
    loader = DataLoader(dataset, num_workers=1, persistent_workers=True, seed=0)
    for epoch in range(3):
        dataset.set_epoch(epoch)
        assert not warnings_of(loader, epochs=1)
