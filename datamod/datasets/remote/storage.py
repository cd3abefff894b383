"""`Storage` reads and writes files on a disk or at a URL, with retries and clear errors."""

import errno
import random
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Generic, TypeVar

from datamod.config.urls import is_url
from datamod.datasets.cache.places import DISK_FULL
from datamod.datasets.remote.clients import Client, Listing, StoredFile, send
from datamod.datasets.remote.failures import failure_of
from datamod.errors import ConfigError, StorageError

T = TypeVar("T")
Item = TypeVar("Item")
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0  # seconds

_jitter = random.SystemRandom()  # leaves the seeded generators, which samples use, untouched
_bans: dict[str, float] = {}  # for each host, the time at which its Retry-After ends


class DeniedError(StorageError):
    """The server refuses access."""


class BusyError(StorageError):
    """The server answers with an error that may pass on a later attempt."""


class UnreachableError(StorageError):
    """The server does not answer."""


@dataclass(frozen=True)
class Storage:
    """The settings of requests. It holds no connection, so it can be sent to any process."""

    timeout: float = 30.0  # seconds without a byte
    retries: int = 6
    longest_wait: float = 600.0  # the longest Retry-After that is obeyed, in seconds

    def stat(self, url: str) -> StoredFile | None:
        """The file, or None for a folder. Raises FileNotFoundError."""
        return self._ask(url, f"look up {url}", lambda client: client.stat(url))

    def below(self, folder: str, depth: int | None = None) -> Listing:
        return self._ask(folder, f"list {folder}", lambda client: client.below(folder, depth))

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        """The bytes from `start` to `stop`. A shorter answer counts as a failed request."""

        def request(client: Client) -> bytes:
            content = client.read(file.url, start, stop)
            if len(content) == file.size != stop - start:
                raise StorageError(
                    f"The server of {file.url} sends the whole file when it is asked for a part."
                    "\nUse one that honours the Range header, or copy the files to a disk."
                )
            if len(content) != stop - start:
                raise OSError(f"{len(content):,} bytes came")
            return content

        what = f"read bytes {start:,} to {stop:,} of {file.url}"
        return self._ask(file.url, what, request, file) if stop > start else b""

    def read_whole(self, url: str, limit: int | None = None) -> bytes:
        """A small file's bytes, even from a server that has no ranges. Raises FileNotFoundError."""
        if (file := self.stat(url)) is None:
            raise FileNotFoundError(url)
        if limit and (file.size or 0) > limit:
            raise StorageError(f"{url} has more than {limit:,} bytes.\nCheck the address.")
        with TemporaryDirectory() as folder:
            self.download(file, copy := Path(folder, "copy"))
            return copy.read_bytes()

    def download(self, file: StoredFile, target: Path) -> None:
        def request(client: Client) -> None:
            client.download(file.url, target)
            if file.size not in (None, size := target.stat().st_size):
                raise OSError(f"{size:,} of {file.size:,} bytes came")

        self._ask(file.url, f"download {file.url}", request, file)

    def upload(self, source: Path, url: str) -> None:
        """Uploads the file atomically. Raises DeniedError if writing is not allowed."""

        def request(client: Client) -> None:
            try:
                client.upload(source, url)
            except OSError as error:
                if error.errno == errno.EROFS:
                    raise PermissionError(error.strerror) from None
                if error.errno in DISK_FULL or isinstance(error, FileNotFoundError):
                    raise StorageError(
                        f"Cannot write {url}: {error.strerror or 'its folder is missing'}.\n"
                        "Make room for it, or choose another place."
                    ) from None
                raise

        self._ask(url, f"write {url}", request)

    def require_unchanged(self, file: StoredFile) -> None:
        self._ask(file.url, f"look up {file.url}", lambda client: _compare(client, file))

    def _ask(
        self, url: str, what: str, request: Callable[[Client], T], file: StoredFile | None = None
    ) -> T:
        """Sends a request, and retries it with backoff. `what` completes "Cannot ..." in the error.

        With a `file`, a failure first prompts a check on whether the file has changed or gone.
        """
        attempts = 1 + self.retries if is_url(url) else 1
        host = url.partition("://")[2].partition("/")[0]
        for attempt in range(1, attempts + 1):
            self._outwait_ban(host, what)
            try:
                return send(url, self.timeout, request)
            except (ConfigError, MemoryError):
                raise
            except Exception as error:
                if getattr(error, "errno", None) in DISK_FULL:
                    raise
                failure = failure_of(error, url)
            # Raised outside the except block, because the chained client error may quote a secret.
            if failure.is_absent and file is None:
                raise FileNotFoundError(url)
            if failure.wait:
                _bans[host] = time.monotonic() + failure.wait
            elif file and attempt in (1, attempts) and (fault := _fault_of(file, self.timeout)):
                raise fault
            if failure.is_absent or failure.is_denied or attempt == attempts:
                break
            pause = min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE)
            _pause(pause * _jitter.uniform(0.5, 1))
        kind = BusyError if failure.is_answered else UnreachableError
        tries = f", in {attempt} attempts" if attempt > 1 else ""
        raise (DeniedError if failure.is_denied else kind)(
            f"Cannot {what}{tries}: {failure.cause}.\n"
            "Check the storage and your access to it. A run goes on from its last checkpoint."
        )

    def _outwait_ban(self, host: str, what: str) -> None:
        left = _bans.get(host, 0) - time.monotonic()
        if left > self.longest_wait:
            raise StorageError(
                f"Cannot {what}: the server asks for a wait of {left:,.0f} seconds.\n"
                "Run again after that. A run goes on from its last checkpoint."
            )
        if left > 0:
            _pause(left)


