"""The base of the fields that decode a file for each row, and their cache of decoded values."""

import errno
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np
import PIL
from numpy.typing import DTypeLike

from datamod.config.schema.files.images import MediaKeys
from datamod.datasets.cache import Draft, Entry, arrays_of, cached, fill_in_order
from datamod.datasets.cache.places import show_size
from datamod.datasets.fields.base import Field, FieldContext
from datamod.datasets.rows.base import Media
from datamod.datasets.samples import Lazy
from datamod.errors import ConfigError, StorageError, abbreviate
from datamod.indices import Indices, spread
from datamod.sources import PackedList
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar
from datamod.system.threads import in_order
from datamod.transforms.edit import Size, Unread
from datamod.transforms.per_image import cut_out
from datamod.transforms.resampling import resize_packed

Keys = TypeVar("Keys", bound=MediaKeys)
Result = TypeVar("Result")
_LAYOUT = 3  # raise it whenever a decoder would give other values
_WEIGHED, _DECODED_BYTES_A_SECOND = 8, 100e6  # files sampled for their size; an assumed top speed
_CHUNK_ROWS, _CHUNK_BYTES = 32, 1 << 20
_MAX_THREADS = 16  # each holds a whole image, and the GIL limits the gain from more


class Decoded(Lazy):
    """A column that decodes each row's file when it is asked for."""

    dtype: DTypeLike  # the dtype in which the cache stores the values
    shape: tuple[int | None, ...]  # of a value, with None for an axis that varies
    uncached = "cannot be read"  # what a note says of the files that the cache lacks
    channels_last = False  # the cache keeps each [3, H, W] as [H, W, 3], which resizes faster

    def __init__(self, media: Sequence[Media]) -> None:
        self.media = media

    def __len__(self) -> int:
        return len(self.media)

    def for_cache(self, row: int) -> np.ndarray | None:
        """The row's value, or None if the cache cannot hold it and its file must be read."""
        return self[row]

    @property
    def least_seconds(self) -> float:  # type: ignore[override]
        if isinstance(paths := self.media, PackedList):
            with suppress(OSError):
                sizes = [os.path.getsize(paths[row]) for row in spread(len(paths), _WEIGHED)]
                return sum(sizes) / len(sizes) / _DECODED_BYTES_A_SECOND
        return 0


class Cached(Lazy):
    """A `Decoded` column from the cache. A bad file raises as it does without the cache."""

    def __init__(self, column: Decoded, entry: Entry, dtype: DTypeLike) -> None:
        self._column, self._dtype, self.lengths = column, dtype, column.lengths
        self._values = entry.arrays["pixels"]
        self.is_bad = np.array(entry.arrays["is_bad"])
        # Values that vary in shape lie end to end.
        self._shapes = np.array(entry.arrays["shapes"]) if None in column.shape else None
        self._starts = np.cumsum(0 if self._shapes is None else np.r_[0, self._shapes.prod(1)])

    def __len__(self) -> int:
        return len(self.is_bad)

    def __getitem__(self, row: int) -> np.ndarray:
        if self.is_bad[row]:
            return self._column[row]
        return np.array(self._stored(row), self._dtype, order="C")

    def unread(self, row: int) -> np.ndarray | Unread:
        if self.is_bad[row] or self._shapes is None:
            return self[row]
        shape = tuple(self._shapes[row].tolist())
        return Unread(shape, partial(self._cut, row, shape[2]))

    def _cut(self, row: int, columns: int, box: Sequence[int], size: Size) -> np.ndarray:
        top, left, height, width = box
        if self._column.channels_last and row + 1 < len(self) and min(height, width, *size) > 1:
            # Copy each 3-byte pixel as a uint32. That reads one byte too far, so the last image
            # in the cache is excluded.
            start = self._starts.item(row) + 3 * (top * columns + left)
            words = np.ndarray((height, width, 1), "<u4", self._values, start, (3 * columns, 3, 4))
            return resize_packed(words.copy().view(np.uint8), 3, size)
        return np.require(cut_out(self._stored(row), box, size), requirements="W")

    def _stored(self, row: int) -> np.ndarray:
        """A view of the row in the cache. Cache files are never overwritten, so no check."""
        values = np.asarray(self._values)
        if self._shapes is None:
            return values[row]
        values, shape = values[self._starts[row] : self._starts[row + 1]], self._shapes[row]
        if self._column.channels_last:
            return values.reshape(*shape[1:], -1).transpose(2, 0, 1)
        return values.reshape(shape)

    def stacked(self) -> np.ndarray | None:
        """All values as one array, if every row is there and all have one shape."""
        if self.is_bad.any() or self._column.channels_last:
            return None
        if self._shapes is None:
            return self._values
        is_uniform = (self._shapes == self._shapes[0]).all()
        return self._values.reshape(len(self), *self._shapes[0]) if is_uniform else None


