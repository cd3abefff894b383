"""The job that scans one shard for the index: it finds the rows, and may tokenise them."""

import hashlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa

from datamod.datasets.cache import Entry
from datamod.datasets.column_names import folded, is_part_column
from datamod.datasets.remote.clients import StoredFile
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.formats import parquet, streamed
from datamod.datasets.shards.formats.base import Cells, Parsing, Scanned, ShardRecord
from datamod.datasets.shards.keys import text_buffers
from datamod.datasets.shards.prepared.folder import key_of
from datamod.errors import ConfigError

VERSION = 1  # of a scan's result


@dataclass(frozen=True)
class WantedColumns:
    """Tells whether the index keeps a column: any of the normalised `names`, or a split column."""

    names: frozenset[str] = frozenset()

    def __call__(self, name: str) -> bool:
        spellings = {folded(name), folded(name.removeprefix("json."))}
        return is_part_column(name) or not self.names.isdisjoint(spellings)


class Outlining(Protocol):
    """What a scan needs of an `Outliner`, which reduces tokenised rows to their lengths."""

    key: str  # differs whenever the results would
    stored: list[str]  # the columns to tokenise, by their names in the index
    from_paths: list[str]  # those of the `stored` columns that a file's path gives
    spare: Path | None  # a folder in which it may leave the token ids, for reuse

    def outline(self, job: "ScanJob", first: int, count: int, cells: Cells) -> Entry: ...


class WrongGuess(ConfigError):
    """A file has rows that the field guessed from the first rows cannot parse."""


@dataclass(frozen=True)
class ScanJob:
    """Scans one file. `stamp` identifies its version; `path_cells` are cells that its path gives.

    The `wanted` columns are part of the job's `key` only if they `are_required`. Otherwise a scan
    by an earlier run is reused, with whichever columns it kept.
    """

    file: StoredFile
    stamp: str
    format: str
    storage: Storage
    sums_all: bool  # for Parquet: checksums cover whole row groups
    wanted: WantedColumns
    are_required: bool
    outlining: Outlining | None
    path_cells: ShardRecord
    is_guess: bool = False  # the field to tokenise was guessed from the first rows

    @cached_property
    def key(self) -> str:
        columns = sorted(self.wanted.names) if self.are_required else None
        outlining = self.outlining and [self.outlining.key, self.path_cells]
        return key_of(VERSION, self.stamp, self.format, self.sums_all, columns, outlining)

    def run(self, threads: int) -> Entry:
        return self.read(self._outline, threads)

    def _outline(self, job: "ScanJob", first: int, count: int, cells: Cells) -> Entry:
        assert self.outlining is not None
        try:
            return self.outlining.outline(job, first, count, cells)
        except ConfigError as error:
            raise WrongGuess(str(error)) if self.is_guess else error from error.__cause__

    def read(self, outline: Callable[..., Entry], threads: int) -> Entry:
        """Scans the file, and calls `outline(job, first, count, cells)` on the outlined columns."""
        parsing = None
        if self.outlining is not None:
            names = [name for name in self.outlining.stored if name not in self.path_cells]
            parsing = Parsing(names, partial(outline, self), threads)
        if self.format == "parquet":
            scanned = parquet.scan(self.storage, self.file, self.wanted, self.sums_all, parsing)
        else:
            scanned = streamed.scan(self.format, self.storage, self.file, self.wanted, parsing)
        self.storage.require_unchanged(self.file)
        return self._stored(scanned)

    def _stored(self, scanned: Scanned) -> Entry:
        """The scan as a cache entry, in which the outlines' arrays are concatenated by name."""
        arrays = scanned.arrays | {"checksums": scanned.checksums}
        for number, texts in enumerate(scanned.columns.values()):
            content, bounds = text_buffers(texts)
            arrays |= {f"{number}/bytes": content, f"{number}/lengths": np.diff(bounds)}
        outlines: list[Entry] = scanned.parsed
        for name in dict.fromkeys(name for each in outlines for name in each.arrays):
            own = [each.arrays[name] for each in outlines if name in each.arrays]
            arrays[f"outline/{name}"] = np.concatenate(own)
        # Row checksums identify the content. Parquet has none, so its version stamp is added.
        sums = hashlib.sha256(scanned.checksums.data).hexdigest()
        stamp = self.stamp if self.format == "parquet" else None
        meta = {
            "rows": scanned.rows,
            "content": key_of(self.format, self.file.size, sums, stamp),
            "columns": list(scanned.columns),
            "schema": scanned.schema,
            "classes": scanned.classes,
            "faults": scanned.faults,
            "outlines": [[e.meta, {n: len(a) for n, a in e.arrays.items()}] for e in outlines],
        }
        return Entry(arrays, meta)


def columns_in(result: Entry) -> dict[str, pa.Array]:
    """The cells that a scan has kept, as text."""
    columns = {}
    for number, name in enumerate(result.meta["columns"]):
        bounds = np.r_[0, result.arrays[f"{number}/lengths"].cumsum()]
        buffers = map(pa.py_buffer, (bounds, result.arrays[f"{number}/bytes"]))
        columns[name] = pa.LargeStringArray.from_buffers(result.meta["rows"], *buffers)
    return columns


def outlines_in(result: Entry) -> list[Entry]:
    """A scan's outlines (see `outlines.py`): one for each batch of rows that was parsed at once."""
    outlines, taken = [], dict[str, int]()
    for meta, sizes in result.meta["outlines"]:
        arrays = {}
        for name, size in sizes.items():
            start = taken.get(name, 0)
            arrays[name] = result.arrays[f"outline/{name}"][start : start + size]
            taken[name] = start + size
        outlines.append(Entry(arrays, meta))
    return outlines
