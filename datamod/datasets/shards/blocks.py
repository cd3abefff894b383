"""Cuts the rows of shards into blocks, and decides how many blocks a shuffle may keep open.

A block is a run of consecutive rows of one file, fetched and cached as a whole. The shuffle deals
the blocks to lanes (independent sequences, divided among the ranks), and each lane mixes the rows
of a window of blocks. The constants here decide the default order of rows, so changing one changes
seeded runs.
"""

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from datamod.datasets.cache.places import show_size
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import spans

if TYPE_CHECKING:  # it brings pyarrow, and every pipeline imports this module
    from datamod.datasets.shards.index import ShardIndex

LANES = (48, 24, 16, 12, 8, 4)  # lane counts that most world sizes divide
LARGE = 10**10  # bytes, unpacked: more than the default cache holds
_OPEN_SHARE = 0.55  # of the cache; the rest is for what is fetched ahead
_WIDEST_WINDOW = 16
_NODE_RANKS = 8  # this many lanes are used even if they must borrow blocks
_MOST_STREAMED = 1536  # blocks that are open in all lanes, where files are compressed
_BLOCKS_IN_ROOM = 256  # blocks that the cache, or half the data, should hold
_UNITS = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
# Bounds on the default block size in bytes, and on the number of blocks.
_SMALLEST, _LARGEST, _MOST_BLOCKS = 4 << 10, 2 << 20, 1 << 20


class Blocks(NamedTuple):
    """The blocks of a dataset, as arrays with one item for each."""

    bounds: Indices  # the first row of each, and then the end of the last
    fetched: Indices  # the bytes that come from the storage
    stored: Indices  # the bytes in the cache; an estimate for decoded blocks
    groups: Indices | None = None  # for Parquet, the number of the row group in its file
    # The first block of the same compressed file, or the block itself. None if no such file is cut.
    streams: Indices | None = None

    def of(self, rows: Indices) -> Indices:
        """The number of the block that holds each row."""
        return self.bounds.searchsorted(rows, "right") - 1

    def taken(self, sources: Indices, counts: Indices) -> "Blocks":
        """The blocks of regrouped rows, such as packs: `counts[i]` rows from `sources[i]`."""
        streams = None if self.streams is None else self.streams[sources]
        bounds = np.r_[0, counts.cumsum()]
        return Blocks(bounds, self.fetched[sources], self.stored[sources], streams=streams)


class Placement(NamedTuple):
    """A dataset's blocks and the cache's size, from which the pipeline chooses a sampler."""

    blocks: Blocks
    limit: int | None  # the cache's size in bytes; None if rows are read without the cache
    planned_limit: int  # the limit when the run began, which decides the order
    prefers_blocks: bool  # the data is remote, or exceeds that limit
    is_large: bool  # the data exceeds `LARGE`, so whole blocks are held out; never in release 0.1

    @property
    def exceeds_cache(self) -> bool:
        return self.limit is not None and int(self.blocks.stored.sum()) > self.limit

    @property
    def limit_for_all(self) -> str:
        """A value for `dataset.cache_limit` that holds all blocks."""
        return _as_limit(self.blocks.stored.sum())


class Mixing(NamedTuple):
    lanes: int
    window: int  # blocks that a lane has open


