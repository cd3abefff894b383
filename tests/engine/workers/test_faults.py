import contextlib
import dataclasses
import gc
import logging
import os
import signal
import subprocess
import sys
import threading
import time
import traceback
import tracemalloc
from pathlib import Path

import psutil
import pytest
import torch
from torch.utils import data

from datamod import DataLoader
from datamod.engine.workers import executors
from datamod.errors import DataWarning, SkipLimitError, WorkerError
from tests.support import (
    Apply,
    Stream,
    environment,
    flat,
    kill_once,
    lists,
    noisy,
    text_of,
    wait_until,
    workers_alive,
)

EVERY_BACKEND = [{}, {"num_workers": 2}, {"num_workers": 2, "backend": "thread"}]


def failing(at, action, rows=1000, otherwise=int):
    def sample(index):
        if index == at:
            action()
        return otherwise(index)

    return Apply(rows, sample)


def corrupt():
    raise ValueError("corrupt record")


class OddError(Exception):
    def __init__(self, path, code):
        super().__init__(f"cannot decode {path} ({code})")
        self.code, self.lock = code, threading.Lock()


def test_a_killed_worker_is_replaced_and_its_batches_are_redone_with_one_warning(tmp_path):
    dataset = failing(37, lambda: kill_once(tmp_path / "killed"), 64, noisy)
    with pytest.warns(DataWarning, match="is killed by signal: Killed.*sample 37") as caught:
        batches = lists(DataLoader(dataset, 4, num_workers=2, seed=0))
    assert len([each for each in caught if each.category is DataWarning]) == 1
    assert batches == lists(DataLoader(dataset, 4, seed=0))


def test_a_persistent_worker_killed_between_epochs_is_replaced():
    loader = DataLoader(
        Apply(4, lambda n: (n, os.getpid())), num_workers=2, persistent_workers=True
    )
    os.kill(min(int(pid) for _, pid in loader), signal.SIGKILL)
    with pytest.warns(DataWarning, match="killed"):
        assert [int(index) for index, _ in loader] == [0, 1, 2, 3]


def test_a_sample_that_keeps_killing_workers_ends_the_run_with_its_index():
    before = workers_alive()
    with (
        pytest.warns(DataWarning),
        pytest.raises(WorkerError, match="code 3 while loading sample 737 "),
    ):
        list(DataLoader(failing(737, lambda: os._exit(3)), 8, num_workers=2))
    assert workers_alive() <= before


def test_a_streams_dead_worker_is_a_clear_error():
    with pytest.raises(WorkerError, match="stream"):
        list(DataLoader(Stream(9, lambda n: os._exit(1)), num_workers=1))


@pytest.mark.parametrize("arguments", EVERY_BACKEND)
def test_an_exception_keeps_its_type_and_traceback_and_names_the_sample(arguments, tmp_path):
    def once():
        with open(tmp_path / "calls", "a") as calls:
            calls.write("x")
        corrupt()

    with pytest.raises(ValueError, match="corrupt record") as caught:
        list(DataLoader(failing(737, once), 8, **arguments))
    assert "sample 737 of Apply" in text_of(caught.value)
    assert "in corrupt" in "".join(traceback.format_exception(caught.value))
    assert (tmp_path / "calls").read_text() == "x"


def test_under_a_subset_the_error_gives_the_sources_row():
    with pytest.raises(ValueError, match=r"sample 737 of Apply \(at 1 in its subset\)"):
        list(DataLoader(data.Subset(failing(737, corrupt), [5, 737]), 2))


def test_exceptions_that_do_not_pickle_keep_what_they_can():
    def odd():
        raise OddError("clip.wav", 7)

    def local():
        class Local(KeyError):
            pass

        raise Local("gone")

    with pytest.raises(OddError, match=r"cannot decode clip.wav \(7\)") as caught:
        list(DataLoader(failing(0, odd), num_workers=1))
    assert caught.value.code == 7
    with pytest.raises(KeyError, match=r"(?s)gone.*Local"):
        list(DataLoader(failing(0, local), num_workers=1))


