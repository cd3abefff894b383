"""Chooses the block size of shards, and whether their blocks go through the cache."""

import math
from collections.abc import Sequence

import numpy as np

from datamod.aliases import State
from datamod.config.schema.files.shards import ShardsOptions, as_bytes
from datamod.datasets.shards import blocks
from datamod.datasets.shards.index import ShardIndex
from datamod.errors import ConfigError

_POOL_BYTES = 256  # for each token of a pack, so that a block of text makes about 64 packs
# A compressed local file up to this unpacked size stays one block, if the data fits the cache.
_SMALL_FILE = 16 << 20


def place(
    index: ShardIndex,
    columns: Sequence[str],
    is_parsed: bool,
    is_table: bool,
    option: ShardsOptions,
    saved: State | None,
) -> tuple[blocks.Placement, State]:
    """The placement for reading these columns, and the choices that decide the order of rows.

    A checkpoint keeps those choices and gives them back as `saved`, so that a run resumed with
    another cache limit keeps its order. `is_parsed` says that the cache holds parsed values, and
    `is_table` that these values take a few bytes for each column.
    """
    shards, limit = index.shards, as_bytes(option.cache_limit)
    total = sum(file.size or 0 for file in shards.files)
    # None marks a choice that release 0.1 made differently. Resumed runs keep it, even on new data.
    order: State = {key: None for key, value in (saved or {}).items() if value is None}
    order |= saved if saved and saved["bytes"] == total else {"bytes": total, "limit": limit}
    row_bytes = 8 + sum(28 if index.layout.kinds[name] == "date" else 4 for name in columns)
    if shards.format == "parquet":
        if option.block_size is not None:
            raise ConfigError("A block of Parquet is a row group.\nRemove dataset.block_size.")
        cut = blocks.cut_row_groups(index, columns)
    else:
        size = int(index.sizes.sum())
        usual = blocks.block_size_for(order["limit"], size)
        usual = order.get("block_size") or max(usual, _POOL_BYTES * (option.pack or 0))
        order["block_size"] = as_bytes(option.block_size) or usual
        exceeds = (len(index) * row_bytes if is_table else size) > limit
        is_far = order.get("in_blocks", shards.is_remote or exceeds)
        whole = order.get("whole_up_to", 0 if is_far else _SMALL_FILE)
        cut = blocks.cut_streams(index, order["block_size"], math.inf if whole is None else whole)
        if cut.streams is not None:
            order["whole_up_to"] = whole
    if is_table and cut.streams is None:  # a compressed file's blocks are cached unparsed too
        cut = cut._replace(stored=np.diff(cut.bounds) * row_bytes)
    is_decoded = is_parsed or shards.format == "parquet"
    is_cached = is_decoded or shards.is_remote or any(shards.are_compressed)
    if is_cached:
        blocks.require_room(cut.stored, blocks.Mixing(blocks.LANES[-1], 1), limit)
    order.setdefault("in_blocks", shards.is_remote or int(cut.stored.sum()) > limit)
    is_large = blocks.is_large(index) and bool(order.setdefault("holds_out_blocks", True))
    placement = blocks.Placement(
        cut, limit if is_cached else None, order["limit"], bool(order["in_blocks"]), is_large
    )
    return placement, order
