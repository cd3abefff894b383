"""`num_workers="auto"`: time some batches inline, then try workers, and keep what is faster."""

import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from datamod.engine import audit
from datamod.engine.audit import Unshareable
from datamod.engine.autotune.timing import Choice
from datamod.engine.messages import Delivery, EpochSetup, Executor, FetchSpec
from datamod.engine.workers.executors import Inline, Pool, Stalled
from datamod.epoch.position import Task
from datamod.errors import DataWarning, WorkerError

_WATCH_SECONDS = 0.5  # between looks at the dataset, or 100 times what a look takes


class _Tasks:
    """The plan's tasks. Those that were drawn and not delivered can be drawn again."""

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
            self.has_failed |= not isinstance(error, StopIteration)
            raise
        return self.drawn[-1]

    def take_back(self) -> None:
        self._again.extendleft(reversed(self.drawn))
        self.drawn.clear()


class Tuned(Executor):
    """An executor that moves between this process and workers in mid-pass.

    It is for seeded loaders only, whose batches are the same in either place. As nobody asked for
    workers, any doubt about that, and any error in one, brings the work back here.
    """

    def __init__(
        self,
        spec: FetchSpec,
        choice: Choice,
        most: int,
        worker_set: Any,
        hire: Callable[[int], Pool],
    ) -> None:
        self._spec, self._choice, self._most = spec, choice, most
        self._worker_set, self._hire, self._inline = worker_set, hire, Inline(spec, 0)
        self._pool: Pool | None = None

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        began, self._setup, self._tasks = time.perf_counter(), setup, _Tasks(tasks)
        self._returned: float | None = None
        self._audited: tuple[audit.Checksum, Task, audit.Checksum] | None = None
        self._inline.start(setup, iter(()))
        if self._choice.workers:
            with self._or_inline():
                self._use_workers(self._checksum())
        self._owed = time.perf_counter() - began  # short passes must pay for their start

    def next(self) -> Delivery | None:
        began, choice = time.perf_counter(), self._choice
        if choice.why is None and self._pool is None:
            if self._audited is not None:
                self._try_workers(*self._audited)
            elif choice.workers_to_try(self._most):
                return self._audit()
        delivery = self._from_workers(self._pool) if self._pool else self._read_inline()
        if delivery is not None and choice.why is None:
            rest = None if self._returned is None else began - self._returned
            self._returned = time.perf_counter()
            record = choice.judge if self._pool else choice.inline.add
            record(self._returned - began + self._owed, rest)
            self._owed = 0
            if choice.is_inline:
                self._dismiss()
        return delivery

    def _read_inline(self) -> Delivery | None:
        if (task := next(self._tasks, None)) is None:
            return None
        self._tasks.drawn.clear()
        return self._inline.run(task)

    def _audit(self) -> Delivery | None:
        """Read a batch here, and note what a worker must make of it."""
        with self._or_inline():
            state, positions = self._checksum(), audit.file_positions()
        if (task := next(self._tasks, None)) is None:
            return None
        self._tasks.drawn.clear()
        delivery = self._inline.run(task)
        if self._choice.why is None:
            with self._or_inline():
                if moved := audit.file_positions() - positions:
                    raise Unshareable(f"it keeps {min(moved)[0]} open, which workers would share")
                self._audited = state, task, audit.checksum(delivery.batch, whole=True)
        return delivery

    def _try_workers(self, state: audit.Checksum, task: Task, batch: audit.Checksum) -> None:
        """The consumer has taken a step since the audit, so its changes to the dataset show too."""
        with self._or_inline():
            if self._checksum() != state:
                raise Unshareable("it changes from batch to batch")
            self._choice.workers = self._choice.workers_to_try(self._most)
            again: Any = self._use_workers(state, task).next()
            if audit.checksum(again.batch, whole=True) != batch:
                raise Unshareable("a batch came out differently when it was read again")

    def _use_workers(self, state: audit.Checksum, *first: Task) -> Pool:
        pool: Pool = self._worker_set.fresh_pool(state, lambda: self._hire(self._choice.workers))
        self._pool, self._state, pool.patience = pool, state, self._choice.patience
        pool.start(self._setup, chain(first, self._tasks))
        return pool

    def _from_workers(self, pool: Pool) -> Delivery | None:
        with self._or_inline(WorkerError):
            if time.perf_counter() > self._next_look and self._checksum() != self._state:
                warnings.warn(
                    "The dataset changed in mid-epoch, and the last batches came from workers "
                    "with the old one.\nSet num_workers=0 if each change must show at once.",
                    DataWarning,
                    stacklevel=2,
                )
                raise Unshareable("it changed in mid-epoch")
            if (delivery := pool.next()) is not None:
                if (report := delivery.report) and report.skipped:
                    here = self._inline.run(self._tasks.drawn[0]).report
                    if here is None or len(here.skipped) != len(report.skipped):
                        raise Unshareable("a worker skipped a sample that can be read here")
                self._tasks.drawn.popleft()
            return delivery
        return self._read_inline()

    @contextmanager
    def _or_inline(self, *passes: type) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            # Going on after the sampler's error would end the epoch in silence.
            if self._tasks.has_failed or isinstance(error, (DataWarning, *passes)):
                raise
            doubt = str(error).partition("\n")[0]
            if not isinstance(error, Unshareable | Stalled):
                doubt = f"they raised {type(error).__name__}: {doubt}"
            self._choice.doubts = True
            self._choice.settle(0, f"the dataset may not suit workers: {doubt}")
            self._dismiss()

    def _dismiss(self) -> None:
        self._worker_set.dismiss()
        self._tasks.take_back()
        self._pool = None

    def _checksum(self) -> audit.Checksum:
        began, spec = time.perf_counter(), self._spec
        audit.require_no_handles(spec.dataset)
        state, ended = (
            audit.checksum((spec.dataset, spec.collate, spec.transform)),
            time.perf_counter(),
        )
        self._next_look = ended + max(_WATCH_SECONDS, 100 * (ended - began))
        return state
