"""The executors, which run tasks in the consumer's thread or on a pool of workers."""

import logging
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Protocol, Self

import torch

from datamod.batch_memory import Recycler, destination
from datamod.engine.device.pinning import PinningThread, pinned, pinned_answer
from datamod.engine.fetch import datapipes
from datamod.engine.fetch.samples import NO_SAMPLE, MapFetcher, describe
from datamod.engine.fetch.streams import StreamFetcher
from datamod.engine.messages import Delivery, EpochSetup, Executor, FetchSpec, Nothing
from datamod.engine.transport.exceptions import Answer, Failure
from datamod.engine.transport.slots import MappedSlot
from datamod.engine.workers.main import Identity
from datamod.engine.workers.process import Died, ProcessWorker
from datamod.epoch.position import Keys, Task, process_rank
from datamod.errors import DataWarning, WorkerError
from datamod.randomness.seeding import derive
from datamod.sources.wrappers import name_of

log = logging.getLogger("datamod")

ENDED_WORKERS = "This iterator's workers have ended. Call iter() on the loader."
STALL_SECONDS = 60.0  # without a timeout, a wait this long logs the worker's stack
_ENDED = Nothing.ENDED  # an enum's members are slow to look up
_ATTEMPTS = 3  # give up once a worker has died this many times in a row
_RUN = 64  # the batches that `Gathering` plans at a time
_POLL_SECONDS = 1.0


class Stalled(Exception):
    """A worker has taken longer than `Pool.patience`."""


class PoolWorker(Protocol):
    """A process or a thread that answers its tasks in order."""

    identity: Identity

    @property
    def has_started(self) -> bool: ...

    @property
    def has_deferred(self) -> bool:
        """Whether the worker is holding tasks back. If so, its `flush()` sends them."""

    def submit(self, setup: EpochSetup | None, indices: Keys, position: int) -> None: ...

    def ready(self, workers: Sequence[Self], seconds: float) -> Self | None:
        """The first of `workers` that has an answer or has died, or None after `seconds`."""

    def receive(self) -> Callable[[], Answer]:
        """A function that returns the oldest answer, or raises its error. Raises `Died` if dead."""

    def sample_position(self) -> int: ...

    def stack(self) -> str: ...

    def stop(self, workers: Sequence[Self], patient: bool = True) -> None:
        """End all of `workers` together."""


class Inline(Executor):
    """An executor that runs each task in the calling thread.

    It draws `ahead` tasks early, so that a sampler advances just as it would with workers.
    """

    def __init__(self, spec: FetchSpec, ahead: int, recycler: Recycler) -> None:
        kind = StreamFetcher if spec.stream else MapFetcher
        self._fetcher = kind(spec, "inline")
        self._fetch = self._fetcher.fetch if spec.transform is not None else self._fetcher.collated
        self._ahead, self._recycle = ahead, recycler.allocate
        self._pins = spec.pins
        datapipes.shard(spec.dataset, process_rank())

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._fetcher.begin(setup)
        self._tasks, self._drawn = tasks, deque(islice(tasks, self._ahead))

    def next(self) -> Delivery | None:
        task = next(self._tasks, None)
        if self._drawn:
            if task is not None:
                self._drawn.append(task)
            task = self._drawn.popleft()
        if task is None:
            return None
        _, batch, _ = delivery = self.run(task)
        if batch is _ENDED:
            self._tasks = iter(())
            self._drawn.clear()
        return delivery

    def run(self, task: Task) -> Delivery:
        indices, mark = task
        usual = destination.allocate  # set for pinned memory, or if we are inside a worker
        destination.allocate = usual or self._recycle
        try:
            fetched = self._fetch(indices, mark.position)
        finally:
            destination.allocate = usual
        batch, report = pinned(fetched) if self._pins else fetched
        return mark, batch, report


