"""The dataset that shards give to the loader. It reads each sample when it is asked for."""

import os
import threading
from collections.abc import Callable, Mapping

import numpy as np

from datamod.aliases import Cell, Sample
from datamod.datasets.fields.traits import HasTokens
from datamod.datasets.rows.base import Media, NamedBytes
from datamod.datasets.samples import Lazy, SampleColumn, Samples
from datamod.datasets.shards.blocks import Placement
from datamod.datasets.shards.fetch.prefetch import BlockPrefetcher
from datamod.datasets.shards.fetch.records import VALUES
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import ShardRecord
from datamod.datasets.stored_paths import stored_path
from datamod.sources.containers import own_copy
from datamod.sources.views import FarRows

_NUMBERS = {"integer": int, "float": float}
# The unused cells of each thread's last row. They are not kept in the dataset, because a changed
# dataset restarts the workers.
_last = threading.local()


class RowReader:
    """Serves a row's cells to the fields one by one, and reads the row's record only once."""

    store: ShardStore  # serves the parsed values
    cell_store: ShardStore  # serves unparsed cells; `store`, unless they are read in place

    def value(self, row: int, name: str) -> Sample:
        """One parsed value of a row."""
        values = _left(self.store, row).get(VALUES, ())
        return (values if name in values else _read(self.store, row)[VALUES]).pop(name)

    def converted(
        self, convert: Callable[[Cell], Sample], kind: str, row: int, name: str
    ) -> Sample:
        """One cell of a row, after `convert`."""
        cell = self._cell(row, name)
        try:
            is_spelled = isinstance(cell, str) and kind in _NUMBERS  # as in a tar's .cls
            return convert(_NUMBERS[kind](cell) if is_spelled else cell)
        except (ValueError, TypeError, OverflowError) as error:
            found = "is missing" if cell is None else f"is {cell!r:.60}: {error}"
            raise self.cell_store.bad_row(row, f"its {name} {found}".rstrip(".")) from None

    def media(self, root: str | None, row: int, name: str) -> Media:
        """A cell's media file: its bytes, or its path from `root` or the shard's folder."""
        cell, index = self._cell(row, name), self.cell_store.index
        if isinstance(cell, bytes):
            key = _last.record.get("key")
            return NamedBytes(cell, f"{name} of {index.place(row, key)}")
        if not (cell and isinstance(cell, str)):
            raise self.cell_store.bad_row(row, f"its {name} is missing")
        beside = os.path.dirname(index.shards.files[index.shard_of(row)].url)
        return os.path.join(beside if root is None else stored_path(root), cell)

    def _cell(self, row: int, name: str) -> Cell:
        record = _left(self.cell_store, row)
        return (record if name in record else _read(self.cell_store, row)).pop(name)


def _left(store: ShardStore, row: int) -> ShardRecord:
    return _last.record if getattr(_last, "place", None) == (store, row) else {}


def _read(store: ShardStore, row: int) -> ShardRecord:
    record = store.record(row)
    _last.record, _last.place = record, (store, row)
    return record


class ShardColumn(Lazy):
    """A lazy column whose item is `read(row, name)`. A token field passes itself as `tokens`."""

    def __init__(
        self,
        size: int,
        read: Callable[[int, str], Sample],
        name: str,
        tokens: HasTokens | None = None,
    ) -> None:
        self._size, self._read, self._name, self._tokens = size, read, name, tokens

    @property
    def lengths(self) -> np.ndarray | None:  # type: ignore[override]
        """The number of tokens in each row. The first call may take a pass over the data."""
        return self._tokens.lengths() if self._tokens else None

    def __len__(self) -> int:
        return self._size

    def __getitem__(self, row: int) -> Sample:
        return self._read(row, self._name)


class ShardSamples(Samples, FarRows):
    """The samples of shards, with the blocks and the prefetcher that the loader asks for."""

    worker_safe = True

    def __init__(
        self, columns: Mapping[str, SampleColumn], store: ShardStore, placement: Placement
    ) -> None:
        super().__init__(columns)
        self.store, self.placement = store, placement

    def value(self, name: str, row: int) -> Sample:
        column = self.columns[name]
        if isinstance(column, Lazy):
            return super().value(name, row)
        # A memory map of our own cache is never overwritten, so skip the check for a changed file.
        return own_copy((np.asarray(column) if isinstance(column, np.ndarray) else column)[row])

    def prefetcher(self, share: float) -> BlockPrefetcher | None:
        return None if self.store.cache is None else BlockPrefetcher(self.store, share)
