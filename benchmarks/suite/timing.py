"""Waiting until all contenders are quiet, so that one can be timed."""

import time
from contextlib import suppress

import psutil

_GLANCE, _PATIENCE = 0.04, 5


def settle() -> None:
    """Waits until this process and its children have stopped prefetching."""
    deadline = time.perf_counter() + _PATIENCE
    while busy_cores(_GLANCE) > 0.2 and time.perf_counter() < deadline:
        pass


def busy_cores(seconds: float, own: bool = True) -> float:
    """How many cores the children, and this process's threads, use while the caller sleeps."""
    children = psutil.Process().children(recursive=True)
    before, mine = _cpu_seconds(children), time.process_time()
    time.sleep(seconds)
    mine = time.process_time() - mine if own else 0
    return max(0, mine + _cpu_seconds(children) - before) / seconds


def _cpu_seconds(processes: list[psutil.Process]) -> float:
    total = 0.0
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            total += sum(process.cpu_times()[:2])
    return total