class MediaField(Field[Keys]):
    """A field whose column holds files, or their paths."""

    cuts_files = False

    def __init__(self, options: Keys, context: FieldContext) -> None:
        super().__init__(options, context)
        root = None if options.root is None else os.fspath(options.root)
        self.media = self.rows.media(self.columns[0], root)
        self.paths = self.media if isinstance(self.media, PackedList) else None

    def sampled(
        self, read: Callable[[Media], Result], count: int, rows: Indices | None = None
    ) -> Iterator[Result]:
        """The results of `read` for a few of the `rows`, or of all. Bad files are skipped."""
        for row in self.rows.probes(range(self.rows.size) if rows is None else rows, count):
            if (result := attempt(lambda row: read(self.media[row]), row)) is not None:
                yield result

    def read_all(
        self, read: Callable[[int], Result], rows: Sequence[int], title: str
    ) -> Iterator[Result]:
        """What `read` gives for each of the `rows`, in order. `title` is the progress bar's."""
        threads = 1 if self.paths is None else min(usable_cpus(), _MAX_THREADS)
        chunks = (rows[start : start + _CHUNK_ROWS] for start in range(0, len(rows), _CHUNK_ROWS))
        done = in_order(lambda chunk: list(map(read, chunk)), chunks, threads)
        with closing(done), progress_bar(title, len(rows)) as advance:
            for chunk, results in done:
                yield from results
                advance(len(chunk))

    def remember(self, kind: str, settings: dict[str, object], find: Callable[[], object]) -> Any:
        """The JSON values that `find` gets from the files, through the cache if there is one."""
        if self.paths is None:
            settings = settings | {"column": self.columns[0]}
            return self.rows.remember(kind, settings, lambda _: {kind: find()}).meta[kind]
        caches, label = self.context.caches, _folder_of(self.paths)
        entry = arrays_of(caches, kind, label, self.paths, settings, lambda: ({}, {kind: find()}))
        return entry.meta[kind]

    def remember_array(self, kind: str, find: Callable[[], np.ndarray]) -> np.ndarray:
        """As `remember`, for an array with a value for each row."""

        def build(draft: Draft) -> dict[str, object]:
            draft.save(kind, find())
            return {}

        if self.paths is None:
            return self.rows.remember(kind, {"column": self.columns[0]}, build).arrays[kind]
        if not self.context.caches:
            return find()
        return cached(kind, _folder_of(self.paths), self.paths, {}, build).arrays[kind]

    def cached(
        self,
        column: Decoded,
        settings: object,
        dtype: DTypeLike | None = None,
        also: Sequence[str] = (),
    ) -> Cached | None:
        """The column from the cache, as `dtype`. None if caching is off, or the files are cells.

        The cache's key is made of the column's files, the files `also`, and the JSON values
        `settings`.
        """
        if not self.context.caches or self.paths is None:
            return None
        label, files = _folder_of(self.paths), PackedList([*self.paths, *also])
        key = {"layout": _LAYOUT, "pillow": PIL.__version__, "settings": settings}
        if column.channels_last:
            key["channels_last"] = True
        entry = cached(
            f"{self.options.kind}s", label, files, key, lambda d: _fill(d, column, label)
        )
        stored = Cached(column, entry, dtype or column.dtype)
        unusable = [row for each in self.unusable for row in each.rows]
        if len(bad := np.setdiff1d(np.flatnonzero(stored.is_bad), unusable)):
            names = abbreviate(os.path.relpath(self.paths[row], label) for row in bad)
            self.notes.append(f"{len(bad):,} files {column.uncached}, so the cache lacks: {names}.")
        return stored


def attempt(read: Callable[[int], Result], row: int) -> Result | None:
    """`read(row)`, or None for a bad file, which is reported when its sample is asked for."""
    try:
        return read(row)
    except StorageError:
        raise
    except ConfigError:
        return None


def _folder_of(paths: Sequence[str]) -> str:
    """The folder that the files share, as their name in the cache's listing."""
    return os.path.commonpath([os.path.dirname(paths[row]) for row in spread(len(paths), _WEIGHED)])


def _fill(draft: Draft, column: Decoded, label: str) -> dict[str, object]:
    blank, count = np.zeros([side or 0 for side in column.shape], column.dtype), len(column)

    def decode(rows: Sequence[int]) -> dict[str, np.ndarray]:
        found = [attempt(column.for_cache, row) for row in rows]
        values = [blank if each is None else each.astype(blank.dtype, copy=False) for each in found]
        arrays = {"is_bad": np.array([each is None for each in found])}
        if None not in column.shape:
            return arrays | {"pixels": np.stack(values)}
        shapes = np.array([each.shape for each in values], np.int64)
        if column.channels_last:
            values = [each.transpose(1, 2, 0) for each in values]
        return arrays | {"pixels": np.concatenate(values, None), "shapes": shapes}

    weighed = spread(count, _WEIGHED)
    row_bytes = sum(decode([row])["pixels"].nbytes for row in weighed) // len(weighed)
    if count * row_bytes > shutil.disk_usage(draft.folder).free:
        raise OSError(errno.ENOSPC, f"it needs about {show_size(count * row_bytes)}")
    step = min(_CHUNK_ROWS, _CHUNK_BYTES // (row_bytes + 1) + 1)
    chunks = (range(start, min(start + step, count)) for start in range(0, count, step))
    fill_in_order(draft, decode, ((rows, len(rows)) for rows in chunks), f"Caching {label}", count)
    return {}