@pytest.mark.parametrize("backend", ["process", "thread"])
def test_an_error_in_worker_init_fn_reaches_the_consumer(backend):
    with pytest.raises(ValueError, match="corrupt"):
        list(
            DataLoader(Apply(3), num_workers=1, worker_init_fn=lambda _: corrupt(), backend=backend)
        )


@pytest.mark.parametrize("arguments", EVERY_BACKEND)
def test_a_collate_failure_names_the_field_and_the_rows(arguments):
    dataset = Apply(64, lambda n: {"wave": torch.zeros(9 if n == 37 else 8)})
    with pytest.raises(RuntimeError, match=r"(?s)field 'wave'.*samples 32, 37 of"):
        list(DataLoader(dataset, 8, **arguments))


@pytest.mark.parametrize("arguments", EVERY_BACKEND)
def test_stop_iteration_from_a_dataset_ends_the_epoch_but_not_silently(arguments):
    with pytest.warns(DataWarning, match="sample 2"):
        assert flat(DataLoader(failing(2, lambda: next(iter(()))), **arguments)) == [0, 1]


@pytest.mark.parametrize("arguments", EVERY_BACKEND)
def test_skipping_delivers_the_rest_and_counts(arguments, caplog):
    dataset = failing(737, corrupt, otherwise=lambda n: None if 8 <= n < 16 else n)
    loader = DataLoader(dataset, 8, on_error="skip", **arguments)
    batches = list(loader)
    assert flat(batches) == [n for n in range(1000) if n != 737 and not 8 <= n < 16]
    assert (len(batches), loader.skipped, loader.replaced) == (124, 9, 0)
    assert "sample 737 of Apply: ValueError: corrupt record" in caplog.text


