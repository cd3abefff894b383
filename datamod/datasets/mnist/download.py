"""Fetching published files once, however many ranks ask for them."""

import hashlib
import logging
import time
from collections.abc import Mapping
from http.client import HTTPException, IncompleteRead
from pathlib import Path
from urllib.error import HTTPError
from urllib.request import urlopen

from filelock import FileLock

from datamod.system.atomic_write import write_atomically
from datamod.system.progress import progress_bar

log = logging.getLogger("datamod")

TIMEOUT = 30  # seconds of silence
PAUSES = (1, 2, 4)  # seconds before each further attempt at a file
MAX_BYTES = 100_000_000  # of one file
_BLOCK = 1 << 16
_BUSY = (408, 429, 500, 502, 503, 504)


class DownloadError(Exception):
    """The message names the address or the folder, and the cause."""


def download(url: str, checksums: Mapping[str, str], folder: Path) -> None:
    """Fetch the files that `folder` lacks from under `url`. `checksums` holds their MD5s."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".download.lock"):
            for name, md5 in checksums.items():
                if not (folder / name).exists():
                    write_atomically(folder / name, _fetch(f"{url.rstrip('/')}/{name}", md5))
    except OSError as error:
        raise DownloadError(f"cannot write to {folder}: {error.strerror}") from None


def _fetch(url: str, md5: str) -> bytes:
    pauses = list(PAUSES)
    while True:
        try:
            return _fetch_once(url, md5)
        except (OSError, HTTPException, ValueError) as error:
            if not pauses or not _may_pass(error):
                raise DownloadError(f"{url}: {error}") from None
            log.warning("%s: %s. Trying again in %g s.", url, error, pauses[0])
            time.sleep(pauses.pop(0))


def _may_pass(error: Exception) -> bool:
    """A busy server or a broken connection may; a wrong address or a wrong file will not."""
    if isinstance(error, HTTPError):
        return error.code in _BUSY
    return not isinstance(error, ValueError)


def _fetch_once(url: str, md5: str) -> bytes:
    content = bytearray()
    with (
        urlopen(url, timeout=TIMEOUT) as response,
        progress_bar(f"Downloading {url.rpartition('/')[2]}", response.length) as advance,
    ):
        while block := response.read(_BLOCK):
            content += block
            advance(len(block))
            if len(content) > MAX_BYTES:
                raise ValueError(f"it has more than {MAX_BYTES:,} bytes")
        if response.length:  # what the server has promised and not sent
            raise IncompleteRead(bytes(content), response.length)
    if (found := hashlib.md5(content, usedforsecurity=False).hexdigest()) != md5:
        raise ValueError(
            f"the {len(content):,} bytes that came have the checksum {found}, not {md5}"
        )
    return bytes(content)
