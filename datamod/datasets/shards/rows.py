"""The row source of `dataset=shards`, from which the fields read their columns.

`presets/shards.py` opens the fields on it. A block is a run of consecutive rows of one file.
"""

import hashlib
import json
import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike

from datamod.aliases import Cell, State
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Build, Entry
from datamod.datasets.column_names import listed
from datamod.datasets.fields.traits import HasTokens
from datamod.datasets.reader import DatasetReader, FieldSpec, ReadContext, RowPlace
from datamod.datasets.remote.storage import Storage, changed
from datamod.datasets.rows.base import (
    AnyTally,
    Block,
    ConvertsCells,
    Encoder,
    Made,
    Marks,
    Media,
    Parser,
    Rows,
    Unusable,
)
from datamod.datasets.rows.stretches import typed_stretches, without_spaces
from datamod.datasets.samples import SampleColumn
from datamod.datasets.shards import blocks
from datamod.datasets.shards.columns import (
    from_cells,
    from_texts,
    indexed_values,
    sheet_of,
    split_by_place,
    value_hashes,
)
from datamod.datasets.shards.fetch.block_cache import BlockCache
from datamod.datasets.shards.fetch.records import RowCodec
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.files import SHARD, find_shards
from datamod.datasets.shards.formats.base import SCALARS, SKIPPING, CellKind, Cells
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.shards.keys import by_hash
from datamod.datasets.shards.layout import ShardNames
from datamod.datasets.shards.packs import Packer, pack_shards
from datamod.datasets.shards.parts import part_column, parts_by_column, parts_by_file
from datamod.datasets.shards.placing import place
from datamod.datasets.shards.prepared.indexer import Indexer
from datamod.datasets.shards.prepared.outlines import Outliner, cache_spare_ids
from datamod.datasets.shards.prepared.packing import PackRules
from datamod.datasets.shards.prepared.pilot import Foreseen, first_index
from datamod.datasets.shards.prepared.scanning import WantedColumns, outlines_in
from datamod.datasets.shards.prepared.tallying import TallyJob
from datamod.datasets.shards.samples import RowReader, ShardColumn, ShardSamples
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.io.raw_sheet import abridged
from datamod.datasets.tables.io.sheet import Sheet
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, RowSet, spread

if TYPE_CHECKING:
    from datamod.config.schema.files.shards import ShardsOptions

_MOST_PROBES = 128  # rows that a field may sample to inspect its files
_PROBED_BYTES = 32 << 20  # the bytes of blocks that may be fetched for those sampled rows
_PASSED_BYTES = 2 << 20  # of tar and JSON Lines, parsed at once in a pass
_SHORT_CELL = 256  # mean bytes; longer cells are read from the files, not from the index


