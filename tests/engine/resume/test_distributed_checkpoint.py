"""`torch.distributed.checkpoint` restores every kind of state into a fresh object."""

import json
import os
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

from datamod import DataLoader, DataModule, DataPipeline
from tests.orders import ORDERS, ROWS
from tests.ranks import on_ranks
from tests.support import Apply, GlobalShuffle, StatefulStream, Stream, lists, noisy

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "error::datamod.errors.DataWarning")


@pytest.fixture(autouse=True)
def table():
    rows = (f"{n},town {n % 3},{'ab'[n % 2]}" for n in range(30))
    Path("table.csv").write_text("\n".join(["x,town,label", *rows]))


def rank():
    return int(os.environ.get("RANK", 0))


def place():
    return {"rank": rank(), "world_size": int(os.environ.get("WORLD_SIZE", 1))}


class Summing(Apply):
    """Its state gains a key for each row that this rank has read."""

    def __init__(self):
        super().__init__(12)
        self.read = {}

    def __getitem__(self, row):
        self.read[str(row)] = row
        return sum(self.read.values())

    def state_dict(self):
        return self.read

    def load_state_dict(self, state):
        self.read = state


def ordered(name):
    return lambda: DataLoader(Apply(ROWS, np.int64), seed=1, **ORDERS[name](), **place())


OWNERS = {
    **{name: ordered(name) for name in ORDERS},
    "stream": lambda: DataLoader(Stream(20, noisy), 2, seed=0, **place()),
    "own share": lambda: DataLoader(StatefulStream(9 + rank()), 2 + rank(), seed=0),
    "stateful dataset": lambda: DataLoader(Summing(), 2, True, seed=0, **place()),
    "pipeline": lambda: DataPipeline(Apply(20, noisy), sampler=GlobalShuffle, batch_size=2),
    "pipeline of a stream": lambda: DataPipeline(
        {"train": StatefulStream(20)}, shard=True, batch_size=2
    ),
    "table": lambda: DataPipeline({"name": "table", "path": "table.csv"}, batch_size=2),
    "module": lambda: DataModule(Apply(20, noisy), batch_size=2),
}


def loader_of(owner):
    if isinstance(owner, DataLoader):
        return owner
    return getattr(owner, "pipeline", owner).loader("train", **place())


def check_resumes(name):
    for steps in (0, 1, 99):
        stopped, resumed = OWNERS[name](), OWNERS[name]()
        batches = iter(loader := loader_of(stopped))
        list(islice(batches, steps))
        assert json.loads(json.dumps(stopped.state_dict())) == stopped.state_dict()
        dcp.save({"data": stopped}, checkpoint_id=f"{name} {steps}")
        dcp.load({"data": resumed}, checkpoint_id=f"{name} {steps}")
        rest = list(batches) or list(loader)
        assert rest and repr(list(loader_of(resumed))) == repr(rest), (name, steps)


@pytest.mark.slow
@pytest.mark.parametrize("name", OWNERS)
def test_on_one_rank(name):
    check_resumes(name)


def test_an_unseeded_order_is_restored():
    stopped, resumed = (DataLoader(np.arange(20), 2, shuffle=True) for _ in "ab")
    next(batches := iter(stopped))
    dcp.save({"data": stopped.state_dict()}, checkpoint_id="saved")
    dcp.load(state := {"data": resumed.state_dict()}, checkpoint_id="saved")
    resumed.load_state_dict(state["data"])
    assert lists(resumed) == lists(batches)


def check_all():
    torch.distributed.init_process_group("gloo")
    for name in OWNERS:
        check_resumes(name)


@pytest.mark.slow
def test_on_two_ranks():
    assert on_ranks(2, check_all) == [(None, [])] * 2
