"""`SplitData` and its subclasses: a dataset with its split, from which loaders are built."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Protocol, runtime_checkable

import numpy as np

from datamod.config.schema.base import FieldOptions, Options
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.column_use import HasColumns
from datamod.datasets.composed import ComposedReader
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted
from datamod.datasets.ready.part_classes import unshared_classes
from datamod.datasets.ready.scan import FieldScanner
from datamod.datasets.regrouping.groups import Groups
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.sample_cache import cached_samples
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.pipeline.data.checkpoint_record import CheckpointRecord
from datamod.pipeline.data.label_notes import distinct_values, notes_on_kind
from datamod.pipeline.data.source import ReadySource, Source, datasets_of
from datamod.sources.columns import NotArrays, columns_of


@runtime_checkable
class CountsTokens(Protocol):
    tokens: Indices | None  # in each row, without padding


class SplitData:
    """A dataset, the rows of each split, and what is known of its samples.

    `split` computes those rows. It is called only when they are needed, because data that is only
    predicted on may be impossible to split.
    """

    fields: dict[str, FieldSpec] = {}  # noqa: RUF012  (empty if the samples are only looked at)
    members: Mapping[str, "SplitData"] = {}  # a mixture's parts
    member_samplers: Mapping[str, Options] = {}  # the settings of each part's own sampler
    record: CheckpointRecord | None = None  # the dataset's entry in checkpoints, if it has one
    parts: dict[str, Any]  # the reader's datasets, by split name
    dataset: Any  # all of `parts` concatenated; for streams, the training stream
    samples: FieldScanner  # inspects the samples of `dataset`

    def __init__(self, source: Source, split: Callable[[], Parts]) -> None:
        self.source, self.reader, self.option = source, source.reader, source.option
        self.size, self.is_stream = source.size, source.is_stream
        self._split = split
        self._rows: Parts | None = None
        self._regrouped: SplitData | None = None

    @property
    def rows(self) -> Parts:
        """The row numbers of train, val and test. Empty for streams."""
        if self._rows is None:
            self._rows = self._split()
        return self._rows

    def assign(self, split: str, rows: Indices) -> None:
        """Replaces the split, so that these rows are both `split` and the training rows."""
        self._rows = {"train": rows, "val": rows[:0], "test": rows[:0], split: rows}
        self._regrouped = None

    def rows_of(self, split: str) -> Indices:
        """The row numbers of a split, or of one of its sets, such as "val/web"."""
        rows = self.rows[split.partition("/")[0]]
        if (span := self.reader.sets.get(split)) is None:
            return rows
        return rows[slice(*np.searchsorted(rows, [span.start, span.stop]))]

    def sets(self, split: str) -> list[str]:
        """The names of the split's sets. There are none if split=given has added other rows."""
        known = self.parts if self.is_stream else self.reader.sets
        names = [key.partition("/")[2] for key in known if key.startswith(f"{split}/")]
        if self.is_stream or not names:
            return names
        sizes = {name: len(self.rows_of(f"{split}/{name}")) for name in names}
        is_whole = sum(sizes.values()) == len(self.rows[split])
        return list(filter(sizes.get, names)) if is_whole else []

    @property
    def regrouped(self) -> "SplitData":
        """The data that loaders draw from: `self`, or its rows regrouped as packs or windows."""
        if self._regrouped is None:
            self._regrouped = self._regroup()
        return self._regrouped

    def _regroup(self) -> "SplitData":
        return self

    @property
    def groups(self) -> Groups | None:
        """The reader, if its rows are packs or windows."""
        return self.reader if isinstance(self.reader, Groups) else None

    @property
    def fitted(self) -> Fitted:
        return self.record.content["fitted"] if self.record else {}

    @property
    def input_state(self) -> Fitted:
        """The fitted preprocessing state of the first input field, such as its vocabulary."""
        fields = self.fitted.get("fields") if self.declared else None
        return next(iter(fields.values()))["state"] if fields else self.fitted

    @property
    def declared(self) -> Mapping[str, FieldOptions]:
        """The options of each field, if the samples are made of declared ones."""
        return self.reader.declared if isinstance(self.reader, ComposedReader) else {}

    @property
    def input(self) -> FieldSpec:
        """The `FieldSpec` of the first input, or a default one if no input is declared."""
        return self.fields.get(self.field_name("input") or "", FieldSpec("input"))

    def field_name(self, role: str) -> str | None:
        return next((name for name, spec in self.fields.items() if spec.role == role), None)

    @property
    def has_arrays(self) -> bool:
        with suppress(NotArrays):
            return columns_of(self.dataset) is not None
        return False

    @property
    def members_or_self(self) -> list["SplitData"]:
        """A mixture's parts, or else this dataset alone."""
        return list(self.members.values()) or [self]

    @property
    def has_one_size(self) -> bool:
        """Whether the input has the same shape in all samples, before any transform."""
        return self.input.has_one_size or self.has_arrays

    @property
    def is_restored(self) -> bool:
        return self.record is not None and self.record.is_restored

    @property
    def is_corrected(self) -> bool:
        """Whether a bug fix since release 0.1 has changed the rows that this data gives."""
        return self.regrouped.reader.corrected or self.reader.corrected

    @property
    def notes(self) -> list[str]:
        return [*self.reader.notes, *self.source.split_notes]

    def columns_in_words(self) -> list[str]:
        """Lines for a run's summary: the columns that it learns from, and those left out."""
        if not isinstance(self.reader, HasColumns):
            return []
        use = self.reader.column_use(self.fitted)
        return [f"columns: {use.in_words()}"] if any(use) else []

    def training_tokens(self) -> Indices | None:
        """The number of tokens in each training row, without padding; None for other inputs."""
        if self.input.kind != "tokens":
            return None
        rows, field = np.asarray(self.rows["train"]), self.field_name("input") or ""
        if isinstance(self.reader, CountsTokens) and (tokens := self.reader.tokens) is not None:
            return tokens[rows]
        if field in self.samples.ragged:
            return self.samples.longest("sampler.shares", [field])[rows]
        return np.full(len(rows), len(self.samples.sample[field]))

    def require_rows_to_train_on(self) -> None:
        if "train" in (self.reader.parts or PARTS):
            return
        held_out = np.r_[self.rows["val"], self.rows["test"]]
        if len(shared := np.intersect1d(self.rows["train"], held_out)):
            raise ConfigError(
                f"dataset.path={self.option.path} has a val or test part, but no train part, so "
                f"{len(shared):,} rows would be both trained on and evaluated.\nAdd a train part; "
                "or to split one of the others, point dataset.path at it."
            )

    def _build(self) -> None:
        """Has the reader make its fields and its dataset, using what was fitted."""
        reader = self.reader
        self.fields = reader.fields(self.fitted)
        if self.record and self.field_name("input") is None:
            raise ConfigError(
                f"{type(reader).__name__} declares no field with the role input.\n"
                'Return {NAME: datamod.FieldSpec("input")} from its fields().'
            )
        self.parts, self.dataset = datasets_of(self.source, reader.dataset(self.fitted))
        ragged = [name for name, spec in self.fields.items() if spec.padded_axis is not None]
        if not reader.uses_cache and self.option.cache:
            by_first_axis = [name for name in ragged if not self.fields[name].padded_axis]
            self.dataset = cached_samples(
                reader, self.option, self.fitted, self.dataset, by_first_axis
            )
        self.samples = self.source.scanner(self.dataset, ragged)
        self.source = self.source.with_samples(self.samples)


