"""Opens the arrays of an HDF5 file: memory-mapped if they are contiguous, or else through h5py."""

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import DTypeLike

from datamod.datasets.cache import Draft, cached
from datamod.errors import StorageError, import_extra
from datamod.sources.mapped import WatchedFile, map_file

if TYPE_CHECKING:
    import h5py

HDF5_SUFFIXES = (".h5", ".hdf5", ".hdf")
_HELD_BYTES = 64 << 20  # a chunked array up to this size is read whole; also the step of caching
_WASTEFUL_ROWS = 8  # rows in one chunk, from which reading single rows counts as wasteful
# The open h5py.Dataset of each `Chunked`. Each worker opens its own: none is pickled or inherited.
_handles: WeakKeyDictionary["Chunked", "h5py.Dataset"] = WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_handles.clear)


def open_hdf5(file: str | Path | BinaryIO) -> "h5py.File":
    """Opens a path or a binary file for reading."""
    return import_extra("h5py", "Reading HDF5").File(file, "r")


def array_keys(file: "h5py.File") -> list[str]:
    """The keys of all arrays, with any links to other files, which `array_at` refuses."""
    import h5py

    keys: list[str] = []
    file.visit_links(keys.append)
    return [
        key for key in keys if (found := _own(file, key)) is None or isinstance(found, h5py.Dataset)
    ]


def array_at(file: "h5py.File", key: str) -> "h5py.Dataset":
    """The array of a key. Refuses data in other files, which could change unnoticed."""
    array = _own(file, key)
    if array is not None and not hasattr(array, "is_virtual"):
        raise ValueError(f"{key} is a group; set the key to one of {', '.join(array_keys(file))}")
    if array is None or array.is_virtual or array.external:
        raise ValueError(
            f"{key} is a link, or is virtual or external, so its values could change unnoticed. "
            "Name the file that has them, or copy them into this one"
        )
    return array


def _own(file: "h5py.File", key: str) -> "h5py.HLObject | None":
    """What the key names. None for a link that leads nowhere, or to another file."""
    found = file.get(key)
    return found if found is not None and found.id.fileno == file.id.fileno else None


def open_column(path: Path, key: str, cache: bool) -> "np.ndarray | Chunked":
    """An array of the file, which is memory-mapped if it is stored contiguously."""
    with open_hdf5(path) as file:
        import h5py

        array = array_at(file, key)
        if not array.shape:
            return np.array(0)  # a setting or the like, which has no rows
        if h5py.check_string_dtype(array.dtype):
            return array.asstr("utf-8", "backslashreplace")[()].astype(str)
        if array.dtype.kind not in "biufc":
            raise ValueError("it holds records, or rows of several lengths, and not plain numbers")
        # HDF5 also has numbers, such as those of 12 bits, that only the library can convert.
        is_plain = array.id.get_type() == h5py.h5t.py_create(array.dtype, logical=True)
        is_written = array.id.get_storage_size() == array.nbytes
        dtype = np.dtype(array.dtype.str)  # without h5py's metadata
        if is_plain and is_written and (offset := array.id.get_offset()) is not None:
            return map_file(path, dtype, array.shape, offset)
        if array.nbytes <= _HELD_BYTES:
            return array[()].view(dtype)
        column = Chunked(WatchedFile(path), key, array.shape, dtype, (array.chunks or (1,))[0])
    return column.unpacked() if cache else column


class Chunked:
    """An array that is stored in chunks, perhaps compressed. Rows may be asked for in any order."""

    def __init__(
        self, file: WatchedFile, key: str, shape: tuple[int, ...], dtype: np.dtype, chunk_rows: int
    ) -> None:
        self.file, self._key, self._chunk_rows = file, key, chunk_rows
        self.shape, self.ndim, self.dtype = shape, len(shape), dtype

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self[:], dtype)

    def __getitem__(self, index: Any) -> np.ndarray:
        self.file.check()
        if not np.ndim(index):  # a row or a slice
            return self._read(index)
        if self._chunk_rows == 1:
            return np.stack([self._read(row) for row in index.tolist()])
        # h5py takes rows only in ascending order, and is slow to select them across chunks.
        rows, places = np.unique(index + len(self) * (index < 0), return_inverse=True)
        by_chunk = np.split(rows, np.flatnonzero(np.diff(rows // self._chunk_rows)) + 1)
        return np.concatenate([self._read(each) for each in by_chunk])[places]

    @property
    def is_wasteful(self) -> bool:
        """Whether reading one row means unpacking many."""
        return self._chunk_rows >= _WASTEFUL_ROWS

    def unpacked(self) -> np.ndarray:
        """The same values, decompressed once into the cache and memory-mapped."""
        row_bytes = math.prod(self.shape[1:]) * self.dtype.itemsize
        step = max(_HELD_BYTES // row_bytes, 1)
        step = step // self._chunk_rows * self._chunk_rows or step  # whole chunks, if they fit

        def build(draft: Draft) -> dict[str, object]:
            for start in range(0, len(self), step):
                draft.append("array", self[start : start + step].view(self.dtype))
            return {}

        path, settings = self.file.path, {"layout": 1, "key": self._key}
        entry = cached("arrays", path, [path], settings, build, len(self) * row_bytes)
        return entry.arrays["array"]

    def _read(self, index: int | slice | np.ndarray) -> np.ndarray:
        try:
            if self not in _handles:
                self.file.check_path()
                _handles[self] = open_hdf5(self.file.path)[self._key]
            return _handles[self][index]
        except OSError as error:
            raise StorageError(
                f"Cannot read {self._key} in {self.file.path}: {error}.\nCheck that the file is "
                "whole and that no program writes to it. Some compressions need hdf5plugin."
            ) from None
