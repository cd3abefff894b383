"""The size-limited disk cache for blocks of shard rows, shared by all processes of a machine.

There is no separate index. A block appears by an atomic rename of its draft, the kernel holds the
locks, and the count of used bytes is raised before a write. So a killed process leaves nothing to
repair: at worst the count is too high until the folder is next scanned.
"""

import os
import sys
import time
import uuid
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO, NamedTuple

from filelock import FileLock

from datamod.datasets.cache.places import DISK_FULL, has_ended, show_size
from datamod.datasets.shards.fetch import framing
from datamod.errors import StorageError

_STRIPES = 512  # lock files, which the blocks share by a hash
_POLL = 0.002  # seconds
_FREED_SHARE = 1 / 16  # of the limit, evicted beyond the need so that the folder is seldom scanned
_LATEST = 2**30  # seconds; released blocks get an mtime below this, so they sort before all others
_STALE = 3600  # seconds after which a reader's claims are ignored, as if it had been killed


class BlockContent(NamedTuple):
    """The bytes of a block that is about to be cached, and their total size."""

    size: int
    chunks: Iterable[bytes | memoryview]

    @classmethod
    def of(cls, records: list[bytes]) -> "BlockContent":
        """The block of these records, preceded by the table that locates and checks them."""
        table = framing.table_of(records)
        return cls(len(table) + sum(map(len, records)), [table, *records])


