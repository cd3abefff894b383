"""The `Rows` of a Hugging Face Dataset or DatasetDict, loaded by name or from disk."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import State
from datamod.config.schema.files.arrays import HuggingFaceOptions
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Entry
from datamod.datasets.column_names import (
    is_part_column,
    listed,
    names_parts,
    parts_of_rows,
    rows_of_parts,
)
from datamod.datasets.fields.tokens.ids import is_list
from datamod.datasets.fields.traits import HasTokens
from datamod.datasets.identity import buffer_checksums, checksums
from datamod.datasets.reader import DatasetReader, FieldSpec, ReadContext
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.rows.base import Block, Encoder, Media, Parser
from datamod.datasets.rows.held import HeldRows
from datamod.datasets.rows.huggingface.loading import join_splits, load_splits, watched_shards
from datamod.datasets.rows.huggingface.on_disk import (
    FileCells,
    MappedTable,
    OnDisk,
    SamplesInBatches,
)
from datamod.datasets.rows.stretches import typed_stretches, without_spaces
from datamod.datasets.samples import MapDataset, SampleColumn, Samples
from datamod.datasets.tables.infer.arrow_types import without_extension
from datamod.datasets.tables.io.sheet import Sheet, class_field
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, import_extra
from datamod.sources import PackedList, Ragged

MAX_HELD_BYTES = 1 << 28  # the most to hold in memory, not counting media columns
_BLOCK_BYTES = 1 << 24


class HuggingFaceRows(HeldRows):
    """Train, val and test concatenated. Small data is held in memory; large is read by batch."""

    def __init__(
        self, option: HuggingFaceOptions, context: ReadContext, saved: State | None
    ) -> None:
        library = import_extra("datasets", "dataset=huggingface")
        self._notes: list[str] = []
        dataset, self._parts = join_splits(library, load_splits(library, option), self._notes)
        self.features, self._is_corrected = dataset.features, False
        self.worker_safe = True  # it reads the Arrow files itself, and runs no dataset code
        self.guessed: State = {}  # the preset's input and label, for a checkpoint
        self._mapped = MappedTable(dataset, watched_shards(dataset))
        used = [*listed(option.label), *listed(option.drop), *context.reserved]
        if not context.predicts and not any(is_part_column(str(name)) for name in used):
            self._find_parts()
        files = [shard["filename"] for shard in dataset.cache_files]
        settings = {"version": 1, "used": [list(map(repr, used)), context.predicts]}
        caches = option.cache and bool(files)
        super().__init__("huggingface", str(option.path), files, settings, caches, saved)
        self.parts, self.corrected = self._parts, self._is_corrected
        self.notes[:0] = self._notes
        cells = (self.arrow(name) for name in self.features if not self.holds_files(name))
        size = sum(each.get_total_buffer_size() for each in cells)
        self.is_held = size <= MAX_HELD_BYTES or bool(option.pack)

    def arrow(self, name: str) -> pa.ChunkedArray:
        return without_extension(self._mapped.table[name])

    def holds_files(self, name: str) -> bool:
        kind = self.arrow(name).type
        if pa.types.is_struct(kind):
            return bool(kind.get_field_index("bytes") >= 0)
        return kind in (pa.binary(), pa.large_binary())

    def read_sheet(self) -> Sheet:
        return self._sheet_of(self._mapped.table, self.where, self._parts)

    def from_sheet(
        self, settings: object, read: Callable[[Sheet], Entry], columns: Sequence[str] = ()
    ) -> Entry:
        """As in the base class, but it copies the arrays, so they outlast a change of the files."""

        def copied(sheet: Sheet) -> Entry:
            entry = read(sheet)
            arrays = {
                name: np.require(each, requirements="O") for name, each in entry.arrays.items()
            }
            return Entry(arrays, entry.meta)

        return super().from_sheet(settings, copied, columns)

    def parsed(self, parser: Parser) -> Iterable[Block]:  # type: ignore[override]
        return super().parsed(parser) if self._holds(parser) else self._blocks(parser)

    def encoded(self, parser: Encoder, state: State) -> Mapping[str, SampleColumn]:
        if self._holds(parser):
            return super().encoded(parser, state)
        read = partial(self._encoded_rows, parser, state)
        values = {name: OnDisk(read, name, self.size) for name in parser.specs(state)}
        is_measured = self._has_files(parser) or self.holds_ids(parser.columns[0])
        if isinstance(parser, HasTokens) and is_measured:
            next(iter(values.values())).lengths = parser.lengths()
        return values

    def packed(
        self, field: Any, state: State, spec: FieldSpec, parts: Parts, option: PackingOptions
    ) -> DatasetReader:
        """As in the base class. For chats with images, only the tokens are held in memory."""
        if self._holds(field):
            return super().packed(field, state, spec, parts, option)
        names = ("input_ids", "labels")
        blocks = [[each.parsed.arrays[name] for name in names] for each in self._blocks(field)]
        flat = zip(names, map(np.concatenate, zip(*blocks)))
        tokens = {name: Ragged.from_flat(values, field.lengths()) for name, values in flat}
        return pack(
            Samples(field.values(state) | tokens), spec, parts, option, self.where, None, True
        )

    def _holds(self, parser: Parser) -> bool:
        return self.is_held and not self._has_files(parser)

    def _has_files(self, parser: Parser) -> bool:
        """Whether the parser makes tokens of cells that hold images."""
        kinds = (str(self.arrow(name).type) for name in parser.columns)
        return isinstance(parser, HasTokens) and any("binary" in kind for kind in kinds)

    def holds_ids(self, name: str) -> bool:
        """Whether each cell is a list of whole numbers."""
        kind = self.arrow(name).type
        return is_list(kind) and bool(pa.types.is_integer(kind.value_type))

    def dataset(self, columns: Mapping[str, SampleColumn]) -> MapDataset:
        is_on_disk = any(isinstance(column, OnDisk) for column in columns.values())
        return SamplesInBatches(columns) if is_on_disk else super().dataset(columns)

    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        if not self.holds_files(name):
            return super().media(name, root)
        paths = self._named_files(name)
        return PackedList(paths) if len(paths) == self.size else FileCells(self._mapped, name)

    def root(self) -> str:
        return os.getcwd()

    def column(self, key: str, name: str) -> np.ndarray:
        values = self.arrow(name := self.names.find(key, name))
        if pa.types.is_nested(values.type):
            raise ConfigError(f"{key}={name} is not one value a row.\nChoose another column.")
        if names := getattr(self.features[name], "names", None):  # a negative id is a missing label
            return np.array([*names, None], object)[np.maximum(values.fill_null(-1).to_numpy(), -1)]
        return np.array(without_spaces(self, values).to_numpy(zero_copy_only=False))

    def stretches(self, key: str, name: str) -> Callable[[int, int], np.ndarray]:
        """A function that gives the column's values for a range of rows, as fields read them."""
        cells = self.arrow(name := self.names.find(key, name))
        if pa.types.is_nested(cells.type) or hasattr(self.features[name], "names"):
            column = self.column(key, name)
            return lambda start, stop: column[start:stop]
        return typed_stretches(name, lambda start, stop: cells[start:stop], self.size, self.where)

    def where(self, row: int) -> str:
        return f"Row {row}"

    def fit(self) -> State:
        return super().fit() | self.guessed

    def readable(self, row: int) -> dict[str, str]:
        cells = {name: self.arrow(name) for name in self.features if not self.holds_files(name)}
        flat = (name for name, each in cells.items() if not pa.types.is_nested(each.type))
        return {name: str(cells[name][int(row)].as_py()) for name in flat}

    def fingerprint(self) -> Iterator[bytes]:
        """Checksums of the cells, because the files also record where and when they were made."""
        chunks = (chunk for name in self.features for chunk in self.arrow(name).chunks)
        yield from buffer_checksums(b for chunk in chunks for b in filter(None, chunk.buffers()))
        for name in filter(self.holds_files, self.features):
            if 0 < len(paths := self._named_files(name)) < self.size:  # else the field adds them
                yield from checksums(paths)

    def _named_files(self, name: str) -> list[str]:
        """The paths in the cells that do not hold their file."""
        if not pa.types.is_struct((cells := self.arrow(name)).type):
            return []
        lacks = pc.struct_field(cells, "bytes").is_null()
        return list(pc.struct_field(cells, "path").filter(lacks).drop_null().to_pylist())

    def _sheet_of(
        self, table: pa.Table, where: Callable[[int], str], parts: Parts | None = None
    ) -> Sheet:
        columns = list(map(without_extension, table.columns))
        schema = pa.schema(
            class_field(name, classes, cells.type)
            if (classes := _class_names(self.features[name]))
            else pa.field(name, cells.type)
            for name, cells in zip(table.column_names, columns)
        )
        return Sheet.of(pa.table(columns, schema=schema), where, parts=parts)

    def _blocks(self, parser: Parser) -> Iterator[Block]:
        table = self._mapped.table.select(parser.columns)
        step = max(self.size * _BLOCK_BYTES // (table.get_total_buffer_size() + 1), 1)
        for start in range(0, self.size, step):
            rows = range(start, min(start + step, self.size))
            yield Block(start, rows.stop, self._parse(parser, table.slice(start, step), rows))

    def _encoded_rows(
        self, parser: Encoder, state: State, rows: list[int]
    ) -> dict[str, SampleColumn]:
        # Arrow's `take` would first join the chunks of the whole column.
        table = self._mapped.table.select(parser.columns)
        cells = pa.concat_tables(table.slice(row, 1) for row in rows)
        return parser.encode(self._parse(parser, cells, rows), state)

    def _parse(self, parser: Parser, cells: pa.Table, rows: Sequence[int]) -> Entry:
        return parser.parse(self._sheet_of(cells, lambda place: self.where(rows[place])))

    def _find_parts(self) -> None:
        """Takes the parts from a column such as split, if there is one."""
        for name in filter(is_part_column, self.features):
            if self.arrow(name).type not in (pa.string(), pa.large_string()):
                continue
            encoded = self.arrow(name).fill_null("").combine_chunks().dictionary_encode()
            if names_parts(words := encoded.dictionary.to_pylist()):
                places = parts_of_rows(name, words, np.asarray(encoded.indices), self._parts)
                if self._parts is None or places[self._parts["train"]].any():
                    self._parts, self._is_corrected = rows_of_parts(places), True
                    self._notes.append(
                        f"The column {name} says which rows are train, val and test."
                    )


def _class_names(feature: object) -> list[str] | None:
    """The names of a ClassLabel, or of a list of them. None for other features."""
    return getattr(getattr(feature, "feature", feature), "names", None)
