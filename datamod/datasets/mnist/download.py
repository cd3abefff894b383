"""Fetching published files once, however many ranks ask for them."""

import hashlib
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from datamod.system.progress import progress_bar

TIMEOUT = 30  # seconds of silence
MAX_BYTES = 100_000_000  # of one file
_BLOCK = 1 << 16


class DownloadError(Exception):
    """The message names the address or the folder, and the cause."""


def download(url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """Fetch the files that `folder` lacks from under `url`. `checksums` holds their MD5s."""
    try:
        with _locked(folder):
            for name, md5 in checksums.items():
                if not (folder / name).exists():
                    _fetch(f"{url.rstrip('/')}/{name}", md5, folder / name)
    except OSError as error:
        raise DownloadError(f"cannot write to {folder}: {error.strerror}") from None


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Makes the folder. A failure leaves neither the lock nor a new, empty folder."""
    path, new_folders = folder / ".download.lock", []
    lock = FileLock(path)
    try:
        while not lock.is_locked:
            new_folders += [each for each in path.parents if not each.exists()]
            folder.mkdir(parents=True, exist_ok=True)
            with suppress(FileNotFoundError):  # another rank has failed, and removed the folder
                lock.acquire()
        yield
    except BaseException:
        if lock.is_locked:  # after its release, the file may be another rank's
            with suppress(OSError):
                path.unlink()
        raise
    finally:
        lock.release()
        for each in sorted(new_folders, reverse=True):
            with suppress(OSError):  # it is not empty
                each.rmdir()


def _fetch(url: str, md5: str, path: Path) -> None:
    draft = path.with_name(f".{path.name}.part")  # one name, so that kills leave no pile of them
    digest = hashlib.md5(usedforsecurity=False)
    try:
        with (
            draft.open("wb") as file,
            urlopen(url, timeout=TIMEOUT) as response,
            progress_bar(f"Downloading {path.name}", response.length) as advance,
        ):
            while file.tell() <= MAX_BYTES and (block := response.read(_BLOCK)):
                file.write(block)
                digest.update(block)
                advance(len(block))
            if digest.hexdigest() != md5:
                raise ValueError(
                    f"the {file.tell():,} bytes that came have the checksum "
                    f"{digest.hexdigest()}, not {md5}"
                )
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)
    except (OSError, HTTPException, ValueError) as error:
        raise DownloadError(f"{url}: {error}") from None
    finally:
        draft.unlink(missing_ok=True)