class ShardRows(Rows):
    """Rows in tar, Parquet or JSON Lines files. It is used in four steps:

    1. The constructor lists and indexes the files.
    2. The fields fit themselves, through passes over the data: `parsed` gives parsed cells,
       `outlined` each row's token count without its ids, and `tallied` statistics.
    3. `settle` cuts the files into blocks, now that the columns in use are known.
    4. The fields register what they read in training (`encoded`, `media`), and `dataset` or
       `packed` returns the samples.

    `Rows` describes the methods that have no docstring here.

    Args:
        saved: a checkpoint's state, from `fit`.
        wanted: the columns that the index should keep.
        try_on: opens the fields in a dry run on the first rows. That reveals the tokenizer, so
            that one scan of the files can both index and tokenise them.
    """

    names: ShardNames
    unused: ArrayLike = ()  # the rows that are in no split, and so need no value in split.by

    def __init__(
        self,
        option: "ShardsOptions",
        context: ReadContext,
        saved: State | None,
        wanted: WantedColumns,
        try_on: Callable[["ShardRows"], None] | None,
    ) -> None:
        self._option = option
        # The settings that decide the blocks, and so the order of rows. Checkpoints keep them.
        self._layout = saved and saved["order"]
        self.notes: list[str] = []
        self._storage = Storage(option.timeout, option.retries)
        shards = find_shards(option, self._storage, self.notes)
        # What the dry run made, such as a tokenizer, for `once` to reuse.
        self._made: dict[str, Any] = {}
        self._indexer = Indexer(option, shards, self._storage, wanted, self.notes)
        self.index = index = self._indexer.index(lambda: try_on and self._foreseen(try_on))
        self.names = ShardNames(index.layout.kinds, shards.format)
        self.size, self.parts = len(index), parts_by_file(index)
        self.files = [file.url for file in shards.files]
        self.corrected = shards.corrected  # whether release 0.1 took other rows from these files
        self._skips = context.skips
        self.require_readable([])
        if fault := index.meta["faults"].get(""):  # "" is for faults of a whole row
            bad = np.asarray(index.arrays["bad_rows"])
            self.unusable = [Unusable(bad, "are not JSON", f"Cannot read {fault}.\n{SKIPPING}")]
        self.part_column = None if context.predicts else self._obey_part_column(context)
        self._kept: list[str] = []  # the columns whose cells are read one at a time
        self._parsers: list[tuple[Encoder, State]] = []
        self._only_parser: tuple[Encoder, State] | None = None  # if the cache holds one field
        self._reader = RowReader()

    def once(self, key: str, make: Callable[[], Made]) -> Made:
        return self._made.get(key) or make()

    def kind(self, name: str) -> CellKind:
        return self.index.layout.kinds[self.names.stored(name)]

    def require_readable(self, columns: list[str]) -> None:
        """Raises if the scan met an unreadable row, or an unreadable cell in these columns."""
        members = ["", *columns, *("json" for name in columns if name.startswith("json."))]
        faults = list(filter(None, map(self.index.meta["faults"].get, members)))
        if faults and not self._skips:
            raise ConfigError(f"Cannot read {faults[0]}.\n{SKIPPING}")

    def settle(self, columns: Sequence[str], is_parsed: bool, is_table: bool) -> None:
        """Decides the blocks, from the `columns` that samples are read from."""
        self._made.clear()
        stored = list(map(self.names.stored, columns))
        self.placement, self._layout = place(
            self.index, stored, is_parsed, is_table, self._option, self._layout
        )
        files = ((name, self.index.layout.first_without(name)) for name in stored)
        if self.index.shards.format == "jsonl":
            names = self.index.shards.names
            gaps = [f"{names[n]} has no values for {name}." for name, n in files if n is not None]
            self.notes += abridged(gaps)

    def parsed(self, parser: Parser) -> Iterable[Block]:
        stored = self._of_one_kind(parser.columns)
        title = f"Reading {', '.join(parser.columns[:3])}"
        if index := self._index_with(stored):
            return self._from_index(index, parser)
        store = self._store(parser.columns, blocks.cut(self.index, stored, _PASSED_BYTES))
        every = list(range(len(store.blocks.stored)))
        return store.pass_over(title, partial(self.parsed_block, parser, store), every)

    def outlined(self, parser: Parser) -> Iterator[Block]:
        outliner = self._outliner(parser)
        scans = self._indexer.scans("Tokenising", self._indexer.jobs(outliner))
        for shard, scan in enumerate(scans):
            if scan.meta["content"] != self.index.content(shard):
                raise changed(self.index.shards.files[shard].url)
            start = int(self.index.starts[shard])
            for outline in outlines_in(scan):
                stop = start + outline.meta["rows"]
                yield Block(start, stop, outline)
                start = stop
        self._keep_spare_ids(parser, outliner)

    def tallied(self, parser: Parser, kind: type[AnyTally], marks: Marks) -> AnyTally:
        if self._index_with(self._of_one_kind(parser.columns)):
            return super().tallied(parser, kind, marks)
        index, outliner, jobs = self.index, self._outliner(parser), {}
        for shard, (start, stop) in enumerate(pairwise(index.starts.tolist())):
            if stop > start:
                scan = self._indexer.job(shard, outliner)
                train_mask = zlib.compress(marks(start, stop).data, 1)
                jobs[start] = TallyJob(scan, index.content(shard), outliner, kind, train_mask)
        index.folder.run("Fitting to", index.folder.missing(jobs.values()))
        tally = kind()
        for start, result in zip(jobs, index.folder.map(index.folder.result, jobs.values())):
            tally.join(start, result)
            if tally.is_full:
                break
        return tally

    def head(self, name: str, count: int) -> pa.ChunkedArray:
        """A column's values in at least the first `count` rows."""
        store = self._store([name], blocks.cut(self.index, [name], _PASSED_BYTES))
        first = np.flatnonzero(store.blocks.bounds[:-1] < count).tolist()
        cells = store.pass_over(f"Reading {name}", store.cells, first)
        values = (from_cells(each[name], self.kind(name)) for each in cells)
        return pa.concat_tables(pa.table({name: each}) for each in values)[name]

    def parsed_block(self, parser: Parser, store: ShardStore, block: int) -> Block:
        start, stop = store.blocks.bounds[block : block + 2].tolist()
        return Block(start, stop, self._parse(parser, store.cells(block), start))

    def encoded(self, parser: Encoder, state: State) -> Mapping[str, SampleColumn]:
        if isinstance(parser, ConvertsCells):
            (name,), (given,) = parser.specs(state), parser.columns
            column = self._keep(given)
            convert = partial(self._reader.converted, parser.convert, self.kind(column))
            return {name: ShardColumn(self.size, convert, column)}
        self._of_one_kind(parser.columns)
        self._parsers.append((parser, state))
        read, tokens = self._reader.value, parser if isinstance(parser, HasTokens) else None
        return {name: ShardColumn(self.size, read, name, tokens) for name in parser.specs(state)}

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        column = self._keep(name)
        if self.kind(name) == "text" and root is None and self.index.shards.is_remote:
            raise ConfigError(
                f"The column {name} holds the paths of files, and the shards lie at a URL.\n"
                "Set the field's root to the folder that has those files."
            )
        # A provisional store, for fields that sample a few files before `dataset` is called.
        self._reader.cell_store = self._store_of(self._kept, [], None)
        read = partial(self._reader.media, root and os.fspath(root))
        return ShardColumn(self.size, read, column)  # type: ignore[return-value]

    def probes(self, rows: Indices | range, count: int) -> list[int]:
        store = self._reader.cell_store
        chosen = np.array(super().probes(rows, min(count, _MOST_PROBES)))
        if store.cache is not None and len(chosen):
            found = np.unique(of_rows := store.blocks.of(chosen))
            most = max(int(_PROBED_BYTES / store.blocks.stored.mean()), 2)
            chosen = chosen[np.isin(of_rows, found[spread(len(found), most)])]
        return chosen.tolist()

    def remember(self, kind: str, settings: Mapping[str, object], build: Build) -> Entry:
        return self.index.remember(kind, settings, build)

    def holds_numbers(self, name: str) -> bool:
        return self.kind(name) in ("integer", "float", "boolean", "text")

    def where(self, row: int) -> str:
        return self.index.place(row)

    def dataset(self, columns: Mapping[str, SampleColumn]) -> ShardSamples:
        # Beside parsed fields, cells of local, uncompressed files are read in place, not cached.
        is_in_place = self.index.shards.are_plain and not self.index.shards.is_remote
        kept = [] if is_in_place and self._parsers else self._kept
        store = self._store_of(kept, self._parsers, self.placement)
        self._reader.store = self._reader.cell_store = store
        if kept != self._kept:
            self._reader.cell_store = self._store_of(self._kept, [], None)
        self._only_parser = self._parsers[0] if len(self._parsers) == 1 and not kept else None
        self._parsers = []
        return ShardSamples(columns, store, self.placement)

    def packed(
        self, field: Any, state: State, spec: FieldSpec, parts: Parts, option: PackingOptions
    ) -> DatasetReader:
        documents = self.dataset(field.values(state))
        outliner = self._outliner(field)
        has_labels = field.is_marked and "labels" in field.specs(state)
        rules = PackRules(
            PackingOptions(pack=option.pack, overlong=option.overlong),
            field.is_marked,
            has_labels,
            field.are_conversations,
        )
        groups = pack_shards(
            Packer(self._indexer, documents.store, outliner, parts, rules), documents, spec
        )
        self._keep_spare_ids(field, outliner)
        return groups

    def fit(self) -> State:
        return {"order": self._layout}

    def fingerprint(self) -> Iterator[bytes]:
        yield self.index.meta["identity"].encode()
        yield json.dumps([self.index.shards.part_names, self.index.shards.partitions]).encode()

    def first_digest(self) -> bytes:
        """The fingerprint that release 0.1 gave these files."""
        return str(self.index.meta["digest"]).encode()

    def column(self, key: str, name: str) -> np.ndarray:
        require_memory(64 * self.size, f"{key}={name}", "For a split, use split=hash.")
        index, name = self._having(key, name)
        cells = indexed_values(index, name, 0, self.size)
        return without_spaces(self, cells).to_numpy(zero_copy_only=False)

    def stretches(self, key: str, name: str) -> Callable[[int, int], np.ndarray]:
        """A function from (start, stop) to the column's values, typed as fields read them."""
        index, name = self._having(key, name)
        cells = partial(indexed_values, index, name)
        if name in index.meta["classes"]:
            return lambda start, stop: cells(start, stop).to_numpy(zero_copy_only=False)
        return typed_stretches(name, cells, self.size, self.where)

    def hash_split(
        self, rows: RowSet, by: str | None, shares: Mapping[str, float], seed: int
    ) -> Mapping[str, Indices | RowSet]:
        """The splits by the hash of the column `by`, or else of the file's name and row number."""
        if by is not None:
            index, by = self._having("split.by", by)
            is_file_name = by == SHARD and by in index.layout.partitions  # and no real column
            if not is_file_name:
                tidy = partial(without_spaces, self)
                hashes = value_hashes(index, "split.by", by, self.unused, tidy)
                return by_hash(rows, hashes, shares, seed)
        return split_by_place(self.index, rows, by, shares, seed)

    def readable(self, row: int) -> dict[str, str]:
        cells = {n: str(self.index.texts(n, row, row + 1)[0]) for n in self.index.meta["columns"]}
        return {"place": self.where(row)} | cells

    def places(self) -> dict[str, Sequence[Cell]]:
        index, counts = self.index, np.diff(self.index.starts)
        files = np.array(index.shards.names, object).repeat(counts).tolist()
        own = np.arange(self.size) - index.starts[:-1].repeat(counts)
        return {"file": files, "file_row": (own + 1).tolist()}

    def places_of(self, rows: Indices) -> list[RowPlace]:
        """Each row's file and number, and its key in a tar unless that needs a fetch."""
        index, store, places = self.index, self._reader.cell_store, []
        for row in rows.tolist():
            shard = int(index.shard_of(row))
            number = row - index.starts.item(shard) + 1
            place = {"file": index.shards.names[shard], "file_row": number}
            if index.shards.format == "tar" and not index.lacking(["key"]):
                place["key"] = str(index.texts("key", row, row + 1)[0])
            elif store.cache is None and (key := store.key(row)):
                place["key"] = key
            places.append(place)
        return places

    def _having(self, key: str, name: str) -> tuple[ShardIndex, str]:
        """An index with the column that a setting names, and the column's name there."""
        if self.kind(name := self.names.find(key, name)) not in SCALARS:
            raise ConfigError(f"{key}={name} is not one value a row.\nChoose another column.")
        stored = self.names.stored(name)
        self.require_readable([stored])
        return self._indexer.with_columns(self.index, [stored]), stored

    def _obey_part_column(self, context: ReadContext) -> str | None:
        """Takes the splits from a column such as `split` if there is one, and returns its name."""
        option = self._option
        taken = map(self.names.get, (option.label, *listed(option.drop), *context.reserved))
        name = part_column(self.index, {self.names.stored(each) for each in taken if each})
        if name is not None and (parts := parts_by_column(self.index, name)) is not None:
            self.parts, self.corrected = parts, True
            self.notes.append(f"The column {name} says which rows are train, val and test.")
        return name

    def _of_one_kind(self, columns: list[str]) -> list[str]:
        """The columns' names in the index. Refuses a column that no one Arrow type would hold."""
        stored = list(map(self.names.stored, columns))
        if mixed := [name for name in stored if self.kind(name) == "mixed"]:
            raise self.index.mixed_fault(mixed[0])
        return stored

    def _keep(self, name: str) -> str:
        """Has a column's cells kept unparsed in the cache, and returns its name in the index."""
        if (column := self.names.stored(name)) not in self._kept:
            self._kept.append(column)
        return column

    def _index_with(self, stored: list[str]) -> ShardIndex | None:
        """An index that has these columns, or None if a pass should read them from the files."""
        index, first = self.index, stored[0]
        if len(stored) == 1 and first in index.meta["classes"] and self.kind(first) == "integer":
            return self._indexer.with_columns(index, stored)
        is_short = not index.lacking(stored) and index.row_bytes(stored) <= _SHORT_CELL
        return index if is_short else None

    def _from_index(self, index: ShardIndex, parser: Parser) -> Iterator[Block]:
        stored = list(map(self.names.stored, parser.columns))
        for start, stop in index.spans():
            values = [from_texts(index.texts(n, start, stop), self.kind(n)) for n in stored]
            yield Block(start, stop, parser.parse(self._sheet(parser.columns, values, start)))

    def _foreseen(self, try_on: Callable[["ShardRows"], None]) -> Outliner | None:
        """Does the dry run, which ends by raising `Foreseen` with the token field's `Outliner`."""
        try:
            if index := first_index(self._indexer.shards, self._storage):
                try_on(_FirstRows(index, self._indexer, self._made))
        except Foreseen as foreseen:
            return foreseen.outliner
        except ConfigError:  # a real fault is raised again when the fields are opened on all rows
            pass
        return None

    def _outliner(self, parser: Parser) -> Outliner:
        stored = self._of_one_kind(parser.columns)
        self.index.require_one_meaning(stored)
        return Outliner(parser, stored, self.index, self._indexer.spare(parser))

    def _keep_spare_ids(self, parser: Parser, outliner: Outliner) -> None:
        """Caches the ids from counting tokens, so that the first epoch need not tokenise again."""
        if not (spare := outliner.spare) or not spare.is_dir():
            return
        if self._only_parser is not None and self._only_parser[0] is parser:
            cache_spare_ids(
                spare, self._indexer.jobs(outliner), self._reader.store, *self._only_parser
            )
        shutil.rmtree(spare, ignore_errors=True)

    def _parse(self, parser: Parser, cells: Cells, first: int) -> Entry:
        values = [from_cells(cells[self.names.stored(n)], self.kind(n)) for n in parser.columns]
        return parser.parse(self._sheet(parser.columns, values, first))

    def _sheet(self, names: list[str], values: list[pa.Array], first: int) -> Sheet:
        classes = self.index.meta["classes"]
        return sheet_of(names, values, classes, lambda row: self.where(first + row))

    def _encode(
        self, parsers: list[tuple[Encoder, State]], cells: Cells, first: int
    ) -> dict[str, SampleColumn]:
        values: dict[str, SampleColumn] = {}
        for parser, state in parsers:
            values |= parser.encode(self._parse(parser, cells, first), state)
        return values

    def _store(self, columns: Iterable[str], cut: blocks.Blocks) -> ShardStore:
        """A store that reads these columns without the cache."""
        names = list(dict.fromkeys(map(self.names.stored, columns)))
        self.index.require_one_meaning(names)
        return ShardStore(self.index, cut, self._storage, names)

    def _store_of(
        self,
        kept: list[str],
        parsers: list[tuple[Encoder, State]],
        placement: blocks.Placement | None,
    ) -> ShardStore:
        """A store that serves rows. Without a `placement`, it uses the cache only where it must."""
        shards, order = self.index.shards, self._layout or {}
        if is_probing := placement is None:
            placement, order = place(self.index, kept, False, False, self._option, order)
        key = ["key"] if shards.format == "tar" and kept else []  # to name a bad sample in errors
        parsed = (name for parser, _ in parsers for name in parser.columns)
        store = self._store([*kept, *key, *parsed], placement.blocks)
        if placement.limit is None or (is_probing and shards.are_plain):
            return store
        codec = None
        if parsers or shards.format == "parquet":
            kinds = {name: self.kind(name) for name in [*kept, *key]}
            identity = [
                kinds,
                [[p.columns, [*p.specs(state)], p.identity, state] for p, state in parsers],
            ]
            codec = RowCodec(kinds, partial(self._encode, parsers), identity)
        # The cache's name covers its format's version, and all that decides a block's content.
        cutoff = [] if placement.blocks.streams is None else [order["whole_up_to"]]
        variant = json.dumps([3, order.get("block_size"), codec and codec.identity, *cutoff])
        folder = self._indexer.folder_of_blocks()
        name = hashlib.sha256(variant.encode()).hexdigest()[:12]
        cache = BlockCache(folder, placement.limit, name)
        cache.trim()
        return replace(store, codec=codec, cache=cache)


class _FirstRows(ShardRows):
    """The rows of the dry run in `pilot.py`. A field that asks for a pass raises `Foreseen`."""

    def __init__(self, index: ShardIndex, indexer: Indexer, made: dict[str, Any]) -> None:
        self.index, self._indexer, self.size, self.part_column = index, indexer, 1, None
        self.names = ShardNames(index.layout.kinds, index.shards.format)
        self.files, self._made = [file.url for file in indexer.shards.files], made

    def once(self, key: str, make: Callable[[], Made]) -> Made:
        self._made[key] = made = super().once(key, make)
        return made

    def remember(self, kind: str, settings: Mapping[str, object], build: Any) -> Entry:
        return Entry({}, build(None))

    def outlined(self, parser: Parser) -> Iterator[Block]:
        raise Foreseen(self._outliner(parser))

    def parsed(self, parser: Parser) -> Iterable[Block]:
        raise Foreseen(None)

    def head(self, name: str, count: int) -> pa.ChunkedArray:
        raise Foreseen(None)
