"""Where each row lies, and its value in the columns that the settings name.

A run starts from a summary of all files. A file's own rows are looked up when they are read.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.remote.storage import changed
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import streamed
from datamod.datasets.shards.keys import as_text
from datamod.datasets.shards.layout import ShardLayout
from datamod.datasets.shards.prepared.place import Build, FileJob, IndexPlace, key_of
from datamod.errors import ConfigError
from datamod.indices import Indices

ROWS_AT_ONCE = 1 << 16


class ShardIndex:
    """`scan_of` gives the job that scans a file again, if its result has gone from the `home`."""

    def __init__(
        self, shards: ShardFiles, entry: Entry, home: IndexPlace, scan_of: Callable[[int], FileJob]
    ) -> None:
        self.shards, self.arrays, self.meta = shards, entry.arrays, entry.meta
        self.home, self._scan_of = home, scan_of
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
        """Those of the columns that `texts` cannot give."""
        whole = {*self.meta["columns"]} - {*self.meta["partial"]}
        return sorted({*columns} - whole - {*self.layout.partitions})

    def row_bytes(self, columns: Sequence[str]) -> float:
        """The mean size of a row's cells in these columns."""
        numbers = (n for n, name in enumerate(self.meta["columns"]) if name in columns)
        return sum(len(self.arrays[f"{n}/bytes"]) for n in numbers) / len(self)

    def path_cells(self, shard: int) -> dict[str, Any]:
        return self.shards.path_cells(shard)

    def content(self, shard: int) -> str:
        """A digest of what a file holds."""
        return self._contents.item(shard).decode()  # type: ignore[no-any-return]

    def remember(self, kind: str, settings: dict[str, Any], build: Build) -> Entry:
        """What `build` makes of all rows. It is made once for all machines that share the index."""
        return self.home.entry(kind, key_of(self._key, settings), build)

    @cached_property
    def _key(self) -> str:
        shards = self.shards
        return key_of(self.meta["content"], shards.names, shards.homes, shards.partitions)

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

    def cuts(self, size: int) -> tuple[Indices, Indices]:
        """Each file's rows in stretches of about `size` bytes: their bounds, and their bytes."""

        def build(draft: Draft) -> dict[str, Any]:
            filled = np.flatnonzero(np.diff(self.starts)).tolist()
            for scan in self.home.map(self._scan, filled):
                offsets = np.r_[0, scan.arrays["lengths"].cumsum(dtype=np.int64)]
                count = max(round(offsets[-1] / size), 1)
                marks = (offsets[-1] / count * np.arange(count)).astype(np.int64)
                bounds = np.union1d(offsets[1:].searchsorted(marks, "right"), len(offsets) - 1)
                draft.append("blocks", np.diff([bounds, offsets[bounds]]).T.astype("<i8"))
            return {}

        rows, sizes = np.array(self.remember("cuts", {"size": size}, build).arrays["blocks"]).T
        return np.r_[0, rows.cumsum()], np.ascontiguousarray(sizes)

    def extents(self, first: int, end: int) -> tuple[list[int], list[int]]:
        """Of some rows of one file: where each starts there and the last ends; their checksums."""
        shard = int(self.shard_of(first))
        own, make = first - self.starts.item(shard), partial(self._extents, shard)
        found = self.home.numbers(self.content(shard), make, 2 * own, 2 * (own + end - first) + 1)
        return (numbers := found.tolist())[::2], numbers[1::2]

    def _extents(self, shard: int) -> Indices:
        """Each row's start and its checksum in turn, and then the end of the last."""
        arrays = self._scan(shard).arrays
        ends = arrays["lengths"].cumsum(dtype=np.int64)
        return np.r_[0, np.stack([arrays["checksums"], ends], axis=1).ravel()]

    def _scan(self, shard: int) -> Entry:
        scan = self.home.read(f"files/{self.arrays['scans'].item(shard).decode()}")
        scan = scan or self.home.result(self._scan_of(shard))
        if scan.meta["content"] != self.content(shard):
            raise changed(self.shards.files[shard].url)
        return scan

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
