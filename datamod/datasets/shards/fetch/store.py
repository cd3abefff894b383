"""Reading one row: from its shard if that is on a disk, or else from its block in the cache."""

import struct
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import BinaryIO, TypeVar

import numpy as np

from datamod.datasets.remote.storage import Storage, changed, in_parallel
from datamod.datasets.shards.blocks import Blocks
from datamod.datasets.shards.fetch.block_cache import BlockCache, BlockContent
from datamod.datasets.shards.fetch.records import Cells, Codec
from datamod.datasets.shards.formats import parquet
from datamod.datasets.shards.formats.base import (
    READ_AT_ONCE,
    BadShardRow,
    ShardRecord,
    codec_of,
    unpacked,
)
from datamod.datasets.shards.formats.streamed import STREAMED
from datamod.datasets.shards.index import ShardIndex
from datamod.errors import ConfigError, StorageError
from datamod.indices import Indices
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar

T = TypeVar("T")
_THREADS, _IN_FLIGHT_BYTES = 32, 128 << 20
_BOUNDS = struct.Struct("<2q")


@dataclass(frozen=True, eq=False)
class ShardStore:
    """It holds no file and no client, so any process or thread may use it.

    Attributes:
        names: the columns that are read.
        codec: how blocks are decoded for the cache. Without one, they are kept as they come.
        cache: None if every row can be read where it lies.
    """

    index: ShardIndex
    blocks: Blocks
    storage: Storage
    names: Sequence[str]
    codec: Codec | None = None
    cache: BlockCache | None = None

    def record(self, row: int) -> ShardRecord:
        if self.codec is None:
            return self._parsed(row, self.raw(row))
        block = int(self.blocks.of(row))  # type: ignore[arg-type]
        with self.open(block) as file:
            file.seek(8 * (row - self.blocks.bounds.item(block)))
            start, stop = _BOUNDS.unpack(file.read(_BOUNDS.size))
            file.seek(start)
            return self.codec.decode(file.read(stop - start))

    def encoded(self, block: int) -> tuple[Indices, bytes]:
        """All of a block's rows as the codec wrote them: each one's length, and their bytes."""
        count = int(np.diff(self.blocks.bounds[block : block + 2])[0])
        with self.open(block) as file:
            content = file.read()
        bounds = np.frombuffer(content, "<i8", count + 1)
        return np.diff(bounds), content[bounds[0] :]

    def raw(self, row: int) -> bytes:
        """Of a tar or JSON Lines file, and always the bytes that were indexed."""
        start, stop = self._offset(row), self._offset(row + 1)
        crc, shard = self.index.arrays["crcs"].item(row), self.index.shard_of(row)
        source = self.index.shards.files[shard]
        if self.cache is None:
            start, stop = (at - self._offset(self.index.starts[shard]) for at in (start, stop))
            try:
                with open(source.url, "rb", buffering=0) as local:
                    local.seek(start)
                    raw = local.read(stop - start)
            except OSError:
                raw = self.storage.read(source, start, stop)  # which names the fault
            if zlib.crc32(raw) == crc:
                return raw
        else:
            block = int(self.blocks.of(row))  # type: ignore[arg-type]
            for _ in range(2):  # the copy may be what is damaged
                with self.open(block) as file:
                    file.seek(start - self._offset(self.blocks.bounds[block]))
                    if zlib.crc32(raw := file.read(stop - start)) == crc:
                        return raw
                self.cache.drop(block)
        raise self._changed(shard)

    def open(self, block: int) -> BinaryIO:
        assert self.cache is not None
        return self.cache.open(block, partial(self._fetch, block))

    def cells(self, block: int) -> Cells:
        """A block's columns, past the cache. A row that cannot be parsed raises `BadShardRow`."""
        index, (first, end) = self.index, self.blocks.bounds[block : block + 2].tolist()
        shard = index.shard_of(first)
        if self.blocks.groups is not None:
            footer, group = index.arrays["footers"][shard].tolist(), int(self.blocks.groups[block])
            file = index.shards.files[shard]
            return parquet.read_group(self.storage, file, footer, group, self.names)  # type: ignore[no-any-return]
        content = b"".join(self._chunks(block))
        bounds = (index.offsets(np.arange(first, end + 1)) - self._offset(first)).tolist()
        raws = [content[start:stop] for start, stop in pairwise(bounds)]
        if list(map(zlib.crc32, raws)) != index.arrays["crcs"][first:end].tolist():
            raise self._changed(shard)
        records = list(map(self._parsed_or_gap, range(first, end), raws))
        return {name: [record.get(name) for record in records] for name in self.names}

    def pass_over(self, title: str, work: Callable[[int], T], blocks: list[int]) -> Iterator[T]:
        """`work` on each of the blocks, in parallel and with a progress bar."""

        def named(block: int) -> T:
            with self._blaming(block):
                return work(block)

        with progress_bar(title, len(blocks)) as advance:
            for result in in_parallel(named, blocks, self.threads):
                advance(1)
                yield result

    @property
    def threads(self) -> int:
        """For fetching. Each holds a block in memory."""
        useful = _THREADS if self.index.shards.is_remote else usable_cpus()
        copies = 1 if self.codec is None and self.blocks.groups is None else 8
        return max(min(useful, int(_IN_FLIGHT_BYTES / copies / self.blocks.stored.mean())), 2)

    def bad_row(self, row: int, fault: object) -> BadShardRow:
        return BadShardRow(
            f"Cannot read {self.place(row)}: {fault}.\nMend it. In training, but not in "
            "prediction, loader.on_error=skip leaves such rows out."
        )

    def place(self, row: int) -> str:
        is_named = self.index.shards.format == "tar" and self.codec is None
        return self.index.place(row, self.raw(row) if is_named else None)

    def _parsed(self, row: int, raw: bytes) -> ShardRecord:
        try:
            return STREAMED[self.index.shards.format].parse(raw, self.names)  # type: ignore[no-any-return]
        except ValueError as error:
            raise self.bad_row(row, error) from None

    def _parsed_or_gap(self, row: int, raw: bytes) -> ShardRecord:
        """The index has met such a row if there are labels, and then it is in no split."""
        try:
            return self._parsed(row, raw)
        except BadShardRow as error:
            if self.index.meta["bad_row"] is None:
                raise StorageError(str(error).partition("\n")[0] + "\nMend it.") from None
            return {}

    def _offset(self, row: int) -> int:
        return self.index.arrays["ends"].item(row - 1) if row else 0  # type: ignore[no-any-return]

    def _fetch(self, block: int) -> BlockContent:
        first, end = self.blocks.bounds[block : block + 2].tolist()
        if self.codec is None:
            size, chunks = self._offset(end) - self._offset(first), self._chunks(block)
            # Room is taken once it is here, unless it is too large to wait in memory.
            return BlockContent(size, list(chunks) if size <= 2 * READ_AT_ONCE else chunks)
        with self._blaming(block):
            lengths, buffers = self.codec.encode(self.cells(block))
        bounds = (np.r_[0, lengths.cumsum()] + 8 * (len(lengths) + 1)).astype("<i8")
        return BlockContent(int(bounds[-1]), [bounds.tobytes(), *buffers], syncs=True)

    @contextmanager
    def _blaming(self, block: int) -> Iterator[None]:
        """Such a fault is never skipped, as it would take all the block's rows with it."""
        try:
            yield
        except StorageError:
            raise
        except (ValueError, TypeError, OverflowError, NotImplementedError) as error:
            way_out = "" if isinstance(error, ConfigError) else ".\nMend it, or use dataset.drop."
            place = self.index.place(int(self.blocks.bounds[block]))
            raise StorageError(f"Cannot read the block from {place} on: {error}{way_out}") from None

    def _chunks(self, block: int) -> Iterator[bytes]:
        first, end = self.blocks.bounds[block : block + 2].tolist()
        shard = self.index.shard_of(first)
        file, base = self.index.shards.files[shard], self._offset(self.index.starts[shard])
        start, stop = self._offset(first) - base, self._offset(end) - base
        if codec_of(file.url) is None:
            for at in range(start, stop, 2 * READ_AT_ONCE):
                yield self.storage.read(file, at, min(at + 2 * READ_AT_ONCE, stop))
            return
        try:
            with unpacked(self.storage, file) as stream:
                for at in range(start, stop, READ_AT_ONCE):
                    yield stream.read(min(READ_AT_ONCE, stop - at))
        except ConfigError as error:
            raise error if isinstance(error, StorageError) else self._changed(shard) from None

    def _changed(self, shard: int) -> StorageError:
        file = self.index.shards.files[shard]
        self.storage.require_unchanged(file)  # which can say more
        return changed(file.url)
