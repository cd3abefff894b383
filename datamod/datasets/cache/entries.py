"""The on-disk format of a cache entry: a raw file for each array, and a JSON manifest."""

import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

VERSION = 1
MANIFEST = "entry.json"
_CHECKED = "checked"  # a digest of the files' sizes and times when they were last verified
_BLOCK = 1 << 20


@dataclass(frozen=True)
class Entry:
    """Named arrays with JSON metadata: an entry of the cache, or the same in memory."""

    arrays: dict[str, np.ndarray]  # read-only, and mapped unless they are empty
    meta: dict[str, Any]
    folder: Path | None = None  # where its files are; None if it is in memory


class Draft:
    """An entry that is being built, in a folder of its own."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._arrays: dict[str, dict[str, Any]] = {}
        self._files: list[str] = []

    def file(self, name: str) -> Path:
        """A new, empty file for the builder to fill. It is checksummed like the arrays."""
        path = self.folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(exist_ok=False)
        self._files.append(name)
        return path

    def save(self, name: str, array: np.ndarray) -> None:
        """Adds a whole array."""
        dtype, file = array.dtype, f"{len(self._arrays)}.bin"
        if name in self._arrays or dtype.kind in "OVT":
            raise ValueError(f"Cannot cache {name!r} of {dtype}: it needs a new name and numbers.")
        self._arrays[name] = {"file": file, "shape": list(array.shape), "dtype": dtype.str}
        # Not tofile(), whose errors do not say that the disk is full.
        content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        (self.folder / file).write_bytes(content.data)

    def append(self, name: str, rows: np.ndarray) -> None:
        """Adds rows to an array whose length is not known in advance."""
        if name not in self._arrays:
            self.save(name, rows)
            return
        array = self._arrays[name]
        if [*rows.shape[1:]] != array["shape"][1:] or rows.dtype.str != array["dtype"]:
            raise ValueError(f"{name.rpartition('/')[2]!r} varies in its dtype or its shape")
        array["shape"][0] += len(rows)
        with (self.folder / array["file"]).open("ab") as file:
            file.write(rows.tobytes())

    def seal(self, kind: str, source: str, meta: dict[str, Any]) -> None:
        """Flushes the files to the disk, and then writes the manifest that makes them an entry."""
        for array in self._arrays.values():
            path = self.folder / array["file"]
            crc = _settle(path)
            array.update(mtime_ns=path.stat().st_mtime_ns, crc=crc)
        content: dict[str, Any] = {"kind": kind, "source": source}
        content |= {"arrays": self._arrays, "meta": meta}
        if self._files:
            content["files"] = {name: _settle(self.folder / name) for name in self._files}
        (self.folder / _CHECKED).write_bytes(_stamp(self.folder, _checksums(content)))
        content = json.loads(json.dumps(content))  # as a reader will see it
        manifest = {"version": VERSION, "crc": _json_crc(content), "content": content}
        with (self.folder / MANIFEST).open("wb") as out:
            out.write(json.dumps(manifest).encode())
            out.flush()
            os.fsync(out.fileno())


Build = Callable[[Draft], dict[str, Any]]  # writes an entry's arrays, and returns its metadata


def read_manifest(folder: Path) -> dict[str, Any] | None:
    """What an entry's manifest says. None if it is absent, damaged, or of another version."""
    with suppress(OSError, ValueError, KeyError, TypeError, RecursionError):
        manifest = json.loads((folder / MANIFEST).read_bytes())
        if manifest["version"] == VERSION and manifest["crc"] == _json_crc(manifest["content"]):
            return manifest["content"]
    return None


def open_entry(folder: Path) -> Entry | None:
    """The entry in a folder, or None if it is missing or damaged."""
    if (content := read_manifest(folder)) is None:
        return None
    try:
        if not _is_intact(folder, _checksums(content)):
            return None
        arrays = {name: _open_array(folder, each) for name, each in content["arrays"].items()}
    except (FileNotFoundError, NotADirectoryError, IsADirectoryError, PermissionError, ValueError):
        return None
    with suppress(OSError):  # the cache may be read-only
        os.utime(folder / MANIFEST)  # records the entry's last use
    return Entry(arrays, content["meta"], folder)


def _open_array(folder: Path, array: dict[str, Any]) -> np.ndarray:
    from datamod.sources.mapped import map_file  # imports torch, which listing does not need

    path, shape, dtype = folder / array["file"], tuple(array["shape"]), array["dtype"]
    if path.stat().st_size != math.prod(shape) * np.dtype(dtype).itemsize:
        raise ValueError(f"{path} does not fit its shape")
    return map_file(path, dtype, shape)


def _checksums(content: dict[str, Any]) -> dict[str, int]:
    """The checksum of each file that a manifest describes."""
    arrays = {array["file"]: array["crc"] for array in content["arrays"].values()}
    return arrays | dict(content.get("files", {}))


def _is_intact(folder: Path, checksums: dict[str, int]) -> bool:
    """Whether the files match their checksums. They are reread only if a size or time changed."""
    stamp = _stamp(folder, checksums)
    with suppress(OSError):
        if (folder / _CHECKED).read_bytes() == stamp:
            return True
    if any(_crc(folder / name) != crc for name, crc in checksums.items()):
        return False
    with suppress(OSError):  # the cache may be read-only
        (folder / _CHECKED).write_bytes(stamp)
    return True


def _stamp(folder: Path, names: Iterable[str]) -> bytes:
    digest = hashlib.sha256()
    for name in names:
        status = os.stat(os.path.join(folder, name))
        digest.update(b"%d %d %d," % (status.st_size, status.st_mtime_ns, status.st_ctime_ns))
    return digest.digest()


def _settle(path: Path) -> int:
    """Flushes a finished file to the disk, and returns its checksum."""
    with path.open("r+b") as file:
        os.fsync(file.fileno())
    # Backdate the mtime, so that any later write changes it, however coarse the clock is.
    written = int(time.time()) - 4
    os.utime(path, (written, written))
    return _crc(path)


def _crc(path: Path) -> int:
    crc = 0
    with path.open("rb") as file:
        while block := file.read(_BLOCK):
            crc = zlib.crc32(block, crc)
    return crc


def _json_crc(content: object) -> int:
    return zlib.crc32(json.dumps(content).encode())
