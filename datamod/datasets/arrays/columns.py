"""Joins and converts the arrays of `dataset=arrays` lazily, so that they stay memory-mapped."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch.utils.data import ConcatDataset

from datamod.aliases import Sample
from datamod.datasets.arrays.files import StoredArray
from datamod.datasets.samples import Lazy
from datamod.sources.containers import own_copy
from datamod.sources.mapped import Cast


class JoinedArrays(Lazy):
    """The arrays of train, val and test, end to end."""

    def __init__(self, pieces: list[Any]) -> None:
        self.pieces, self._whole = pieces, ConcatDataset[Any](pieces)

    def __len__(self) -> int:
        return len(self._whole)

    def __getitem__(self, row: int) -> Sample:
        return own_copy(self._whole[row])


def column_of(pieces: Sequence[Any], dtype: DTypeLike | None) -> Any:
    """One column of the pieces, which is converted to `dtype` only as rows are read."""
    if dtype is not None:
        arrays = (in_numpy(piece) if torch.is_tensor(piece) else piece for piece in pieces)
        pieces = [
            array if isinstance(array, np.ndarray) and array.dtype == dtype else Cast(array, dtype)
            for array in arrays
        ]
    return pieces[0] if len(pieces) == 1 else JoinedArrays(list(pieces))


def common_dtype(pieces: Sequence[Any]) -> np.dtype | None:
    """A dtype that torch knows and that holds all pieces. None for tensors, such as bfloat16."""
    if any(map(torch.is_tensor, pieces)):
        return None
    dtype = np.result_type(*(piece.dtype for piece in pieces)).newbyteorder("=")
    return np.dtype({"g": "d", "G": "D"}.get(dtype.char, dtype))


def has_numbers(array: StoredArray) -> bool:
    return isinstance(array, torch.Tensor) or array.dtype.kind in "biufc"


def in_numpy(array: StoredArray) -> np.ndarray:
    """The array in NumPy, in this machine's byte order, and with bytes as text."""
    values = array.float().numpy() if isinstance(array, torch.Tensor) else np.asarray(array)
    if values.dtype.kind == "S":
        return np.char.decode(values, "utf-8", "backslashreplace")
    return values.astype(common_dtype([values]), copy=False)
