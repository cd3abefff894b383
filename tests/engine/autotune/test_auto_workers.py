"""num_workers="auto". The engine's clock is replaced, so no result depends on the machine."""

import os
import socket
import sqlite3
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from datamod import DataLoader, DataModule
from datamod.engine import loader
from datamod.engine.autotune import executor
from datamod.engine.autotune.timing import Choice
from datamod.engine.workers import executors
from datamod.errors import ConfigError, DataWarning
from datamod.system import cpus as machine
from tests.fitting import Recorder, trainer
from tests.support import Apply, Stream, flat, lists, noisy, workers_alive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")
PARENT = os.getpid()
SHARED = {}


@pytest.fixture(autouse=True)
def clock(monkeypatch):
    """A batch takes `inline` seconds to read here, and `handed` seconds to get from a worker."""
    clock = types.SimpleNamespace(now=1.0, inline=0.1, handed=0.05, from_workers=0)

    def timed(kind, method, cost):
        original = getattr(kind, method)

        def next_batch(self, *task):
            clock.now += getattr(clock, cost)
            clock.from_workers += cost == "handed"
            return original(self, *task)

        monkeypatch.setattr(kind, method, next_batch)

    timed(executors.Inline, "run", "inline")
    timed(executors.Pool, "next", "handed")
    monkeypatch.setattr(executor, "time", types.SimpleNamespace(perf_counter=lambda: clock.now))
    monkeypatch.setattr(loader, "cpus_per_rank", lambda ranks: 2)
    return clock


def auto(dataset, **settings):
    return DataLoader(dataset, 2, num_workers="auto", seed=0, persistent_workers=True, **settings)


def assert_as_inline(make, **settings):
    with auto(make(), **settings) as tuned:
        found, path = [lists(tuned), lists(tuned)], tuned.explain()
    plain = DataLoader(make(), 2, seed=0, **settings)
    assert found == [lists(plain), lists(plain)]
    return path


def test_a_slow_dataset_moves_to_workers_in_mid_epoch_with_the_same_batches(clock):
    path = assert_as_inline(lambda: Apply(81, noisy), shuffle=True)
    assert "process, 2 workers" in path and "2.0 times as fast" in path
    assert clock.from_workers > 70


def test_workers_that_are_slower_are_dismissed_and_no_row_is_lost(clock):
    clock.handed = 0.2
    assert "backend: inline" in assert_as_inline(lambda: Apply(81, noisy), shuffle=True)
    assert 10 < clock.from_workers < 30


@pytest.mark.parametrize(("step", "workers"), [(10, 0), (0.5, 1), (0.05, 2)])
def test_the_count_follows_the_consumers_pace(clock, step, workers):
    with auto(Apply(80)) as tuned:
        for _ in tuned:
            clock.now += step
        assert len(workers_alive()) == workers


@pytest.mark.parametrize("dataset", [Stream(80), np.arange(80), Apply(4)])
def test_streams_small_gathers_and_short_jobs_stay_inline(clock, dataset):
    assert len(flat(auto(dataset))) in (4, 80) and not clock.from_workers


class Counting(Apply):
    reads = 0

    def __getitem__(self, index):
        self.reads += 1
        return self.reads


class Connected(Apply):
    def __getitem__(self, index):
        self.connection = getattr(self, "connection", None) or sqlite3.connect(":memory:")
        return index

    def __getstate__(self):
        return {"rows": self.rows}


def from_a_shared_file(index):
    SHARED["file"].seek(index)
    return SHARED["file"].read(1)[0]


def from_a_shared_generator(index):
    return SHARED["generator"].random()


def from_a_hidden_file(index):
    return os.lseek(types.hidden["file"].fileno(), index, os.SEEK_SET)


def from_a_hidden_generator(index):
    return types.hidden["generator"].random()


def from_a_hidden_socket(index):
    near, far = types.hidden["sockets"]
    near.send(bytes([index]))
    return far.recv(1)[0]


def only_in_the_parent(index):
    assert index < 40 or os.getpid() == PARENT
    return index


@pytest.mark.parametrize(
    ("dataset", "words"),
    [
        (lambda: Counting(80), "changes from batch to batch"),
        (lambda: Connected(80), "dataset.connection is an open Connection"),
        (lambda: Apply(80, from_a_shared_file), "may not survive a fork"),
        (lambda: Apply(80, from_a_shared_generator), "changes from batch to batch"),
        (lambda: Apply(80, only_in_the_parent), "they raised AssertionError"),
        (lambda: Apply(80, from_a_hidden_file), "bytes open"),
        (lambda: Apply(80, from_a_hidden_generator), "came out differently"),
        (lambda: Apply(80, from_a_hidden_socket), "they raised OSError"),
    ],
)
def test_what_workers_would_change_stays_inline(dataset, words, monkeypatch):
    Path("bytes").write_bytes(bytes(range(80)))

    def make():
        SHARED.update(
            generator=np.random.default_rng(0), **{"file": file} if "fork" in words else {}
        )
        hidden = {"file": file, "generator": np.random.default_rng(0), "sockets": sockets}
        monkeypatch.setattr(types, "hidden", hidden, raising=False)  # as inside a library
        return dataset()

    SHARED.clear()
    sockets = socket.socketpair()
    with open("bytes", "r+b", buffering=0) as file, sockets[0], sockets[1]:
        path = assert_as_inline(make)
    assert "backend: inline" in path and words in path


