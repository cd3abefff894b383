"""The dataset `shards`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.config.schema.shards import as_bytes
from datamod.datasets.cache.places import show_size
from datamod.datasets.column_names import Names
from datamod.datasets.images.decoding import BadImage, read_size
from datamod.datasets.images.listed import size_pair
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards import blocks
from datamod.datasets.shards.choice import choose, label_of
from datamod.datasets.shards.fetch.block_cache import BlockCache
from datamod.datasets.shards.fetch.records import CellCodec, Codec
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.files import find_shards
from datamod.datasets.shards.formats.base import SCALARS, BadShardRow
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.shards.index_file import shared_index
from datamod.datasets.shards.keys import hash_texts
from datamod.datasets.shards.labels import read_labels, typed_texts
from datamod.datasets.shards.samples import ImageForm, NamedBytes, ShardRows
from datamod.datasets.shards.table import TableCodec, fit_table
from datamod.datasets.sizes import require_memory
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, show
from datamod.indices import RowSet
from datamod.randomness.permutations import random_bits
from datamod.state_codec import digest

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_SHARD = "shard"  # the column of each row's file
_PROBED = 8  # images at the start, and at the end
_COMMON_SIZE = (256, 256)


class ShardsReader(DatasetReader):
    size: int
    uses_cache = reads_urls = True
    learns_inputs = guesses_classes = False
    settled = ("columns", "drop", "categorical")

    def __init__(self, option: "ShardsOptions", context: ReadContext) -> None:
        self._option, self._context = option, context
        self.notes: list[str] = []
        storage = Storage(option.timeout, option.retries)
        shards = find_shards(option, storage, self.notes)
        self._name = str(option.path) if isinstance(option.path, str) else show(option.path)
        self._indexer = indexer = Indexer(self._name, shards, storage)
        kinds = indexer.kinds
        self.column_names = [*(n for n, kind in kinds.items() if kind in SCALARS), _SHARD]
        self._label = label_of(kinds, indexer.layout["classes"], option, context)
        self._chosen = choose(shards.format, kinds, self._label, option, context)
        self.learns_inputs = self._chosen.form == "table"
        named = map(Names(self.column_names[:-1]).get, (*context.reserved, *context.consulted))
        self._index = index = self._indexed([*filter(None, (self._label, *named))], option.index)
        if index.meta["bad_row"] and not context.skips:
            raise BadShardRow(
                f"Cannot read {index.meta['bad_row']}.\nMend it. In training, but not in "
                "prediction, loader.on_error=skip leaves such rows out."
            )
        self.size, self.parts = len(index), _parts(index)
        if self._label is not None:
            with context.reading_labels(self.notes):
                self.labels = read_labels(indexer, index, self._label, option.num_classes, context)
        self._place(as_bytes(option.cache_limit))
        if option.cache:
            self.notes.append("dataset.cache has no effect: see dataset.cache_limit.")

    def fit(self, train: Any) -> Fitted:
        fitted = {"label": self._label, "chosen": self._chosen, "order": self._order}
        if self._chosen.form == "table":
            store, kinds = self._store(None), self._chosen.fields
            rows = train.digest if isinstance(train, RowSet) else digest(train)
            entry = self._indexer.entry(
                "scaling",
                {"kinds": list(kinds.items()), "rows": rows},
                lambda draft: {"columns": fit_table(store, kinds, train)},
            )
            return fitted | entry.meta
        return fitted | {"channels": self._option.channels or 3, "size": self._image_size()}

    def dataset(self, fitted: Fitted) -> ShardRows:
        labels = {"label": self.labels.values} if self.labels else {}
        if self._chosen.form == "table":
            store = self._store(TableCodec(fitted["columns"]))
            return ShardRows(store, self._placement, None, labels, ImageForm())
        store, fields = self._store(self._cell_codec()), self._chosen.fields
        return ShardRows(store, self._placement, fields, labels, self._image_form(fitted))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        label, name = "label" if self.labels else None, self._chosen.input
        if self._chosen.form == "table":
            codes = TableCodec(fitted["columns"]).code_counts
            return input_and_label(name, FieldSpec("input", "table", codes=codes), label)
        spec, (channels, size, _) = FieldSpec("input"), self._image_form(fitted)
        if self._chosen.fields[name][1] == "image":
            spec = FieldSpec("input", "image", (channels, *(size or (None, None))))
        return input_and_label(name, spec, label)

    def fingerprint(self) -> Iterator[bytes]:
        yield self._index.meta["digest"].encode()

    def column(self, key: str, name: str) -> np.ndarray:
        require_memory(64 * self.size, f"{key}={name}", "For a split, use split=hash.")
        name = Names(self.column_names).find(key, name)
        if name not in self._indexer.kinds:
            return np.array(self._index.shards.names, object).repeat(np.diff(self._index.starts))
        texts = self._with(name).texts(name, 0, self.size)
        if classes := self._indexer.layout["classes"].get(name):
            codes = np.nan_to_num(typed_texts(texts, "integer"), nan=-1).astype(np.int64)
            return np.array([*classes, None], object)[np.maximum(codes, -1)]
        return typed_texts(texts, self._indexer.kinds[name])

    def key_hashes(self, key: str, name: Any) -> Callable[[int, int], np.ndarray]:
        """For split=hash. By default a row's key is its file's name and its place there."""
        index, name = (
            self._index,
            name if name is None else Names(self.column_names).find(key, name),
        )
        if name in self._indexer.kinds:
            index = self._with(name)

            def of_column(start: int, stop: int) -> np.ndarray:
                texts = index.texts(name, start, stop)
                gaps = start + np.flatnonzero(pc.equal(texts, ""))
                for row in np.setdiff1d(gaps, self.labels.missing if self.labels else ())[:1]:
                    raise ConfigError(
                        f"{key}={name} has no value in {index.place(row)}.\nFill it in."
                    )
                return hash_texts(texts)

            return of_column
        files = [each.rpartition("/")[2] for each in index.shards.names]
        of_files = hash_texts(pa.array(files, pa.large_string()))

        def of_place(start: int, stop: int) -> np.ndarray:
            shards = index.shard_of(rows := np.arange(start, stop))
            return of_files[shards] + (0 if name else random_bits(0, rows - index.starts[shards]))

        return of_place

    def readable(self, row: int) -> dict[str, str]:
        cells = {
            name: self._index.texts(name, row, row + 1)[0] for name in self._index.meta["columns"]
        }
        return {"place": self._index.place(row)} | {name: str(v) for name, v in cells.items()}

    def places(self) -> dict[str, Sequence[Any]]:
        index, counts = self._index, np.diff(self._index.starts)
        files = np.array(index.shards.names, object).repeat(counts).tolist()
        own = np.arange(self.size) - index.starts[:-1].repeat(counts)
        return {"file": files, "file_row": own.tolist()}

    def _indexed(self, columns: list[str], file: Any) -> ShardIndex:
        indexer = self._indexer
        return indexer.index(columns) if file is None else shared_index(indexer, file, columns)

    def _with(self, column: str) -> ShardIndex:
        return (
            self._index if column in self._index.meta["columns"] else self._indexed([column], None)
        )

    def _place(self, limit: int) -> None:
        """A checkpoint keeps what decides the order, so that a resume may have another limit."""
        index, names, option = self._index, self._chosen.columns, self._option
        shards, saved = index.shards, (self._context.fitted or {}).get("order", {})
        total = sum(file.size or 0 for file in shards.files)
        order = saved if saved.get("bytes") == total else {"bytes": total, "limit": limit}
        if shards.format == "parquet":
            if option.block_size is not None:
                raise ConfigError("A block of Parquet is a row group.\nRemove dataset.block_size.")
            cut = blocks.cut_row_groups(index, names)
        else:
            size = blocks.block_size_for(order["limit"], int(index.offsets(index.starts)[-1]))
            order = {"block_size": size, **order}
            order |= {"block_size": as_bytes(option.block_size)} if option.block_size else {}
            cut = blocks.cut_streams(index, order["block_size"])
        if is_table := self._chosen.form == "table":
            row_bytes = 8 + sum(28 if k == "date" else 4 for k in self._chosen.fields.values())
            cut = cut._replace(stored=np.diff(cut.bounds) * row_bytes)
        is_decoded = is_table or shards.format == "parquet"
        is_cached = is_decoded or shards.is_remote or any(shards.are_compressed)
        order = {"in_blocks": shards.is_remote or int(cut.stored.sum()) > order["limit"], **order}
        self._order = order
        self._placement = blocks.Placement(
            cut, limit if is_cached else None, order["limit"], order["in_blocks"]
        )
        if is_cached:
            blocks.require_room(cut.stored, blocks.Mixing(blocks.LANES[-1], 1), limit)
        if cut.groups is None and cut.stored.max() > 8 * order["block_size"] < limit < total:
            self.notes.append(
                f"The largest block has {show_size(cut.stored.max())}, and large blocks mix "
                "poorly. A compressed file is one block, so store the shards uncompressed."
            )

    def _cell_codec(self) -> Codec | None:
        is_parquet = self._index.shards.format == "parquet"
        return CellCodec(dict(self._chosen.fields.values())) if is_parquet else None

    def _store(self, codec: Codec | None) -> ShardStore:
        placement, names = self._placement, self._chosen.columns
        store = ShardStore(self._index, placement.blocks, self._indexer.storage, names, codec)
        if placement.limit is None:
            return store
        variant = json.dumps([1, self._order.get("block_size"), codec and codec.identity])
        folder = self._indexer.entry("blocks", {}, lambda draft: {}).folder
        assert folder is not None
        cache = BlockCache(
            folder, placement.limit, hashlib.sha256(variant.encode()).hexdigest()[:12]
        )
        cache.trim()
        return replace(store, cache=cache)

    def _image_form(self, fitted: Fitted) -> ImageForm:
        size = self._option.size or fitted["size"]
        channels = self._option.channels or fitted["channels"]
        return ImageForm(channels, size and size_pair(size), self._context.resamples)

    def _image_size(self) -> Any:
        name, kind = self._chosen.fields[self._chosen.input]
        if kind != "image" or self._option.size is not None or self._context.resizes:
            return self._option.size
        store, sizes = self._store(self._cell_codec()), set()
        for row in {*range(self.size)[:_PROBED], *range(self.size)[-_PROBED:]}:
            with suppress(BadImage, BadShardRow):  # it is reported when it is decoded
                sizes.add(read_size(NamedBytes(store.record(row)[name] or b"", name)))  # type: ignore[arg-type]
        height, width = next(iter(sizes)) if len(sizes) == 1 else _COMMON_SIZE
        which = "any of another size" if len(sizes) == 1 else "as they differ in size, all"
        self.notes.append(
            f"Of the images, {which} are resized and cropped to {height}x{width}. dataset.size "
            "changes that."
        )
        return [height, width]


def _parts(index: ShardIndex) -> Any:
    counts = np.diff(index.starts)
    sizes = [int(counts[np.equal(index.shards.homes, part)].sum()) for part in PARTS]
    spans = pairwise(np.cumsum([0, *sizes]).tolist())
    return {part: RowSet(*span) for part, span in zip(PARTS, spans) if part in index.shards.homes}
