"""Where each row lies, and its value in the columns that the settings name.

It is an entry of the cache. The arrays with a value for each row stay mapped.
"""

import hashlib
import json
import uuid
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.config.urls import is_url
from datamod.datasets.cache import Draft, Entry, cached
from datamod.datasets.column_names import is_part_column
from datamod.datasets.remote.listing import outwait_clock
from datamod.datasets.remote.storage import Storage, changed, in_parallel
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import parquet, streamed
from datamod.datasets.shards.formats.base import Wanted
from datamod.datasets.shards.index_writer import IndexWriter
from datamod.datasets.shards.keys import as_text
from datamod.datasets.shards.layout import SHARD, ShardLayout
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import spans
from datamod.system.progress import progress_bar

VERSION = 2
ROWS_AT_ONCE = 1 << 16
_THREADS, _LOCAL_THREADS = 16, 4


class Indexer:
    """Makes the cache's entries for some shards. `label` is what messages call them."""

    identity = ""  # of the index that the run has settled on, which other entries are made from

    def __init__(self, label: str, shards: ShardFiles, storage: Storage) -> None:
        self.label, self.shards, self.storage = label, shards, storage
        stamps = [VERSION, shards.format, shards.names, shards.files, shards.partitions]
        self._stamp = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()

    def entry(self, kind: str, settings: dict[str, Any], build: Any) -> Entry:
        """It is built again once a shard has changed."""
        local = [file.url for file in self.shards.files if not is_url(file.url)]
        stamps = {"shards": self._stamp, "identity": self.identity}
        return cached(kind, self.label, local, stamps | settings, build)

    def index(self, wanted: Wanted) -> "ShardIndex":
        """It has the `wanted` columns of the run that first asked for it."""
        return self._scanned(wanted, {})

    def with_columns(self, index: "ShardIndex", columns: Sequence[str]) -> "ShardIndex":
        """`index` if it has these columns. Otherwise the shards are scanned for them."""
        if not index.lacking(columns):
            return index
        other = self._scanned(
            lambda name: name in columns or is_part_column(name), {"columns": sorted(columns)}
        )
        if other.meta["identity"] != index.meta["identity"]:
            raise changed(self.label)
        return other

    def _scanned(self, wanted: Wanted, settings: dict[str, Any]) -> "ShardIndex":
        if not self.shards.have_versions:  # only a new scan can tell whether they have changed
            settings = settings | {"scan": uuid.uuid4().hex}
        return ShardIndex(self.shards, self.entry("index", settings, partial(self._build, wanted)))

    def _build(self, wanted: Wanted, draft: Draft) -> dict[str, Any]:
        shards = self.shards
        outwait_clock(shards.files)
        total = sum(file.size or 0 for file in shards.files)
        if shards.format == "parquet":
            share = parquet.SUMMED_IN_ALL / max(total, 1)
            scan: Any = partial(parquet.scan, self.storage, wanted=wanted, share=share)
        else:
            scan = partial(streamed.scan, shards.format, self.storage, wanted=wanted)
        writer = IndexWriter(draft)
        threads = _THREADS if shards.is_remote else _LOCAL_THREADS
        with progress_bar(f"Indexing {self.label}", total) as advance:
            for file, scanned in zip(shards.files, in_parallel(scan, shards.files, threads)):
                writer.add(file, scanned)
                advance(file.size or 0)
        return writer.finish(self.label)


