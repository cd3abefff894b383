"""The cache's folder, and the paths and lock of each entry in it.

The folder may hold the user's files too, so only names of our exact pattern are ever touched.
"""

import errno
import os
import re
import shutil
import socket
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

ID_LENGTH = 24
DISK_FULL = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
_OURS = re.compile(rf"([0-9a-f]{{{ID_LENGTH}}})\.(?:entry|draft)")
_BUILDER = re.compile(r"(?P<machine>[0-9a-f]{8})-(?P<process>[0-9]{1,9})-[0-9a-f]{32}")
_LONGEST_PAUSE = 24 * 3600  # seconds, between the writes of a build that is still running


def cache_folder() -> Path:
    """`DATAMOD_CACHE`, or else the user's cache folder for this platform."""
    folder = os.environ.get("DATAMOD_CACHE") or platformdirs.user_cache_dir("datamod", False)
    return Path(folder).expanduser().absolute()


class CachePlace:
    """The paths of one cache key: its entry, its lock, and a draft folder for each builder.

    The lock only avoids duplicate work. Without it, each builder fills its own folder, and the
    first to rename its folder makes the entry.
    """

    def __init__(self, id: str) -> None:
        self.id, self.folder = id, cache_folder() / "entries"
        self.entry, self.draft = self.folder / f"{id}.entry", self.folder / f"{id}.draft"
        self.lock = FileLock(self.folder / f"{id}.lock")

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Tries to take the lock without waiting, and yields whether it succeeded."""
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            self.lock.release()

    @contextmanager
    def own_draft(self) -> Iterator[Path]:
        """A folder that no other builder writes to. It is removed unless it has been renamed."""
        folder = self.draft / f"{_machine()}-{os.getpid()}-{uuid.uuid4().hex}"
        folder.mkdir(parents=True)
        try:
            yield folder
        finally:
            with suppress(OSError):
                _remove(folder)
                self.draft.rmdir()  # unless another builder has a folder there

    def size(self) -> int:
        """The bytes of the entry and the draft."""
        size = 0
        for folder in (self.entry, self.draft):
            with suppress(OSError):  # it may be renamed or removed meanwhile
                size += sum(file.lstat().st_size for file in folder.rglob("*") if file.is_file())
        return size

    def drop_entry(self) -> None:
        """Deletes the entry by way of a rename, so that no reader sees half of it."""
        with self.own_draft() as folder, suppress(FileNotFoundError):
            self.entry.rename(folder / "dropped")

    def drop_abandoned_drafts(self) -> None:
        """Deletes the folders of dead builders. The caller holds the lock."""
        if self.draft.is_dir() and not self.draft.is_symlink():
            for folder in filter(_is_abandoned, self.draft.iterdir()):
                _remove(folder)
            with suppress(OSError):
                self.draft.rmdir()
        else:
            _remove(self.draft)

    def empty(self) -> None:
        """Deletes the entry and all drafts. The caller holds the lock."""
        _remove(self.draft)
        self.drop_entry()


def _machine() -> str:
    return f"{zlib.crc32(os.fsencode(socket.gethostname())):08x}"


def _is_abandoned(folder: Path) -> bool:
    """Whether a draft's builder is dead. A free lock is no proof, as locks may be per machine."""
    if not (builder := _BUILDER.fullmatch(folder.name)):
        return True
    if builder["machine"] == _machine() and has_ended(int(builder["process"])):
        return True
    try:
        last_write = max(path.lstat().st_mtime for path in (folder, *folder.iterdir()))
    except OSError:  # its builder has just finished
        return False
    return time.time() - last_write > _LONGEST_PAUSE


def has_ended(process: int) -> bool:
    """Whether no process has this id. Always True on Windows."""
    # On Windows os.kill would end the process, and locks hold across machines.
    if os.name != "posix":
        return True
    try:
        os.kill(process, 0)
    except OSError as error:
        return isinstance(error, ProcessLookupError)
    return False


def _remove(path: Path) -> None:
    with suppress(FileNotFoundError):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()


def places() -> list[CachePlace]:
    """The `CachePlace` of every key that has an entry or a draft."""
    matches = (_OURS.fullmatch(path.name) for path in (cache_folder() / "entries").glob("*"))
    return [CachePlace(id) for id in sorted({match[1] for match in matches if match})]


def show_size(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes))
