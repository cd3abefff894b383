"""Memory-mapped columns, and the check that those files have not changed."""

import os
from contextlib import suppress
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike

from datamod.aliases import Cell
from datamod.errors import StorageError
from datamod.nested import Key


class WatchedFile:
    """A mapped file's size and mtime, to detect later writes, which a memory map would show."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = os.path.abspath(path)
        status = os.stat(self.path)
        self._inode, self.version = status.st_ino, (status.st_size, status.st_mtime_ns)

    def check(self) -> None:
        """Raise if the file was written to. Deleting or replacing it leaves a memory map intact."""
        try:
            status = os.stat(self.path)
        except FileNotFoundError:
            return
        if (status.st_size, status.st_mtime_ns) != self.version and status.st_ino == self._inode:
            raise _changed(self.path)

    def check_path(self) -> None:
        """As `check`, for a file that is opened again by its path, and so may not be replaced."""
        _watch_again(self.path, self.version)

    def holds(self) -> bool:
        """`check` as a guard for the loader's fast path, which bypasses `Mapped.__getitem__`."""
        self.check()
        return True

    def read(self, dtype: DTypeLike, count: int, offset: int) -> np.ndarray:
        """Read some values without mapping, because each map keeps a file descriptor."""
        with suppress(FileNotFoundError), open(self.path, "rb", buffering=0) as file:
            values, status = np.fromfile(file, dtype, count, offset=offset), os.fstat(file.fileno())
            if (status.st_size, status.st_mtime_ns) == self.version:
                return values
        raise _changed(self.path)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle by path. The other process reopens the file, so a replaced file is an error."""
        self.check_path()  # raise here: in a worker, the error would only kill the process
        return _watch_again, (self.path, self.version)


def _watch_again(path: str, version: tuple[int, int]) -> WatchedFile:
    if not os.path.exists(path) or (file := WatchedFile(path)).version != version:
        raise _changed(path)
    return file


def _changed(path: str) -> StorageError:
    return StorageError(
        f"{path} has changed since the dataset was opened, so its rows may be other ones.\n"
        "Start the run again. While a run reads a file, save new data under another name."
    )


class Mapped(np.memmap):
    """A read-only memory map that is pickled as its place in the file, not as its bytes.

    Otherwise each spawned worker or rank would be sent the whole array.
    """

    file: WatchedFile | None  # None for a copy, and for the result of a calculation

    def __array_finalize__(self, source: Any) -> None:
        super().__array_finalize__(source)
        is_view = isinstance(source, Mapped) and np.may_share_memory(self, source)
        self.file = source.file if is_view else None

    def __getitem__(self, index: Key) -> Cell:
        if self.file is not None:
            self.file.check()  # first, because reading a truncated file would kill the process
        return super().__getitem__(index)

    def __reduce_ex__(self, protocol: SupportsIndex) -> str | tuple[object, ...]:
        if self.file is None or self.filename is None or not self.size or not self.flags.forc:
            return np.array(self[...]).__reduce_ex__(protocol)
        whole: Any = self
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        offset = whole.offset + self.ctypes.data - whole.ctypes.data
        order = "C" if self.flags.c_contiguous else "F"
        return _map_again, (self.file, self.dtype, self.shape, offset, order)


def map_file(
    path: str | os.PathLike[str],
    dtype: DTypeLike,
    shape: tuple[int, ...],
    offset: int = 0,
    order: Any = "C",
) -> np.ndarray:
    """A read-only array that maps the file, and checks on each read that it is unchanged."""
    if 0 in shape:  # mmap refuses a length of 0
        return np.empty(shape, dtype)
    file = WatchedFile(path)
    array = Mapped(file.path, dtype, "r", offset, shape, order)
    array.file = file
    return array


def _map_again(file: WatchedFile, *layout: Any) -> np.ndarray:
    return map_file(file.path, *layout)


def watched(array: Any, file: WatchedFile) -> Any:
    """A view of an array or tensor that another library has mapped, with `file` attached."""
    view: Any = array.view(Mapped) if isinstance(array, np.ndarray) else array.detach()
    view.file = file
    return view


def file_of(array: object) -> WatchedFile | None:
    """The file that this array or tensor maps, if it is watched."""
    file = getattr(array, "file", None)
    return file if isinstance(file, WatchedFile) else None


class Cast:
    """A column that is stored in one dtype and read in another, such as uint16 token ids.

    `stored` is an array, or reads like one from a file.
    """

    def __init__(self, stored: Any, dtype: DTypeLike) -> None:
        self.stored, self.dtype = stored, np.dtype(dtype)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: Key) -> Cell:
        return np.array(self.stored[index], self.dtype)[()]
