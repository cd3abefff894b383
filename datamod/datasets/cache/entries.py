"""The stored form of an entry: a raw file for each array, and a manifest that describes them."""

import errno
import json
import math
import os
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np

VERSION = 1
MANIFEST = "entry.json"
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Entry:
    arrays: dict[str, np.ndarray]  # read-only, and mapped unless they are empty
    meta: dict[str, Any]
    folder: Path | None = None  # for any files of its own; None if it is in memory


class Draft:
    """An entry that is being built."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arrays: dict[str, dict[str, Any]] = {}
        self._maps: list[np.memmap] = []

    def array(self, name: str, shape: tuple[int, ...], dtype: Any) -> np.ndarray:
        """A writable memory map, filled with zeros."""
        path, nbytes = self._add(name, shape, dtype), math.prod(shape) * np.dtype(dtype).itemsize
        with path.open("wb") as file:
            _reserve(file, nbytes)
        if not nbytes:
            return np.empty(shape, dtype)
        self._maps.append(np.memmap(path, dtype, "r+", shape=tuple(shape)))
        return self._maps[-1]

    def save(self, name: str, array: np.ndarray) -> None:
        # Not tofile(), whose errors do not say that the disk is full.
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        self._add(name, array.shape, array.dtype).write_bytes(content.data)

    def append(self, name: str, rows: np.ndarray) -> None:
        """Add to an array whose length is not known in advance."""
        if name not in self._arrays:
            self.save(name, rows)
            return
        array = self._arrays[name]
        if [*rows.shape[1:]] != array["shape"][1:] or rows.dtype.str != array["dtype"]:
            raise ValueError(f"{name.rpartition('/')[2]!r} varies in its dtype or its shape")
        array["shape"][0] += len(rows)
        with (self.folder / array["file"]).open("ab") as file:
            file.write(rows.tobytes())

    def _add(self, name: str, shape: tuple[int, ...], dtype: Any) -> Path:
        if name in self._arrays or np.dtype(dtype).kind in "OVT":
            raise ValueError(f"Cannot cache {name!r} of {dtype}: it needs a new name and numbers.")
        file = f"{len(self._arrays)}.bin"
        self._arrays[name] = {
            "file": file,
            "shape": [*map(int, shape)],
            "dtype": np.dtype(dtype).str,
        }
        return self.folder / file

    def seal(self, kind: str, source: str, meta: dict[str, Any]) -> None:
        """Put everything on the disk, the manifest last."""
        while self._maps:
            self._maps.pop().flush()
        # Set back, so that any later write changes it, however coarse the file system's clock is.
        written = int(time.time()) - 4
        for array in self._arrays.values():
            path = self.folder / array["file"]
            with path.open("r+b") as file:
                os.fsync(file.fileno())
            os.utime(path, (written, written))
            array.update(mtime_ns=path.stat().st_mtime_ns, crc=_crc(path))
        content = {"kind": kind, "source": source, "arrays": self._arrays, "meta": meta}
        content = json.loads(json.dumps(content))  # as a reader will see it
        manifest = {"version": VERSION, "crc": _json_crc(content), "content": content}
        with (self.folder / MANIFEST).open("wb") as out:
            out.write(json.dumps(manifest).encode())
            out.flush()
            os.fsync(out.fileno())


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """None if it is absent, damaged, or of another version."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and manifest["crc"] == _json_crc(manifest["content"]):
            return manifest["content"]
    return None


def open_entry(folder: Path) -> Entry | None:
    """None unless the entry is whole."""
    if (content := read_manifest(folder)) is None:
        return None
    try:
        arrays = {name: _open_array(folder, **each) for name, each in content["arrays"].items()}
    except (FileNotFoundError, PermissionError, ValueError):
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder / MANIFEST)  # its last use
    return Entry(arrays, content["meta"], folder)


def _open_array(
    folder: Path, file: str, shape: list[int], dtype: str, mtime_ns: int, crc: int
) -> np.ndarray:
    from datamod.sources.mapped import map_file  # it brings torch, which a listing does not need

    path = folder / file
    status = path.stat()
    is_cut = status.st_size != math.prod(shape) * np.dtype(dtype).itemsize
    # Only a file that was written to, or copied, is worth reading through.
    if is_cut or (status.st_mtime_ns != mtime_ns and _crc(path) != crc):
        raise ValueError(f"{path} is damaged")
    return map_file(path, dtype, tuple(shape))


def _reserve(file: BinaryIO, nbytes: int) -> None:
    """Take the blocks now. Writing to a map's hole on a full disk kills with a bus error."""
    if nbytes and hasattr(os, "posix_fallocate"):
        try:
            os.posix_fallocate(file.fileno(), 0, nbytes)
            return
        except OSError as error:
            if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
                raise
    for start in range(0, nbytes, _BLOCK):
        file.write(bytes(min(_BLOCK, nbytes - start)))


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def _json_crc(content: Any) -> int:
    return zlib.crc32(json.dumps(content).encode())
