"""The dataset `shards`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.datasets.column_names import Names
from datamod.datasets.images.decoding import BadImage, read_size
from datamod.datasets.images.listed import size_pair
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.choice import choose, label_of
from datamod.datasets.shards.columns import place_hashes, read_labels, typed_texts, value_hashes
from datamod.datasets.shards.fetch.block_cache import BlockCache
from datamod.datasets.shards.fetch.records import CellCodec, Codec
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.files import find_shards
from datamod.datasets.shards.formats.base import SCALARS, BadShardRow
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.shards.index_file import shared_index
from datamod.datasets.shards.packs import pack_shards
from datamod.datasets.shards.placing import place
from datamod.datasets.shards.samples import ImageForm, NamedBytes, ShardRows
from datamod.datasets.shards.table import TableCodec, category_notes, fit_table
from datamod.datasets.shards.tokens import TokenCodec, measured
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables import features
from datamod.datasets.texts import ids
from datamod.datasets.texts.pretrained import checked_tokenizer, portable
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, show
from datamod.indices import RowSet, rows_digest

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_SHARD = "shard"  # the column of each row's file
_PROBED = 8  # images at the start, and at the end
_COMMON_SIZE = (256, 256)


class ShardsReader(DatasetReader):
    size: int
    uses_cache = reads_urls = True
    learns_inputs = guesses_classes = False
    settled = ("columns", "drop", "categorical", "vocab_size", "end_token")
    _tokens: TokenCodec | None = None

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
        saved = (context.fitted or {}).get("order")
        self._placement, self._order = place(index, self._chosen, option, saved, self.notes)
        if option.cache:
            self.notes.append("dataset.cache has no effect: see dataset.cache_limit.")

    def fit(self, train: Any) -> Fitted:
        fitted = {"label": self._label, "chosen": self._chosen, "order": self._order}
        if self._chosen.form == "table":
            store, kinds = self._store(None), self._chosen.fields
            entry = self._indexer.entry(
                "scaling",
                {"kinds": list(kinds.items()), "rows": rows_digest(train)},
                lambda draft: fit_table(store, kinds, train),
            )
            self.notes += category_notes(entry.meta["columns"], self._indexer.kinds)
            return fitted | entry.meta
        if self._chosen.form == "tokens":
            return fitted | self._token_facts(None)
        return fitted | {"channels": self._option.channels or 3, "size": self._image_size()}

    def dataset(self, fitted: Fitted) -> ShardRows:
        labels = {"label": self.labels.values} if self.labels else {}
        if self._chosen.form == "table":
            store = self._store(TableCodec(fitted["columns"]))
            return ShardRows(store, self._placement, None, labels, ImageForm())
        if self._chosen.form == "tokens":
            is_restored = self._context.fitted is not None
            codec = self._token_codec(self._token_facts(fitted) if is_restored else fitted)
            self._tokens, store = codec, self._store(codec)
            measure = partial(measured, self._indexer, store)
            return ShardRows(store, self._placement, None, labels, ImageForm(), measure)
        store, fields = self._store(self._cell_codec()), self._chosen.fields
        return ShardRows(store, self._placement, fields, labels, self._image_form(fitted))

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        label, name = "label" if self.labels else None, self._chosen.input
        if self._chosen.form == "table":
            codes = TableCodec(fitted["columns"]).code_counts
            return input_and_label(name, FieldSpec("input", "table", codes=codes), label)
        if self._chosen.form == "tokens":
            spec = ids.token_field(fitted)._replace(shape=(None,))
            if "labels" in self._chosen.fields:
                return {name: spec, "labels": FieldSpec("target", "token_labels", (None,), IGNORED)}
            return input_and_label(name, spec, label)
        spec, (channels, size, _) = FieldSpec("input"), self._image_form(fitted)
        if self._chosen.fields[name][1] == "image":
            spec = FieldSpec("input", "image", (channels, *(size or (None, None))))
        return input_and_label(name, spec, label)

    def regrouped(self, fitted: Fitted, rows: Parts) -> DatasetReader | None:
        if not self._option.pack:
            return None
        if self._chosen.input != "input_ids":
            raise ConfigError("The checkpoint was trained without dataset.pack.\nRemove it.")
        spec = ids.token_field(fitted)
        return pack_shards(self._indexer, self.dataset(fitted), spec, rows, self._option)

    @property
    def tokens(self) -> np.ndarray | None:
        """In each row, for the shares of a mixture."""
        store = self._tokens and self._store(self._tokens)
        return np.asarray(measured(self._indexer, store).arrays["lengths"]) if store else None

    def decode(self, ids: list[int]) -> str | None:
        return (
            self._tokens.loaded().decode(ids) if self._tokens and self._tokens.tokenizer else None
        )

    def summary(self, fitted: Fitted, parts: Parts) -> list[dict[str, Any]]:
        """The gaps are those of the training rows."""
        return [
            {
                "name": fit["name"],
                "kind": fit["kind"],
                "missing": gaps,
                "unseen": {},
                "fitted": features.in_words(fit),
            }
            for fit, gaps in zip(fitted.get("columns", ()), fitted.get("gaps", ()))
        ]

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
        name = None if name is None else Names(self.column_names).find(key, name)
        if name not in self._indexer.kinds:
            return place_hashes(self._index, by_file=name is not None)
        unused = self.labels.missing if self.labels else ()
        return value_hashes(self._with(name), key, name, unused)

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

    def _token_facts(self, fitted: Fitted | None) -> Fitted:
        """What is fitted, or else what a checkpoint has, once the data has been found to fit it."""
        option, saved = self._option, fitted or {}
        length = option.max_length or saved.get("max_length")
        tokenizer = checked_tokenizer(option.tokenizer or saved.get("tokenizer"), length, saved)
        facts = {"tokenizer": None, "end_id": None, **saved, "max_length": length}
        if tokenizer is None:
            seen = measured(self._indexer, self._store(self._token_codec(facts))).meta
            size = saved.get("vocab_size", option.vocab_size)
            facts = ids.id_facts(seen["lowest"], seen["highest"], size) | facts
            ids.require_within(seen["highest"], facts["vocab_size"], bool(saved))
            return facts
        if option.pack and not saved:
            facts["end_id"] = tokenizer.end_id(option.end_token)
        name = portable(option.tokenizer) or saved["tokenizer"]
        return facts | tokenizer.facts | {"tokenizer": name, "digest": tokenizer.digest}

    def _token_codec(self, facts: Fitted) -> TokenCodec:
        field, (column, *labels) = self._chosen.input, self._chosen.columns
        tokenizer = facts["tokenizer"] and (facts["tokenizer"], facts["digest"])
        label = labels[0] if labels else None
        return TokenCodec(field, column, label, facts["max_length"], tokenizer, facts["end_id"])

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