@dataclass(frozen=True)
class BlockCache:
    """One dataset's blocks in a shared folder of at most `limit` bytes.

    `variant` starts the file names, and tells apart blocks of the same data that are cut or decoded
    in other ways.
    """

    folder: Path
    limit: int
    variant: str

    def open(self, block: int, fetch: Callable[[], BlockContent]) -> BinaryIO:
        """Opens a block. If it is missing, one process calls `fetch` while the others wait."""
        try:
            return self.open_cached(block)
        except FileNotFoundError:
            pass
        stripe = zlib.crc32(self._name(block).encode()) % _STRIPES
        with suppress(OSError):
            os.mkdir(self.folder)  # if the cache has been cleared under the run
        with self._refusing(), self._locked(str(stripe)):
            with suppress(FileNotFoundError):
                return self.open_cached(block)
            return self._write(block, self.folder / f"{stripe}.draft", fetch())

    def open_cached(self, block: int) -> BinaryIO:
        return open(self._path(block), "rb", buffering=0)

    @contextmanager
    def writing(self, group: int) -> Iterator[Callable[[int, BlockContent], None]]:
        """Locks a group of blocks for this thread, and yields a function to cache a block."""
        lock = f"group-{zlib.crc32(self._name(group).encode()) % _STRIPES}"
        draft = self.folder / f"{lock}.draft"
        with self._refusing(), self._locked(lock):
            yield lambda block, content: self._write(block, draft, content).close()

    def has(self, block: int) -> bool:
        return os.path.exists(self._path(block))

    def drop(self, block: int) -> None:
        with suppress(OSError):
            os.unlink(self._path(block))

    def trim(self) -> None:
        """Evicts blocks down to the limit, which may be lower than in the last run."""
        with self._refusing(), self._locked("count"):
            self._note_used(self._evict(0))

    def claim(self, reader: Path, blocks: Sequence[int]) -> None:
        """Records the blocks that a reader still needs. They are evicted last, in this order."""
        with suppress(OSError):  # without the claim, a block may be fetched twice
            names = "\n".join(map(self._name, blocks))
            (draft := reader.with_suffix(".claiming")).write_text(names)
            draft.replace(reader)

    def new_reader(self) -> Path:
        """A path for the file of one reader's claims."""
        return self.folder / f"{os.getpid()}-{uuid.uuid4().hex[:8]}.claims"

    def release(self, block: int) -> None:
        """Marks a block to be evicted first, because an epoch reads each block only once."""
        with suppress(OSError):
            os.utime(self._path(block), (0, _LATEST - time.time() % _LATEST))

    def _name(self, block: int) -> str:
        return f"{self.variant}-{block}.block"

    def _path(self, block: int) -> str:
        return f"{self.folder}{os.sep}{self._name(block)}"

    def _write(self, block: int, draft: Path, content: BlockContent) -> BinaryIO:
        """Writes a block by way of `draft`, whose lock the caller holds, and opens it."""
        draft.unlink(missing_ok=True)
        try:
            with self._reserved(draft, content.size) as file:
                file.writelines(content.chunks)
            with self._locked("count"):  # or a scan of the folder might miss the renamed file
                draft.replace(self._path(block))
                return self.open_cached(block)
        except BaseException:
            draft.unlink(missing_ok=True)
            raise

    def _reserved(self, draft: Path, size: int) -> BinaryIO:
        """Opens `draft` for writing, once the cache has room for `size` more bytes."""
        if size > self.limit:
            raise StorageError(
                f"dataset.cache_limit={show_size(self.limit)} is less than one block, of "
                f"{show_size(size)}.\nRaise it to {show_size(8 * size)} or more."
            )
        while True:
            with self._locked("count"):
                if (used := self._used()) + size > self.limit:
                    used = self._evict(size)
                if used + size <= self.limit:
                    self._note_used(used + size)
                    file = draft.open("wb")
                    file.truncate(size)
                    return file
            time.sleep(10 * _POLL)  # the space is taken by drafts that others are writing

    def _used(self) -> int:
        try:
            return int((self.folder / "used").read_bytes())
        except (FileNotFoundError, ValueError):
            return self.limit + 1

    def _note_used(self, used: int) -> None:
        descriptor = os.open(self.folder / "used", os.O_WRONLY | os.O_CREAT, 0o666)
        with open(descriptor, "wb", buffering=0) as file:
            file.write(b"%20d" % used)

    def _evict(self, wanted: int) -> int:
        """Makes room for `wanted` bytes if it can, and returns the bytes in use."""
        used, claimed = 0, dict[str, int]()
        blocks: list[tuple[bool, float, int, str]] = []
        for entry in (each for each in os.scandir(self.folder) if not each.name.endswith(".lock")):
            with suppress(FileNotFoundError):
                if entry.name.endswith(".block"):
                    status, is_own = entry.stat(), entry.name.startswith(self.variant)
                    blocks.append((is_own, status.st_mtime, status.st_size, entry.name))
                    used += status.st_size
                elif entry.name.endswith(".draft"):
                    used += self._size_unless_abandoned(Path(entry.path))
                elif entry.name.endswith((".claims", ".claiming")):
                    for place, name in enumerate(_claims(Path(entry.path)), 1):
                        claimed[name] = max(place, claimed.get(name, 0))
        if used + wanted <= self.limit:
            return used
        for *_, size, name in sorted(blocks, key=lambda each: (claimed.get(each[-1], 0), each)):
            if used + wanted <= self.limit * (1 if name in claimed else 1 - _FREED_SHARE):
                break
            with suppress(PermissionError):  # Windows keeps a file that is open
                (self.folder / name).unlink(missing_ok=True)
                used -= size
        return used

    def _size_unless_abandoned(self, draft: Path) -> int:
        """A draft's size; or 0 if nobody holds its lock, in which case it is deleted."""
        try:
            with self._locked(draft.stem, waits=False):
                draft.unlink()
            return 0
        except (BlockingIOError, TimeoutError):
            return draft.stat().st_size

    @contextmanager
    def _locked(self, name: str, waits: bool = True) -> Iterator[None]:
        path = f"{self.folder}{os.sep}{name}.lock"
        if sys.platform == "win32":
            with FileLock(path).acquire(poll_interval=_POLL, blocking=waits):
                yield
            return
        # filelock polls, and the three locks that a block needs would cost as much as its fetch.
        import fcntl

        descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            yield
        finally:
            fcntl.flock(descriptor, fcntl.LOCK_UN)  # a forked process may have the descriptor too
            os.close(descriptor)

    @contextmanager
    def _refusing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            way_out = "Make it a writable folder with file locks"
            if error.errno in DISK_FULL:
                way_out = f"Free some space, lower dataset.cache_limit={show_size(self.limit)}"
            raise StorageError(
                f"Cannot keep a block in {self.folder}: {error.strerror or error}.\n{way_out}, or "
                "set DATAMOD_CACHE to another folder."
            ) from None


def _claims(reader: Path) -> list[str]:
    """The names in a reader's file of claims. A dead reader's file is deleted."""
    process = int(reader.name.partition("-")[0])
    has_gone = process != os.getpid() and os.name == "posix" and has_ended(process)
    if has_gone or time.time() - reader.stat().st_mtime > _STALE:
        with suppress(PermissionError):
            reader.unlink()
        return []
    return reader.read_text().split()
