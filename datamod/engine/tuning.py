"""`num_workers="auto"`: time some batches inline, then try workers, and keep what is faster."""

import logging
import math
import statistics
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import Any

from datamod.engine import audit
from datamod.engine.executors import Inline, Pool
from datamod.engine.job import Fetched, Job, Setup
from datamod.errors import WorkerError
from datamod.marks import Mark, Task

log = logging.getLogger("datamod")

TIMED_SECONDS = 0.25  # of reading, so a job that reads less than this never starts a worker
_TIMED_BATCHES = 4
_TRIAL_SECONDS = 1.0
_SLOWER = 0.9  # only a clear loss counts, as workers gain more once their pages are their own
_NOTICEABLE = 0.05  # share of each step that reading must take for workers to be tried
_HANDOVER_SECONDS = 100e-6
_MAX_WORKERS = 32


@dataclass
class Choice:
    """What a loader has found out so far. It lasts from pass to pass."""

    workers: int = 0
    why: str | None = None  # None until it is settled
    reads: list[float] = field(default_factory=list)  # seconds for a batch, inline
    rests: list[float] = field(default_factory=list)  # seconds that the consumer took after one
    spent: float = 0
    tried: float = 0
    trial: list[float] = field(default_factory=list)  # seconds for a whole step, with workers

    @property
    def is_inline(self) -> bool:
        return self.why is not None and not self.workers

    def settle(self, workers: int, why: str) -> None:
        self.workers, self.why, self.reads, self.rests, self.trial = workers, why, [], [], []
        log.info("num_workers=auto: %s (%s)", f"{workers} workers" if workers else "none", why)


class Tuned:
    """An executor that moves between this process and workers in mid-pass.

    It is for seeded loaders only, whose batches are the same in either place. As nobody asked for
    workers, any doubt about that, and any error in one, brings the work back here.
    """

    def __init__(self, job: Job, choice: Choice, most: int, crew: Any, hire: Any) -> None:
        self._job, self._choice, self._most = job, choice, min(most, _MAX_WORKERS)
        self._crew, self._hire, self._inline = crew, hire, Inline(job, 0)
        self._pool: Pool | None = None

    def start(self, setup: Setup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._setup, self._tasks, self._returned, self._steps = setup, tasks, 0.0, 0
        self._issued: deque[Task] = deque()  # given to workers, and not yet delivered
        self._sampler_failed = False
        self._read_inline()
        if self._choice.workers:
            self._attempt(self._use_workers)

    def next(self) -> tuple[Mark, Fetched] | None:
        if self._pool is not None:
            return self._from_workers(self._pool)
        return self._timed() if self._choice.why is None else self._inline.next()

    def _timed(self) -> tuple[Mark, Fetched] | None:
        choice, began = self._choice, time.perf_counter()
        if self._returned:
            choice.rests.append(began - self._returned)
        if choice.spent >= TIMED_SECONDS and len(choice.rests) >= _TIMED_BATCHES:
            read, rest = statistics.median(choice.reads), statistics.median(choice.rests)
            if read > _NOTICEABLE * (read + rest):
                wanted = math.ceil(1.5 * read / (rest + _HANDOVER_SECONDS))
                return self._audited(min(wanted, self._most))
            choice.settle(0, f"reading takes {read / (read + rest):.1%} of each step")
        delivery = self._inline.next()
        self._returned = time.perf_counter()
        if delivery is not None and choice.why is None:
            choice.reads.append(self._returned - began)
            choice.spent += self._returned - began
        return delivery

    def _audited(self, workers: int) -> tuple[Mark, Fetched] | None:
        """Read one batch here and once more in a worker, to see that nothing tells them apart."""
        if (task := next(self._tasks, None)) is None:
            return None
        self._issued.append(task)
        before: list[Any] = []
        if not self._attempt(lambda: before.extend([self._checksum(), audit.file_positions()])):
            return self._inline.next()
        self._read_inline()
        delivery: Any = self._inline.next()

        def compare() -> None:
            for name, _ in audit.file_positions().items() - before[1].items():
                raise audit.Unshareable(f"it keeps {name} open, which workers would share")
            if self._checksum() != before[0]:
                raise audit.Unshareable("it changes as it is read")
            expected, self._choice.workers = audit.checksum(delivery[1][0], whole=True), workers
            pool = self._use_workers(task)
            patience, pool.timeout = pool.timeout, 10 + 20 * max(self._choice.reads)
            again: Any = pool.next()
            pool.timeout = patience
            if expected is None or audit.checksum(again[1][0], whole=True) != expected:
                raise audit.Unshareable("a batch came out differently when it was read again")

        self._attempt(compare)
        self._returned, self._steps = 0, 0
        return delivery  # type: ignore[no-any-return]

    def _use_workers(self, *first: Task) -> Pool:
        pool = self._crew.fresh_pool(self._checksum(), lambda: self._hire(self._choice.workers))
        self._pool = pool
        pool.start(self._setup, chain(first, self._issue()))
        return pool  # type: ignore[no-any-return]

    def _from_workers(self, pool: Pool) -> tuple[Mark, Fetched] | None:
        try:
            delivery = pool.next()
        except Exception as error:
            if self._sampler_failed or isinstance(error, WorkerError):
                raise
            self._give_up(f"a worker raised {type(error).__name__}")
            return self._inline.next()
        if delivery is not None:
            self._issued.popleft()
            if self._choice.why is None:
                self._judge(pool)
        return delivery

    def _judge(self, pool: Pool) -> None:
        choice, now, self._steps = self._choice, time.perf_counter(), self._steps + 1
        # A worker's first batches pay for its memory, and those of a pass for filling the queue.
        if self._steps > choice.workers and pool.is_warm:
            choice.trial.append(now - self._returned)
            choice.tried += now - self._returned
        self._returned = now
        if len(choice.trial) >= 4 * choice.workers and choice.tried >= _TRIAL_SECONDS:
            inline = statistics.fmean(sorted(choice.reads)[:-1]) + statistics.median(choice.rests)
            gain = inline / statistics.fmean(choice.trial)
            if gain >= _SLOWER:
                choice.settle(choice.workers, f"{gain:.1f} times as fast as none")
            else:
                self._give_up(f"{choice.workers} workers were {1 - gain:.0%} slower")

    def _attempt(self, step: Any) -> bool:
        try:
            step()
        except Exception as error:
            if self._sampler_failed:
                raise
            doubt = f"{type(error).__name__}: {str(error).partition(chr(10))[0]}"
            doubt = str(error) if isinstance(error, audit.Unshareable) else doubt
            self._give_up(f"the dataset may not suit workers: {doubt}; set num_workers if it does")
            return False
        return True

    def _give_up(self, why: str) -> None:
        self._crew.dismiss()
        self._choice.settle(0, why)
        self._read_inline()

    def _read_inline(self) -> None:
        self._tasks, self._pool = chain([*self._issued], self._tasks), None
        self._issued.clear()
        self._inline.start(self._setup, self._tasks)

    def _issue(self) -> Iterator[Task]:
        try:
            for task in self._tasks:
                self._issued.append(task)
                yield task
        except Exception:
            self._sampler_failed = True  # going on inline would end the epoch in silence
            raise

    def _checksum(self) -> int | None:
        job = self._job
        audit.require_no_handles(job.dataset)
        return audit.checksum((job.dataset, job.collate, job.transform))
