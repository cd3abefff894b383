"""Checksums of keys and samples that are the same in any process."""

import re
import zlib
from contextlib import suppress
from typing import Any

import numpy as np
import torch

from datamod.nested import keys_of, part_of

_ITEMS = 256  # of a larger array or container, so many are taken at even distances
_DEPTH = 6
_SCALARS = {int, float, bool, str, type(None)}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def checksum(value: Any, running: int = 0, depth: int = _DEPTH) -> int:
    """A value that cannot be spelt out counts by its type."""
    if type(value) in _SCALARS:
        return zlib.crc32(ascii(value).encode(), running)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value[:: _stride(len(value))], running)
    with suppress(Exception):  # users' objects may refuse any of this
        if (array := _as_array(value)) is not None:
            items = array.flat[:: _stride(array.size)]
            if array.dtype != object:
                return zlib.crc32(items.tobytes(), running)
            value = items.tolist()
        if (parts := parts_of(value)) is None:
            return checksum(_ADDRESS.sub("", repr(value)), running)
        for part in parts if depth else ():
            running = checksum(part, running, depth - 1)
        return running
    return checksum(type(value).__name__, running)


def parts_of(value: Any) -> list[Any] | None:
    """What a container or a plain object holds, and None for anything else."""
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    elif type(value).__repr__ is object.__repr__ and keys_of(value) is None:
        value = getattr(value, "__dict__", {})
    if (keys := keys_of(value)) is None:
        return None
    return [part_of(value, key) for key in keys[:: _stride(len(keys))]]


def _as_array(value: Any) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):
        return (value.float() if value.dtype is torch.bfloat16 else value).numpy(force=True)
    return np.asarray(value) if hasattr(value, "__array_interface__") else None


def _stride(length: int) -> int:
    return length // _ITEMS + 1
