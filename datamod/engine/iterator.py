"""One pass over a loader, or with persistent workers every pass."""

import threading
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import repeat
from typing import Any

import torch
from torch.utils.data import IterDataPipe

from datamod.engine import datapipes, host
from datamod.engine.cursor import Cursor, Progress
from datamod.engine.delivery import pin
from datamod.engine.executors import Inline, Pool
from datamod.engine.job import Job, Nothing, Report, Setup
from datamod.engine.processes import ProcessWorker
from datamod.engine.skipping import Skips
from datamod.engine.state import length_of
from datamod.engine.streams import StreamTracker
from datamod.engine.threads import ThreadWorker
from datamod.engine.traps import Traps
from datamod.engine.watch import EpochRelay, Snapshot
from datamod.engine.worker import Identity, base_seed_for
from datamod.errors import DataWarning, WorkerError
from datamod.marks import Mark, Task, process_rank
from datamod.plan import Plan
from datamod.seeding import derive, draw_seed


@dataclass
class Memory:
    """What a loader keeps between passes."""

    cursor: Cursor
    relay: EpochRelay
    skips: Skips
    traps: Traps
    sampler_epochs: list[Any]


@dataclass(frozen=True)
class Settings:
    """A loader's attributes at `iter()`. Not the loader itself, so dropping that ends workers."""

    job: Job
    plan: Plan | None
    memory: Memory
    backend: str
    workers: int
    prefetch: int
    persistent: bool
    timeout: float
    in_order: bool
    pins: bool
    evaluates: bool
    init: Callable[[int], None] | None
    context: Any
    generator: torch.Generator | None
    length: Callable[[], int]