class ShardIndex:
    def __init__(self, shards: ShardFiles, entry: Entry) -> None:
        self.shards, self.arrays, self.meta = shards, entry.arrays, entry.meta
        self.starts: Indices = np.r_[0, np.cumsum(np.asarray(entry.arrays["counts"]))]

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def layout(self) -> ShardLayout:
        schemas, numbers = self.meta["schemas"], np.asarray(self.arrays["schemas"]).tolist()
        own = zip(numbers, np.diff(self.starts))
        return ShardLayout.of(self.shards, [schemas[n] if rows else None for n, rows in own])

    def lacking(self, columns: Sequence[str]) -> list[str]:
        """Those of the columns that `texts` cannot give."""
        return sorted({*columns} - {*self.meta["columns"], *self.layout.partitions})

    def row_bytes(self, columns: Sequence[str]) -> float:
        """The mean size of a row's cells in these columns."""
        numbers = (n for n, name in enumerate(self.meta["columns"]) if name in columns)
        return sum(len(self.arrays[f"{n}/bytes"]) for n in numbers) / len(self)

    def path_cells(self, shard: int) -> dict[str, Any]:
        """The cells that a file's path gives all its rows."""
        return {SHARD: self.shards.names[shard]} | self.shards.partitions[shard]

    def mixed_fault(self, name: str) -> ConfigError:
        found = sorted(self.layout.kinds_by_file(name).items(), key=lambda each: each[1])
        kinds = ", ".join(f"{kind} in {self.shards.names[file]}" for kind, file in found)
        return ConfigError(
            f"The column {name} has values of several kinds: {kinds}.\n"
            "Mend it, or use dataset.drop."
        )

    def require_one_meaning(self, columns: Sequence[str]) -> None:
        """Refuses a column whose numbers stand for other classes in other files."""
        for name in columns:
            if url := self.meta["renumbered"].get(name):
                raise ConfigError(
                    f"{url} numbers the classes of {name} otherwise than the files before it.\n"
                    "Write all with the same class names, or use dataset.drop."
                )

    def shard_of(self, rows: Any) -> Any:
        return self.starts.searchsorted(rows, "right") - 1

    @property
    def sizes(self) -> Indices:
        """The bytes of each tar or JSON Lines file's rows, without its compression."""
        return np.diff(self._offsets(self.starts))

    def cuts(self, size: int) -> tuple[Indices, Indices]:
        """Each file's rows in stretches of about `size` bytes: their bounds, and their bytes."""
        counts = np.maximum(np.round(self.sizes / size), 1).astype(np.int64)
        steps = (self.sizes / counts).repeat(counts) * spans(np.zeros_like(counts), counts)
        marks = self._offsets(self.starts[:-1]).repeat(counts) + steps.astype(np.int64)
        cuts = np.searchsorted(np.asarray(self.arrays["ends"]), marks, "right")
        bounds = np.union1d(cuts, self.starts)
        return bounds, np.diff(self._offsets(bounds))

    def extents(self, first: int, end: int) -> tuple[list[int], list[int]]:
        """Of some rows of one file: where each starts there and the last ends; their checksums."""
        offsets = self._offsets(np.r_[self.starts[self.shard_of(first)], first : end + 1])
        return (offsets[1:] - offsets[0]).tolist(), self.arrays["crcs"][first:end].tolist()

    def _offsets(self, rows: Indices) -> Indices:
        return np.where(rows > 0, np.asarray(self.arrays["ends"])[rows - 1], 0)

    def place(self, row: int, key: str | None = None) -> str:
        shard = self.shard_of(row)
        url, own = self.shards.files[shard].url, row - int(self.starts[shard])
        return streamed.place(url, own, key if self.shards.format == "tar" else None)

    def texts(self, name: str, start: int, stop: int) -> pa.Array:
        """An indexed column's values in these rows."""
        if name in self.layout.partitions:
            cells = [as_text(self.path_cells(n).get(name)) for n in range(len(self.shards.files))]
            return pa.array(cells, pa.large_string()).take(self.shard_of(np.arange(start, stop)))
        number = self.meta["columns"].index(name)
        content, ends = self.arrays[f"{number}/bytes"], self.arrays[f"{number}/ends"]
        first = int(_read(ends, start - 1, start)[0]) if start else 0
        bounds = np.r_[0, _read(ends, start, stop) - first]
        buffers = pa.py_buffer(bounds), pa.py_buffer(_read(content, first, first + bounds[-1]))
        return pa.LargeStringArray.from_buffers(stop - start, *buffers)

    def spans(self, start: int = 0, stop: int | None = None) -> Iterator[tuple[int, int]]:
        stop = len(self) if stop is None else stop
        return ((at, min(at + ROWS_AT_ONCE, stop)) for at in range(start, stop, ROWS_AT_ONCE))


def _read(mapped: Any, start: int, stop: int) -> np.ndarray:
    """Past the map, whose pages would add up in a pass over all rows."""
    try:
        return np.fromfile(
            mapped.filename, mapped.dtype, stop - start, offset=start * mapped.itemsize
        )
    except (AttributeError, FileNotFoundError):  # it is empty, or the cache has been cleared
        return np.array(mapped[start:stop])
