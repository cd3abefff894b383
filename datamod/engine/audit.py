"""Finding out whether a dataset can move to forked workers without anyone having asked for it."""

import io
import os
import pickle
import socket
import stat
import sys
import types
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from datamod.engine.user_code import used_by
from datamod.randomness.object_walk import walk

_ARRAY_BYTES = 32 << 20
_OBJECT_BYTES = 16 << 20
_CONNECTIONS = ("sqlite3", "h5py", "lmdb", "tables", "netCDF4", "psycopg", "psycopg2", "pymongo")
_TRAINING = ("lightning.", "pytorch_lightning.")


class Unshareable(Exception):
    """Workers would not give what this process gives. The message says why."""


class Checksum(NamedTuple):
    total: int
    is_complete: bool  # False if there was too much to read


def checksum(value: Any, whole: bool = False) -> Checksum:
    """Of all that `value` holds, with the globals and class attributes that users' code names.

    With `whole` there is no limit, and equal values agree whichever of their parts are shared.
    """
    summer = _Summer(whole)
    try:
        summer.dump(value)
    except (_TooMuch, RecursionError):
        summer.is_complete = False
    except Unshareable:
        raise
    except Exception as error:
        raise Unshareable(f"it uses what may not survive a fork ({error})") from None
    return Checksum(summer.sink.total, summer.is_complete)


def require_no_handles(dataset: Any) -> None:
    """Also those that the dataset leaves out when it is pickled."""
    for path, value in walk(dataset, "dataset"):
        kind = type(value)
        is_open = issubclass(kind, io.IOBase | socket.socket) and not issubclass(kind, io.BytesIO)
        if is_open or str(kind.__module__).partition(".")[0] in _CONNECTIONS:
            raise Unshareable(f"{path} is an open {kind.__name__}, which workers would share")


def file_positions() -> set[tuple[str, int]]:
    """Where this process is in each file that it reads. Forked workers would move each other's."""
    positions = set()
    for descriptor, mode in _descriptors():
        link = f"/proc/self/fd/{descriptor}"
        with suppress(OSError):
            if stat.S_ISREG(mode) and os.lstat(link).st_mode & stat.S_IRUSR:
                positions.add((os.readlink(link), os.lseek(descriptor, 0, os.SEEK_CUR)))
    return positions


def cut_inherited_sockets(keep: list[int]) -> None:
    """Using one of the parent's connections then raises, where it would have swapped answers."""
    with open(os.devnull, "rb") as nothing:
        for descriptor, mode in _descriptors():
            if stat.S_ISSOCK(mode) and descriptor not in keep:
                os.dup2(nothing.fileno(), descriptor)


def _descriptors() -> Iterator[tuple[int, int]]:
    for name in os.listdir("/proc/self/fd") if sys.platform == "linux" else ():
        with suppress(OSError):
            if int(name) > 2:
                yield int(name), os.fstat(int(name)).st_mode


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
        if isinstance(value, type | types.FunctionType):
            return _as_list(id(value), *(() if self.fast else used_by(value)))
        if isinstance(value, types.ModuleType):
            return _as_list(id(value))
        if isinstance(value, torch.Tensor):
            return self._tensor(value)
        if isinstance(value, np.memmap) and not value.flags.writeable:
            return _as_list(value.filename, value.ctypes.data, value.shape)
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            return _as_list(value.dtype.str, value.shape, self._fits(value) and _sum(value))
        homes = [str(base.__module__) for base in type(value).__mro__]
        if any(home.startswith(_TRAINING) for home in homes):
            raise Unshareable(f"it holds the {type(value).__name__}, which changes at every step")
        if homes[0].startswith(("multiprocessing.sharedctypes", "multiprocessing.synchronize")):
            return _as_list(id(value))  # made to be shared
        return NotImplemented

    def _tensor(self, tensor: torch.Tensor) -> Any:
        if not tensor.is_cpu:
            raise Unshareable(f"it holds tensors on {tensor.device}")
        is_dense = tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)
        self.is_complete &= is_dense
        if not is_dense or not self._fits(tensor):
            return _as_list()
        flat = tensor.detach().resolve_conj().resolve_neg().contiguous()
        raw = flat.as_strided([flat.numel()], [1]).view(torch.uint8).as_subclass(torch.Tensor)
        # Not numpy(), after which the user's tensor could never be resized.
        return _as_list(str(tensor.dtype), tuple(tensor.shape), _sum(np.from_dlpack(raw)))

    def _fits(self, array: Any) -> bool:
        fits = bool(array.nbytes <= self._room)
        self._room -= array.nbytes * fits
        self.is_complete &= fits
        return fits


def _sum(array: np.ndarray) -> int:
    return zlib.crc32(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)


def _as_list(*items: Any) -> Any:
    return list, (), None, iter(items)