def changed(url: str, how: str = "has changed") -> StorageError:
    """The error for a file that differs from the one that was indexed."""
    return StorageError(
        f"{url} {how} since it was indexed.\nRestore it, or start a new run. While a run reads a "
        "file, save new data under another name."
    )


def _compare(client: Client, file: StoredFile) -> None:
    now = None
    with suppress(FileNotFoundError):
        now = client.stat(file.url)
    if now is None:
        raise changed(file.url, "has gone missing")
    if now.size is not None and file.size is not None and now.size < file.size:
        raise changed(file.url, f"has been cut short, from {file.size:,} to {now.size:,} bytes,")
    if (now.size, now.version) != (file.size, file.version):
        raise changed(file.url)


def _fault_of(file: StoredFile, timeout: float) -> StorageError | None:
    """The error for a file that has changed or gone, which no retry would mend; or None."""
    try:
        send(file.url, timeout, partial(_compare, file=file))
    except Exception as error:
        return error if isinstance(error, StorageError) else None
    return None


class _PendingCall(threading.Thread, Generic[T]):
    """One call on its own daemon thread, so that a stalled request cannot block the exit."""

    def __init__(self, call: Callable[[], T]) -> None:
        super().__init__(daemon=True)
        self._call = call
        self._outcome: Future[T] = Future()
        self.is_cancelled = threading.Event()
        self.start()

    def run(self) -> None:
        try:
            self._outcome.set_result(self._call())
        except BaseException as error:
            self._outcome.set_exception(error)

    def result(self) -> T:
        while not self._outcome.done():
            wait([self._outcome], timeout=0.2)  # an endless wait can miss Ctrl-C
        self.join()
        return self._outcome.result()


def _pause(seconds: float) -> None:
    """Sleeps before a retry. Raises CancelledError if the thread's call is cancelled."""
    thread = threading.current_thread()
    is_cancelled = thread.is_cancelled if isinstance(thread, _PendingCall) else threading.Event()
    if is_cancelled.wait(seconds):
        raise CancelledError


def in_parallel(work: Callable[[Item], T], items: Iterable[Item], threads: int) -> Iterator[T]:
    """Yields `work(item)` for each item in order, with at most `threads` running or waiting.

    The threads end with the iteration. Only after Ctrl-C are they left to finish their requests.
    """
    running: deque[_PendingCall[T]] = deque()
    is_interrupted = False
    try:
        for item in items:
            running.append(_PendingCall(partial(work, item)))
            if len(running) >= threads:
                yield running[0].result()
                running.popleft()
        while running:
            yield running[0].result()
            running.popleft()
    except (KeyboardInterrupt, SystemExit):
        is_interrupted = True
        raise
    finally:
        for task in running:
            task.is_cancelled.set()
        if not (is_interrupted or sys.is_finalizing()):
            for task in running:
                task.join()
