import multiprocessing
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from datamod import DataLoader
from tests.support import Apply

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="POSIX signals")
SENT = ("SIGUSR1", "SIGUSR2", "SIGHUP")


@pytest.fixture
def handle():
    before = {}
    yield lambda number, handler: before.setdefault(number, signal.signal(number, handler))
    for number, handler in before.items():
        signal.signal(number, handler)


def signalled(index):
    for name in SENT:
        signal.raise_signal(getattr(signal, name))
    return os.getpid()


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=pytest.mark.slow)])
def test_workers_outlive_the_jobs_signals_and_run_no_handler_of_the_parent(method, handle):
    for number in (signal.SIGUSR1, signal.SIGHUP):
        handle(number, lambda *_: Path("handled").touch())
    loader = DataLoader(Apply(3, signalled), num_workers=1, multiprocessing_context=method)
    assert len({int(pid) for pid in loader} - {os.getpid()}) == 1
    assert not Path("handled").exists()
    signal.raise_signal(signal.SIGUSR1)
    assert Path("handled").exists()


def test_nor_while_they_start(handle):
    handle(signal.SIGUSR1, lambda *_: Path("handled").touch())
    dataset = Apply(2)
    multiprocessing.util.register_after_fork(dataset, lambda _: signal.raise_signal(signal.SIGUSR1))
    loader = DataLoader(dataset, num_workers=1, multiprocessing_context="fork")
    assert [int(row) for row in loader] == [0, 1] and not Path("handled").exists()


def test_a_datasets_own_alarm_and_programs_get_their_signals(handle):
    rung = []
    handle(signal.SIGALRM, lambda *_: rung.append(1))

    def sample(index):
        signal.raise_signal(signal.SIGALRM)
        return len(rung), subprocess.run(["sh", "-c", "kill -USR1 $$"]).returncode

    loader = DataLoader(Apply(1, sample), None, num_workers=1, multiprocessing_context="fork")
    assert [tuple(each) for each in loader] == [(1, -signal.SIGUSR1)]
