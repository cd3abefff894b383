"""Cutting the rows into blocks, and how many of those a shuffle may keep open."""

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

LANES = (48, 24, 16, 12, 8, 4)  # with many divisors, so that most world sizes share them out
LARGE = 10**10  # bytes, unpacked: more than the default cache holds
_OPEN_SHARE = 0.55  # of the cache; the rest is for what is fetched ahead
_WIDEST_WINDOW = 16
_NODE_RANKS = 8  # so many lanes are worth some borrowing
_MOST_STREAMED = 1536  # blocks that are open in all lanes, where files are compressed
_BLOCKS_IN_ROOM = 256
_UNITS = (("GB", 10**9), ("MB", 10**6), ("kB", 10**3))
_SMALLEST, _LARGEST, _MOST_BLOCKS = 4 << 10, 2 << 20, 1 << 20


class Blocks(NamedTuple):
    bounds: Indices  # each one's first row, and the end of the last
    fetched: Indices  # the bytes that come from the storage
    stored: Indices  # the bytes in the cache; an estimate where they are decoded
    groups: Indices | None = None  # of Parquet, each one's row group in its file
    # If a compressed file has several: the block that each one's stream starts with, or itself.
    streams: Indices | None = None

    def of(self, rows: Indices) -> Indices:
        return self.bounds.searchsorted(rows, "right") - 1

    def taken(self, sources: Indices, counts: Indices) -> "Blocks":
        """Those of the rows, such as packs, of which each of the `sources` makes so many."""
        streams = None if self.streams is None else self.streams[sources]
        bounds = np.r_[0, counts.cumsum()]
        return Blocks(bounds, self.fetched[sources], self.stored[sources], streams=streams)


class Placement(NamedTuple):
    """Where a dataset's rows lie, for whatever chooses their order."""

    blocks: Blocks
    limit: int | None  # of the cache; None if rows are read where they lie
    planned_limit: int  # that of the run's start, which the order goes by
    prefers_blocks: bool  # the data is remote, or exceeds that limit
    is_large: bool  # wherever the data lies, and whatever the limit; never in a run of release 0.1

    @property
    def exceeds_cache(self) -> bool:
        return self.limit is not None and int(self.blocks.stored.sum()) > self.limit

    @property
    def limit_for_all(self) -> str:
        return _as_limit(self.blocks.stored.sum())


class Mixing(NamedTuple):
    lanes: int
    window: int  # blocks that a lane has open


def block_size_for(limit: int, total: int) -> int:
    """Small enough that the cache, and half of the data, hold a few hundred."""
    fitting = min(max(min(limit, total // 2) // _BLOCKS_IN_ROOM, _SMALLEST), _LARGEST)
    return max(1 << fitting.bit_length() - 1, total // _MOST_BLOCKS)


def is_large(index: "ShardIndex") -> bool:
    is_parquet = index.shards.format == "parquet"
    sizes = np.asarray(index.arrays["group_decoded"]).clip(0) if is_parquet else index.sizes
    return int(sizes.sum()) > LARGE


def cut_for_split(index: "ShardIndex") -> Blocks:
    """The blocks that the default settings give, so that no other setting moves a held-out row."""
    return cut(index, [], block_size_for(LARGE, int(index.sizes.sum())))


def cut(index: "ShardIndex", needed: Sequence[str], size: int) -> Blocks:
    """`needed` are the columns that are read, and `size` is that of a block but for Parquet."""
    is_parquet = index.shards.format == "parquet"
    return cut_row_groups(index, needed) if is_parquet else cut_streams(index, size)


def cut_streams(index: "ShardIndex", size: int, whole_up_to: float = 0) -> Blocks:
    """Between rows, about every `size` bytes. Compressed files `whole_up_to` a size are not cut."""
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
    arrays = {name: np.asarray(array) for name, array in index.arrays.items()}
    needed = [name for name in needed if name not in index.layout.partitions]
    rows, counts = arrays["group_rows"], arrays["group_counts"]
    places, filled = [index.meta["every"].index(name) for name in needed], rows > 0
    fetched, decoded = (arrays[f"group_{n}"][filled][:, places] for n in ("fetched", "decoded"))
    bounds = np.r_[0, rows[filled].cumsum()]
    for block, place in np.argwhere(fetched < 0)[:1]:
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
    """As many open blocks as leave room to fetch ahead. An epoch starts without most of them."""
    total, typical = int(stored.sum()), _typical(stored)
    fitting = [n for n in LANES if total <= limit or n * typical <= _OPEN_SHARE * limit]
    if streams is not None:  # lanes have whole files, and borrow little if they get about as many
        files = int(np.count_nonzero(np.diff(streams))) + 1
        most = max(files // 2, min(files, _NODE_RANKS))
        fitting = [n for n in (*fitting, 2, 1) if files % n == 0 or n <= most]
    lanes = lanes or max(fitting, default=LANES[-1])
    most = _WIDEST_WINDOW if streams is None else max(_MOST_STREAMED // lanes, 1)
    widest = _OPEN_SHARE * min(limit, total / 2) // (lanes * typical)
    if streams is not None:  # a window more waits in the cache, as the streams have passed it
        widest /= 2
    return Mixing(lanes, window or int(min(max(widest, 1), most)))


def require_room(stored: Indices, mixing: Mixing, limit: int) -> None:
    """Refuses a limit with which blocks would be fetched again and again."""
    count, typical = mixing.lanes * mixing.window, _typical(stored)
    needed = min(max(count * typical / _OPEN_SHARE, 2 * stored.max()), stored.sum())
    if int(needed) > limit:
        raise ConfigError(
            f"dataset.cache_limit={show_size(limit)} is too small: {min(count, len(stored)):,} "
            f"blocks of about {show_size(typical)} are read at a time, and the next are fetched "
            f"meanwhile.\nSet dataset.cache_limit={_as_limit(needed)} or more."
        )


def _as_limit(size: float) -> str:
    """Rounded up, and as it is typed."""
    unit, factor = next((u, f) for u, f in _UNITS if size >= 10 * f or u == "kB")
    return f"{math.ceil(size / factor)}{unit}"


def _typical(stored: Indices) -> float:
    """The size of the block that a byte lies in, on average."""
    return float(np.average(stored, weights=stored))
