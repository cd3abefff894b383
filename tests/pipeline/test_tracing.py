"""`rows_at`, `batch_at` and `places`, against what the loaders really deliver."""

import random
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import datamod
from datamod import DataPipeline
from datamod.errors import ConfigError
from tests import samples
from tests.support import assert_same


def pipeline_of(overrides):
    return DataPipeline.from_config(datamod.compose(overrides.split()))


class Noisy:
    """A sample is its row, a random draw, and the epoch that the dataset was told."""

    epoch = -1

    def __len__(self):
        return 23

    def set_epoch(self, epoch):
        self.epoch = epoch

    def __getitem__(self, row):
        return {"row": row, "noise": random.random(), "epoch": self.epoch, "label": row % 2}


class ShufflesInPlace:
    def __init__(self, rows):
        self.order = list(range(len(rows)))

    def __len__(self):
        return len(self.order)

    def __iter__(self):
        random.shuffle(self.order)
        return iter(self.order)


ORDERS = [
    {"batch_size": 4},
    {"batch_size": 4, "sampler": "weighted", "drop_last": True},
    {"batch_size": 4, "sampler": ShufflesInPlace},
    {"batch_sampler": {"name": "per_class", "classes": 2, "rows": 2}},
]


@pytest.mark.parametrize("order", ORDERS)
def test_any_step_of_any_rank_is_what_its_loader_gives(order):
    asked = DataPipeline(Noisy(), split={"val": 0.2}, **order)
    for rank in range(2):
        loader = DataPipeline(Noisy(), split={"val": 0.2}, **order).loader(
            "train", rank=rank, world_size=2
        )
        for epoch in range(2):
            for step, batch in enumerate(loader):
                assert asked.rows_at(step, epoch, rank, 2).tolist() == batch["row"].tolist()
                assert_same(asked.batch_at(step, epoch, rank, 2), batch)
        with pytest.raises(ConfigError, match="ends before step"):
            asked.rows_at(len(loader), 1, rank, 2)


class Damaged(Noisy):
    def __getitem__(self, row):
        return super().__getitem__(row) if row % 3 == 0 else None


@pytest.mark.parametrize("order", [ORDERS[0] | {"batch_size": 2}, ORDERS[3]])
@pytest.mark.filterwarnings("ignore::datamod.errors.DataWarning")
def test_rows_that_fail_are_not_listed_and_those_that_stand_in_are(order):
    def pipeline():
        dataset = Damaged()
        dataset.targets = [row % 2 for row in range(len(dataset))]
        return DataPipeline(dataset, split={"val": 0}, on_error="skip", **order)

    first, resumed, place = pipeline(), pipeline(), {"rank": 1, "world_size": 2}
    batch = next(iter(first.loader("train", **place)))
    assert first.rows_at(0, **place).tolist() == batch["row"].tolist()
    resumed.resume(first.state_dict(**place), **place)
    loader = resumed.loader("train", **place)
    for epoch in range(3):
        for step, batch in enumerate(loader, start=epoch == 0):
            assert resumed.rows_at(step, epoch, **place).tolist() == batch["row"].tolist()
    assert loader.replaced


def test_asking_in_the_middle_of_a_loop_changes_nothing():
    plain, asked = (DataPipeline(Noisy(), batch_size=8) for _ in range(2))
    for step, (batch, other) in enumerate(zip(plain.loader("train"), asked.loader("train"))):
        asked.batch_at(0, epoch=5)
        assert_same(other, batch)
        assert_same(asked.batch_at(step), batch)


def test_a_sampler_that_the_loop_has_moved_on_is_refused():
    pipeline = DataPipeline(Noisy(), batch_size=4, sampler=ShufflesInPlace)
    next(iter(pipeline.loader("train")))
    with pytest.raises(ConfigError, match="ShufflesInPlace does not give the run's order again"):
        pipeline.rows_at(0)


def test_a_resume_with_another_batch_size_cuts_the_rest_of_its_epoch_anew():
    first, second = DataPipeline(Noisy(), batch_size=3), DataPipeline(Noisy(), batch_size=4)
    list(islice(first.loader("train"), 2))
    second.load_state_dict(first.state_dict())
    loader = second.loader("train")
    rest = [batch["row"].tolist() for batch in loader]
    steps = range(len(loader) - len(rest), len(loader))
    assert [second.rows_at(step).tolist() for step in steps] == rest
    with pytest.raises(ConfigError, match="before a resume that changed the batch size"):
        second.rows_at(steps[0] - 1)


def test_a_stream_says_why_it_has_no_rows():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(range(9))

    pipeline = DataPipeline(Stream())
    for ask in (pipeline.rows_at, pipeline.batch_at, lambda row: pipeline.places([row])):
        with pytest.raises(ConfigError, match="is a stream"):
            ask(0)


def test_places_name_the_file_and_the_line():
    Path("t.csv").write_text("x,label\n1,a\n\n2,b\n3,a\n4,b\n")
    pipeline = DataPipeline({"name": "table", "path": "t.csv"}, split={"val": 0})
    assert pipeline.places(torch.tensor([1, 0])) == [
        {"file": "t.csv", "file_row": 4},
        {"file": "t.csv", "file_row": 2},
    ]
    assert pipeline.places([]) == []
    with pytest.raises(ConfigError, match="no row -1"):
        pipeline.places([-1])


def test_places_in_shards_count_from_one_and_have_a_tars_key():
    places = pipeline_of(f"dataset=shards {samples.shards()}").places([20])
    assert places == [{"file": "part-1.tar", "file_row": 1, "key": "20"}]


@pytest.mark.slow
def test_a_mixtures_packs_hold_the_tokens_of_the_rows_that_they_name():
    pipeline = pipeline_of(f"{samples.chats_and_text()} loader.batch_size=1")
    data = pipeline.factory().data
    for step, batch in enumerate(pipeline.loader("train")):
        named = np.concatenate(
            [next(iter(data.dataset[row].values())) for row in pipeline.rows_at(step)]
        )
        assert batch["input_ids"][0, : len(named)].tolist() == named.tolist()


def token_file():
    np.save("ids.npy", np.arange(900, dtype=np.uint16) % 50)
    return "dataset.path=ids.npy dataset.window=8"


KINDS = {
    name: lambda name=name, write=write: f"dataset={name} {write()}"
    for name, write in (samples.WRITERS | samples.OTHER_WRITERS).items()
    if name != "fashion_mnist"
} | {
    "tokens": lambda: f"dataset=text {token_file()}",
    "mixture": samples.chats_and_text,
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_every_kind_of_dataset(kind):
    pipeline = pipeline_of(f"{KINDS[kind]()} loader.batch_size=4 loader.num_workers=0")
    loader = pipeline.loader("train", rank=1, world_size=2)
    loader.set_epoch(1)
    batches = list(loader)
    assert_same(pipeline.batch_at(len(batches) - 1, 1, 1, 2), batches[-1])
    steps = [(step, 1, rank, 2) for step in range(len(batches)) for rank in range(2)]
    rows = np.unique(np.concatenate([pipeline.rows_at(*step) for step in steps]))
    assert set(rows) <= set(pipeline.indices("train"))
    assert kind == "mixture" or len(rows) == len(pipeline.indices("train"))
    places = pipeline.places(rows)
    assert len(set(map(str, places))) == len(rows)
