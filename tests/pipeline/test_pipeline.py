"""The DataPipeline in a plain loop."""

import json

import numpy as np
import pytest

from datamod import DataModule, DataPipeline
from datamod.errors import ConfigError, StateError
from tests import samples
from tests.support import Apply, assert_same, flat, lists, noisy, run, workers_alive


def make(kind=DataPipeline, **more):
    return kind(Apply(30, noisy), **{"split": {"val": 6}, "batch_size": 4} | more)


def test_it_gives_the_datamodules_batches_and_shares_its_state():
    pipeline, module = make(), make(DataModule)
    for _ in range(2):
        assert_same(list(pipeline.loader("train")), list(module.train_dataloader()))
    assert_same(list(pipeline.loader("val")), list(module.val_dataloader()))
    assert pipeline.state_dict() == module.state_dict() == module.pipeline.state_dict()


@pytest.mark.parametrize("loader_first", [False, True])
def test_state_may_be_loaded_before_or_after_the_loader_is_made(loader_first):
    batches = iter((first := make()).loader("train"))
    next(batches)
    second = make()
    loader = second.loader("train") if loader_first else None
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    assert lists(loader or second.loader("train")) == lists(batches) != []


def test_state_goes_from_two_ranks_to_three():
    def ranks(count, state=None):
        pipelines = [DataPipeline(np.arange(24), split=0, batch_size=2) for _ in range(count)]
        for each in pipelines if state else ():
            each.load_state_dict(state)
        return pipelines, [
            p.loader("train", rank=n, world_size=count) for n, p in enumerate(pipelines)
        ]

    pipelines, loaders = ranks(2)
    seen = [
        row for loader in loaders for _, batch in zip(range(3), loader) for row in batch.tolist()
    ]
    seen += [row for loader in ranks(3, pipelines[0].state_dict())[1] for row in flat(loader)]
    assert sorted(seen) == list(range(24))


def test_state_of_another_loader_is_refused_until_it_is_replaced():
    next(iter((first := make()).loader("train")))
    (other := make(seed=1)).load_state_dict(first.state_dict())
    for _ in range(2):
        with pytest.raises(StateError, match="seed: saved with 0"):
            other.loader("train")


def test_a_loader_of_data_that_state_replaces_is_not_left_to_go_on_in_silence():
    samples.table()
    table = {"name": "table", "path": "table.csv"}
    next(iter((first := DataPipeline(table, split=0.5)).loader("train")))
    loader = (second := DataPipeline(table)).loader("train")
    second.load_state_dict(first.state_dict())
    with pytest.raises(StateError, match="Ask for the loaders again"):
        list(loader)


@pytest.mark.parametrize(
    ("split", "words"), [("test", "split.test=0.1"), ("validation", "There is no split")]
)
def test_a_split_that_is_not_there_is_named(split, words):
    with pytest.raises(ConfigError, match=words):
        make().loader(split)


def test_close_ends_the_workers():
    before, pipeline = workers_alive(), make(num_workers=1)
    loaders = [pipeline.loader(split) for split in ("train", "val")]
    assert all(list(loader) for loader in loaders) and len(workers_alive() - before) == 2
    pipeline.close()
    assert not workers_alive() - before


def test_a_subclass_of_the_datamodule_may_have_a_pipeline_of_its_own():
    class Mine(DataModule):
        def __init__(self):
            self.pipeline = "mine"
            super().__init__(np.arange(10))

    assert (module := Mine()).pipeline == "mine" and len(module.train_dataloader()) == 1


@pytest.mark.slow
def test_it_does_not_import_lightning():
    run(
        "-c",
        "import sys, datamod\n"
        "data = datamod.DataPipeline.from_config(datamod.compose(['sampler=weighted']))\n"
        "assert list(data.loader('train')) and data.info.num_classes == 10 and data.state_dict()\n"
        "assert 'lightning' not in sys.modules",
    )
