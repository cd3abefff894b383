"""Reads a row of a shard: in place if the file is local and uncompressed, else from the cache."""

import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain, pairwise
from typing import BinaryIO, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from datamod.datasets.remote.storage import Storage, changed, in_parallel
from datamod.datasets.samples import SampleColumn
from datamod.datasets.shards.blocks import Blocks
from datamod.datasets.shards.fetch import framing
from datamod.datasets.shards.fetch.block_cache import BlockCache, BlockContent
from datamod.datasets.shards.fetch.records import BlockHeader, RowCodec, header_of
from datamod.datasets.shards.fetch.streams import unpack_block
from datamod.datasets.shards.formats import parquet
from datamod.datasets.shards.formats.base import (
    READ_AT_ONCE,
    SKIPPING,
    BadShardRow,
    Cells,
    ShardRecord,
    codec_of,
    unpacked,
)
from datamod.datasets.shards.formats.streamed import STREAMED
from datamod.datasets.shards.index import ShardIndex
from datamod.errors import ConfigError, StorageError
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar

T = TypeVar("T")
_THREADS, _IN_FLIGHT_BYTES = 32, 128 << 20
# The header of each block that this process has read from. Equal headers are one object.
_headers: "WeakKeyDictionary[ShardStore, dict[int, BlockHeader]]" = WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class ShardStore:
    """Reads rows and blocks. It holds no open file or client, so any process may use it.

    Attributes:
        names: the columns that are read.
        codec: how blocks are parsed for the cache. Without one, they are cached as they come.
        cache: None if every row can be read straight from its file.
    """

    index: ShardIndex
    blocks: Blocks
    storage: Storage
    names: Sequence[str]
    codec: RowCodec | None = None
    cache: BlockCache | None = None

    def record(self, row: int) -> ShardRecord:
        """One row's cells and, with a codec, its parsed values."""
        if self.codec is None:
            cells = self._parsed(row, self.raw(row))
            return cells | self._folder_cells(row) if self._from_folders else cells
        block, number = self._locate(row)
        if block not in (headers := _headers.setdefault(self, {})):
            headers[block] = header_of(self._record_in(block, 0))
        return headers[block].decode(self._record_in(block, 1 + number))

    def raw(self, row: int) -> bytes:
        """The bytes of one row of a tar or JSON Lines file, checked against the index."""
        if (cache := self.cache) is not None:
            block, number = self._locate(row)
            # The table has the index's checksums. No row is empty, so an empty one is damage.
            return self._checked(
                block, lambda file: framing.read_record(file, number, cache.limit, seed=0) or None
            )
        (start, stop), (crc,) = self.index.extents(row, row + 1)
        source = self.index.shards.files[shard := self.index.shard_of(row)]
        try:
            with open(source.url, "rb", buffering=0) as local:
                raw = framing.read_at(local, stop - start, start)
        except OSError:
            raw = self.storage.read(source, start, stop)  # `Storage` raises a clearer error
        if zlib.crc32(raw) != crc:
            raise self._changed(shard)
        return raw

    def open(self, block: int) -> BinaryIO:
        """Opens a block in the cache, and fetches it first if it is missing."""
        assert self.cache is not None
        return self.cache.open(block, partial(self._fetch, block))

    def keep(self, block: int, values: Mapping[str, SampleColumn]) -> None:
        """Caches a block of values that are at hand already, so that it need not be fetched."""
        cache, codec = self.cache, self.codec
        if cache is not None and codec is not None:
            cache.open(block, lambda: BlockContent.of(codec.encode({}, values))).close()

    def cells(self, block: int) -> Cells:
        """A block's columns, read from its file and not from the cache."""
        index, (first, end) = self.index, self.blocks.bounds[block : block + 2].tolist()
        shard = index.shard_of(first)
        folders = {name: [cell] * (end - first) for name, cell in self._folder_cells(first).items()}
        if self.blocks.groups is not None:
            footer, group = index.arrays["footers"][shard].tolist(), int(self.blocks.groups[block])
            file = index.shards.files[shard]
            table = parquet.read_group(self.storage, file, footer, group, self.names)
            return {name: table[name] for name in self.names} | folders
        content = b"".join(self._chunks(block))
        offsets, crcs = index.extents(first, end)
        raws = [content[a - offsets[0] : b - offsets[0]] for a, b in pairwise(offsets)]
        if list(map(zlib.crc32, raws)) != crcs:
            raise self._changed(shard)
        records = list(map(self._parsed_or_gap, range(first, end), raws))
        return {name: [record.get(name) for record in records] for name in self.names} | folders

    def pass_over(self, title: str, work: Callable[[int], T], blocks: list[int]) -> Iterator[T]:
        """Yields `work(block)` for each block in order, computed on threads with a progress bar."""

        def named(block: int) -> T:
            with self._blaming(block):
                return work(block)

        threads = self.threads if self.blocks.streams is None else 1  # streams only go forward
        with progress_bar(title, len(blocks)) as advance:
            for result in in_parallel(named, blocks, threads):
                advance(1)
                yield result

    @property
    def threads(self) -> int:
        """How many blocks to fetch at once, limited because each is held in memory."""
        useful = _THREADS if self.index.shards.is_remote else usable_cpus()
        copies = 1 if self.codec is None and self.blocks.groups is None else 8
        return max(min(useful, int(_IN_FLIGHT_BYTES / copies / self.blocks.stored.mean())), 2)

    def key(self, row: int) -> str | None:
        """The name of a tar's sample. None for other formats, and for parsed blocks."""
        if self.index.shards.format != "tar" or self.codec is not None:
            return None
        return str(STREAMED["tar"].parse(self.raw(row), ["key"])["key"])

    def bad_row(self, row: int, fault: object) -> BadShardRow:
        place = self.index.place(row, self.key(row))
        return BadShardRow(f"Cannot read {place}: {fault}.\n{SKIPPING}")

    def _locate(self, row: int) -> tuple[int, int]:
        """The block that has the row, and the row's number within it."""
        block = int(self.blocks.bounds.searchsorted(row, "right")) - 1
        return block, row - self.blocks.bounds.item(block)

    def _record_in(self, block: int, number: int) -> bytes:
        limit = self.cache.limit if self.cache else 0
        return self._checked(block, lambda file: framing.read_record(file, number, limit))

    def _checked(self, block: int, read: Callable[[BinaryIO], T | None]) -> T:
        """What `read` finds in the cached block. If it finds damage, the block is fetched again."""
        assert self.cache is not None
        for _ in range(2):
            with self.open(block) as file:
                if (found := read(file)) is not None:
                    return found
            self.cache.drop(block)
        raise self._changed(self.index.shard_of(self.blocks.bounds[block]))

    @property
    def _from_folders(self) -> list[str]:
        """Columns given by files' paths. Not cached: a changed dataset restarts the workers."""
        return [name for name in self.index.layout.partitions if name in self.names]

    def _folder_cells(self, row: int) -> ShardRecord:
        cells = self.index.shards.path_cells(self.index.shard_of(row))
        return {name: cells.get(name) for name in self._from_folders}

    def _parsed(self, row: int, raw: bytes) -> ShardRecord:
        try:
            return STREAMED[self.index.shards.format].parse(raw, self.names)
        except ValueError as error:
            raise self.bad_row(row, error) from None

    def _parsed_or_gap(self, row: int, raw: bytes) -> ShardRecord:
        """A row's cells; or none for a bad row, which the index has kept out of every split."""
        try:
            return self._parsed(row, raw)
        except BadShardRow as error:
            if not self.index.meta["faults"]:
                raise StorageError(str(error).partition("\n")[0] + "\nMend it.") from None
            return {}

    def _fetch(self, block: int) -> BlockContent:
        first, end = self.blocks.bounds[block : block + 2].tolist()
        if self.codec is None:
            offsets, crcs = self.index.extents(first, end)
            table = framing.table_for(np.array(offsets), crcs)
            size = len(table) + offsets[-1] - offsets[0]
            chunks = chain([table], self._chunks(block))
            # Download before reserving room in the cache, unless the block is too large to hold.
            return BlockContent(size, list(chunks) if size <= 2 * READ_AT_ONCE else chunks)
        with self._blaming(block):
            cells = self.cells(block)
            return BlockContent.of(self.codec.encode(cells, self.codec.parse(cells, first)))

    @contextmanager
    def _blaming(self, block: int) -> Iterator[None]:
        """Raises errors as a `StorageError`, because skipping a block would lose many rows."""
        try:
            yield
        except StorageError:
            raise
        except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
            way_out = "" if isinstance(error, ConfigError) else ".\nMend it, or use dataset.drop."
            place = self.index.place(int(self.blocks.bounds[block]))
            raise StorageError(f"Cannot read the block from {place} on: {error}{way_out}") from None

    def _chunks(self, block: int) -> Iterator[bytes]:
        """The unpacked bytes of a block of a tar or JSON Lines file."""
        first, end = self.blocks.bounds[block : block + 2].tolist()
        shard = self.index.shard_of(first)
        file, offsets = self.index.shards.files[shard], self.index.extents(first, end)[0]
        start, stop = offsets[0], offsets[-1]
        if codec_of(file.url) is None:
            for at in range(start, stop, 2 * READ_AT_ONCE):
                yield self.storage.read(file, at, min(at + 2 * READ_AT_ONCE, stop))
            return
        try:
            if self.blocks.streams is not None:
                yield unpack_block(self.index, self.blocks, block, self.storage, self.cache)
                return
            with unpacked(self.storage, file) as stream:
                for at in range(start, stop, READ_AT_ONCE):
                    yield stream.read(min(READ_AT_ONCE, stop - at))
        except ConfigError as error:
            raise error if isinstance(error, StorageError) else self._changed(shard) from None

    def _changed(self, shard: int) -> StorageError:
        file = self.index.shards.files[shard]
        self.storage.require_unchanged(file)  # its error is more specific
        if self.index.folder.url:
            return StorageError(
                f"{file.url} has changed since dataset.index was written.\nRestore it; or delete "
                "the index, and start a new run."
            )
        return changed(file.url)
