"""Checksums of keys and samples, stable across processes, to verify a replay on resume."""

import math
import re
import zlib
from array import array
from contextlib import suppress

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.nested import keys_of, part_of

_ITEMS = 256  # the items that are sampled, evenly spaced, from an array longer than `_WHOLE`
_WHOLE = 4096  # an array up to this length is read whole, because most of it may be padding
_PARTS = 32  # the most parts of containers that are read, in all
_DEPTH = 6  # the levels of nesting that are read
_SCALARS = {int, float, bool, str, type(None)}
_ADDRESS = re.compile(r"0x[0-9a-fA-F]{6,}")


def checksum(value: Sample, running: int = 0, most: int = _PARTS, depth: int = _DEPTH) -> int:
    """A CRC of about `most` parts of `value`, continuing from the CRC `running`.

    A value that cannot be read contributes only the name of its type.
    """
    if type(value) in _SCALARS:
        return zlib.crc32(ascii(value).encode(), running)
    if isinstance(value, bytes | bytearray):
        return zlib.crc32(value[:: _stride(len(value))], running)
    if type(value) is list and len(value) > most:
        with suppress(TypeError, OverflowError):  # a fast path for ints, such as token ids
            return zlib.crc32(array("q", value[:: _stride(len(value))]), running)
    with suppress(Exception):  # a user's object may raise at any of these steps
        if (items := _items_of(value)) is not None:
            if items.dtype != object:
                return zlib.crc32(items.tobytes(), running)
            value = items.tolist()
        if (parts := parts_of(value, most)) is None:
            return checksum(_ADDRESS.sub("", repr(value)), running)
        for part in parts if depth else ():
            running = checksum(part, running, max(most // len(parts), 2), depth - 1)
        return running
    return checksum(type(value).__name__, running)


def parts_of(value: Sample, most: int = _PARTS) -> list[Sample] | None:
    """Up to `most` evenly spaced parts of a container or plain object, or None for other values."""
    if isinstance(value, set | frozenset):
        value = sorted(map(repr, value))
    elif type(value).__repr__ is object.__repr__ and keys_of(value) is None:
        value = getattr(value, "__dict__", {})
    if (keys := keys_of(value)) is None:
        return None
    return [part_of(value, key) for key in keys[:: math.ceil(len(keys) / most) or 1]]


def _items_of(value: Sample) -> np.ndarray | None:
    if isinstance(value, torch.Tensor):  # subsample before converting or leaving the device
        items = value.reshape(-1)[:: _stride(value.numel())]
        return (items.float() if items.dtype is torch.bfloat16 else items).numpy(force=True)
    if not hasattr(value, "__array_interface__"):
        return None
    whole = np.asarray(value)
    return whole.flat[:: _stride(whole.size)]


def _stride(length: int) -> int:
    return 1 if length <= _WHOLE else length // _ITEMS + 1