class ReadyData(SplitData):
    """A dataset object that the user gave. Nothing is fitted to it."""

    source: ReadySource

    def __init__(self, source: ReadySource, split: Callable[[], Parts]) -> None:
        super().__init__(source, split)
        self.parts, self.dataset, self.samples = source.parts, source.dataset, source.samples

    @property
    def notes(self) -> list[str]:
        return super().notes + self.source.notes()


class FileData(SplitData):
    """A dataset of files, read with the fitted preprocessing in its `record`."""

    def __init__(
        self, source: Source, split: Callable[[], Parts], record: CheckpointRecord
    ) -> None:
        super().__init__(source, split)
        self.record = record
        self._build()

    def _regroup(self) -> SplitData:
        if self.is_stream:
            return self
        reader = self.reader.regrouped(self.fitted, self.rows)
        if reader is None and isinstance(self.option, PackingOptions) and self.option.pack:
            where = partial(_where, self.reader)
            reader = pack(self.dataset, self.input, self.rows, self.option, where)
        return self if reader is None else RegroupedData(reader, self)

    @property
    def notes(self) -> list[str]:
        notes = super().notes
        if self._regrouped not in (None, self):  # asking for notes must not trigger the split
            notes += self.regrouped.notes
        if (labels := self.reader.labels) is None:
            return notes
        missing = np.isin(labels.missing, self.reader.dropped, invert=True).sum()
        if missing and not self.source.context.predicts:
            notes.insert(0, f"{missing:,} of {self.size:,} rows have no label and are dropped.")
        if self.is_restored:
            return notes
        if self.reader.guesses_classes and self.option.num_classes is None:
            notes += notes_on_kind(labels, self.source.is_usable)
        if labels.classes:
            parts = self.rows if self.source.takes_any_row else self.source.own_rows
            held = {part: distinct_values(labels.values, rows) for part, rows in parts.items()}
            notes += [note for note in unshared_classes(held, labels.classes) if note not in notes]
        return notes


class RegroupedData(SplitData):
    """The packs or windows that `reader` has made of each split of `data`."""

    def __init__(self, reader: DatasetReader, data: FileData) -> None:
        source = Source(reader, data.option, data.source.context, data.source.scanning)
        super().__init__(source, partial(dict, source.own_rows))
        self.record = data.record
        if isinstance(reader, Groups):
            reader.source_size = data.size
        self._build()


def _where(reader: DatasetReader, row: int) -> str:
    places = reader.places() or {"row": range(row + 1)}
    return ", ".join(f"{name.replace('_', ' ')} {values[row]}" for name, values in places.items())
