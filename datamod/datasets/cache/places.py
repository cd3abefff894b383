"""Where the cache keeps things. Its folder may hold other files too, so names are strict."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs
from filelock import FileLock, Timeout

ID_LENGTH = 24
_OURS = re.compile(rf"([0-9a-f]{{{ID_LENGTH}}})\.(?:entry|draft)")


def cache_folder() -> Path:
    folder = os.environ.get("DATAMOD_CACHE") or platformdirs.user_cache_dir("datamod", False)
    return Path(folder).expanduser().absolute()


class Place:
    """One key's entry, the draft that becomes it, and the lock that guards writing to either."""

    def __init__(self, id: str) -> None:
        self.id, self.folder = id, cache_folder() / "entries"
        self.entry, self.draft = self.folder / f"{id}.entry", self.folder / f"{id}.draft"
        self.lock = FileLock(self.folder / f"{id}.lock")

    @contextmanager
    def if_idle(self) -> Iterator[bool]:
        """Holds the lock and gives True, unless someone is building here."""
        try:
            self.lock.acquire(blocking=False)
        except Timeout:
            yield False
            return
        try:
            yield True
        finally:
            self.lock.release()

    def empty(self) -> None:
        """Needs the lock. The entry goes in one step, so that no reader sees half of it."""
        self.drop_draft()
        with suppress(FileNotFoundError):
            self.entry.rename(self.draft)
        self.drop_draft()

    def drop_draft(self) -> None:
        if self.draft.is_dir() and not self.draft.is_symlink():
            shutil.rmtree(self.draft)
        else:
            self.draft.unlink(missing_ok=True)


def places() -> list[Place]:
    """Those that hold an entry or a draft."""
    matches = (_OURS.fullmatch(path.name) for path in (cache_folder() / "entries").glob("*"))
    return [Place(id) for id in sorted({match[1] for match in matches if match})]


def show_size(nbytes: float) -> str:
    from rich.filesize import decimal

    return decimal(int(nbytes))