def test_skipping_finds_the_bad_sample_behind_getitems_and_none_in_streams():
    class Bulk(Apply):
        def __getitems__(self, keys):
            return [self[key] for key in keys]

    assert flat(DataLoader(Bulk(4, lambda n: 2 // (n - 2)), 4, on_error="skip")) == [-1, -2, 2]
    assert lists(DataLoader(Stream(5, lambda n: n or None), 2, on_error="skip")) == [[1, 2], [3, 4]]


@pytest.mark.parametrize(
    ("rows", "bad", "stops"),
    [(200, 100, False), (200, 101, True), (4000, 200, False), (4000, 201, True)],
)
def test_skipping_stops_past_both_100_and_5_percent(rows, bad, stops):
    loader = DataLoader(Apply(rows, lambda n: None if n < bad else n), 10, on_error="skip")
    if stops:
        with pytest.raises(SkipLimitError, match=f"{bad} of {rows}"):
            list(loader)
    else:
        assert len(flat(loader)) == len(flat(loader)) == rows - bad


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["process", "thread"])
def test_a_timeout_names_the_sample_and_where_it_is_stuck(backend):
    release = threading.Event()

    def hang():
        release.wait(60)

    loader = DataLoader(failing(3, hang), 8, num_workers=2, timeout=2, backend=backend)
    with pytest.raises(RuntimeError, match=r"(?s)timed out.*sample 3 of.*in hang"):
        list(loader)
    release.set()


def test_a_stall_is_logged_with_the_index_and_the_stack(monkeypatch, tmp_path):
    def hang():
        wait_until((tmp_path / "logged").exists)

    class Note(logging.Handler):
        def emit(self, record):
            if "in hang" in record.getMessage():
                (tmp_path / "logged").write_text(record.getMessage())

    monkeypatch.setattr(executors, "STALL_SECONDS", 0.2)
    monkeypatch.setattr(executors.log, "handlers", [Note()])
    assert flat(DataLoader(failing(3, hang, 8), 2, num_workers=2)) == list(range(8))
    assert "Worker 1 is loading sample 3 " in (tmp_path / "logged").read_text()


def usage():
    me = psutil.Process()
    return workers_alive(), threading.active_count(), me.num_fds()


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["process", "thread"])
@pytest.mark.parametrize("persistent", [False, True])
def test_break_close_errors_and_dropping_leave_nothing_even_without_the_collector(
    backend, persistent
):
    def make(dataset=None):
        dataset = dataset or Apply(99, lambda n: torch.ones(9000))
        return DataLoader(dataset, num_workers=2, persistent_workers=persistent, backend=backend)

    gc.collect()
    gc.disable()
    try:
        before, loader = usage(), make()
        for _ in range(3):
            next(iter(loader))
        del loader
        assert usage() == before
        with make() as loader:
            batches = iter(loader)
            next(batches)
        assert usage() == before
        with pytest.raises(WorkerError):
            next(batches)
        assert len(list(loader)) == 99  # closing leaves it usable
        del loader
        with contextlib.suppress(ValueError):  # pytest.raises would keep the traceback alive
            list(make(failing(1, corrupt)))
        assert usage() == before
    finally:
        gc.enable()


def test_persistent_workers_serve_every_epoch_also_after_a_break():
    loader = DataLoader(
        Apply(9, lambda n: (n, os.getpid())), num_workers=2, persistent_workers=True
    )
    first = {int(pid) for _, pid in loader}
    next(iter(loader))
    indices, pids = zip(*loader)
    assert flat(indices) == list(range(9)) and set(flat(pids)) == first


@pytest.mark.slow
@pytest.mark.parametrize("how", ["SIGINT", "SIGTERM", "SIGKILL"])
def test_a_signalled_parent_leaves_no_worker_even_a_stuck_one(how):
    command = [sys.executable, "-m", "tests.programs.stuck"]
    parent = subprocess.Popen(
        command, env=environment(), stderr=subprocess.PIPE, text=True, process_group=0
    )
    wait_until(Path("running").exists, 120)
    workers = psutil.Process(parent.pid).children()
    assert len(workers) == 2
    (os.killpg if how == "SIGINT" else os.kill)(parent.pid, getattr(signal, how))
    output = parent.communicate(timeout=60)[
        1
    ]  # returns only when the workers have let go of it too
    wait_until(
        lambda: not any(w.is_running() and w.status() != psutil.STATUS_ZOMBIE for w in workers)
    )
    assert output.count("Traceback") == (how == "SIGINT")


def test_ctrl_c_in_a_notebook_leaves_the_loader_usable(tmp_path):
    def interrupt():
        if not (tmp_path / "done").exists():
            (tmp_path / "done").touch()
            time.sleep(0.2)
            os.kill(os.getppid(), signal.SIGINT)
            os.kill(os.getpid(), signal.SIGINT)
            time.sleep(0.2)

    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    loader = DataLoader(failing(5, interrupt, 12), num_workers=2, persistent_workers=True)
    with pytest.raises(KeyboardInterrupt):
        list(loader)
    signal.signal(signal.SIGINT, previous)
    assert flat(loader) == list(range(12))


@pytest.mark.slow
def test_memory_stays_flat_over_1000_epochs():
    dataset = Apply(8, lambda n: (torch.ones(5000), os.getpid()))
    loader = DataLoader(dataset, 2, True, num_workers=1, persistent_workers=True, seed=0)

    def after(epochs):
        for _ in range(epochs):
            for _, pids in loader:
                worker = psutil.Process(int(pids[0]))
        gc.collect()
        return (
            tracemalloc.get_traced_memory()[0],
            worker.memory_info().rss,
            psutil.Process().num_fds(),
        )

    after(1)
    tracemalloc.start()
    try:
        early, late = after(100), after(900)
    finally:
        tracemalloc.stop()
    assert (
        late[0] - early[0] < 100_000 and late[1] - early[1] < 4 * 2**20 and late[2] <= early[2] + 2
    )


@dataclasses.dataclass(frozen=True)
class FrozenError(Exception):
    code: int


@pytest.mark.parametrize("workers", [0, 1])
def test_a_frozen_exception_keeps_its_type(workers):
    def fail():
        raise FrozenError(3)

    with pytest.raises(FrozenError) as caught:
        list(DataLoader(failing(0, fail), num_workers=workers))
    assert caught.value.code == 3 and "sample 0" in text_of(caught.value)
