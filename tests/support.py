"""Datasets and checks that several test modules use. Spawned workers import them from here."""

import dataclasses
import os
import random
import signal
import subprocess
import sys
import time
from collections import namedtuple
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import psutil
import torch
from torch.utils import data

ROOT = Path(__file__).resolve().parents[1]
Pair = namedtuple("Pair", "x y")


@dataclasses.dataclass
class Record:
    x: object
    y: object = None


class Apply(data.Dataset):
    """Sample i is function(i)."""

    def __init__(self, rows, function=int):
        self.rows, self.function = rows, function

    def __len__(self):
        return self.rows

    def __getitem__(self, index):
        if not 0 <= index < self.rows:
            raise IndexError(index)
        return self.function(index)


def noisy(index):
    """The index, and a draw from each global generator."""
    return np.array([index, random.random(), np.random.rand(), torch.rand(1).item()])


class Stream(data.IterableDataset):
    """Shards itself between workers, unless told not to."""

    def __init__(self, rows, function=int, shards=True):
        self.rows, self.function, self.shards = rows, function, shards

    def __iter__(self):
        info = data.get_worker_info() if self.shards else None
        first, step = (info.id, info.num_workers) if info else (0, 1)
        return map(self.function, range(first, self.rows, step))


class SizedStream(Stream):
    def __len__(self):
        return self.rows


class StatefulStream(Stream):
    """Carries on from its position, and rewinds when it has run out."""

    position = reads = 0

    def __iter__(self):
        info = data.get_worker_info()
        mine = range(info.id, self.rows, info.num_workers) if info else range(self.rows)
        while self.position < len(mine):
            self.position += 1
            self.reads += 1
            yield self.function(mine[self.position - 1])
        self.position = 0

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


class StatefulSampler(data.Sampler):
    """Its order follows a lap count of its own, so only its state can bring it back."""

    def __init__(self, rows):
        self.rows, self.lap, self.position = len(rows), 0, 0

    def __len__(self):
        return self.rows

    def __iter__(self):
        order = np.random.default_rng(self.lap).permutation(self.rows).tolist()
        while self.position < self.rows:
            self.position += 1
            yield order[self.position - 1]
        self.lap, self.position = self.lap + 1, 0

    def state_dict(self):
        return {"place": np.array([self.lap, self.position])}

    def load_state_dict(self, state):
        self.lap, self.position = state["place"].tolist()


class GlobalShuffle(data.Sampler):
    """A user's sampler that draws from a global generator."""

    def __init__(self, rows):
        self.rows = len(rows)

    def __len__(self):
        return self.rows

    def __iter__(self):
        return iter(np.random.permutation(self.rows).tolist())


def flat(batches):
    return [item for batch in batches for item in batch.tolist()]


def lists(batches):
    return [batch.tolist() for batch in batches]


def assert_same(ours, theirs):
    """Equal in containers, dtypes, shapes and values."""
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        assert ours.requires_grad == theirs.requires_grad
        if ours.is_nested:
            assert_same(ours.unbind(), theirs.unbind())
        else:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
    elif isinstance(ours, np.ndarray):
        np.testing.assert_array_equal(ours, theirs, strict=True)
    elif isinstance(ours, Mapping):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        assert len(ours) == len(theirs)
        for one, other in zip(ours, theirs):
            assert_same(one, other)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    else:
        assert ours == theirs


def text_of(error):
    return "\n".join([str(error), *getattr(error, "__notes__", [])])


def workers_alive():
    """Child processes, less multiprocessing's own helpers, which stay for the whole run."""
    helpers = ("resource_tracker", "forkserver", "loky")
    children = [c for c in psutil.Process().children() if c.status() != psutil.STATUS_ZOMBIE]
    return {c.pid for c in children if not any(h in " ".join(c.cmdline()) for h in helpers)}


def wait_until(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    assert condition()


def kill_once(marker):
    if not marker.exists():
        marker.touch()
        os.kill(os.getpid(), signal.SIGKILL)


def environment(**extra):
    """The variables for a new Python. It imports this checkout, unless PYTHONPATH is given."""
    path = os.pathsep.join([extra.pop("PYTHONPATH", str(ROOT)), str(ROOT / "tests/startup")])
    return os.environ | {"PYTHONPATH": path, "OMP_NUM_THREADS": "1"} | extra


def run(*arguments, status=0, env=None):
    """Run Python in the current folder, and return its stdout and stderr together."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        env=env or environment(),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=280,
    )
    assert done.returncode == status, done.stdout
    return done.stdout


class OffsetOnce:
    """Keeps state as torchdata's samplers do: a loaded offset holds for the next pass only."""

    given = offset = 0

    def __init__(self, rows, function=int):
        self.rows, self.function = rows, function

    def __len__(self):
        return self.rows

    def __iter__(self):
        self.given, self.offset = self.offset, 0
        for row in range(self.given, self.rows):
            self.given += 1
            yield self.function(row)

    def state_dict(self):
        return {"given": self.given}

    def load_state_dict(self, state):
        self.offset = state["given"]


class OffsetOnceStream(OffsetOnce, data.IterableDataset):
    pass
