"""The workers behind an iterator. Persistent ones pass from one iterator to the next."""

import re
import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from datamod.engine.audit import Checksum
from datamod.engine.autotune.executor import Tuned
from datamod.engine.dataset_epoch import Told, touched_by_set_epoch
from datamod.engine.device.copy import OnDevice, OnDeviceAhead, has_streams
from datamod.engine.diagnostics.stale_dataset import Snapshot
from datamod.engine.messages import Job
from datamod.engine.options import Settings
from datamod.engine.workers.executors import Gathering, Inline, Pool
from datamod.engine.workers.main import Identity
from datamod.engine.workers.process import ProcessWorker
from datamod.engine.workers.thread import ThreadWorker
from datamod.epoch.position import process_rank


class Crew:
    def __init__(self) -> None:
        self.base_seed: int | None = None
        self.serves: object = None  # the pass whose tasks it has
        self._pool: Pool | None = None
        self._snapshot: Snapshot | None = None
        self._checksum: Checksum | None = None
        self._closed = False

    @property
    def is_closed(self) -> bool:
        return self._closed or (self._pool is not None and not self._pool.close.alive)

    def close(self) -> None:
        self._closed, self.serves = True, None
        if self._pool is not None:
            self._pool.close()

    def executor(self, settings: Settings) -> Any:
        job, device = settings.job, settings.device
        if device is None:
            return self._reader(settings, job)
        kind = OnDeviceAhead if has_streams(device) and not job.resident else OnDevice
        return kind(self._reader(settings, replace(job, transform=None)), job, device)

    def fresh_pool(self, checksum: Checksum, hire: Callable[[], Pool]) -> Pool:
        """Workers whose copy of the dataset is sure to be as it is now."""
        if self._pool is None or not checksum.is_complete or checksum != self._checksum:
            self.dismiss()
            self._pool, self._checksum = hire(), checksum
        return self._pool

    def dismiss(self) -> None:
        pool, self._pool = self._pool, None
        if pool is not None:
            pool.close()

    def _reader(self, settings: Settings, job: Job) -> Inline | Pool | Tuned:
        choice = settings.memory.choice
        if settings.backend == "inline" or (settings.backend == "tuned" and choice.is_inline):
            in_runs = settings.gathers_in_runs and job.transform is None and not job.resident
            return (Gathering if in_runs else Inline)(
                job, settings.prefetch * settings.workers if job.seed is None else 0
            )
        if settings.backend == "tuned":
            return Tuned(job, choice, settings.workers, self, partial(self._hire, settings, job))
        if self._pool is None:
            if settings.backend == "process":
                settings.memory.traps.check_size(job.dataset)
            self._pool = self._hire(settings, job, settings.workers)
        return self._pool

    def pass_epoch(self, settings: Settings, epoch: int | None) -> list[Told | None]:
        """Tell the dataset the epoch, and return what running workers must tell their copies."""
        dataset, transform, memory = settings.job.dataset, settings.job.transform, settings.memory
        if not settings.persistent or settings.backend != "process":
            return memory.relay.advance(epoch)
        before, self._snapshot = self._snapshot, Snapshot(dataset, transform)
        changes = before.changes(self._snapshot) if before else []
        if any(epochs := memory.relay.advance(epoch)):
            self._snapshot = Snapshot(dataset, transform)  # workers make these changes too
            shared = touched_by_set_epoch(dataset)
            changes = [path for path in changes if shared.isdisjoint(re.findall(r"\w+", path)[1:])]
        memory.traps.check_changes(changes)
        return epochs

    def _hire(self, settings: Settings, job: Job, count: int) -> Pool:
        hire: Callable[[Identity], Any]
        if settings.backend == "thread":
            hire = partial(ThreadWorker, job, answered=threading.Condition())
        else:
            hire = partial(ProcessWorker, job, context=settings.context)
        assert self.base_seed is not None
        shared = count, self.base_seed, settings.init, process_rank(), settings.persistent
        identities = [
            Identity(number, *shared, unasked=settings.backend == "tuned")
            for number in range(count)
        ]
        return Pool(job, hire, identities, settings.prefetch, settings.timeout, settings.in_order)
