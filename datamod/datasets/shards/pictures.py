"""What a sample of the shards' images says of them all: their size, and their values' range."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from datamod.datasets.digests import spread
from datamod.datasets.images.decoding import BadImage, extremes, read_size
from datamod.datasets.images.depth import fit_range
from datamod.datasets.reader import Fitted
from datamod.datasets.remote.storage import in_parallel
from datamod.datasets.shards.choice import Chosen
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import BadShardRow
from datamod.datasets.shards.samples import NamedBytes
from datamod.indices import RowSet
from datamod.transforms.edit import Size

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_PROBED = 128  # as in a folder of images
_FETCHED = 32 << 20  # bytes of blocks, where a row cannot be read without its block
_COMMON_SIZE = (256, 256)


class Picture(NamedTuple):
    column: str
    size: Size
    extremes: list[float]  # empty if it has 8 bits


def image_facts(
    store: ShardStore,
    chosen: Chosen,
    option: "ShardsOptions",
    is_resized: bool,
    train: Any,
    notes: list[str],
) -> Fitted:
    """The `channels`, the `size` unless a transform sees to that, and any `range`."""
    input, input_kind = chosen.fields[chosen.input]
    columns = [name for name, kind in chosen.fields.values() if kind == "image"]
    size, needs_size = option.size, input_kind == "image" and not (option.size or is_resized)
    found: list[Picture] = []
    if columns and (needs_size or option.range is None):
        found = list(_probe(store, columns, RowSet(0, len(store.index))))
    if needs_size:
        size = _common_size({each.size for each in found if each.column == input}, notes)
    training = _probe(store, columns, train) if any(each.extremes for each in found) else ()
    scale = fit_range(option.range, (each.extremes for each in training), notes)
    return {"channels": option.channels or 3, "size": size} | scale


def _probe(store: ShardStore, columns: list[str], rows: Any) -> Iterator[Picture]:
    """The images of some of the `rows`, taken evenly from all over them."""
    chosen = rows[np.array(spread(len(rows), _PROBED), np.int64)]
    if store.codec is None and not any(store.index.shards.are_compressed):
        store = replace(store, cache=None)
    else:
        blocks = np.unique(store.blocks.of(chosen))
        count = max(int(_FETCHED / store.blocks.stored.mean()), 2)
        chosen = chosen[np.isin(store.blocks.of(chosen), blocks[spread(len(blocks), count)])]

    def look(row: int) -> list[Picture]:
        with suppress(BadImage, BadShardRow):  # it is reported when it is decoded
            cells = store.record(row)
            return [_picture(name, cells[name] or b"") for name in columns]
        return []

    for found in in_parallel(look, chosen.tolist(), store.threads):
        yield from found


def _common_size(sizes: set[Size], notes: list[str]) -> list[int]:
    height, width = next(iter(sizes)) if len(sizes) == 1 else _COMMON_SIZE
    which = "any of another size" if len(sizes) == 1 else "as they differ in size, all"
    notes.append(
        f"Of the images, {which} are resized and cropped to {height}x{width}. dataset.size "
        "changes that."
    )
    return [height, width]


def _picture(name: str, content: bytes) -> Picture:
    return Picture(name, read_size(NamedBytes(content, name)), extremes(NamedBytes(content, name)))
