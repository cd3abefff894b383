"""Types and helpers for row numbers: int64 arrays, and compact sets for very large datasets."""

import hashlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

Indices = NDArray[np.int64]
Floats = NDArray[np.float64]
_WORD = 256  # rows in a "word" of the bitmap; a running count is kept for each word
_AT_ONCE = 1 << 16  # rows processed at a time


class RowSet:
    """A sorted set of row numbers, stored as a bitmap, or as two bounds if it is a range.

    It is indexed like an array, and `np.asarray` expands it into one.
    """

    def __init__(self, start: int, stop: int, bits: NDArray[np.uint8] | None = None) -> None:
        self.start, self.stop, self._bits = start, stop, bits
        self._edges = np.array([start, stop])
        self._length, digest = stop - start, hashlib.sha256(b"%d:%d:" % (start, stop))
        digest.update(b"" if bits is None else bits.reshape(-1).data)
        self.digest = digest.hexdigest()[:12]
        if bits is not None:
            self._before = np.zeros(len(bits) + 1, np.int64)  # the rows before each word
            for at in range(0, len(bits), _WORD):
                self._before[at + 1 :][:_WORD] = np.unpackbits(bits[at : at + _WORD], 1).sum(1)
            self._length = int(self._before.cumsum(out=self._before)[-1])

    @property
    def bits(self) -> NDArray[np.uint8] | None:
        return self._bits

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            index = np.arange(*index.indices(len(self)))
        if isinstance(index, int | np.integer):
            place = range(self._length)[index]
            if self._bits is None:
                return self.start + place
            word = int(self._before.searchsorted(place, "right")) - 1
            own = np.unpackbits(self._bits[word]).nonzero()[0]
            return self.start + word * _WORD + own.item(place - self._before.item(word))
        places = np.asarray(index)
        if places.dtype.kind not in "iu" or places.ndim != 1 or places.min(initial=0) < 0:
            return np.asarray(self)[places]
        if places.max(initial=-1) >= len(self):
            raise IndexError(f"{places.max()} is out of range for {len(self)} rows")
        chunks = np.split(places.astype(np.int64), range(_AT_ONCE // 8, len(places), _AT_ONCE // 8))
        return self.start + np.concatenate(list(map(self._offsets, chunks)))

    def __iter__(self) -> Iterator[int]:
        for start in range(0, len(self), _AT_ONCE):
            yield from self[start : start + _AT_ONCE].tolist()

    def __array__(self, dtype: object = None, copy: bool | None = None) -> Indices:
        return self[:]  # type: ignore[no-any-return]

    def where(self, keeps: Callable[[int, int], NDArray[np.bool_]]) -> "RowSet":
        """Return the rows that pass a test. `keeps(start, stop)` is its mask for that range."""
        bits = np.zeros((-(-(self.stop - self.start) // _WORD), _WORD // 8), np.uint8)
        for at in range(self.start, self.stop, _AT_ONCE):
            packed = np.packbits(keeps(at, min(at + _AT_ONCE, self.stop)))
            bits.reshape(-1)[(at - self.start) // 8 :][: len(packed)] = packed
        if self._bits is not None:
            bits &= self._bits
        return RowSet(self.start, self.stop, bits)

    def within(self, edges: Indices) -> "RowSet":
        """Return the rows inside the ranges given by `edges`: start, stop, start, stop, ..."""
        if self._bits is not None:
            return self.where(lambda start, stop: _is_within(edges, np.arange(start, stop)))
        points = np.union1d(edges, self._edges)
        is_kept = _is_within(edges, points) & _is_within(self._edges, points)
        return RowRuns(points[np.diff(is_kept, prepend=False)])

    def count_below(self, rows: Indices) -> Indices:
        """Return, for each of `rows`, how many members of the set are smaller."""
        offsets = rows.clip(self.start, self.stop) - self.start
        if self._bits is None or not len(self):
            return np.minimum(offsets, len(self))
        words = np.minimum(offsets // _WORD, len(self._bits) - 1)
        counts, within = self._before[words], offsets - words * _WORD
        for at in range(0, len(rows), _AT_ONCE):
            span = slice(at, at + _AT_ONCE)
            is_below = np.arange(_WORD) < within[span, None]
            counts[span] += (np.unpackbits(self._bits[words[span]], 1).view(bool) & is_below).sum(1)
        return counts

    def _offsets(self, places: Indices) -> Indices:
        if self._bits is None:
            return places
        words, which = np.unique(
            self._before.searchsorted(places, "right") - 1, return_inverse=True
        )
        found = np.flatnonzero(np.unpackbits(self._bits[words]).view(bool))
        counts = self._before[words + 1] - self._before[words]
        skipped = self._before[words] - (counts.cumsum() - counts)
        return found[places - skipped[which]] + (words[which] - which) * _WORD  # type: ignore[no-any-return]


class RowRuns(RowSet):
    """A run-length encoded `RowSet`. `edges` alternates the starts and stops of the runs."""

    def __init__(self, edges: Indices) -> None:
        super().__init__(*(edges[[0, -1]].tolist() if len(edges) else (0, 0)))
        self._edges, self._before = edges, np.r_[0, (edges[1::2] - edges[::2]).cumsum()]
        self._skipped = edges[::2] - self._before[:-1] - self.start  # non-members before each run
        self._length, self.digest = int(self._before[-1]), rows_digest(edges)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return self.start + int(self._offsets(range(self._length)[index]))
        return super().__getitem__(index)

    def where(self, keeps: Callable[[int, int], NDArray[np.bool_]]) -> RowSet:
        return super().where(lambda a, b: keeps(a, b) & _is_within(self._edges, np.arange(a, b)))

    def count_below(self, rows: Indices) -> Indices:
        begun = self._edges[::2].searchsorted(rows)  # how many runs start below each row
        return self._before[begun] - (np.r_[0, self._edges[1::2]][begun] - rows).clip(0)

    def _offsets(self, places: Any) -> Any:
        return places + self._skipped[self._before.searchsorted(places, "right") - 1]


def _is_within(edges: Indices, rows: Indices) -> NDArray[np.bool_]:
    return edges.searchsorted(rows, "right") % 2 == 1  # type: ignore[no-any-return]


def rows_as_given(rows: Any) -> Any:
    """Return `rows` as an array, unless they are a `RowSet`."""
    return rows if isinstance(rows, RowSet) else np.asarray(rows)


def rows_where(rows: Any, keeps: Callable[[int, int], NDArray[np.bool_]]) -> Any:
    """The ascending `rows` that pass the mask `keeps(start, stop)`, as in `RowSet.where`."""
    if isinstance(rows, RowSet):
        return rows.where(keeps)
    return rows[keeps(0, int(rows.max()) + 1)[rows]] if len(rows) else rows


def rows_digest(rows: Indices | RowSet) -> str:
    """Return a short hash of the rows, for a fingerprint."""
    if isinstance(rows, RowSet):
        return rows.digest
    return hashlib.sha256(np.ascontiguousarray(rows, "<i8").data).hexdigest()[:12]


def count_below(rows: Indices | RowSet, bounds: Indices) -> Indices:
    """How many of the ascending `rows` come before each bound."""
    return rows.count_below(bounds) if isinstance(rows, RowSet) else rows.searchsorted(bounds)


def as_indices(keys: object) -> Indices | None:
    """`keys` as a flat int64 array, or None if they are anything but integers."""
    if isinstance(keys, RowSet):  # a RowSet is never expanded implicitly
        return None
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
    """Each dataset's range of rows after the datasets are concatenated."""
    ends = accumulate(sizes.values())
    return {name: range(end - size, end) for (name, size), end in zip(sizes.items(), ends)}


def length_of(sized: Any) -> int | None:
    """Return `len(sized)`, or None if it has no length."""
    with suppress(TypeError, NotImplementedError):
        return len(sized)
    return None


def spread(total: int, count: int) -> list[int]:
    """Up to `count` evenly spaced integers from 0 to `total - 1`."""
    count = min(count, total)
    return [place * (total - 1) // max(count - 1, 1) for place in range(count)]
