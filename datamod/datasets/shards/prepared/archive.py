"""Saves a cache entry as one portable file, for the folder of `dataset.index`.

The file is a gzip stream: a line of JSON with the metadata and the arrays' shapes, and then their
bytes.
"""

import gzip
import json
import math
import zlib
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np

from datamod.datasets.cache import Entry
from datamod.datasets.remote.storage import Storage

VERSION = 1
_AT_ONCE = 1 << 22  # bytes


def save(entry: Entry, url: str, storage: Storage) -> None:
    """Writes the file atomically. Equal entries give equal bytes."""
    shapes = [[name, array.dtype.str, array.shape] for name, array in entry.arrays.items()]
    header = json.dumps({"version": VERSION, "arrays": shapes, "meta": entry.meta})
    with TemporaryDirectory() as folder:
        path = Path(folder, "entry")
        with gzip.GzipFile(path, "wb", compresslevel=4, mtime=0) as file:
            file.write(header.encode() + b"\n")
            for array in entry.arrays.values():
                content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
                for start in range(0, len(content), _AT_ONCE):
                    file.write(content[start : start + _AT_ONCE].data)
        storage.upload(path, url)


def unpack(path: Path, take: Callable[[str, np.ndarray], object]) -> dict[str, Any] | None:
    """The metadata, or None if the file is missing or damaged. `take` gets each array in pieces."""
    try:
        with gzip.open(path) as file:
            header = json.loads(file.readline())
            for name, dtype, (length, *inner) in header["arrays"]:
                row_bytes = np.dtype(dtype).itemsize * math.prod(inner)
                step = max(_AT_ONCE // max(row_bytes, 1), 1)
                for start in range(0, max(length, 1), step):
                    count = min(step, length - start)
                    content = file.read(count * row_bytes)
                    take(name, np.frombuffer(content, dtype).reshape(count, *inner))
            # Reading to the end checks the stream's checksum.
            return header["meta"] if not file.read(1) and header["version"] == VERSION else None
    except (FileNotFoundError, gzip.BadGzipFile, zlib.error, EOFError, ValueError, TypeError):
        return None


def load(path: Path) -> Entry | None:
    """The entry in memory, or None if the file is missing or damaged."""
    pieces: dict[str, list[np.ndarray]] = defaultdict(list)
    meta = unpack(path, lambda name, piece: pieces[name].append(piece))
    if meta is None:
        return None
    return Entry({name: np.concatenate(each) for name, each in pieces.items()}, meta)
