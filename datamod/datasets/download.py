"""Fetching published files once, however many ranks ask for them."""

import hashlib
import os
from collections.abc import Mapping
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from filelock import FileLock

from datamod.progress import progress_bar

TIMEOUT = 30  # seconds of silence
MAX_BYTES = 100_000_000  # of one file
_BLOCK = 1 << 16


class DownloadError(Exception):
    """The message names the address or the folder, and the cause."""


def download(url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """Fetch the files that `folder` lacks from under `url`. `checksums` holds their MD5s."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            for name, md5 in checksums.items():
                if not (folder / name).exists():
                    _fetch(f"{url.rstrip('/')}/{name}", md5, folder / name)
    except OSError as error:
        raise DownloadError(f"cannot write to {folder}: {error.strerror}") from None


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
