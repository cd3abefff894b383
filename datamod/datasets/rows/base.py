"""`Rows`, the contract between the place where rows are stored and the fields that read them."""

import io
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, Protocol, TypeVar, runtime_checkable

import numpy as np

from datamod.aliases import Cell, Sample, State
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.cache import Draft, Entry
from datamod.datasets.column_names import Names
from datamod.datasets.identity import checksums
from datamod.datasets.reader import DatasetReader, FieldSpec, RowPlace
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.samples import SampleColumn, samples_of
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, count_below, spread

if TYPE_CHECKING:
    from datamod.datasets.tables.io.sheet import Sheet

Made = TypeVar("Made")


class NamedBytes(io.BytesIO):
    """A file's bytes that are stored in a cell. `name` stands for the file in messages."""

    def __init__(self, content: bytes, name: str) -> None:
        super().__init__(content)
        self._name = name

    def __str__(self) -> str:
        return self._name


Media = str | NamedBytes  # a file: its path, or its content


class Unusable(NamedTuple):
    """Rows that are in no split."""

    rows: Indices
    reason: str  # it completes "3 of 90 rows", as "have no answer to train on" does
    fault: str | None = None  # the first row's error, raised unless loader.on_error=skip


class Parser(Protocol):
    """Turns the cells of many rows at once into arrays."""

    @property
    def columns(self) -> list[str]: ...

    @property
    def identity(self) -> object:
        """JSON values for the cache's key. They change whenever `parse` would give other arrays."""

    def parse(self, cells: "Sheet") -> Entry:
        """Arrays that do not depend on the split, so that a cache can keep them."""


class Encoder(Parser, Protocol):
    """A parser that also makes the samples' values, as a `ParsedField` does."""

    def encode(self, parsed: Entry, state: State) -> dict[str, SampleColumn]:
        """The samples' values for those rows: arrays, `Ragged`, or an `ArrayDataset` of arrays."""

    def specs(self, state: State) -> dict[str, FieldSpec]:
        """A spec for each value that `encode` gives. It takes no pass over the data."""


@runtime_checkable
class ConvertsCells(Protocol):
    """A parser that can also take one row at a time, so that files on a disk are read in place."""

    def convert(self, cell: Cell) -> Sample:
        """The sample's value for a Python value or an array. Raises ValueError for a bad cell."""


class Block(NamedTuple):
    """What a parser has made of some consecutive rows."""

    start: int
    stop: int
    parsed: Entry

    def among(self, rows: Indices) -> Indices:
        """Those of the ascending `rows` that lie in this block, counted from its start."""
        first, end = count_below(rows, np.array([self.start, self.stop]))
        return np.asarray(rows[first:end]) - self.start


class FitTally(Protocol):
    """Running statistics of the training rows, such as word counts, added up block by block."""

    name: ClassVar[str]  # includes a version, because shards store a tally for each file

    @property
    def is_full(self) -> bool:
        """Whether the tally needs no more rows."""

    def add(self, block: Block, marks: np.ndarray) -> None:
        """Adds a block, in any order. `marks` has a byte for each row, nonzero in training rows."""

    def entry(self) -> Entry: ...

    def join(self, start: int, entry: Entry) -> None:
        """Adds the `entry` of another tally, whose rows come from `start` on."""


AnyTally = TypeVar("AnyTally", bound=FitTally)
Marks = Callable[[int, int], np.ndarray]  # gives `FitTally.add` its marks for a range of rows


def marks_of(train: Indices, start: int, stop: int) -> np.ndarray:
    """For each row from `start` to `stop`, 1 if it is among the ascending `train`, else 0."""
    marks = np.zeros(stop - start, np.int8)
    marks[Block(start, stop, Entry({}, {})).among(train)] = 1
    return marks


