"""Downloads and verifies the MNIST files, under a lock so that only one rank fetches them."""

import hashlib
from collections.abc import Mapping
from pathlib import Path

from filelock import FileLock

from datamod.config.urls import split_query
from datamod.datasets.remote.storage import Storage
from datamod.errors import StorageError
from datamod.system.atomic_write import write_atomically
from datamod.system.progress import progress_bar

MAX_BYTES = 100_000_000  # of one file


class DownloadError(Exception):
    """A failed download. The message names the address or the folder, and the cause."""


def download(url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """Fetch the files that `folder` lacks from under `url`. `checksums` holds their MD5s."""
    base, query = split_query(url)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(folder / ".download.lock"),
            progress_bar(f"Downloading {url}", len(checksums)) as advance,
        ):
            for name, md5 in checksums.items():
                if not (folder / name).exists():
                    content = _fetch(f"{base.rstrip('/')}/{name}{query}", md5)
                    write_atomically(folder / name, content)
                advance(1)
    except OSError as error:
        raise DownloadError(f"cannot write to {folder}: {error.strerror}") from None


def _fetch(url: str, md5: str) -> bytes:
    try:
        content = Storage(retries=3).read_whole(url, MAX_BYTES)
    except FileNotFoundError:
        raise DownloadError(f"{url} is missing (404)") from None
    except StorageError as error:
        raise DownloadError(str(error).partition(".\n")[0]) from None
    if (found := hashlib.md5(content, usedforsecurity=False).hexdigest()) != md5:
        raise DownloadError(
            f"{url}: the {len(content):,} bytes that came have the checksum {found}, not {md5}"
        )
    return content