class Batches:
    def __init__(self, settings: Settings) -> None:
        self._executor: Inline | Pool | None = None
        self._base_seed: int | None = None
        self._snapshot: Snapshot | None = None
        self._closed = False
        self.restart(settings)

    def __iter__(self) -> "Batches":
        return self

    def __len__(self) -> int:
        return self._settings.length()

    def __getstate__(self) -> Any:
        raise NotImplementedError("An iterator cannot be pickled; use the loader's state_dict().")

    def __next__(self) -> Any:
        if self._progress is None:
            self._begin()
        while (delivery := self._receive()) is not None:
            mark, (batch, report) = delivery
            if report is not None:
                mark = self._read(report, mark, batch)
            if batch is Nothing.ENDED:
                continue
            if self._tracker and self._tracker.to_discard:
                self._tracker.to_discard -= 1
                continue
            progress = self._progress
            assert progress is not None
            progress.previous, progress.last = progress.last, mark
            if batch is not Nothing.EMPTIED:
                return pin(batch) if self._settings.pins else batch
        raise StopIteration

    @property
    def is_closed(self) -> bool:
        return self._closed or (isinstance(self._executor, Pool) and not self._executor.close.alive)

    def close(self) -> None:
        self._closed = True
        self._release()

    def restart(self, settings: Settings) -> None:
        """Prepare a pass. Without a seed, this draws from generators exactly when torch does."""
        self._settings, self._finished = settings, False
        self._progress: Progress | None = None
        self._tracker: StreamTracker | None = None
        self._tasks: Iterator[Task] | None = None
        job, plan = settings.job, settings.plan
        self._pipe_seed = None
        if job.seed is not None:
            return  # Lightning announces the epoch after iter(), so wait for next()
        if isinstance(job.dataset, IterDataPipe):
            self._pipe_seed = datapipes.shared_seed(settings.generator)
        waits = settings.memory.cursor.loaded is not None or (plan is not None and plan.wants_epoch)
        if self._base_seed is None and (waits or settings.workers):
            if plan is not None and plan.batch_size is None and not waits:
                iter(plan.source)  # torch opens it once more before it starts workers
            self._base_seed = draw_seed(settings.generator)
            if self._pipe_seed is not None and settings.workers:
                draw_seed(settings.generator)  # and draws a second shared seed, which it never uses
        if not waits:
            self._begin()

    def _begin(self) -> None:
        settings = self._settings
        if self._closed:
            raise WorkerError("This iterator's loader was closed. Call iter() on it again.")
        plan, memory = settings.plan, settings.memory
        if plan is not None and settings.job.seed is not None:
            for was, now in zip(memory.sampler_epochs, plan.sampler_epochs()):
                if now != was and isinstance(now, int) and not memory.cursor.was_asked:
                    memory.cursor.announce(now)  # the user called set_epoch on their own sampler
        self._knows_epoch = settings.job.seed is not None or memory.cursor.was_asked
        if settings.evaluates and not memory.cursor.was_asked and memory.cursor.loaded is None:
            memory.cursor.set_epoch(0)
        if (opening := memory.cursor.begin()) is None:
            self._progress, self._finished = Progress(Mark(0)), True
            return
        progress, left, restored, self._may_move_on = opening
        # A sampler runs ahead of an epoch that is left early, by as much as is prefetched.
        rewinds = plan is not None and settings.job.seed is not None and left and not left.over
        if left is not None and (restored or rewinds):
            self._settle(left)
        self._open(progress)

    def _settle(self, left: Mark) -> None:
        """Give a stateful sampler or stream the state that the epoch before this one left."""
        job, plan = self._settings.job, self._settings.plan
        if plan is not None:
            plan.settle(left)
        elif left.detail and self._settings.backend == "inline" and left.detail["lanes"][0][2]:
            tracker, reader = StreamTracker(job, 0, left), Inline(replace(job, collate=len), 0)
            reader.start(Setup(left.epoch, lanes=tracker.lanes), repeat((None, left)))
            while left.over and (last := reader.next()) and last[1][0] is not Nothing.ENDED:
                pass

    def _open(self, progress: Progress) -> None:
        settings, start = self._settings, progress.start
        job, plan, memory = settings.job, settings.plan, settings.memory
        dataset_epochs = self._pass_epoch(start.epoch)
        setup, first_worker = Setup(start.epoch, dataset_epochs), 0
        tasks: Iterator[Task]
        if plan is None:
            workers = 0 if settings.backend == "inline" else settings.workers
            self._tracker = StreamTracker(job, workers, start)
            if job.seed is not None:
                self._pipe_seed = derive(job.seed, "pipes", start.epoch)
            lanes = list(self._tracker.lanes) if self._tracker.mark.step else []
            setup = setup._replace(lanes=lanes, pipe_seed=self._pipe_seed)
            tasks, first_worker = repeat((None, start)), self._tracker.turn
            length = length_of(job.dataset) if workers > 1 else None
            memory.traps.begin_epoch(workers, length)
        elif job.skips and ((plan.training and plan.has_peers) or host.caller().fetches):
            tasks, spares = plan.with_spares(start)
            setup = setup._replace(spares=spares)
        else:
            tasks = plan.tasks(start)
        if plan is not None:
            memory.sampler_epochs = plan.sampler_epochs()
        if job.skips:
            memory.skips.begin_epoch((length_of(self) or 0) * (job.batch_size or 1))
        if start.position and not start.over and not settings.in_order and plan is not None:
            message = "With in_order=False a resumed epoch may repeat or lose a few batches."
            warnings.warn(f"{message}\nGive the loader a seed.", DataWarning, stacklevel=4)
        if self._base_seed is None:
            seeded = job.seed is not None
            self._base_seed = (
                base_seed_for(job, start.epoch) if seeded else draw_seed(settings.generator)
            )
        if self._executor is None or isinstance(self._executor, Inline):
            self._executor = self._hire(self._base_seed)
        self._executor.start(setup, tasks, first_worker)
        self._progress = progress

    def _pass_epoch(self, epoch: int) -> list[int | None]:
        settings, memory = self._settings, self._settings.memory
        dataset = settings.job.dataset
        changes = self._snapshot.changes(Snapshot(dataset)) if self._snapshot else []
        tells = self._knows_epoch and not settings.evaluates
        epochs = memory.relay.advance(epoch if tells else None)
        if settings.persistent and settings.backend == "process":
            self._snapshot = Snapshot(dataset)
            # What changed along with an epoch attribute was presumably set_epoch's doing.
            forwarded = any(each is not None for each in epochs)
            if not (forwarded and any(path.lower().endswith("epoch") for path in changes)):
                memory.traps.check_changes(changes)
        return epochs

    def _hire(self, base_seed: int) -> Inline | Pool:
        settings, job = self._settings, self._settings.job
        if settings.backend == "inline":
            return Inline(job, settings.prefetch * settings.workers if job.seed is None else 0)
        hire: Callable[[Identity], Any]
        if settings.backend == "thread":
            hire = partial(ThreadWorker, job, answered=threading.Condition())
        else:
            settings.memory.traps.check_size(job.dataset)
            hire = partial(ProcessWorker, job, context=settings.context)
        shared = settings.workers, base_seed, settings.init, process_rank(), settings.persistent
        identities = [Identity(number, *shared) for number in range(settings.workers)]
        return Pool(job, hire, identities, settings.prefetch, settings.timeout, settings.in_order)

    def _receive(self) -> tuple[Mark, Any] | None:
        while not self._finished:
            if self._executor is None or self.is_closed:
                raise WorkerError("This iterator's workers have ended. Call iter() on the loader.")
            try:
                delivery = self._executor.next()
            except StopIteration as stop:  # as in torch, but not in silence
                where = " ".join(getattr(stop, "__notes__", []))
                message = f"StopIteration from the dataset ended the epoch early. {where}"
                self._settings.memory.traps.warn("stop", message)
                delivery = None
            if delivery is not None:
                ended = delivery[1][0] is Nothing.ENDED and isinstance(self._executor, Inline)
                if not ended:
                    return delivery
                self._read(delivery[1][1], delivery[0], Nothing.ENDED)
            self._end()
        return None

    def _end(self) -> None:
        progress, memory = self._progress, self._settings.memory
        assert progress is not None
        if progress.last is progress.start and progress.start.position and self._may_move_on:
            self._open(memory.cursor.move_on(progress))  # it was saved after its last batch
            return
        progress.last, self._finished = progress.last._replace(over=True), True
        memory.skips.end_epoch()
        if not self._settings.persistent:
            self._release()

    def _read(self, report: Report | None, mark: Mark, batch: Any) -> Mark:
        assert report is not None
        memory, delivered = self._settings.memory, batch is not Nothing.ENDED
        memory.traps.check_report(report, delivered)
        memory.skips.count(report)
        return self._tracker.advance(report, delivered) if self._tracker else mark

    def _release(self) -> None:
        if self._executor is not None:
            self._executor.close()
        self._executor = None
