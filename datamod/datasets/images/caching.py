"""Decoding every file once, into the cache."""

import errno
import shutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import PIL

from datamod.datasets.cache import Draft, Entry, cached, fill_in_order
from datamod.datasets.cache.places import show_size
from datamod.datasets.digests import spread
from datamod.errors import ConfigError

Arrays = dict[str, np.ndarray]
_LAYOUT = 3  # raise it whenever a decoder would give other values
_WEIGHED = 8  # rows
_CHUNK_ROWS, _CHUNK_BYTES = 32, 1 << 20


class ArrayForm(NamedTuple):
    dtype: Any
    shape: tuple[int | None, ...]  # None for an axis that varies


class CachedRows:
    """Each row's arrays. Those that vary in shape lie end to end, beside a table of the shapes."""

    def __init__(self, entry: Entry, names: Sequence[str]) -> None:
        self._values = {name: entry.arrays[name] for name in names}
        varying = [name for name in names if f"shapes/{name}" in entry.arrays]
        self._shapes = {name: np.array(entry.arrays[f"shapes/{name}"]) for name in varying}
        self._starts = {n: np.r_[0, shapes.prod(1).cumsum()] for n, shapes in self._shapes.items()}
        self.is_bad = np.array(entry.arrays["is_bad"])

    def __getitem__(self, row: int) -> Arrays:
        arrays = {}
        for name, values in self._values.items():
            if name in self._shapes:
                start, stop = self._starts[name][row : row + 2]
                arrays[name] = np.array(values[start:stop]).reshape(self._shapes[name][row])
            else:
                arrays[name] = np.array(values[row])
        return arrays

    def stacked(self) -> Arrays | None:
        """An array [N, ...] for each name, if every row is there and all have one shape."""
        if self.is_bad.any() or any((each != each[0]).any() for each in self._shapes.values()):
            return None
        return self._values | {
            name: self._values[name].reshape(len(shapes), *shapes[0])
            for name, shapes in self._shapes.items()
        }


def cached_rows(
    kind: str,
    label: str,
    files: Sequence[str],
    count: int,
    decode: Callable[[int], Arrays],
    forms: Mapping[str, ArrayForm],
    settings: Any,
) -> CachedRows:
    """What `decode` gives for `count` rows. Where it refuses the files, the row is marked as bad.

    `settings` are JSON values: all that decides the arrays, beside the `files`.
    """

    def attempt(row: int) -> Arrays | None:
        with suppress(ConfigError):
            return decode(row)
        return None

    def decode_chunk(rows: range) -> Arrays:
        decoded = list(map(attempt, rows))
        chunk = {"is_bad": np.array([arrays is None for arrays in decoded])}
        for name, (dtype, shape) in forms.items():
            blank = np.zeros([side or 0 for side in shape], dtype)
            values = [blank if arrays is None else arrays[name] for arrays in decoded]
            if None in shape:
                chunk[f"shapes/{name}"] = np.array([each.shape for each in values], np.int64)
                chunk[name] = np.concatenate([each.ravel() for each in values], dtype=dtype)
            else:
                chunk[name] = np.stack(values, dtype=dtype)
        return chunk

    def build(draft: Draft) -> dict[str, Any]:
        weighed = [attempt(row) or {} for row in spread(count, _WEIGHED)]
        row_bytes = sum(each.nbytes for row in weighed for each in row.values()) // len(weighed)
        if (needed := count * row_bytes) > shutil.disk_usage(draft.folder).free:
            raise OSError(errno.ENOSPC, f"it needs about {show_size(needed)}")
        step = min(_CHUNK_ROWS, _CHUNK_BYTES // (row_bytes + 1) + 1)
        chunks = (range(start, min(start + step, count)) for start in range(0, count, step))
        sized = ((rows, len(rows)) for rows in chunks)
        fill_in_order(draft, decode_chunk, sized, f"Caching {label}", count)
        return {}

    key = {"layout": _LAYOUT, "pillow": PIL.__version__, "settings": settings}
    return CachedRows(cached(kind, label, files, key, build), list(forms))
