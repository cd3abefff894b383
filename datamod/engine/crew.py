"""The workers behind an iterator. Persistent ones pass from one iterator to the next."""

import re
import threading
from collections.abc import Callable
from functools import partial
from typing import Any

from datamod.engine.executors import Inline, Pool
from datamod.engine.processes import ProcessWorker
from datamod.engine.settings import Settings
from datamod.engine.threads import ThreadWorker
from datamod.engine.watch import Snapshot, Told, touched_by_set_epoch
from datamod.engine.worker import Identity
from datamod.marks import process_rank


class Crew:
    def __init__(self) -> None:
        self.base_seed: int | None = None
        self.serves: object = None  # the pass whose tasks it has
        self._pool: Pool | None = None
        self._snapshot: Snapshot | None = None
        self._closed = False

    @property
    def is_closed(self) -> bool:
        return self._closed or (self._pool is not None and not self._pool.close.alive)

    def close(self) -> None:
        self._closed, self.serves = True, None
        if self._pool is not None:
            self._pool.close()

    def executor(self, settings: Settings) -> Inline | Pool:
        job = settings.job
        if settings.backend == "inline":
            return Inline(job, settings.prefetch * settings.workers if job.seed is None else 0)
        if self._pool is None:
            self._pool = self._hire(settings)
        return self._pool

    def pass_epoch(self, settings: Settings, epoch: int | None) -> list[Told | None]:
        """Tell the dataset the epoch, and return what running workers must tell their copies."""
        dataset, memory = settings.job.dataset, settings.memory
        changes = self._snapshot.changes(Snapshot(dataset)) if self._snapshot else []
        epochs = memory.relay.advance(epoch)
        if settings.persistent and settings.backend == "process":
            self._snapshot = Snapshot(dataset)
            forwarded = touched_by_set_epoch(dataset) if any(epochs) else set()
            memory.traps.check_changes(
                [path for path in changes if forwarded.isdisjoint(re.findall(r"\w+", path)[1:])]
            )
        return epochs

    def _hire(self, settings: Settings) -> Pool:
        job = settings.job
        hire: Callable[[Identity], Any]
        if settings.backend == "thread":
            hire = partial(ThreadWorker, job, answered=threading.Condition())
        else:
            settings.memory.traps.check_size(job.dataset)
            hire = partial(ProcessWorker, job, context=settings.context)
        assert self.base_seed is not None
        shared = (
            settings.workers,
            self.base_seed,
            settings.init,
            process_rank(),
            settings.persistent,
        )
        identities = [Identity(number, *shared) for number in range(settings.workers)]
        return Pool(job, hire, identities, settings.prefetch, settings.timeout, settings.in_order)
