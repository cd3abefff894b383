"""Deciding the blocks, and whether they go through the cache."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.config.schema.files.shards import as_bytes
from datamod.datasets.cache.places import show_size
from datamod.datasets.shards import blocks
from datamod.datasets.shards.index import ShardIndex
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.files.shards import ShardsOptions

_POOL_BYTES = 256  # for each token of a pack, so that a block of text makes about 64 packs


def place(
    index: ShardIndex,
    columns: Sequence[str],
    is_parsed: bool,
    is_table: bool,
    option: "ShardsOptions",
    saved: Any,
    notes: list[str],
) -> tuple[blocks.Placement, dict[str, Any]]:
    """Also what decides the order, which is `saved` so that a resume may have another limit."""
    shards, limit = index.shards, as_bytes(option.cache_limit)
    total = sum(file.size or 0 for file in shards.files)
    order = dict(saved) if saved and saved["bytes"] == total else {"bytes": total, "limit": limit}
    if shards.format == "parquet":
        if option.block_size is not None:
            raise ConfigError("A block of Parquet is a row group.\nRemove dataset.block_size.")
        cut = blocks.cut_row_groups(index, columns)
    else:
        usual = blocks.block_size_for(order["limit"], int(index.sizes.sum()))
        usual = order.get("block_size") or max(usual, _POOL_BYTES * (option.pack or 0))
        order["block_size"] = as_bytes(option.block_size) or usual
        cut = blocks.cut_streams(index, order["block_size"])
        if any(shards.are_compressed) and cut.stored.sum() > limit:
            notes.append(
                f"A compressed file is one block, here of up to {show_size(cut.stored.max())}, and "
                "large blocks mix poorly. Store the shards uncompressed."
            )
    if is_table:
        row_bytes = 8 + sum(28 if index.layout.kinds[name] == "date" else 4 for name in columns)
        cut = cut._replace(stored=np.diff(cut.bounds) * row_bytes)
    is_decoded = is_parsed or shards.format == "parquet"
    is_cached = is_decoded or shards.is_remote or any(shards.are_compressed)
    if is_cached:
        blocks.require_room(cut.stored, blocks.Mixing(blocks.LANES[-1], 1), limit)
    order.setdefault("in_blocks", shards.is_remote or int(cut.stored.sum()) > limit)
    placement = blocks.Placement(
        cut, limit if is_cached else None, order["limit"], bool(order["in_blocks"])
    )
    return placement, order
