"""The parent's side of one worker process."""

import multiprocessing
import os
import pickle
import select
import signal
import sys
import sysconfig
import time
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection, wait
from multiprocessing.context import BaseContext
from multiprocessing.util import Finalize
from types import FunctionType, ModuleType
from typing import Any, TypeVar

import numpy as np

from datamod.compat.python import forkserver_preloads
from datamod.engine.fetch.samples import NO_SAMPLE
from datamod.engine.messages import EpochSetup, FetchSpec
from datamod.engine.transport import pickling
from datamod.engine.transport.exceptions import Answer
from datamod.engine.transport.shared_memory import receive_segment
from datamod.engine.transport.slots import Inbox, MappedSlot, forking_a_worker
from datamod.engine.workers.main import Identity, serve
from datamod.engine.workers.signals import handled_signals, held_back
from datamod.epoch.position import Keys
from datamod.errors import annotate
from datamod.system.cpus import foreign_start_method

T = TypeVar("T")
# Unanswered requests must fit in the pipe's buffer, or a stuck worker would block the parent too.
_PIPE_BYTES = 96 * 1024 if sys.platform == "linux" else 6 * 1024
_MESSAGE_OVERHEAD = 1024  # bytes of the pipe's buffer allowed for each message, beyond its data
_GRACE_SECONDS = 1.0  # how long to wait for a worker's exit code or stack trace
_FINISH_SECONDS = 5.0  # time to exit, as in torch: a worker killed mid-sample may hold a lock
_STDLIB = sysconfig.get_path("stdlib")
_RESEEDER = "datamod.engine.workers.forkserver"
# Modules for a fork server to preload. None starts CUDA or a thread when it is imported.
_SLOW_IMPORTS = {
    "torchvision",
    "lightning",
    "pytorch_lightning",
    "datamod.integrations.lightning.datamodule",
}

# A worker learns that its parent is gone when the parent's pipe ends close, so no other child
# may keep them open.
_parent_ends: weakref.WeakSet[Connection] = weakref.WeakSet()


def _close_parent_ends() -> None:
    for end in list(_parent_ends):
        with suppress(OSError):
            end.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_close_parent_ends)


class Died(Exception):
    """The worker is gone. The message says how."""