def block_size_for(limit: int, total: int) -> int:
    """The default block size in bytes. A few hundred fit in the cache, and in half the data."""
    fitting = min(max(min(limit, total // 2) // _BLOCKS_IN_ROOM, _SMALLEST), _LARGEST)
    return max(1 << fitting.bit_length() - 1, total // _MOST_BLOCKS)


def is_large(index: "ShardIndex") -> bool:
    """Whether the unpacked data exceeds `LARGE`."""
    is_parquet = index.shards.format == "parquet"
    sizes = np.asarray(index.arrays["group_decoded"]).clip(0) if is_parquet else index.sizes
    return int(sizes.sum()) > LARGE


def cut_for_split(index: "ShardIndex") -> Blocks:
    """The blocks that the default settings give, so that no other setting moves a held-out row."""
    return cut(index, [], block_size_for(LARGE, int(index.sizes.sum())))


def cut(index: "ShardIndex", needed: Sequence[str], size: int) -> Blocks:
    """The blocks for reading the `needed` columns: row groups, or else about `size` bytes each."""
    is_parquet = index.shards.format == "parquet"
    return cut_row_groups(index, needed) if is_parquet else cut_streams(index, size)


def cut_streams(index: "ShardIndex", size: int, whole_up_to: float = 0) -> Blocks:
    """Blocks of about `size` bytes of tar or JSON Lines files.

    A compressed file stays one block if it unpacks to at most `whole_up_to` bytes.
    """
    is_compressed, (bounds, stored) = np.array(index.shards.are_compressed), index.cuts(size)
    is_whole = is_compressed & (index.sizes <= whole_up_to)
    shards = index.shard_of(bounds[:-1])
    firsts = np.flatnonzero(~is_whole[shards] | (bounds[:-1] == index.starts[shards]))
    bounds, shards = np.r_[bounds[firsts], bounds[-1]], shards[firsts]
    stored = np.add.reduceat(stored, firsts)
    sizes = np.array([file.size for file in index.shards.files])
    packed = np.ceil(stored / index.sizes[shards] * sizes[shards]).astype(np.int64)
    own, is_packed = np.arange(len(shards)), is_compressed[shards]
    streams = np.where(is_packed, shards.searchsorted(shards), own)
    fetched = np.where(is_packed, packed, stored)
    return Blocks(bounds, fetched, stored, streams=streams if (streams < own).any() else None)


def cut_row_groups(index: "ShardIndex", needed: Sequence[str]) -> Blocks:
    """A block for each row group of Parquet files, with the size of its `needed` columns."""
    arrays = {name: np.asarray(array) for name, array in index.arrays.items()}
    needed = [name for name in needed if name not in index.layout.partitions]
    rows, counts = arrays["group_rows"], arrays["group_counts"]
    places, filled = [index.meta["every"].index(name) for name in needed], rows > 0
    fetched, decoded = (arrays[f"group_{n}"][filled][:, places] for n in ("fetched", "decoded"))
    bounds = np.r_[0, rows[filled].cumsum()]
    if len(absent := np.argwhere(fetched < 0)):
        block, place = absent[0]
        raise ConfigError(
            f"{index.shards.files[index.shard_of(bounds[block])].url} lacks the column "
            f"{needed[place]}, which another shard has.\nAdd it, or use dataset.drop."
        )
    stored = decoded.sum(axis=1) + rows[filled] * (8 + 4 * len(needed))
    return Blocks(bounds, fetched.sum(axis=1), stored, spans(np.zeros_like(counts), counts)[filled])


def mixing_for(
    stored: Indices,
    limit: int,
    lanes: int | None = None,
    window: int | None = None,
    streams: Indices | None = None,
) -> Mixing:
    """The most lanes and the widest window that leave the cache room to fetch ahead.

    `stored` and `streams` are as in `Blocks`. A given `lanes` or `window` is kept.
    """
    total, typical = int(stored.sum()), _typical(stored)
    fitting = [n for n in LANES if total <= limit or n * typical <= _OPEN_SHARE * limit]
    if streams is not None:  # lanes get whole files, so prefer a count that shares them evenly
        files = int(np.count_nonzero(np.diff(streams))) + 1
        most = max(files // 2, min(files, _NODE_RANKS))
        fitting = [n for n in (*fitting, 2, 1) if files % n == 0 or n <= most]
    lanes = lanes or max(fitting, default=LANES[-1])
    most = _WIDEST_WINDOW if streams is None else max(_MOST_STREAMED // lanes, 1)
    widest = _OPEN_SHARE * min(limit, total / 2) // (lanes * typical)
    if streams is not None:  # a second window is cached, because the streams have read past it
        widest /= 2
    return Mixing(lanes, window or int(min(max(widest, 1), most)))


def require_room(stored: Indices, mixing: Mixing, limit: int) -> None:
    """Refuses a cache limit so low that blocks would be evicted and fetched repeatedly."""
    count, typical = mixing.lanes * mixing.window, _typical(stored)
    needed = min(max(count * typical / _OPEN_SHARE, 2 * stored.max()), stored.sum())
    if int(needed) > limit:
        raise ConfigError(
            f"dataset.cache_limit={show_size(limit)} is too small: {min(count, len(stored)):,} "
            f"blocks of about {show_size(typical)} are read at a time, and the next are fetched "
            f"meanwhile.\nSet dataset.cache_limit={_as_limit(needed)} or more."
        )


def _as_limit(size: float) -> str:
    """A size as it is typed in a setting, rounded up, such as 12GB."""
    unit, factor = next((u, f) for u, f in _UNITS if size >= 10 * f or u == "kB")
    return f"{math.ceil(size / factor)}{unit}"


def _typical(stored: Indices) -> float:
    """The mean size of a block, weighted by size."""
    return float(np.average(stored, weights=stored))
