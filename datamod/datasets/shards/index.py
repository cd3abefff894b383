"""Where each row lies, and its value in the columns that the settings name.

It is an entry of the cache. The arrays with a value for each row stay mapped.
"""

import hashlib
import json
from collections import Counter
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.config.urls import is_url
from datamod.datasets.cache import Draft, Entry, cached
from datamod.datasets.remote.listing import outwait_clock
from datamod.datasets.remote.storage import Storage, in_parallel
from datamod.datasets.shards.files import ShardFiles
from datamod.datasets.shards.formats import parquet, streamed
from datamod.datasets.shards.formats.base import CellKind, Scanned
from datamod.datasets.shards.keys import text_buffers
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.system.progress import progress_bar

VERSION = 1
ROWS_AT_ONCE = 1 << 16
_THREADS, _LOCAL_THREADS = 16, 4


class Indexer:
    """Makes the cache's entries for some shards. `label` is what messages call them."""

    def __init__(self, label: str, shards: ShardFiles, storage: Storage) -> None:
        self.label, self.shards, self.storage = label, shards, storage
        stamps = [VERSION, shards.format, shards.names, shards.files]
        self._stamp = hashlib.sha256(json.dumps(stamps).encode()).hexdigest()

    def entry(self, kind: str, settings: dict[str, Any], build: Any) -> Entry:
        """It is built again once a shard has changed."""
        local = [file.url for file in self.shards.files if not is_url(file.url)]
        return cached(kind, self.label, local, {"shards": self._stamp, **settings}, build)

    @cached_property
    def layout(self) -> dict[str, Any]:
        """The `kinds` of the first shard's columns, and the `classes` of those that name them."""

        def probe(draft: Draft) -> dict[str, Any]:
            outwait_clock(self.shards.files)
            for file in self.shards.files:
                if self.shards.format == "parquet":
                    kinds, classes = parquet.probe(self.storage, file)
                else:
                    kinds, classes = streamed.probe(self.shards.format, self.storage, file), {}
                if kinds.keys() - {"key", "folder"}:
                    return {"kinds": list(kinds.items()), "classes": classes}
            raise ConfigError(f"dataset.path={self.label} has no rows.\nCheck how it was written.")

        meta = self.entry("layout", {}, probe).meta
        return meta | {"kinds": dict(meta["kinds"])}

    @property
    def kinds(self) -> dict[str, CellKind]:
        return self.layout["kinds"]  # type: ignore[no-any-return]

    def index(self, columns: Sequence[str]) -> "ShardIndex":
        columns = sorted(set(columns))
        entry = self.entry("index", {"columns": columns}, partial(self._build, columns))
        return ShardIndex(self.shards, entry)

    def _build(self, columns: list[str], draft: Draft) -> dict[str, Any]:
        shards, every = self.shards, list(self.kinds)
        if shards.format == "parquet":
            scan: Any = partial(parquet.scan, self.storage, names=columns, every=every)
        else:
            scan = partial(streamed.scan, shards.format, self.storage, names=columns)
        counts, bad_row, digest = [], None, hashlib.sha256()
        written: Counter[str] = Counter()
        threads = _THREADS if shards.is_remote else _LOCAL_THREADS
        total = sum(file.size or 0 for file in shards.files)
        with progress_bar(f"Indexing {self.label}", total) as advance:
            for file, scanned in zip(shards.files, in_parallel(scan, shards.files, threads)):
                _append(draft, scanned, columns, written)
                counts.append(scanned.rows)
                bad_row = bad_row or scanned.bad_row
                digest.update(b"%d:%d:" % (file.size or 0, scanned.rows))
                digest.update(scanned.arrays.get("crcs", scanned.arrays.get("footers")).tobytes())
                advance(file.size or 0)
        if not sum(counts):
            raise ConfigError(f"dataset.path={self.label} has no rows.\nCheck how it was written.")
        draft.save("counts", np.array(counts, "<i8"))
        return {
            "columns": columns,
            "every": every,
            "bad_row": bad_row,
            "digest": digest.hexdigest(),
        }


def _append(draft: Draft, scanned: Scanned, columns: list[str], written: Counter[str]) -> None:
    """Offsets count on from shard to shard."""
    arrays = dict(scanned.arrays)
    for number, name in enumerate(columns):
        content, bounds = text_buffers(scanned.columns.get(name, pa.array([], pa.large_string())))
        arrays |= {f"{number}/bytes": content, f"{number}/ends": bounds[1:].astype("<i8")}
    for name, values in arrays.items():
        if name.endswith("ends") and len(values):
            values = values + written[name]
            written[name] = int(values[-1])
        draft.append(name, values)


class ShardIndex:
    def __init__(self, shards: ShardFiles, entry: Entry) -> None:
        self.shards, self.arrays, self.meta = shards, entry.arrays, entry.meta
        self.starts: Indices = np.r_[0, np.cumsum(np.asarray(entry.arrays["counts"]))]

    def __len__(self) -> int:
        return int(self.starts[-1])

    def shard_of(self, rows: Any) -> Any:
        return self.starts.searchsorted(rows, "right") - 1

    def offsets(self, rows: Indices) -> Indices:
        """Where these rows start, if the tar or JSON Lines files lay end to end."""
        return np.where(rows > 0, np.asarray(self.arrays["ends"])[rows - 1], 0)

    def place(self, row: int, raw: bytes | None = None) -> str:
        shard = self.shard_of(row)
        url, own = self.shards.files[shard].url, row - int(self.starts[shard])
        return streamed.place(self.shards.format, url, own, raw)

    def texts(self, name: str, start: int, stop: int) -> pa.Array:
        """An indexed column's values in these rows."""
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
