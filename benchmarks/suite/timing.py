"""Timing one contender while all others are quiet."""

import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from itertools import islice
from typing import Any

import psutil

from suite.workloads import Workload

_GLANCE, _PATIENCE = 0.04, 5


class Feed:
    """A contender that is ready to run. The consumer does nothing with its batches."""

    def __init__(self, load: Workload, loader: Any, close: Callable[[], Any] | None = None) -> None:
        self.load, self.loader, self._close = load, loader, close

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        return self.loader if steps is None else islice(self.loader, steps)

    def time(self, steps: int | None = None) -> tuple[int, float]:
        """The samples and the seconds of one epoch, or of its first batches."""
        began, count = time.perf_counter(), 0
        for _ in self.epoch(steps):
            count += 1
        return min(count * self.load.batch_size, len(self.load)), time.perf_counter() - began

    def rate(self, steps: int | None = None, seconds: float = 0) -> float:
        """Samples a second, over as many epochs as it takes to fill `seconds`."""
        samples, spent = self.time(steps)
        while spent < seconds:
            more, took = self.time(steps)
            samples, spent = samples + more, spent + took
        return samples / spent

    def close(self) -> None:
        if self._close:
            self._close()
        self.loader = self._close = None  # torch's workers end when their loader does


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