class Rows(ABC):
    """Numbered rows with named columns, such as a table, a folder of images or shards."""

    size: int
    names: Names  # of the columns
    parts: Parts | None = None  # the rows of train, val and test, if the files come in those
    files: Sequence[str | Path] = ()
    unusable: Sequence[Unusable] = ()
    notes: Sequence[str] = ()
    is_held = False  # all rows are in memory, so `parsed` gives one block and costs no extra pass
    is_request = False  # the rows are a request to a loaded model, so nobody reads the notes
    corrected = False  # as `DatasetReader.corrected`

    # For fields.

    @abstractmethod
    def parsed(self, parser: Parser) -> Iterable[Block]:
        """The parser's result for all rows, in blocks and in order. It may take a whole pass."""

    @abstractmethod
    def encoded(self, parser: Encoder, state: State) -> Mapping[str, SampleColumn]:
        """What `parser.encode` gives for all rows, at once or as they are needed."""

    @abstractmethod
    def media(self, name: str, root: str | None = None) -> Sequence[Media]:
        """The file in each cell of a column. Relative paths start at `root`, or beside the table.

        Files on the disk come as a `PackedList` of paths. Workers get the result, so it must hold
        no open file.
        """

    @abstractmethod
    def remember(
        self, kind: str, settings: dict[str, Any], build: Callable[[Draft], dict[str, Any]]
    ) -> Entry:
        """The entry that `build` computes from these rows, from the cache if they have one."""

    @abstractmethod
    def holds_numbers(self, name: str) -> bool:
        """Whether each cell is empty or one number. Also True if checking takes a full pass."""

    @abstractmethod
    def where(self, row: int) -> str:
        """A row's file and line, for messages."""

    def once(self, key: str, make: Callable[[], Made]) -> Made:
        """Returns `make()`, such as a tokenizer. All requests to one loaded model share it."""
        return make()

    def root(self) -> str:
        """The folder where relative paths in the cells start."""
        folders = {os.path.dirname(file) for file in self.files}
        if len(folders) != 1 or "://" in (folder := folders.pop()):
            raise ConfigError("The files do not lie in one folder of this machine.\nSet a root.")
        return folder

    def outlined(self, parser: Parser) -> Iterable[Block]:
        """A cheaper `parsed` for tokens, which may keep only the lowest and highest token id.

        The blocks keep their metadata, `lengths`, `breaks`, `untrained` and `reasons`, which shards
        store for each file. Call it inside `remember`.
        """
        return self.parsed(parser)

    def tallied(self, parser: Parser, kind: type[AnyTally], marks: Marks) -> AnyTally:
        """A tally of all rows. Shards have a task for each file. Call it inside `remember`."""
        tally = kind()
        for block in self.parsed(parser):
            tally.add(block, marks(block.start, block.stop))
            if tally.is_full:
                break
        return tally

    def stored(self, name: str) -> Sequence[Cell]:
        """The arrays, end to end, that hold a column of numbers as it is in the files, if any."""
        return ()

    def probes(self, rows: Indices | range, count: int) -> list[int]:
        """Up to `count` of these rows, spread over all of them, whose media are cheap to read."""
        return [int(rows[place]) for place in spread(len(rows), count)]

    # For the pipeline. These are as in `DatasetReader`.

    @abstractmethod
    def column(self, key: str, name: str) -> np.ndarray: ...

    def dataset(self, columns: Mapping[str, SampleColumn]) -> Any:
        """The samples, from the values of all fields."""
        return samples_of(columns)

    def packed(
        self, field: Any, state: State, spec: FieldSpec, parts: Parts, option: PackingOptions
    ) -> DatasetReader:
        """A reader of the packed sequences of a `HasTokens` field. This default needs `is_held`."""
        (block,) = self.parsed(field)
        values = dict(field.values(state))
        dataset = samples_of({"input_ids": values.pop(next(iter(values))), **values})
        breaks = block.parsed.arrays.get("breaks")
        return pack(dataset, spec, parts, option, self.where, breaks, field.are_conversations)

    def fit(self) -> State:
        """What a later run needs to parse files the same way, such as day-month order."""
        return {}

    def fingerprint(self) -> Iterable[bytes]:
        return checksums(self.files)

    def readable(self, row: int) -> dict[str, str]:
        return {}

    def places(self) -> dict[str, Sequence[Cell]]:
        return {}

    def places_of(self, rows: Indices) -> list[RowPlace] | None:
        """As in `DatasetReader`, or None to let the reader derive them from `places`."""
        return None

    def release(self) -> None:  # noqa: B027  (most hold nothing)
        """Frees what was read only for `column` or `readable`."""
