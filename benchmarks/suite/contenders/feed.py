"""What all contenders share."""

import time
from collections.abc import Callable, Iterable
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from suite.workloads.workload import Workload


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


Setups = dict[str, Callable[[], Feed]]  # how to start a loader in each named setting


class Contender(NamedTuple):
    family: str
    setting: str
    start: Callable[[], Feed]
    dataset: Any = None  # where torch's settings differ in it


def shuffled_batches(rows: int, batch_size: int) -> list[np.ndarray]:
    order = np.random.default_rng().permutation(rows)
    return [order[start : start + batch_size] for start in range(0, rows, batch_size)]


def as_tensors(batch: Any) -> Any:
    if isinstance(batch, tuple | list):
        return [torch.as_tensor(field) for field in batch]
    return torch.as_tensor(batch)
