"""Columns that stay in their files."""

import os
from typing import Any

import numpy as np


class Mapped(np.memmap):
    """A read-only memory map that is pickled as its place in the file, not as its bytes.

    Otherwise each spawned worker or rank would be sent the whole array.
    """

    _mmap: Any

    def __reduce_ex__(self, protocol: Any) -> Any:
        whole: Any = self
        while isinstance(whole.base, np.ndarray):
            whole = whole.base
        if self._mmap is None or not self.size or not self.flags.forc:
            return np.array(self).__reduce_ex__(protocol)
        offset = whole.offset + self.ctypes.data - whole.ctypes.data
        order = "C" if self.flags.c_contiguous else "F"
        return map_file, (self.filename, self.dtype, self.shape, offset, order)


def map_file(
    path: Any, dtype: Any, shape: tuple[int, ...], offset: int = 0, order: Any = "C"
) -> np.ndarray:
    if 0 in shape:  # no bytes cannot be mapped
        return np.empty(shape, dtype)
    return Mapped(os.path.abspath(path), dtype, "r", offset, shape, order)


class Cast:
    """A column that is stored in one dtype and read in another, such as uint16 token ids."""

    def __init__(self, stored: np.ndarray, dtype: Any) -> None:
        self.stored, self.dtype = stored, np.dtype(dtype)

    def __len__(self) -> int:
        return len(self.stored)

    def __getitem__(self, index: Any) -> Any:
        return np.array(self.stored[index], self.dtype)[()]