class Gathering(Inline):
    """An inline executor that reads from arrays, planning many batches at a time.

    It needs `Plan.can_draw_ahead`.
    """

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        super().start(setup, tasks)
        self._run: Iterator[Delivery] = iter(())

    def next(self) -> Delivery | None:
        if (delivery := next(self._run, None)) is None:
            self._drawn.extend(islice(self._tasks, max(_RUN - len(self._drawn), 0)))
            if not self._drawn:
                return None
            self._run = self._fetcher.in_a_run(list(self._drawn))  # type: ignore[union-attr]
            if (delivery := next(self._run, None)) is None:
                return self.run(self._drawn.popleft())
        self._drawn.popleft()
        return delivery


class Pool(Executor):
    """An executor that runs tasks on workers, and replaces workers that die.

    Each worker answers its own tasks in order, and gets a new task for each answer. Taking the
    answers in turn then restores the plan's order with no buffer.
    """

    def __init__(
        self,
        spec: FetchSpec,
        hire: Callable[[Identity], PoolWorker],
        identities: list[Identity],
        prefetch: int,
        timeout: float,
        in_order: bool,
    ) -> None:
        self._spec, self._hire = spec, hire
        self._prefetch, self._timeout, self._in_order = prefetch, timeout, in_order
        self._workers: list[PoolWorker] = []
        self._pending: deque[tuple[int, Task]] = deque()  # worker and task, oldest first
        self._deaths = [0] * len(identities)  # since each worker's last answer
        self._hired = 0
        self._pinner = PinningThread() if spec.pins and torch.cuda.is_available() else None
        self._early: Callable[[], Answer] | None = None  # the oldest task's answer, being pinned
        self.patience = float("inf")  # seconds until `Stalled`, if the user has set no timeout
        self.close = weakref.finalize(self, _stop, self._workers)
        for identity in identities:
            self._workers.append(hire(identity))

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._drop_pending()
        self._setup, self._tasks = setup, tasks
        count = len(self._workers)
        self._uninformed = set(range(count))  # workers that have not been sent `setup` yet
        for turn in range(self._prefetch * count):
            self._assign((first_worker + turn) % count)

    def next(self) -> Delivery | None:
        if not self._workers:
            raise WorkerError(ENDED_WORKERS)
        if not self._pending:
            return None
        early, self._early = self._early, None
        number, answer = (self._pending[0][0], early) if early else self._receive()
        self._deaths[number] = 0
        _, mark = self._take_oldest(number)
        try:
            fetched = pinned_answer(answer()) if self._spec.pins and not early else answer()
            if isinstance(fetched, Failure):
                raise fetched.rebuild()
        except Exception:
            self._assign(number)  # as with torch, the consumer may catch the error and go on
            raise
        batch, report = fetched
        if batch is not _ENDED:
            self._assign(number)
        if self._pinner and self._pending:
            self._pin_ahead(self._pinner)
        return mark, batch, report

    def held_slots(self) -> list[MappedSlot]:
        """The shared memory of the delivered batches that are still in use."""
        processes = [each for each in self._workers if isinstance(each, ProcessWorker)]
        return [slot for worker in processes for slot in worker.held_slots()]

    def _receive(self) -> tuple[int, Callable[[], Answer]]:
        while True:
            number = self._wait()
            try:
                return number, self._workers[number].receive()
            except Died as death:
                self._recover(number, str(death))

    def _pin_ahead(self, pinner: PinningThread) -> None:
        """Start pinning the next batch if it has arrived. Waiting would delay this batch."""
        self._flush()
        worker = self._workers[self._pending[0][0]]
        if worker.ready([worker], 0):
            with suppress(Died):  # `Died` is raised again when that batch is due
                self._early = pinner.start(worker.receive())

    def _flush(self) -> None:
        for worker in self._workers:
            if worker.has_deferred:  # the consumer may have let go of a batch
                worker.flush()  # type: ignore[attr-defined]

    def _assign(self, number: int) -> None:
        if (task := next(self._tasks, None)) is not None:
            self._submit(number, task)
            self._pending.append((number, task))

    def _submit(self, number: int, task: Task) -> None:
        setup = self._setup if number in self._uninformed else None
        self._workers[number].submit(setup, task[0], task[1].position)
        self._uninformed.discard(number)

    def _take_oldest(self, number: int) -> Task:
        if self._pending[0][0] == number:
            return self._pending.popleft()[1]
        at = next(at for at, (owner, _) in enumerate(self._pending) if owner == number)
        task = self._pending[at][1]
        del self._pending[at]
        return task

    def _wait(self) -> int:
        """Wait until a worker whose turn it is has an answer or has died, and return its number."""
        self._flush()
        if self._in_order:
            numbers = [self._pending[0][0]]
            workers = [self._workers[numbers[0]]]
        else:
            numbers = [number for number, _ in self._pending]
            workers = [self._workers[number] for number in dict.fromkeys(numbers)]
        began, waited, limit = time.monotonic(), 0.0, self._timeout or STALL_SECONDS
        while (ready := workers[0].ready(workers, min(limit - waited, _POLL_SECONDS))) is None:
            if (waited := time.monotonic() - began) > self.patience and not self._timeout:
                raise Stalled(f"a worker was stuck {self._activity(numbers[0])}")
            if waited < limit:
                continue
            stuck = f"Worker {numbers[0]} is {self._activity(numbers[0])}:\n{workers[0].stack()}"
            if self._timeout:
                raise WorkerError(
                    f"DataLoader timed out after {self._timeout} seconds. {stuck}\n"
                    "Mend that sample, or raise timeout."
                )
            log.warning("No batch for %.0f seconds. %s", waited, stuck)
            limit = waited * 2
        return ready.identity.id

    def _activity(self, number: int) -> str:
        worker = self._workers[number]
        if not worker.has_started:
            return "starting"
        if self._spec.stream:
            return f"reading the stream {name_of(self._spec.dataset)}"
        indices = next(task[0] for owner, task in self._pending if owner == number)
        keys, at = list(indices) if self._spec.batched else [indices], worker.sample_position()
        if at == NO_SAMPLE or at >= len(keys):
            return f"working on {describe(self._spec.dataset, keys)}"
        return f"loading {describe(self._spec.dataset, [keys[at]])}"

    def _recover(self, number: int, cause: str) -> None:
        """Replace a dead worker and resubmit its tasks, or raise if that cannot help."""
        what = f"DataLoader worker {number} {cause} while {self._activity(number)}"
        self._deaths[number] += 1
        if self._spec.stream or self._deaths[number] >= _ATTEMPTS:
            if not self._workers[number].has_started:
                way_out = "See its output above. Is `if __name__ == '__main__':` missing?"
            elif self._spec.stream:
                way_out = "A stream's place dies with its worker: resume from a checkpoint."
            else:
                way_out = f"That happened {_ATTEMPTS} times. Debug it with num_workers=0."
            self.close()
            raise WorkerError(f"{what}.\n{way_out}")
        self._replace(number)
        self._uninformed.add(number)
        for owner, task in self._pending:
            if owner == number:
                self._submit(number, task)
        if self._deaths[number] == 1:
            message = f"{what}. A new worker is redoing its batches."
            warnings.warn(message, DataWarning, stacklevel=2)

    def _replace(self, number: int) -> None:
        old = self._workers[number]
        old.stop([old], patient=False)
        self._hired += 1
        # With the old seed, the new worker would repeat its predecessor's first random draws.
        seed = derive(old.identity.base_seed, "replacement", self._hired) >> 1
        self._workers[number] = self._hire(old.identity._replace(base_seed=seed))

    def _drop_pending(self) -> None:
        """Wait for the tasks of an epoch that was left early, and discard their results."""
        if self._early:
            self._early = None
            self._pending.popleft()
        while self._pending:
            number = self._pending[0][0]
            try:
                number = self._wait()
                self._workers[number].receive()
                self._take_oldest(number)
            except (Died, WorkerError):
                self._replace(number)
                self._pending = deque(each for each in self._pending if each[0] != number)


def _stop(workers: list[PoolWorker]) -> None:
    if workers:
        workers[0].stop(workers)
    workers.clear()
