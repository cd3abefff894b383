"""num_workers="auto". The engine's clock is replaced, so no result depends on the machine."""

import functools
import os
import sys
import time
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from torch.utils import data

from datamod import DataLoader, DataModule
from datamod.engine import loader
from datamod.engine.autotune import executor, holdings, timing
from datamod.engine.autotune.timing import Choice
from datamod.engine.workers import executors
from datamod.errors import ConfigError, DataWarning
from datamod.sources import ArrayDataset
from datamod.sources.views import Transformed
from datamod.system import cpus as machine
from tests.fitting import Recorder, trainer
from tests.support import Apply, Stream, flat, lists, noisy, workers_alive

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks")
PARENT = os.getpid()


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
    timing._logged.clear()
    return clock


def auto(dataset, worker_safe=True, **settings):
    settings |= {"num_workers": "auto", "persistent_workers": True, "worker_safe": worker_safe}
    return DataLoader(dataset, 2, seed=0, **settings)


class Declared(Apply):
    worker_safe = True


def declared(function):
    function.worker_safe = True
    return function


def logged(caplog):
    return [record.getMessage() for record in caplog.records if record.levelname == "WARNING"]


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


def test_undeclared_code_stays_inline_and_one_line_gives_the_loss_and_the_cure(clock, caplog):
    tuned = auto(Apply(80), worker_safe=None)
    assert "dataset (Apply) is not declared" in tuned.explain()
    for _ in range(2):
        for _ in tuned:
            clock.now += 0.1
    (line,) = logged(caplog)
    for words in ("50% of each step", "dataset (Apply)", "loader.worker_safe=true"):
        assert words in line and words in tuned.explain()
    assert "\n" not in line and not clock.from_workers
    assert tuned.route().undeclared == "dataset (Apply)" and not tuned.stats().is_tuning


def test_the_loaders_of_a_datamodule_share_that_line(caplog):
    module = DataModule(Apply(80), batch_size=2, split={"val": 0.5})
    assert len(flat(module.train_dataloader()) + flat(module.val_dataloader())) == 80
    assert len(logged(caplog)) == 1


def test_undeclared_code_that_keeps_up_is_not_mentioned(clock, caplog):
    tuned = auto(Apply(80), worker_safe=None)
    for _ in tuned:
        clock.now += 10
    assert not logged(caplog) and tuned.route().undeclared is None


@pytest.mark.parametrize("backend", ["auto", "process"])
def test_worker_safe_false_starts_no_workers_and_says_nothing(backend, caplog):
    with auto(Declared(80), worker_safe=False, backend=backend) as tuned:
        assert flat(tuned) == list(range(80)) and not workers_alive() and not caplog.records


@pytest.mark.parametrize("worker_safe", [None, False])
def test_a_number_starts_workers_whatever_is_declared(worker_safe):
    pids = DataLoader(Apply(2, lambda row: os.getpid()), num_workers=1, worker_safe=worker_safe)
    assert PARENT not in flat(pids)


def test_worker_safe_takes_no_text():
    with pytest.raises(ConfigError, match="worker_safe='false' must be True, False or None"):
        auto(Apply(2), worker_safe="false")


@pytest.mark.parametrize("part", ["collate_fn", "batch_transform", "worker_init_fn"])
def test_every_part_must_be_declared_and_is_checked_for_each_pass(part):
    def function(value):
        return value

    with auto(Declared(80), worker_safe=None, **{part: function}) as tuned:
        for is_declared in (False, True, False):
            function.worker_safe = is_declared
            assert len(list(tuned)) == 40 and bool(workers_alive()) == is_declared
            assert tuned.route().undeclared == (None if is_declared else f"{part} (function)")


def test_a_seldom_used_file_that_undeclared_code_keeps_open_is_not_shared(clock):
    Path("bytes").write_bytes(bytes(range(80)))
    with open("bytes", "rb") as file:

        def read(row):
            if row % 16:
                return row
            file.seek(row)
            return file.read(1)[0]

        assert flat(auto(Apply(80, read), worker_safe=None)) == list(range(80))
    assert not clock.from_workers


def test_undeclared_code_sees_hidden_state_change_and_keeps_its_records(monkeypatch):
    stage, read = functools.cache(lambda: int(os.environ["STAGE"])), []
    with auto(Apply(80, lambda row: read.append(row) or stage()), worker_safe=None) as tuned:
        for epoch in range(3):
            monkeypatch.setenv("STAGE", str(epoch))
            stage.cache_clear()
            assert set(flat(tuned)) == {epoch}
    assert read == list(range(80)) * 3


class KnownToBeSlow(Apply):
    least_seconds = 0.01


