"""The dataset `shards`."""

import hashlib
import json
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.datasets.cache import Entry
from datamod.datasets.column_names import Names, listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.fields import ids
from datamod.datasets.fields.ready import LOSS_ROLES, role_of
from datamod.datasets.fields.tokenizer import checked_tokenizer, portable
from datamod.datasets.images.depth import ValueRange
from datamod.datasets.images.listed import size_pair
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.remote.storage import Storage
from datamod.datasets.shards.choice import choose, label_of, worth_indexing
from datamod.datasets.shards.columns import (
    mixed_fault,
    place_hashes,
    read_labels,
    typed_texts,
    value_hashes,
)
from datamod.datasets.shards.fetch.block_cache import BlockCache
from datamod.datasets.shards.fetch.records import CellCodec, Codec
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.files import find_shards
from datamod.datasets.shards.formats.base import SCALARS, BadShardRow
from datamod.datasets.shards.formats.tar import NAMING
from datamod.datasets.shards.index import Indexer, ShardIndex
from datamod.datasets.shards.index_file import read_index, require_columns, share_index
from datamod.datasets.shards.packs import pack_shards
from datamod.datasets.shards.parts import part_column, parts_by_column, parts_by_file
from datamod.datasets.shards.pictures import image_facts
from datamod.datasets.shards.placing import place
from datamod.datasets.shards.samples import ImageForm, ShardRows
from datamod.datasets.shards.table import TableCodec, fit_table, fitted_values
from datamod.datasets.shards.tokens import TokenCodec, has_labels, measured, token_marks
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables import features
from datamod.datasets.tables.io.sheet import abridged
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, show
from datamod.indices import rows_digest

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_SHARD = "shard"  # the column of each row's file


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
        self.files = [file.url for file in shards.files]
        self._index = index = self._open_index()
        self._kinds = index.layout.kinds
        self.size, self.parts = len(index), parts_by_file(index)
        self.corrected = shards.corrected or self._label in index.meta["renumbered"]
        self._part_column = None if context.predicts else self._obey_part_column()
        self._chosen = choose(
            shards.format, index.layout, self._label, self._part_column, option, context
        )
        self.learns_inputs = self._chosen.form == "table"
        self._check_columns()
        self._check_rows()
        if self._label is not None:
            with context.reading_labels(self.notes):
                self.labels = read_labels(indexer, index, self._label, option.num_classes, context)
        saved = (context.fitted or {}).get("order")
        self._placement, self._order = place(index, self._chosen, option, saved, self.notes)
        self._marks = token_marks(self._kinds, self._chosen, option, context)
        if self._marks:
            self._drop_untrained()
        if option.cache:
            self.notes.append("dataset.cache has no effect: see dataset.cache_limit.")

    def fit(self, train: Any) -> Fitted:
        fitted: Fitted = {"label": self._label, "chosen": self._chosen, "order": self._order}
        if self._chosen.form == "table":
            fitted |= self._fitted_table(train).meta
            used = {fit["name"] for fit in fitted["columns"]}
            self.notes += [
                f"The column {name} is an id, and a feature only in dataset.columns."
                for name in self._chosen.columns
                if name not in used
            ]
            return fitted | {"gaps_of": [name for name in self._chosen.columns if name in used]}
        if self._chosen.form == "tokens":
            return fitted | self._token_facts(None) | {"marks": self._marks}
        store, resizes = self._store(self._cell_codec()), self._context.resizes
        return fitted | image_facts(store, self._chosen, self._option, resizes, train, self.notes)

    def training_columns(self, train: Any) -> list[features.Parsed]:
        """Each feature of a table with the values that `fit` learns from, for a mixture."""
        return fitted_values(self._fitted_table(train)) if self._chosen.form == "table" else []

    def column_use(self, fitted: Fitted) -> ColumnUse:
        inputs, targets = self._chosen.columns, [self._label]
        if self._chosen.form == "table":
            inputs = [fit["name"] for fit in fitted["columns"]]
        if self._chosen.form == "tokens":
            losses = [name for name in self._marks if role_of(name) in LOSS_ROLES]
            inputs = [inputs[0], *(name for name in self._marks if name not in losses)]
            targets += losses
        if "image" in inputs and "image" not in self._kinds:  # a tar's only one
            images = [name for name, kind in self._kinds.items() if kind == "image"]
            inputs = [*images, *(name for name in inputs if name != "image")]
        is_tar = self._index.shards.format == "tar"
        stored = (name for name in self._kinds if not (is_tar and name in NAMING))
        return ColumnUse.of(stored, inputs, targets)

    def dataset(self, fitted: Fitted) -> ShardRows:
        labels = {"label": self.labels.values} if self.labels else {}
        if self._chosen.form == "table":
            store = self._store(_table_codec(fitted))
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
            codes = _table_codec(fitted).code_counts
            return input_and_label(name, FieldSpec("input", "table", codes=codes), label)
        if self._chosen.form == "tokens":
            spec = ids.token_field(fitted)._replace(shape=(None,))
            if has_labels(self._marks):
                return {name: spec, "labels": FieldSpec("target", "token_labels", (None,), IGNORED)}
            return input_and_label(name, spec, label)
        spec, (channels, size, *_) = FieldSpec("input"), self._image_form(fitted)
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
        names = fitted.get("gaps_of", self._chosen.columns)
        gaps = dict(zip(names, fitted.get("gaps", ())))
        return [
            {
                "name": fit["name"],
                "kind": fit["kind"],
                "missing": gaps.get(fit["name"], 0),
                "unseen": {},
                "fitted": features.in_words(fit),
            }
            for fit in fitted.get("columns", ())
        ]

    def fingerprint(self) -> Iterator[bytes]:
        yield self._index.meta["identity"].encode()
        yield json.dumps([self._index.shards.homes, self._index.shards.partitions]).encode()

    def first_digest(self) -> bytes:
        """The fingerprint that release 0.1 gave these files."""
        return str(self._index.meta["digest"]).encode()

    def column(self, key: str, name: str) -> np.ndarray:
        require_memory(64 * self.size, f"{key}={name}", "For a split, use split=hash.")
        name = Names(self.column_names).find(key, name)
        if name not in self._kinds:
            return np.array(self._index.shards.names, object).repeat(np.diff(self._index.starts))
        texts = self._with(name).texts(name, 0, self.size)
        if classes := self._index.meta["classes"].get(name):
            codes = np.nan_to_num(typed_texts(texts, "integer"), nan=-1).astype(np.int64)
            return np.array([*classes, None], object)[np.maximum(codes, -1)]
        return typed_texts(texts, self._kinds[name])

    def key_hashes(self, key: str, name: Any) -> Callable[[int, int], np.ndarray]:
        """For split=hash. By default a row's key is its file's name and its place there."""
        name = None if name is None else Names(self.column_names).find(key, name)
        if name not in self._kinds:
            return place_hashes(self._index, by_file=name is not None)
        unused = self.labels.missing if self.labels else ()
        return value_hashes(self._with(name), key, name, unused)

    def readable(self, row: int) -> dict[str, str]:
        cells = {name: self._index.texts(name, row, row + 1)[0] for name in self._indexed}
        return {"place": self._index.place(row)} | {name: str(v) for name, v in cells.items()}

    def places(self) -> dict[str, Sequence[Any]]:
        index, counts = self._index, np.diff(self._index.starts)
        files = np.array(index.shards.names, object).repeat(counts).tolist()
        own = np.arange(self.size) - index.starts[:-1].repeat(counts)
        return {"file": files, "file_row": own.tolist()}

    def _open_index(self) -> ShardIndex:
        """The index, with the label and the columns that the split or a sampler will ask for."""
        indexer, option, context = self._indexer, self._option, self._context
        shared = None if option.index is None else read_index(indexer, option.index, self.notes)
        index = shared or indexer.index(worth_indexing(option, context))
        kinds = index.layout.kinds
        self.column_names = [*(name for name, kind in kinds.items() if kind in SCALARS), _SHARD]
        self._label = label_of(kinds, index.meta["classes"], option, context)
        named = map(Names(self.column_names[:-1]).get, (*context.reserved, *context.consulted))
        self._indexed = sorted({*filter(None, (self._label, *named))})
        if shared is not None:
            require_columns(shared, option.index, self._indexed)
        index = indexer.with_columns(index, self._indexed)
        if option.index is not None:
            share_index(index, option.index)
        indexer.identity = index.meta["identity"]
        return index

    def _with(self, column: str) -> ShardIndex:
        return self._indexer.with_columns(self._index, [column])

    def _obey_part_column(self) -> str | None:
        others = (*listed(self._option.drop), *self._context.reserved)
        name = part_column(self._index, {self._label, *map(Names(self._kinds).get, others)})
        if name is not None and (parts := parts_by_column(self._index, name)) is not None:
            self.parts, self.corrected = parts, True
            self.notes.append(f"The column {name} says which rows are train, val and test.")
        return name

    def _check_columns(self) -> None:
        """Refuses a chosen column that means other things in other files, and notes its gaps."""
        index, lacking = self._index, []
        for name in (name for name in self._chosen.columns if name in self._kinds):
            is_raw = self._chosen.form == "fields" and self._option.columns is not None
            if self._kinds[name] == "mixed" and not is_raw:
                raise mixed_fault(index, name)
            if url := index.meta["renumbered"].get(name):
                raise ConfigError(
                    f"{url} numbers the classes of {name} otherwise than the files before it.\n"
                    "Write all with the same class names, or use dataset.drop."
                )
            file = index.layout.first_without(name)
            if file is not None and index.shards.format == "jsonl":
                lacking.append(f"{index.shards.names[file]} has no values for {name}.")
        self.notes += abridged(lacking)

    def _check_rows(self) -> None:
        """Refuses what the index could not read, or else keeps it out of the splits."""
        faults = self._index.meta["faults"]
        members = ["", *self._indexed, *("json" for n in self._indexed if n.startswith("json."))]
        if (fault := next(filter(None, map(faults.get, members)), None)) is None:
            return
        if not self._context.skips:
            raise BadShardRow(
                f"Cannot read {fault}.\nMend it. In training, but not in prediction, "
                "loader.on_error=skip leaves such rows out."
            )
        if self._label is None and self._chosen.form != "fields":  # nothing else would skip them
            self.dropped = np.asarray(self._index.arrays["bad_rows"])
            self.notes.append(f"Left out {len(self.dropped):,} rows, such as {fault}.")

    def _fitted_table(self, train: Any) -> Entry:
        store, kinds = self._store(None), self._chosen.fields
        declared = set(map(Names(kinds).get, listed(self._option.categorical)))
        undecided = [n for n, kind in kinds.items() if kind == "categorical" and n not in declared]
        is_default = self._option.columns is None
        ids = [n for n, k in kinds.items() if is_default and k != "date" and n not in declared]
        settings = {"kinds": [*kinds.items()], "open": [undecided, ids], "rows": rows_digest(train)}
        build = partial(fit_table, store, kinds, undecided, ids, train)
        return self._indexer.entry("scaling", settings, build)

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

    def _drop_untrained(self) -> None:
        codec = self._token_codec(self._token_facts(self._context.fitted))
        found = measured(self._indexer, self._store(codec))
        untrained = np.setdiff1d(found.arrays["untrained"], self.dropped)
        self.dropped = np.union1d(self.dropped, untrained).astype(np.int64)
        self.corrected |= found.meta["corrected"]
        if len(untrained):
            self.notes.append(
                f"{len(untrained):,} of {self.size:,} rows have no token to train on and are "
                f"dropped, such as {self._index.place(int(untrained[0]))}."
            )

    def _token_codec(self, facts: Fitted) -> TokenCodec:
        field, column, marks = self._chosen.input, self._chosen.columns[0], tuple(self._marks)
        tokenizer = facts["tokenizer"] and (facts["tokenizer"], facts["digest"])
        packs = bool(self._option.pack)
        return TokenCodec(
            field, column, marks, facts["max_length"], tokenizer, facts["end_id"], packs
        )

    def _cell_codec(self) -> Codec | None:
        is_parquet = self._index.shards.format == "parquet"
        return CellCodec(dict(self._chosen.fields.values())) if is_parquet else None

    def _store(self, codec: Codec | None) -> ShardStore:
        placement = self._placement
        names = list(dict.fromkeys([*self._chosen.columns, *self._marks]))
        store = ShardStore(self._index, placement.blocks, self._indexer.storage, names, codec)
        if placement.limit is None:
            return store
        variant = json.dumps([2, self._order.get("block_size"), codec and codec.identity])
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
        scale = ValueRange.of(self._option.range, fitted)
        return ImageForm(channels, size and size_pair(size), self._context.resamples, scale)


def _table_codec(fitted: Fitted) -> TableCodec:
    return TableCodec(fitted["columns"], fitted.get("styles", {}))
