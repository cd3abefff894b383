"""Finding out whether a dataset can move to forked workers without anyone having asked for it."""

import io
import os
import pickle
import socket
import stat
import types
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from datamod.attributes import is_outside, walk

_ARRAY_BYTES = 64 << 20
_OBJECT_BYTES = 16 << 20
_CONNECTIONS = ("sqlite3", "h5py", "lmdb", "tables", "netCDF4", "psycopg", "psycopg2", "pymongo")


class Unshareable(Exception):
    """Workers would not give what this process gives. The message says why."""


def checksum(value: Any, whole: bool = False) -> int | None:
    """Of all that `value` holds; None if that is too much to read, or is not its own.

    With `whole` there is no limit, and equal values agree whichever of their parts are shared.
    """
    summer = _Summer(whole)
    try:
        summer.dump(value)
    except (_TooMuch, RecursionError):
        return None
    except Unshareable:
        raise
    except Exception as error:
        raise Unshareable(f"it holds what may not survive a fork ({error})") from None
    return summer.sink.total if summer.is_complete else None


def require_no_handles(dataset: Any) -> None:
    """Also those that the dataset leaves out when it is pickled."""
    for path, value in walk(dataset, "dataset"):
        kind = type(value)
        is_open = issubclass(kind, io.IOBase | socket.socket) and not issubclass(kind, io.BytesIO)
        if is_open or str(kind.__module__).partition(".")[0] in _CONNECTIONS:
            raise Unshareable(f"{path} is an open {kind.__name__}, which workers would share")


def file_positions() -> dict[str, int]:
    """Where this process is in each file that it reads. Forked workers would move each other's."""
    positions = {}
    with suppress(OSError):
        import fcntl

        for descriptor in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                reads = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
                if reads and stat.S_ISREG(os.fstat(descriptor).st_mode):
                    name = os.readlink(f"/proc/self/fd/{descriptor}")
                    positions[name] = os.lseek(descriptor, 0, os.SEEK_CUR)
    return positions


class _TooMuch(Exception):
    pass


class _Sink:
    def __init__(self, room: float) -> None:
        self.total, self._room = 0, room

    def write(self, raw: Any) -> None:
        self._room -= memoryview(raw).nbytes
        if self._room < 0:
            raise _TooMuch
        self.total = zlib.crc32(raw, self.total)


class _Summer(pickle.Pickler):
    """Pickling reaches everything that an object holds. These bytes are never loaded."""

    def __init__(self, whole: bool) -> None:
        self.sink = _Sink(np.inf if whole else _OBJECT_BYTES)
        super().__init__(self.sink, 5)
        self.fast, self.is_complete, self._room = whole, True, np.inf if whole else _ARRAY_BYTES

    def reducer_override(self, value: Any) -> Any:
        if value is list:
            return NotImplemented
        if isinstance(value, type | types.ModuleType):
            return _as_list(id(value))
        if isinstance(value, types.FunctionType):
            cells = [cell for cell in value.__closure__ or () if cell != types.CellType()]
            return _as_list(id(value), *(cell.cell_contents for cell in cells))
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, np.memmap) and not value.flags.writeable:
            return _as_list(value.filename, value.ctypes.data, value.shape)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _as_list(value.dtype.str, value.shape, self._sum(value))
        if is_outside(type(value).__mro__):
            self.is_complete = False
            return _as_list()
        return NotImplemented

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_cpu:
            raise Unshareable(f"it holds tensors on {tensor.device}")
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        if not is_dense or tensor.nbytes > self._room:
            self.is_complete = False
            return _as_list()
        # A clone, since numpy() would stop the user's tensor from being resized.
        flat = tensor.detach().clone(memory_format=torch.contiguous_format).view(-1)
        total = self._sum(flat.view(torch.uint8).numpy())
        return _as_list(str(tensor.dtype), tuple(tensor.shape), total)

    def _sum(self, array: np.ndarray) -> int:
        self._room -= array.nbytes
        self.is_complete &= self._room >= 0
        if not self.is_complete:
            return 0
        return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _as_list(*items: Any) -> Any:
    return list, (), None, iter(items)
