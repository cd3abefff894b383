"""The executor for `num_workers="auto"`: it times batches without workers, then tries workers."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Protocol

from datamod.batch_memory import Recycler
from datamod.engine.autotune.holdings import Holdings
from datamod.engine.autotune.timing import Choice
from datamod.engine.autotune.worker_safety import Undeclared
from datamod.engine.messages import Delivery, EpochSetup, Executor, FetchSpec
from datamod.engine.workers.executors import Inline, Pool, Stalled
from datamod.epoch.position import Task
from datamod.errors import DataWarning, WorkerError

_WATCH_SECONDS = 0.5  # between checks for a changed dataset, or 100 times what a check takes


class _Doubt(Exception):
    """The workers' batches may differ from the main process's batches. The message says why."""


class PoolKeeper(Protocol):
    """Keeps a pool of workers from one pass to the next. `WorkerSet` implements it."""

    def fresh_pool(self, holdings: Holdings, hire: Callable[[], Pool]) -> Pool: ...

    def dismiss(self) -> None: ...


class _Tasks:
    """An iterator of tasks that can requeue the tasks that were drawn but not delivered."""

    def __init__(self, tasks: Iterator[Task]) -> None:
        self._tasks = tasks
        self._again: deque[Task] = deque()
        self.drawn: deque[Task] = deque()
        self.has_failed = False

    def __iter__(self) -> "_Tasks":
        return self

    def __next__(self) -> Task:
        try:
            self.drawn.append(self._again.popleft() if self._again else next(self._tasks))
        except Exception as error:
            if not isinstance(error, StopIteration):
                self.has_failed = True
            raise
        return self.drawn[-1]

    def take_back(self) -> None:
        self._again.extendleft(reversed(self.drawn))
        self.drawn.clear()


class Tuned(Executor):
    """An executor that switches between this process and workers in mid-pass.

    It needs a seeded loader, whose batches are the same in either place. Because the user did not
    ask for workers, only code that is declared safe runs in workers, and an exception in a worker
    sends the work back to this process.
    """

    def __init__(
        self,
        spec: FetchSpec,
        choice: Choice,
        most: int,
        keeper: PoolKeeper,
        hire: Callable[[int], Pool],
        find_undeclared: Callable[[], Undeclared | None],
        recycler: Recycler,
    ) -> None:
        self._spec, self._choice, self._most = spec, choice, most
        self._keeper, self._hire, self._find_undeclared = keeper, hire, find_undeclared
        self._inline, self._recycler = Inline(spec, 0, recycler), recycler
        self._pool: Pool | None = None

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        began, self._setup, self._tasks = time.perf_counter(), setup, _Tasks(tasks)
        self._returned: float | None = None
        self._inline.start(setup, iter(()))
        spec, choice = self._spec, self._choice
        at_once = choice.workers_to_start_with(spec.dataset, spec.world_size, self._most)
        if choice.workers or (at_once and self._find_undeclared() is None):
            self._use_workers(choice.workers or at_once)
        self._owed = time.perf_counter() - began  # start-up time counts towards the first batch

    def next(self) -> Delivery | None:
        began, choice = time.perf_counter(), self._choice
        is_timing_inline = choice.why is None and self._pool is None
        if is_timing_inline and (count := choice.workers_to_try(self._most)):
            self._use_workers(count)
        delivery = self._from_workers(self._pool) if self._pool else self._read_inline()
        if delivery is not None and choice.why is None:
            rest = None if self._returned is None else began - self._returned
            self._returned = time.perf_counter()
            wait, hired, self._owed = self._returned - began + self._owed, choice.workers, 0
            if self._pool:
                choice.judge(wait, rest, self._most)
            else:
                choice.inline.add(wait, rest)
            if choice.is_inline or choice.workers > hired:
                self._dismiss()
            if choice.workers > hired:
                self._use_workers(choice.workers)
        return delivery

    def _read_inline(self) -> Delivery | None:
        if (task := next(self._tasks, None)) is None:
            return None
        self._tasks.drawn.clear()
        return self._inline.run(task)

    def _use_workers(self, count: int) -> None:
        with self._or_inline():
            if (undeclared := self._find_undeclared()) is not None:
                self._choice.hold_back(undeclared)
                self._dismiss()
                return
            self._choice.workers, self._holdings = count, self._take_holdings()
            self._pool = self._keeper.fresh_pool(self._holdings, lambda: self._hire(count))
            self._pool.patience = self._choice.patience
            self._pool.start(self._setup, self._tasks)
            self._recycler.release()

    def _from_workers(self, pool: Pool) -> Delivery | None:
        with self._or_inline(WorkerError):
            if time.perf_counter() > self._next_check and not self._take_holdings().matches(
                self._holdings
            ):
                warnings.warn(
                    "The dataset changed in mid-epoch, and the last batches came from workers "
                    "with the old one.\nSet num_workers=0 if each change must show at once.",
                    DataWarning,
                    stacklevel=2,
                )
                raise _Doubt("it changed in mid-epoch")
            if (delivery := pool.next()) is not None:
                _, _, report = delivery
                if report and report.skipped:
                    _, _, here = self._inline.run(self._tasks.drawn[0])
                    if here is None or len(here.skipped) != len(report.skipped):
                        raise _Doubt("a worker skipped a sample that can be read here")
                self._tasks.drawn.popleft()
            return delivery
        return self._read_inline()

    @contextmanager
    def _or_inline(self, *passes: type) -> Iterator[None]:
        """Stop using workers if the block raises. `passes` and sampler errors are raised again.

        So is a DataWarning that a warnings filter has turned into an error.
        """
        try:
            yield
        except Exception as error:
            # Going on after the sampler's error would end the epoch in silence.
            if self._tasks.has_failed or isinstance(error, (DataWarning, *passes)):
                raise
            doubt = str(error).partition("\n")[0]
            if not isinstance(error, _Doubt | Stalled):
                doubt = f"they raised {type(error).__name__}: {doubt}"
            self._choice.has_doubts = True
            self._choice.decide(0, f"the dataset may not suit workers: {doubt}")
            self._dismiss()

    def _dismiss(self) -> None:
        self._keeper.dismiss()
        self._tasks.take_back()
        self._pool = None

    def _take_holdings(self) -> Holdings:
        began, spec = time.perf_counter(), self._spec
        holdings = Holdings(spec.dataset, spec.collate, spec.transform)
        ended = time.perf_counter()
        self._next_check = ended + max(_WATCH_SECONDS, 100 * (ended - began))
        return holdings
