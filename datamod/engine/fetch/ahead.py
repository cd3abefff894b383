"""Prefetching remote data: telling a dataset which rows the coming batches will read."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Protocol

import numpy as np
from torch.utils import data

from datamod.epoch.plan import Plan
from datamod.epoch.position import Bookmark, Task
from datamod.indices import Indices, RowSet, as_indices
from datamod.sources.views import FarRows, Transformed

_STEPS_AT_ONCE = 8  # the look-ahead grows by this many steps a batch, for a quick start
_MOST_ROWS = 1 << 18  # the longest look-ahead, in rows
Narrow = Callable[[Indices], Indices]  # maps the loader's rows to the rows of one source


class Prefetcher(Protocol):
    """Fetches the remote rows of one source before they are read."""

    def want(self, step: int, rows: Indices, is_due: bool) -> bool:
        """Announce the rows of a step. False if they do not fit yet, unless the step `is_due`."""

    def release(self, step: int) -> None:
        """Free the rows of the steps up to `step`, which have been delivered."""

    def fetch(self) -> None:
        """Start fetching the announced rows."""

    def close(self) -> None: ...


def far_sources(dataset: object, narrow: Narrow = np.asarray) -> Iterator[tuple[FarRows, Narrow]]:
    """Yield each remote source in `dataset`, with the map from the dataset's rows to its own."""
    if isinstance(dataset, FarRows):
        yield dataset, narrow
    elif isinstance(dataset, Transformed):
        yield from far_sources(dataset.dataset, narrow)
    elif isinstance(dataset, data.Subset):
        yield from far_sources(dataset.dataset, partial(_chosen, dataset.indices, narrow))
    elif isinstance(dataset, data.ConcatDataset):
        for part, end in zip(dataset.datasets, dataset.cumulative_sizes):
            yield from far_sources(part, partial(_within, end - len(part), end, narrow))  # type: ignore[arg-type]


def _chosen(indices: Sequence[int] | RowSet, narrow: Narrow, rows: Indices) -> Indices:
    rows = narrow(rows)
    if isinstance(indices, RowSet):
        return indices[rows]  # type: ignore[no-any-return]
    return np.array([indices[row] for row in rows.tolist()], np.int64)


def _within(start: int, stop: int, narrow: Narrow, rows: Indices) -> Indices:
    rows = narrow(rows)
    return rows[(rows >= start) & (rows < stop)] - start


class TasksAhead:
    """An iterator of tasks that draws them early, and announces their rows to prefetchers.

    The last bookmark in `delivered` is the pass's current position.
    """

    def __init__(
        self,
        tasks: Iterator[Task],
        prefetchers: list[tuple[Prefetcher, Narrow]],
        delivered: Sequence[Bookmark],
    ) -> None:
        self._tasks, self._prefetchers, self._delivered = tasks, prefetchers, delivered
        self._told: deque[Task] = deque()
        self._waiting = next(tasks, None)  # the first task that is not fully announced

    @classmethod
    def of(
        cls, dataset: object, plan: Plan, tasks: Iterator[Task], delivered: Sequence[Bookmark]
    ) -> "TasksAhead | None":
        """Wrap `tasks`, or return None if no source prefetches or the plan cannot seek."""
        if not plan.seeks:
            return None
        # The share of the cache to fill. Ranks that read separate lanes (see `block_order.py`) each
        # need their own blocks, and evaluation may come in the middle of a training epoch.
        lanes = 1 if plan.regroups else getattr(plan.ours, "lanes", 1)
        share = (1 if plan.training else 0.15) / math.gcd(lanes, plan.world_size)
        made = [(source.prefetcher(share), narrow) for source, narrow in far_sources(dataset)]
        prefetchers = [each for each in made if each[0] is not None]
        return cls(tasks, prefetchers, delivered) if prefetchers else None

    def __iter__(self) -> "TasksAhead":
        return self

    def __next__(self) -> Task:
        delivered = self._delivered[-1].step
        for _ in range(_STEPS_AT_ONCE):
            if not self._tell(delivered):
                break
        for prefetcher, _ in self._prefetchers:
            prefetcher.fetch()
        if not self._told:
            raise StopIteration
        return self._told.popleft()

    def close(self) -> None:
        for prefetcher, _ in self._prefetchers:
            prefetcher.close()

    def _tell(self, delivered: int) -> bool:
        """Announce one more task, and return whether that was possible."""
        for prefetcher, _ in self._prefetchers:
            prefetcher.release(delivered)
        if self._waiting is None:
            return False
        indices, mark = self._waiting
        rows, is_due = as_indices(np.atleast_1d(indices)), not self._told
        if rows is not None:
            if len(self._told) * len(rows) > _MOST_ROWS:
                return False
            try:
                taken = [p.want(mark.step, narrow(rows), is_due) for p, narrow in self._prefetchers]
            except IndexError:  # reading the batch will report which row is out of range
                taken = []
            if not all(taken):
                return False
        self._told.append(self._waiting)
        self._waiting = next(self._tasks, None)
        return True