class Lookup(Apply):
    def __getitem__(self, index):
        return self._values[index]


@pytest.mark.parametrize("values", [np.zeros(80), torch.zeros(80), [0] * 80])
def test_workers_are_kept_until_the_dataset_changes_even_in_place(values):
    dataset = Lookup(80)
    dataset._values = values
    with auto(dataset) as tuned:
        list(tuned)
        workers = workers_alive()
        assert not any(flat(tuned)) and workers_alive() == workers and len(workers) == 2
        values[79] = 5
        assert flat(tuned)[79] == 5 and workers_alive().isdisjoint(workers)


class Scaled(Apply):
    factor = 1

    def __getitem__(self, index):
        return self.factor * LEVEL


LEVEL = 1


def test_workers_follow_globals_and_class_attributes(monkeypatch):
    with auto(Scaled(80)) as tuned:
        assert set(flat(tuned)) == {1} and workers_alive()
        monkeypatch.setattr(Scaled, "factor", 2)
        assert set(flat(tuned)) == {2}
        monkeypatch.setitem(globals(), "LEVEL", 3)
        assert set(flat(tuned)) == {6} and workers_alive()


def test_a_dataset_that_the_consumer_changes_at_every_step_stays_inline():
    dataset = Scaled(80)
    dataset.ballast = np.zeros(40 << 20, np.uint8)
    for step, batch in enumerate(auto(dataset), 1):
        assert batch.tolist() == [step, step]
        dataset.factor += 1


def test_a_later_change_in_mid_epoch_is_reported_and_ends_the_workers():
    dataset = Scaled(160)
    with auto(dataset) as tuned, pytest.warns(DataWarning, match="mid-epoch"):
        found = flat(
            batch for n, batch in enumerate(tuned) if not setattr(dataset, "factor", 1 + (n > 30))
        )
        assert not workers_alive()
    assert len(found) == 160 and set(found[100:]) == {2}


def stuck_in_workers(index):
    if index == 60 and os.getpid() != PARENT:
        time.sleep(2)
    return index


def test_no_row_is_lost_to_a_hang_or_a_skip_that_only_workers_have(monkeypatch):
    monkeypatch.setattr(Choice, "patience", 0.5)
    assert "stuck loading sample 60" in assert_as_inline(lambda: Apply(80, stuck_in_workers))
    assert "skipped" in assert_as_inline(lambda: Apply(80, only_in_the_parent), on_error="skip")


def test_one_long_pause_of_the_consumer_does_not_count_against_workers(clock):
    with auto(Apply(80)) as tuned:
        for step, _ in enumerate(tuned):
            clock.now += 60 * (step == 18)
        assert "2 workers" in tuned.explain()


def test_a_dropped_loader_ends_its_workers():
    batches = iter(auto(Apply(80)))
    assert [next(batches) for _ in range(20)] and workers_alive()
    del batches
    assert not workers_alive()


def test_lightnings_rebuild_keeps_it_automatic():
    predicted = trainer().predict(Recorder(), DataModule(Stream(6, noisy)).predict_dataloader())
    assert flat(predicted) == list(range(6))


def test_errors_of_the_dataset_and_the_sampler_are_not_swallowed():
    class Failing:
        def __iter__(self):
            yield from range(60)
            raise KeyError("sampler")

    with auto(Apply(80), sampler=Failing()) as tuned, pytest.raises(KeyError, match="sampler"):
        list(tuned)
    with auto(Apply(80, lambda row: 1 // (row - 60))) as tuned, pytest.raises(ZeroDivisionError):
        list(tuned)


@pytest.mark.parametrize("stop", [3, 5, 6, 20])
def test_a_resume_is_exact_around_the_move(stop):
    with (
        auto(Apply(61, noisy), shuffle=True) as first,
        auto(Apply(61, noisy), shuffle=True) as second,
    ):
        batches = iter(first)
        for _ in range(stop):
            next(batches)
        second.load_state_dict(first.state_dict())
        assert lists(second) == lists(batches)


def test_it_is_the_default_of_the_datamodule_and_needs_a_seed_elsewhere():
    assert "num_workers=auto" in DataModule(Apply(9)).train_dataloader().explain()
    with pytest.raises(ConfigError, match="Give a seed"):
        DataLoader(Apply(9), num_workers="auto")


@pytest.mark.parametrize(
    ("files", "variables", "ranks", "cpus"),
    [
        ({}, {}, 1, 16),
        ({}, {}, 4, 4),
        ({}, {"LOCAL_WORLD_SIZE": "8"}, 32, 2),
        ({}, {"SLURM_CPUS_PER_TASK": "6"}, 4, 6),
        ({"cpu.max": "max 100000"}, {}, 1, 16),
        ({"pod/cpu.max": "250000 100000", "pod/job/cpu.max": "max 100000"}, {}, 1, 3),
        ({"cpu/cpu.cfs_quota_us": "400000", "cpu/cpu.cfs_period_us": "100000"}, {}, 2, 2),
        ({"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, {}, 64, 1),
    ],
)
def test_the_cpus_that_a_rank_may_use(files, variables, ranks, cpus, tmp_path, monkeypatch):
    for name, text in {"own": "0::/pod/job", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "_OWN_CGROUPS", tmp_path / "own")
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(16))
    for name in ("LOCAL_WORLD_SIZE", "SLURM_CPUS_PER_TASK"):
        monkeypatch.setenv(name, variables.get(name, ""))
    assert machine.cpus_per_rank(ranks) == cpus
