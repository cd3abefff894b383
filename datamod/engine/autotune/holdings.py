"""Detecting that the dataset has changed since the workers of `num_workers="auto"` copied it."""

import logging
import zlib
from array import array
from collections import deque
from types import ModuleType
from typing import Any

import numpy as np
import torch

from datamod.randomness.held_parts import CONTAINERS, is_constant, parts_of

_MAX_ENTRIES = 400_000
_MAX_BYTES = 32 << 20
_NOT_OWNED = (ModuleType, logging.Logger)


class Holdings:
    """A snapshot of the attributes, items and array checksums that `roots` hold, at any depth."""

    def __init__(self, *roots: object) -> None:
        self.is_complete = True  # False if some object was too large to inspect
        self.entries: list[object] = list(roots)  # keys, parts and checksums
        self._bytes_left = _MAX_BYTES
        queue, seen = deque(roots), set()
        while queue:
            value = queue.popleft()
            if is_constant(value) or id(value) in seen or isinstance(value, _NOT_OWNED):
                continue
            seen.add(id(value))
            if isinstance(value, np.ndarray | torch.Tensor | array | bytearray):
                self.entries.append(self._checksum(value))
            if self._has_room_for(value):
                for key, part in parts_of(value):
                    self.entries += key, part
                    queue.append(part)

    def matches(self, other: "Holdings") -> bool:
        """Whether nothing differs from the snapshot `other`."""
        mine, theirs = self.entries, other.entries
        return len(mine) == len(theirs) and all(map(_is_same, mine, theirs))

    def _has_room_for(self, value: object) -> bool:
        count = len(value) if isinstance(value, CONTAINERS) else 0
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            count = value.size
        if len(self.entries) + 2 * count > _MAX_ENTRIES:
            self.is_complete = False
            return False
        return True

    def _checksum(self, values: Any) -> int | None:
        if isinstance(values, np.memmap) and not values.flags.writeable:
            return None  # workers read the same file
        if isinstance(values, array | bytearray):
            values = np.asarray(memoryview(values))
        is_tensor = isinstance(values, torch.Tensor)
        if (is_tensor and not _is_dense_on_cpu(values)) or values.nbytes > self._bytes_left:
            self.is_complete = False
            return None
        self._bytes_left -= values.nbytes
        if is_tensor:
            flat = values.detach().resolve_conj().resolve_neg().contiguous()
            # Not numpy(), after which the user's tensor could never be resized.
            values = np.from_dlpack(flat.as_strided([flat.numel()], [1]).view(torch.uint8))
        return zlib.crc32(values.tobytes())


def _is_dense_on_cpu(tensor: torch.Tensor) -> bool:
    is_strided = tensor.layout == torch.strided
    return tensor.is_cpu and is_strided and not tensor.is_nested and not tensor.is_quantized


def _is_same(old: object, new: object) -> bool:
    return old is new or (type(old) is type(new) and is_constant(old) and bool(old == new))
