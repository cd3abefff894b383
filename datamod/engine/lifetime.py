"""Choosing the executor for a `LoaderIterator`, and starting, keeping and ending its workers."""

import threading
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from datamod.engine.autotune.executor import Tuned
from datamod.engine.autotune.holdings import Holdings
from datamod.engine.dataset_epoch import Told
from datamod.engine.device import cuda
from datamod.engine.device.copy import CopiedAhead, OnDevice
from datamod.engine.device.locked_slots import CopiedFromSlots
from datamod.engine.diagnostics.stale_dataset import PublicAttributes
from datamod.engine.messages import Executor, FetchSpec
from datamod.engine.options import PassOptions
from datamod.engine.transport.slots import MappedSlot
from datamod.engine.workers.executors import ENDED_WORKERS, Gathering, Inline, Pool, PoolWorker
from datamod.engine.workers.main import Identity, base_seed_for
from datamod.engine.workers.process import ProcessWorker
from datamod.engine.workers.thread import ThreadWorker
from datamod.epoch.position import process_rank
from datamod.errors import WorkerError
from datamod.randomness.seeding import draw_seed


class WorkerSet:
    """Builds an iterator's executor and owns its workers, which may persist across passes."""

    def __init__(self) -> None:
        self.base_seed: int | None = None
        self.serves: object = None  # the `Progress` of the pass that the workers are busy with
        self._pool: Pool | None = None
        self._attributes: PublicAttributes | None = None
        self._holdings: Holdings | None = None  # what the pool's workers copied when they started
        self._closed = False

    @property
    def is_closed(self) -> bool:
        return self._closed or (self._pool is not None and not self._pool.close.alive)

    def require_open(self) -> None:
        """Raise WorkerError if the workers have been ended."""
        if self.is_closed:
            raise WorkerError(ENDED_WORKERS)

    def close(self) -> None:
        """End the workers for good."""
        self._closed, self.serves = True, None
        if self._pool is not None:
            self._pool.close()

    def executor(self, options: PassOptions, epoch: int) -> Executor:
        """Return the executor for a pass, including any copy to a device."""
        spec, device = options.spec, options.device
        if self.base_seed is None and spec.seed is None:
            self.base_seed = draw_seed(options.generator)
        elif self.base_seed is None:
            self.base_seed = base_seed_for(spec, epoch)
        if device is None:
            return self._reader(options, spec)
        reader = self._reader(options, replace(spec, transform=None))
        if cuda.has_streams(device) and not spec.resident:
            if isinstance(reader, Inline):
                # A stream or a user's sampler may not give a batch again after a `break`.
                reads_ahead = options.plan is not None and options.plan.can_draw_ahead
                reader = CopiedAhead(reader, device, reads_ahead)
            else:
                reader = CopiedFromSlots(reader, device, self._held_slots)
        return OnDevice(reader, spec, device)

    def _held_slots(self) -> list[MappedSlot]:
        return self._pool.held_slots() if self._pool else []

    def fresh_pool(self, holdings: Holdings, hire: Callable[[], Pool]) -> Pool:
        """The current pool if its workers' copies match `holdings`, or else a new one: `hire()`."""
        is_current = holdings.is_complete and self._holdings and holdings.matches(self._holdings)
        if self._pool is None or not is_current:
            self.dismiss()
            self._pool, self._holdings = hire(), holdings
        return self._pool

    def dismiss(self) -> None:
        """End the workers but stay open, so that new ones can be started."""
        pool, self._pool, self._holdings = self._pool, None, None
        if pool is not None:
            pool.close()

    def _reader(self, options: PassOptions, spec: FetchSpec) -> Executor:
        if spec.seed is not None and options.backend != "thread":
            options.memory.diagnostics.check_generators(spec)
        choice, recycler = options.memory.choice, options.memory.recycler
        if choice.undeclared is not None and options.find_undeclared() is None:
            choice.reopen()
        if options.backend == "inline" or (options.backend == "tuned" and choice.is_inline):
            ahead = options.prefetch * options.workers if spec.seed is None else 0
            if options.gathers_in_runs and spec.transform is None and not spec.pins:
                return Gathering(spec, ahead, recycler)
            return Inline(spec, ahead, recycler)
        if options.backend == "tuned":
            hire = partial(self._hire, options, spec)
            find = options.find_undeclared
            return Tuned(spec, choice, options.workers, self, hire, find, recycler)
        if self._pool is None:
            if options.backend == "process":
                options.memory.diagnostics.check_size(spec.dataset)
            self._pool = self._hire(options, spec, options.workers)
        return self._pool

    def pass_epoch(self, options: PassOptions, epoch: int | None) -> list[Told | None]:
        """Give the dataset the epoch, and return the epochs for the workers' copies.

        It warns of any other change to the dataset, which persistent workers would miss.
        """
        dataset, transform, memory = options.spec.dataset, options.spec.transform, options.memory
        if not options.persistent or options.backend != "process":
            return memory.dataset_epochs.advance(epoch)
        before, self._attributes = self._attributes, PublicAttributes(dataset, transform)
        changes = before.changes(self._attributes) if before else []
        user_may_have_set = memory.dataset_epochs.user_may_have_set()
        if any(epochs := memory.dataset_epochs.advance(epoch)):
            self._attributes = PublicAttributes(
                dataset, transform
            )  # workers make these changes too
            if user_may_have_set:
                return epochs  # any of the changes may come from set_epoch, which workers repeat
        memory.diagnostics.check_changes(changes)
        return epochs

    def _hire(self, options: PassOptions, spec: FetchSpec, count: int) -> Pool:
        hire: Callable[[Identity], PoolWorker]
        if options.backend == "thread":
            hire = partial(ThreadWorker, spec, answered=threading.Condition())
        else:
            hire = partial(ProcessWorker, spec, context=options.context)
        assert self.base_seed is not None
        shared = count, self.base_seed, options.init, process_rank(), options.persistent
        identities = [Identity(number, *shared) for number in range(count)]
        return Pool(spec, hire, identities, options.prefetch, options.timeout, options.in_order)
