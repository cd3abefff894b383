"""The index of all shards: where each row lies, and its cells in the columns that settings name.

A run loads only a summary of the files. A row's offset is looked up when the row is read.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.cache import Build, Draft, Entry
from datamod.datasets.remote.storage import changed
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import streamed
from datamod.datasets.shards.keys import as_text
from datamod.datasets.shards.layout import ShardLayout
from datamod.datasets.shards.prepared.folder import FileJob, IndexFolder, key_of
from datamod.errors import ConfigError
from datamod.indices import Indices

ROWS_AT_ONCE = 1 << 16


class ShardIndex:
    """The merged scans of all files, as `IndexWriter` stored them. Row numbers are global.

    `scan_of(shard)` gives the job that scans a file again, if its result has gone from `folder`.
    """

    def __init__(
        self,
        shards: ShardFiles,
        entry: Entry,
        folder: IndexFolder,
        scan_of: Callable[[int], FileJob],
    ) -> None:
        self.shards, self.arrays, self.meta = shards, entry.arrays, entry.meta
        self.folder, self._scan_of = folder, scan_of
        self.starts: Indices = np.r_[0, np.cumsum(np.asarray(entry.arrays["counts"]))]
        # The bytes of each tar or JSON Lines file's rows, without its compression.
        self.sizes: Indices = np.array(entry.arrays["sizes"])
        self._contents = np.array(entry.arrays["contents"])

    def __len__(self) -> int:
        return int(self.starts[-1])

    @cached_property
    def layout(self) -> ShardLayout:
        schemas, numbers = self.meta["schemas"], np.asarray(self.arrays["schemas"]).tolist()
        own = zip(numbers, np.diff(self.starts))
        return ShardLayout.of(self.shards, [schemas[n] if rows else None for n, rows in own])

    def lacking(self, columns: Sequence[str]) -> list[str]:
        """The `columns` whose cells the index does not keep."""
        whole = {*self.meta["columns"]} - {*self.meta["partial"]}
        return sorted({*columns} - whole - {*self.layout.partitions})

    def row_bytes(self, columns: Sequence[str]) -> float:
        """The mean size of a row's cells in these columns."""
        numbers = (n for n, name in enumerate(self.meta["columns"]) if name in columns)
        return sum(len(self.arrays[f"{n}/bytes"]) for n in numbers) / len(self)

    def content(self, shard: int) -> str:
        """A digest of what a file holds."""
        return self._contents.item(shard).decode()

    def remember(self, kind: str, settings: Mapping[str, object], build: Build) -> Entry:
        """The cached result of `build`, which runs once for all machines that share the index."""
        return self.folder.entry(kind, key_of(self._key, settings), build)

    @cached_property
    def _key(self) -> str:
        shards = self.shards
        return key_of(self.meta["content"], shards.names, shards.part_names, shards.partitions)

    def mixed_fault(self, name: str) -> ConfigError:
        found = sorted(self.layout.kinds_by_file(name).items(), key=lambda each: each[1])
        kinds = ", ".join(f"{kind} in {self.shards.names[file]}" for kind, file in found)
        return ConfigError(
            f"The column {name} has values of several kinds: {kinds}.\n"
            "Mend it, or use dataset.drop."
        )

    def require_one_meaning(self, columns: Sequence[str]) -> None:
        """Refuses a column whose class numbers mean different classes in different files."""
        for name in columns:
            if url := self.meta["renumbered"].get(name):
                raise ConfigError(
                    f"{url} numbers the classes of {name} otherwise than the files before it.\n"
                    "Write all with the same class names, or use dataset.drop."
                )

    def shard_of(self, rows: Any) -> Any:
        """The number of the file that holds a row, or an array of them for an array of rows."""
        return self.starts.searchsorted(rows, "right") - 1

    def cuts(self, size: int) -> tuple[Indices, Indices]:
        """Cuts each file about every `size` bytes. Returns the pieces' row bounds and sizes."""

        def build(draft: Draft) -> dict[str, object]:
            filled = np.flatnonzero(np.diff(self.starts)).tolist()
            for scan in self.folder.map(self._scan, filled):
                offsets = np.r_[0, scan.arrays["lengths"].cumsum(dtype=np.int64)]
                count = max(round(offsets[-1] / size), 1)
                marks = (offsets[-1] / count * np.arange(count)).astype(np.int64)
                bounds = np.union1d(offsets[1:].searchsorted(marks, "right"), len(offsets) - 1)
                draft.append("blocks", np.diff([bounds, offsets[bounds]]).T.astype("<i8"))
            return {}

        rows, sizes = np.array(self.remember("cuts", {"size": size}, build).arrays["blocks"]).T
        return np.r_[0, rows.cumsum()], np.ascontiguousarray(sizes)

    def extents(self, first: int, end: int) -> tuple[list[int], list[int]]:
        """The byte bounds and the checksums of some consecutive rows of one file."""
        shard = int(self.shard_of(first))
        own, make = first - self.starts.item(shard), partial(self._extents, shard)
        found = self.folder.numbers(self.content(shard), make, 2 * own, 2 * (own + end - first) + 1)
        return (numbers := found.tolist())[::2], numbers[1::2]

    def _extents(self, shard: int) -> Indices:
        """Each row's start and its checksum in turn, and then the end of the last."""
        arrays = self._scan(shard).arrays
        ends = arrays["lengths"].cumsum(dtype=np.int64)
        return np.r_[0, np.stack([arrays["checksums"], ends], axis=1).ravel()]

    def _scan(self, shard: int) -> Entry:
        scan = self.folder.read(f"files/{self.arrays['scans'].item(shard).decode()}")
        scan = scan or self.folder.result(self._scan_of(shard))
        if scan.meta["content"] != self.content(shard):
            raise changed(self.shards.files[shard].url)
        return scan

    def place(self, row: int, key: str | None = None) -> str:
        """A row's name in messages."""
        shard = self.shard_of(row)
        url, own = self.shards.files[shard].url, row - int(self.starts[shard])
        return streamed.place(url, own, key if self.shards.format == "tar" else None)

    def texts(self, name: str, start: int, stop: int) -> pa.Array:
        """An indexed column's values in these rows."""
        if name in self.layout.partitions:
            of_files = map(self.shards.path_cells, range(len(self.shards.files)))
            cells = [as_text(each.get(name)) for each in of_files]
            return pa.array(cells, pa.large_string()).take(self.shard_of(np.arange(start, stop)))
        number = self.meta["columns"].index(name)
        content, ends = self.arrays[f"{number}/bytes"], self.arrays[f"{number}/ends"]
        first = int(_read(ends, start - 1, start)[0]) if start else 0
        bounds = np.r_[0, _read(ends, start, stop) - first]
        buffers = pa.py_buffer(bounds), pa.py_buffer(_read(content, first, first + bounds[-1]))
        return pa.LargeStringArray.from_buffers(stop - start, *buffers)

    def spans(self) -> Iterator[tuple[int, int]]:
        """The start and stop of chunks that cover all rows."""
        stop = len(self)
        return ((at, min(at + ROWS_AT_ONCE, stop)) for at in range(0, stop, ROWS_AT_ONCE))


def _read(mapped: Any, start: int, stop: int) -> np.ndarray:
    """A slice of a memory map, read from its file so that a pass leaves no pages resident."""
    try:
        return np.fromfile(
            mapped.filename, mapped.dtype, stop - start, offset=start * mapped.itemsize
        )
    except (AttributeError, FileNotFoundError):  # an empty array, or a cleared cache
        return np.array(mapped[start:stop])
