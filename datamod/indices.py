"""Row numbers as int64 arrays, and lengths that may be unknown."""

from collections.abc import Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]


def as_indices(keys: Any) -> Indices | None:
    """`keys` as a flat int64 array, or None if they are anything but integers."""
    if isinstance(keys, range):
        return np.arange(keys.start, keys.stop, keys.step)
    try:
        rows = keys.cpu().clone().numpy() if isinstance(keys, torch.Tensor) else np.asarray(keys)
    except (TypeError, ValueError):
        return None
    if rows.ndim != 1 or (rows.dtype.kind not in "iu" and len(rows)):
        return None
    return rows.astype(np.int64, copy=False)


def end_to_end(sizes: Mapping[str, int]) -> dict[str, range]:
    """The rows of each of several datasets, once they are joined."""
    ends = accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends)}


def length_of(sized: Any) -> int | None:
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None