class ProcessWorker:
    """A `PoolWorker` that starts a process, sends it tasks and receives its batches."""

    def __init__(self, spec: FetchSpec, identity: Identity, context: Any) -> None:
        self.identity, self.parent_pid = identity, os.getpid()
        self.connection, theirs = multiprocessing.Pipe()
        self._lifeline, their_lifeline = multiprocessing.Pipe()
        _parent_ends.update([self.connection, self._lifeline])
        with theirs, their_lifeline, _ordinary_start_method():
            context, signals = context or multiprocessing, handled_signals()
            _preload(context)
            # A fork server that starts now would keep the signals blocked for good.
            has_server = context.get_start_method(allow_none=False) == "forkserver"
            self._process = context.Process(
                target=serve,
                args=(theirs, their_lifeline, spec, identity, signals),
                name=f"datamod-worker-{identity.id}",
                daemon=True,
            )
            try:
                with forking_a_worker(), held_back(set() if has_server else signals):
                    self._process.start()
            except (TypeError, AttributeError, pickle.PicklingError) as error:
                annotate(
                    error,
                    "With this start method the dataset, collate_fn and worker_init_fn must "
                    "pickle. Define them at the top of a module, or use "
                    "multiprocessing_context='fork'.",
                )
                raise
        # At exit multiprocessing sends SIGTERM and waits, but the worker may ignore that signal.
        self._kill_at_exit = Finalize(None, self._process.kill, exitpriority=0)
        self._inbox = Inbox(self.connection)
        self.poll, self._is_readable = _poller(self.connection), False
        self._note: Sequence[int] | None = None
        self._unsent: deque[bytes] = deque()
        self._deferred: deque[tuple[EpochSetup | None, Keys, int]] = deque()
        self._unanswered: deque[int] = deque()

    @property
    def has_started(self) -> bool:
        return self._note is not None

    @property
    def has_deferred(self) -> bool:
        return bool(self._deferred)

    def submit(self, setup: EpochSetup | None, indices: Keys, position: int) -> None:
        self._deferred.append((setup, indices, position))
        self.flush()

    def flush(self) -> None:
        # While the worker is busy and the consumer holds a large slot of shared memory, hold the
        # next task back so that it can reuse that slot. That saves one large slot in three.
        while self._deferred and not (self._unanswered and self._inbox.holds_a_large_batch()):
            request = pickling.dump_request(*self._deferred.popleft(), self._inbox.released())
            self._unsent.append(request)
            self._send()

    def _send(self) -> None:
        while self._unsent:
            size = len(self._unsent[0]) + _MESSAGE_OVERHEAD
            if self._unanswered and sum(self._unanswered) + size > _PIPE_BYTES:
                return
            self._unanswered.append(size)
            try:
                self._whole_or_killed(self.connection.send_bytes, self._unsent.popleft())
            except OSError:
                continue  # a dead worker is detected at the next read

    @staticmethod
    def ready(workers: Sequence["ProcessWorker"], seconds: float) -> "ProcessWorker | None":
        """A worker that has an answer or has died, or None after `seconds`."""
        if len(workers) == 1 and (poll := workers[0].poll):  # a fifth of the cost of `wait`
            readable: Sequence[object] = (
                [workers[0].connection] if poll(max(seconds, 0) * 1000) else []
            )
        else:
            readable = wait([worker.connection for worker in workers], seconds)
        for worker in workers:
            if worker.has_answered_or_died(readable):
                return worker
        return None

    def has_answered_or_died(self, readable: Sequence[object]) -> bool:
        self._is_readable = self.connection in readable
        if self._is_readable:
            return self._note is not None or not self._greet()
        # A dead worker's children may hold its pipe open, so check the process too.
        return not readable and not self._process.is_alive()

    def _greet(self) -> bool:
        """Receive the worker's first message, its `Fetcher.note`. False if it has died."""
        with suppress(EOFError, OSError):
            size = self._whole_or_killed(self.connection.recv)
            page = self._whole_or_killed(receive_segment, self.connection, size) if size else None
            self._note = [NO_SAMPLE] if page is None else np.frombuffer(page, np.int64)  # type: ignore[assignment]
        return self._note is not None

    def receive(self) -> Callable[[], Answer]:
        """The answer to the oldest request. Call it only on a worker that is ready."""
        try:
            if self._note is None or not (self._is_readable or self.connection.poll()):
                raise EOFError
            message = self._whole_or_killed(self._inbox.read)
        except (EOFError, OSError):
            raise Died(self._cause_of_death()) from None
        self._unanswered.popleft()
        self._send()  # not flush(): until the message is opened, its slot looks free
        return lambda: self._inbox.open(message)

    def _whole_or_killed(self, transfer: Callable[..., T], *arguments: object) -> T:
        """Run `transfer`, and kill the worker if that is interrupted, as by Ctrl-C.

        Half a message makes the pipe useless. A new worker then redoes the tasks.
        """
        try:
            return transfer(*arguments)
        except (EOFError, OSError):
            raise
        except BaseException:
            self._process.kill()
            self._note = None
            raise

    def _cause_of_death(self) -> str:
        self._process.join(_GRACE_SECONDS)
        if (code := self._process.exitcode) is None:
            return "lost its pipe"
        if code >= 0:
            return f"exited unexpectedly with code {code}"
        was_killed = -code == getattr(signal, "SIGKILL", None)
        hint = ", often a sign that memory ran out" if was_killed else ""
        return f"exited unexpectedly: it is killed by signal: {signal.strsignal(-code)}{hint},"

    def held_slots(self) -> Iterable[MappedSlot]:
        return self._inbox.held().values()

    def sample_position(self) -> int:
        return NO_SAMPLE if self._note is None else int(self._note[0])

    def stack(self) -> str:
        with suppress(EOFError, OSError):
            while self._lifeline.poll():  # a late answer to an earlier question
                self._lifeline.recv()
            self._lifeline.send_bytes(b"")
            if self._lifeline.poll(_GRACE_SECONDS):
                return str(self._lifeline.recv())
        return "  (no answer: it is still starting, or in native code that holds the GIL)"

    @staticmethod
    def stop(workers: Sequence["ProcessWorker"], patient: bool = True) -> None:
        """Give the workers a moment to exit and flush their output, then kill them."""
        workers = [worker for worker in workers if worker.parent_pid == os.getpid()]
        for worker in workers:
            worker.connection.close()
        deadline = time.monotonic() + (_FINISH_SECONDS if patient else 0)
        try:
            for worker in workers:
                worker.join(max(deadline - time.monotonic(), 0))
        finally:
            for worker in workers:
                worker.kill()

    def join(self, seconds: float) -> None:
        self._process.join(seconds)

    def kill(self) -> None:
        self._process.kill()
        self._process.join()
        self._kill_at_exit.cancel()
        self._lifeline.close()
        self.parent_pid, self._note = 0, None
        with suppress(ValueError):  # other code has already reaped the process
            self._process.close()
        del self._inbox


def _poller(connection: Connection) -> Callable[[float], object] | None:
    if sys.platform != "linux":
        return None
    poller = select.poll()
    poller.register(connection, select.POLLIN)
    return poller.poll


def _preload(context: BaseContext) -> None:
    """Have a fork server that has not started yet preload the modules that workers need."""
    if sys.platform != "linux" or context.get_start_method(allow_none=False) != "forkserver":
        return
    if _RESEEDER not in (listed := forkserver_preloads()):
        wanted = ["torch", "datamod.engine.loader", *sorted(_imported_by_users() & _SLOW_IMPORTS)]
        multiprocessing.set_forkserver_preload(list(dict.fromkeys([*listed, *wanted, _RESEEDER])))


def _imported_by_users() -> set[str]:
    """The names of the modules that users' own modules import from, and of their top packages."""
    names = set()
    for module in list(sys.modules.values()):
        held = getattr(module, "__dict__", {})  # avoids triggering a lazy module's __getattr__
        if _is_users(held):
            for value in list(held.values()):
                if issubclass(type(value), ModuleType):
                    names.add(value.__name__)
                elif issubclass(type(value), type | FunctionType):
                    names.add(str(value.__module__))
    return names | {name.partition(".")[0] for name in names}


def _is_users(module_globals: dict[str, object]) -> bool:
    name, path = module_globals.get("__name__"), module_globals.get("__file__")
    if not isinstance(path, str):  # a notebook's __main__, or a built-in module
        return name == "__main__"
    is_installed = path.startswith(_STDLIB) or "site-packages" in path or "dist-packages" in path
    return not is_installed and str(name).partition(".")[0] != "datamod"


@contextmanager
def _ordinary_start_method() -> Iterator[None]:
    if foreign := foreign_start_method():
        multiprocessing.set_start_method(None, force=True)  # the platform's default
    try:
        yield
    finally:
        if foreign:
            multiprocessing.set_start_method(foreign, force=True)
