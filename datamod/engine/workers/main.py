"""What runs inside a worker process."""

import gc
import mmap
import os
import random
import threading
import traceback
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.connection import Connection
from typing import Any, NamedTuple

import numpy as np
import torch

from datamod import batch_memory
from datamod.collate import leaves
from datamod.compat import torch as torch_compat
from datamod.compat.python import current_frame
from datamod.engine.dataset_epoch import pass_on_epochs
from datamod.engine.diagnostics.warnings import CloneWatch
from datamod.engine.fetch import datapipes
from datamod.engine.fetch.samples import NO_SAMPLE, Fetcher, MapFetcher, describe
from datamod.engine.fetch.streams import StreamFetcher
from datamod.engine.messages import BatchReport, EpochSetup, Fetched, FetchSpec
from datamod.engine.transport import pickling
from datamod.engine.transport.exceptions import Failure
from datamod.engine.transport.shared_memory import Segment
from datamod.engine.transport.slots import Outbox, Prepared
from datamod.engine.workers.signals import leave_to_parent
from datamod.epoch.position import Keys
from datamod.errors import annotate
from datamod.randomness.seeding import derive


class Identity(NamedTuple):
    """A worker's number, and the settings that it starts with."""

    id: int
    workers: int
    base_seed: int
    init: Callable[[int], None] | None  # worker_init_fn
    ranks: tuple[int, int]  # the parent's rank and world size, for DataPipes
    persistent: bool


def base_seed_for(spec: FetchSpec, epoch: int) -> int:
    """The workers' base seed in an epoch of a seeded loader."""
    return derive(spec.seed or 0, "workers", epoch, spec.seed_rank) >> 1  # leaves room for + id


def serve(
    connection: Connection,
    lifeline: Connection,
    spec: FetchSpec,
    identity: Identity,
    signals: set[int],
) -> None:
    """Answer each request with one message, in order, until the parent closes the pipe."""
    leave_to_parent(signals)
    threading.Thread(target=_follow_parent, args=(lifeline,), daemon=True).start()
    # Garbage collection would trigger copy-on-write of the pages shared with the parent.
    gc.freeze()
    torch.set_num_threads(1)
    with suppress(EOFError, ConnectionError):
        worker = _Worker(connection, spec, identity)
        while True:
            worker.answer(*pickling.load_request(connection.recv_bytes()))


def _follow_parent(lifeline: Connection) -> None:
    """Send the main thread's stack whenever the parent asks, and exit when the parent dies."""
    with suppress(EOFError, OSError):
        while True:
            lifeline.recv_bytes()
            lifeline.send(stack_of(threading.main_thread()))
    os._exit(0)


def stack_of(thread: threading.Thread) -> str:
    """The thread's current stack as text, from the `fetch` call on."""
    frame = current_frame(thread)
    frames = traceback.extract_stack(frame) if frame else []
    # A forked worker's stack begins with its parent's frames, which do not explain a stall.
    top = max((at for at, each in enumerate(frames) if each.name == "fetch"), default=0)
    return "".join(traceback.format_list(frames[top:])).rstrip()


class _Worker:
    """The state of a worker process: it fetches batches and sends them, or their errors."""

    def __init__(self, connection: Connection, spec: FetchSpec, identity: Identity) -> None:
        self.spec, self.identity = spec, identity
        self.outbox = Outbox(connection)
        note = _share_note(connection)
        batch_memory.destination.allocate = self.outbox.allocate
        # In a worker, torch's collate stacks into /dev/shm, which may be tiny. Ours stacks into the
        # outbox's shared memory.
        if leaves.stacker(torch.Tensor) is leaves.stack_tensors:
            torch_compat.COLLATE_REGISTRY[torch.Tensor] = leaves.stack_tensors
        self.fetcher: Fetcher = (
            StreamFetcher(spec, "process", note, identity.id)
            if spec.stream
            else MapFetcher(spec, "process", note)
        )
        self.failure: Failure | None = None
        self.is_first_batch = False
        self.clones = CloneWatch(spec, identity.id, identity.workers, identity.persistent)
        self.failure_at_start = self._attempt(self._start)

    def answer(
        self, setup: EpochSetup | None, indices: Keys, position: int, free: list[int]
    ) -> None:
        self.outbox.release(free)
        if setup is not None:
            self.failure = self.failure_at_start or self._attempt(partial(self._begin, setup))
        message: Prepared
        try:
            if self.failure:
                message = self.outbox.prepare(self.failure)
            else:
                message = self._prepare(self._fetch(indices, position), indices)
        except Exception as error:
            message = self.outbox.prepare(Failure(error, self.identity.id))
        self.outbox.send(*message)

    def _attempt(self, step: Callable[[], None]) -> Failure | None:
        try:
            step()
        except Exception as error:
            return Failure(error, self.identity.id)
        return None

    def _start(self) -> None:
        identity = self.identity
        self._publish(identity.base_seed)
        # Seeded exactly as torch seeds its workers.
        random.seed(identity.base_seed + identity.id)
        torch.manual_seed(identity.base_seed + identity.id)
        np.random.seed(torch_compat.worker_numpy_seed(identity.base_seed, identity.id))
        datapipes.shard(self.spec.dataset, identity.ranks, identity.id, identity.workers)
        if identity.init is not None:
            identity.init(identity.id)
        self.clones.after_init()

    def _begin(self, setup: EpochSetup) -> None:
        spec = self.spec
        if spec.seed is not None:
            self._publish(base_seed_for(spec, setup.epoch))
        if self.identity.persistent:
            pass_on_epochs(spec.dataset, setup.dataset_epochs)
        self.fetcher.begin(setup)
        self.is_first_batch = self.identity.workers > 1 and spec.stream and not setup.offsets

    def _publish(self, base_seed: int) -> None:
        me = self.identity
        torch_compat.set_worker_info(me.id, me.workers, base_seed + me.id, self.spec.dataset)

    def _fetch(self, indices: Keys, position: int) -> Fetched:
        batch, report = self.fetcher.fetch(indices, position)
        if cloned := self.clones.after_batch():
            report = report or BatchReport()
            report.cloned_generators = cloned
        if self.spec.stream and report:
            report.asked_worker_id = torch_compat.WatchedWorkerInfo.id_was_read
            if self.is_first_batch and not report.asked_worker_id:
                with suppress(Exception):  # `_prepare` will report a pickling error
                    report.digest = self.outbox.digest(batch)
            self.is_first_batch = False
        return batch, report

    def _prepare(self, fetched: Fetched, indices: Keys) -> Prepared:
        try:
            return self.outbox.prepare_batch(fetched)
        except Exception as error:
            keys = indices if self.spec.batched else [indices]
            where = "a batch" if self.spec.stream else describe(self.spec.dataset, keys)
            annotate(
                error,
                f"Raised while pickling {where} to send it from the worker. Return only what can "
                "be pickled, or load with backend=thread or num_workers=0.",
            )
            raise


def _share_note(connection: Connection) -> Any:
    """Create `Fetcher.note` in shared memory, and send it to the parent as the first message."""
    try:
        segment = Segment(mmap.PAGESIZE)
    except (OSError, MemoryError):
        connection.send(0)
        return [NO_SAMPLE]
    note = memoryview(segment.memory).cast("q")
    note[0] = NO_SAMPLE
    with suppress(ConnectionError):  # even if the epoch is over already, worker_init_fn must run
        connection.send(segment.size)
        segment.send(connection)
    return note