@pytest.mark.parametrize(("handed", "workers"), [(0.05, 2), (0.001, 1)])
def test_workers_start_at_once_for_slow_data_and_more_follow_if_needed(
    clock, monkeypatch, handed, workers
):
    monkeypatch.setattr(timing, "_FIRST_WORKERS", 1)
    clock.handed, rows = handed, []
    with auto(KnownToBeSlow(60)) as tuned:
        for batch in tuned:
            rows += batch.tolist()
            assert clock.from_workers == len(rows) // 2
            clock.now += 0.1
        assert rows == list(range(60)) and tuned.stats().workers == workers


def test_they_do_not_for_a_short_job_or_undeclared_code(clock):
    for tuned in (auto(KnownToBeSlow(20)), auto(KnownToBeSlow(60), worker_safe=None)):
        next(iter(tuned))
    assert not clock.from_workers


def only_in_the_parent(index):
    assert index < 40 or os.getpid() == PARENT
    return index


def test_an_error_that_only_workers_have_brings_the_work_back():
    path = assert_as_inline(lambda: Apply(80, only_in_the_parent))
    assert "backend: inline" in path and "they raised AssertionError" in path


class Lookup(Apply):
    def __getitem__(self, index):
        return self._values[index]


@pytest.mark.slow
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


@pytest.mark.parametrize("limit", ["_MAX_BYTES", "_MAX_ENTRIES"])
def test_workers_start_anew_where_the_data_is_too_large_to_compare(limit, monkeypatch):
    monkeypatch.setattr(holdings, limit, 20)
    dataset = Lookup(80)
    dataset._values = np.zeros(80) if limit == "_MAX_BYTES" else [0] * 80
    with auto(dataset) as tuned:
        assert not any(flat(tuned)) and workers_alive()
        dataset._values[79] = 5
        assert flat(tuned)[79] == 5 and workers_alive()


def test_workers_follow_changes_to_a_dataset_that_needs_no_declaration():
    values = np.ones(80)
    dataset = Transformed(ArrayDataset(values), declared(lambda sample: sample[0]))
    with auto(dataset, worker_safe=None) as tuned:
        assert set(flat(tuned)) == {1} and workers_alive()
        values[:] = 2
        assert set(flat(tuned)) == {2} and workers_alive()
        dataset.transform = declared(lambda sample: -sample[0])
        assert set(flat(tuned)) == {-2} and workers_alive()
        dataset.transform = lambda sample: 7
        assert set(flat(tuned)) == {7} and not workers_alive()


class Staged(Declared):
    """It keeps the epoch where no comparison of the dataset finds it."""

    def set_epoch(self, epoch):
        os.environ["STAGE"] = str(epoch)

    def __getitem__(self, index):
        return int(os.environ["STAGE"])


def test_set_epoch_reaches_workers_that_are_kept(monkeypatch):
    monkeypatch.setenv("STAGE", "9")
    with auto(data.Subset(Staged(80), range(80)), worker_safe=None) as tuned:
        assert set(flat(tuned)) == {0}
        workers = workers_alive()
        assert set(flat(tuned)) == {1} and workers_alive() == workers and len(workers) == 2


class Scaled(Apply):
    factor = 1

    def __getitem__(self, index):
        return self.factor


def test_undeclared_code_that_the_consumer_changes_shows_each_change_at_once():
    dataset = Scaled(80)
    dataset.ballast = np.zeros(40 << 20, np.uint8)
    for step, batch in enumerate(auto(dataset, worker_safe=None), 1):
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


@pytest.mark.slow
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


@pytest.mark.slow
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
        ({}, {"SLURM_CPUS_PER_TASK": "16", "SLURM_NTASKS": "1"}, 4, 4),
        ({}, {"SLURM_CPUS_PER_TASK": "16", "LOCAL_WORLD_SIZE": "8"}, 8, 2),
        ({}, {"SLURM_CPUS_PER_TASK": "4", "SLURM_NTASKS": "32", "SLURM_NNODES": "8"}, 4, 4),
        ({}, {"SLURM_CPUS_ON_NODE": "32"}, 4, 8),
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
    for name in {"LOCAL_WORLD_SIZE", *variables, *(n for n in os.environ if "SLURM" in n)}:
        monkeypatch.setenv(name, variables.get(name, ""))
    assert machine.cpus_per_rank(ranks) == cpus


@pytest.mark.parametrize("nodes", ["SLURM_NNODES", "GROUP_WORLD_SIZE"])
def test_only_the_ranks_on_this_node_share_its_cpus(nodes, monkeypatch):
    monkeypatch.setenv(nodes, "8")
    assert machine.ranks_on_node(32) == 4
