"""Requests with bounded retries, and errors that name the file and range."""

import errno
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from datamod.config.urls import is_url, without_secrets
from datamod.datasets.remote.clients import Client, StoredFile, client_for
from datamod.errors import ConfigError, StorageError

T = TypeVar("T")
Item = TypeVar("Item")
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 10.0  # seconds
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_jitter = random.SystemRandom()  # the seeded generators are the samples'


@dataclass(frozen=True)
class Storage:
    timeout: float = 30.0  # seconds without a byte
    retries: int = 6

    def stat(self, url: str) -> StoredFile | None:
        """None for a folder. Raises FileNotFoundError."""
        return self._ask(url, f"look up {url}", lambda client: client.stat(url))

    def below(self, folder: str, depth: int | None = None) -> list[str | StoredFile]:
        return self._ask(folder, f"list {folder}", lambda client: client.below(folder, depth))

    def read(self, file: StoredFile, start: int, stop: int) -> bytes:
        """Exactly these bytes."""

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

    def download(self, file: StoredFile, target: Path) -> None:
        def request(client: Client) -> None:
            client.download(file.url, target)
            if file.size not in (None, size := target.stat().st_size):
                raise OSError(f"{size:,} of {file.size:,} bytes came")

        self._ask(file.url, f"download {file.url}", request, file)
        with target.open("r+b") as written:
            os.fsync(written.fileno())

    def require_unchanged(self, file: StoredFile) -> None:
        self._ask(file.url, f"look up {file.url}", lambda client: _compare(client, file))

    def _ask(
        self, url: str, what: str, request: Callable[[Client], T], file: StoredFile | None = None
    ) -> T:
        attempts = 1 + self.retries if is_url(url) else 1
        for attempt in range(attempts):
            if attempt:
                pause = min(FIRST_PAUSE * 2 ** (attempt - 1), LONGEST_PAUSE)
                time.sleep(pause * _jitter.uniform(0.5, 1))
            try:
                return request(client_for(url, self.timeout))
            except (ConfigError, MemoryError):
                raise
            except Exception as error:  # each client has kinds of its own
                if getattr(error, "errno", None) in DISK_FULL:
                    raise
                is_absent = isinstance(error, FileNotFoundError)
                cause = without_secrets(str(error), url).strip() or type(error).__name__
            # Raised out here, since a client's own error may quote a secret.
            if is_absent and file is None:
                raise FileNotFoundError(url)
            if file and attempt in (0, attempts - 1) and (fault := _fault_of(file, self.timeout)):
                raise fault
        tries = f", in {attempts} attempts" if attempts > 1 else ""
        raise StorageError(
            f"Cannot {what}{tries}: {cause[:300].rstrip('.')}.\n"
            "Check the storage and your access to it. A run goes on from its last checkpoint."
        )


def changed(url: str, how: str = "has changed") -> StorageError:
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
    """What no retry would mend."""
    try:
        _compare(client_for(file.url, timeout), file)
    except Exception as error:
        return error if isinstance(error, StorageError) else None
    return None


def in_parallel(work: Callable[[Item], T], items: Iterable[Item], threads: int) -> Iterator[T]:
    """The results in order, with few of them waiting. The threads end with it."""
    with ThreadPoolExecutor(threads) as pool:
        running: deque[Future[T]] = deque()
        try:
            for item in items:
                running.append(pool.submit(work, item))
                if len(running) > threads:
                    yield running.popleft().result()
            while running:
                yield running.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
