"""Checksums of a dataset's files, by which a checkpoint tells whether the data has changed.

They cover each file's size and bytes, but not its path or time, so copies match. Checkpoints store
the checksums, so the way they are computed must never change.
"""

import os
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from datamod.datasets.cache import arrays_of
from datamod.datasets.cache.building import Files

Item = TypeVar("Item")

MOST_BYTES, MOST_FILES = 256 << 20, 100_000  # above either limit, the data is only sampled
_BLOCKS, _PROBE = 4096, 16 << 10  # larger data is cut into blocks, and each one's start is read
_PIECE = 1 << 20  # bytes in one read
_THREADS, _FILES_IN_A_TASK = 8, 1024  # on a network file system, each call is a round trip


def checksums(files: Files) -> Iterator[bytes]:
    """The files' sizes and checksums. Of large data, only evenly spread pieces are read."""
    sizes = _of_each(_size, files)
    yield sizes.tobytes()
    if sizes.sum() <= MOST_BYTES and len(files) <= MOST_FILES:
        yield _of_each(_checksum, files).tobytes()
        return
    probes = [(files[number], start) for number, start in _probes(sizes)]
    yield _of_each(lambda probe: _checksum(probe[0], probe[1], _PROBE), probes).tobytes()


def whole_checksums(files: Files, caches: bool) -> Iterator[bytes]:
    """The sizes and checksums of whole files. With `caches`, large ones are read only once."""

    def read() -> tuple[dict[str, np.ndarray], dict[str, object]]:
        return {"checksums": _of_each(_checksum, files)}, {}

    sizes = _of_each(_size, files)
    yield sizes.tobytes()
    is_kept = caches and bool(sizes.sum() > MOST_BYTES)
    yield arrays_of(is_kept, "checksums", files[0], files, {}, read).arrays["checksums"].tobytes()


def buffer_checksums(buffers: Iterable[np.ndarray | memoryview | bytes]) -> Iterator[bytes]:
    """Like `checksums`, for contiguous arrays or other buffers in memory."""
    views = [np.frombuffer(buffer, np.uint8) for buffer in buffers]
    sizes = np.array([len(view) for view in views], "<i8")
    yield sizes.tobytes()
    if sizes.sum() > MOST_BYTES:
        views = [views[number][start : start + _PROBE] for number, start in _probes(sizes)]
    yield np.array([zlib.crc32(view.data) for view in views], "<i8").tobytes()


def _probes(sizes: np.ndarray) -> Iterator[tuple[int, int]]:
    """The file and the offset of each piece to read, spread evenly over all the bytes."""
    ends = sizes.cumsum()
    starts = np.arange(_BLOCKS if ends[-1] else 0) * (ends[-1] // _BLOCKS)
    numbers = ends.searchsorted(starts, "right")
    return zip(numbers.tolist(), (starts - (ends - sizes)[numbers]).tolist())


def _of_each(measure: Callable[[Item], int], items: Sequence[Item]) -> np.ndarray:
    def task(start: int) -> list[int]:
        stop = min(start + _FILES_IN_A_TASK, len(items))
        return [measure(items[number]) for number in range(start, stop)]

    with ThreadPoolExecutor(_THREADS) as pool:
        tasks = pool.map(task, range(0, len(items), _FILES_IN_A_TASK))
        return np.fromiter((value for values in tasks for value in values), "<i8", len(items))


def _size(file: str | os.PathLike[str]) -> int:
    try:
        return os.stat(file).st_size
    except (OSError, ValueError):  # the reader reports such a file, or skips it
        return 0


def _checksum(file: str | os.PathLike[str], start: int = 0, count: int | None = None) -> int:
    """The CRC of a file, or of `count` bytes from `start` on. -1 if it cannot be read."""
    try:
        with open(file, "rb", buffering=0) as stream:
            if count is not None:
                stream.seek(start)
                return zlib.crc32(stream.read(count))
            checksum = 0
            while piece := stream.read(_PIECE):
                checksum = zlib.crc32(piece, checksum)
            return checksum
    except (OSError, ValueError):
        return -1
