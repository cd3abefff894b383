"""The dataset group: a reader's data, with its columns, its classes and each split's rows."""

import logging
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from operator import attrgetter
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset

from datamod.config.parse import Settings
from datamod.config.registry import builder_of
from datamod.config.schema.packing import PackingOptions
from datamod.datasets.column_names import Names
from datamod.datasets.column_use import HasColumns
from datamod.datasets.file_labels import Labels
from datamod.datasets.labels import Classes, find_classes, lists_other_labels
from datamod.datasets.part_classes import (
    comparable_labels,
    labels_at_hand,
    renumbered_classes,
    unshared_classes,
)
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.regrouping.packs import pack
from datamod.datasets.remote.mirror import with_local_files
from datamod.datasets.sample_cache import cached_samples
from datamod.datasets.scan import FieldScanner, given_column
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, RowSet, rows_as_given
from datamod.pipeline.checkpoint_record import CheckpointRecord
from datamod.pipeline.label_notes import distinct_values, notes_on_kind
from datamod.sources.columns import NotArrays, columns_of
from datamod.system.ranks import is_first_process

log = logging.getLogger(__name__)


class Data:
    """A reader's data. It is opened here, and `fit` and then `build` make it ready for use.

    The split is made when it is first needed: by `fit`, unless a checkpoint has what was fitted.

    Args:
        record: None for a dataset that comes ready-made, to which nothing is fitted.
        split: gives each split's rows.
        scanning: the loader arguments with which samples are read for a column.
        reader: of regrouped rows, in place of the one that the settings name.
    """

    fields: dict[str, FieldSpec]  # empty if they are found by looking at the samples
    parts: dict[str, Any]  # datasets, as the reader gave them
    dataset: Any  # all parts in one; of streams, the training stream
    samples: FieldScanner  # of `dataset`

    def __init__(
        self,
        settings: Settings,
        context: ReadContext,
        record: CheckpointRecord | None,
        split: Callable[["Data"], Parts],
        scanning: dict[str, Any],
        reader: DatasetReader | None = None,
    ) -> None:
        self._settings, self._context, self._split = settings, context, split
        self._scanning, self.record = scanning, record
        self._has_samples = False
        self._awaits_classes = False  # the notes were given before the parts could be compared
        self.option = option = record.option if record else settings.dataset
        self.reader: DatasetReader = reader or _open_reader(option, context)
        if not hasattr(self.reader, "size"):
            raise ConfigError(
                f"{type(self.reader).__name__} has no size.\nSet it to the number of rows, or to "
                "None for a stream."
            )
        self.size, self.is_stream = self.reader.size or 0, self.reader.size is None
        self._labelled = self._find_labelled()

    def fit(self) -> Self:
        """Learn from the training rows, unless the record holds what an earlier run has learnt."""
        if self.record is not None and self.record.saved is not None:
            self.record.keep(self.reader)
        elif self.record is not None:
            self.record.keep(self.reader, self.reader.fit(self.rows.get("train", np.arange(0))))
        return self

    def build(self) -> Self:
        """Make the fields and the samples, as what was fitted says."""
        self.fields = self.reader.fields(self.fitted)
        if self.record and self.field_name("input") is None:
            raise ConfigError(
                f"{type(self.reader).__name__} declares no field with the role input.\n"
                'Return {NAME: datamod.FieldSpec("input")} from its fields().'
            )
        self._take(self.reader.dataset(self.fitted))
        return self

    @property
    def fitted(self) -> Fitted:
        return self.record.content["fitted"] if self.record else {}

    @property
    def is_corrected(self) -> bool:
        """Whether release 0.1 gave the loaders other rows from these very files."""
        return self.reader.corrected or self.drawn.reader.corrected

    @property
    def conditions(self) -> tuple[ReadContext, dict[str, Any]]:
        """What it was read under."""
        return self._context, self._scanning

    @property
    def input(self) -> FieldSpec:
        """With nothing declared, an array that is padded with 0."""
        return self.fields.get(self.field_name("input") or "", FieldSpec("input"))

    def field_name(self, role: str) -> str | None:
        return next((name for name, spec in self.fields.items() if spec.role == role), None)

    @property
    def has_arrays(self) -> bool:
        with suppress(NotArrays):
            return columns_of(self.dataset) is not None
        return False

    @property
    def own_rows(self) -> Parts:
        """The labelled rows of each part that the data comes in."""
        none = np.arange(0)
        parts = {"val": none, "test": none, **(self.reader.parts or {})}
        if "train" not in parts:  # held-out parts alone lend their rows, so they can be described
            parts["train"] = np.arange(self.size)
        return self._only_labelled({part: rows_as_given(parts[part]) for part in PARTS})

    @cached_property
    def own_size(self) -> int:
        """The rows that per-row settings are about: the training part, where it comes first."""
        train = rows_as_given((self.reader.parts or {}).get("train", ()))
        ends = train[-1:] if isinstance(train, RowSet) else train
        is_first = len(train) > 0 and ends.max() == len(train) - 1
        # split=given may take rows from any part.
        return len(train) if is_first and self._settings.split.name != "given" else self.size

    @cached_property
    def rows(self) -> Parts:
        """Of each split; empty for streams."""
        if self.is_stream:
            return {}
        if not len(self.own_rows["train"]):
            count = len((self.reader.parts or {}).get("train", range(self.size)))
            raise ConfigError(
                f"None of the dataset's {count:,} training rows has a label.\n"
                "Check dataset.path and dataset.label."
            )
        return self._only_labelled(self._split(self))

    def assign(self, split: str, rows: Indices) -> None:
        """Put these rows in place of the whole split. They also stand in for the training rows."""
        self.rows = {"train": rows, "val": rows[:0], "test": rows[:0], split: rows}
        if vars(self).get("drawn") is not self:
            vars(self).pop("drawn", None)

    def rows_of(self, split: str) -> Indices:
        """Of a split, or of one of its sets, such as "val/web"."""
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
        return (
            list(filter(sizes.get, names)) if sum(sizes.values()) == len(self.rows[split]) else []
        )

    @cached_property
    def drawn(self) -> "Data":
        """What the loaders draw: this, or the packs or windows that each split's rows make."""
        if self.is_stream or self._is_undeclared:
            return self
        reader = self.reader.regrouped(self.fitted, self.rows)
        if reader is None and isinstance(self.option, PackingOptions) and self.option.pack:
            where = partial(_where, self.reader)
            reader = pack(self.dataset, self.input, self.rows, self.option, where)
        if reader is None:
            return self
        as_it_comes = attrgetter("own_rows")
        made = Data(self._settings, self._context, self.record, as_it_comes, self._scanning, reader)
        made.drawn = made
        return made.build()

    @cached_property
    def classes(self) -> Classes | None:
        if (labels := self.reader.labels) is not None:
            return Classes(labels.values, labels.classes) if labels.classes else None
        if self.is_stream or not self._is_undeclared:
            return None
        label, scanner = self.option.label, self.samples
        if not isinstance(label, str | int | None):
            scanner = self._own_samples
        elif "test" in self.parts:  # it often has no labels, or stand-ins such as -1
            scanner = self._own_samples
            if "val" in self.parts or scanner is self.samples:
                scanner = self.scanner(ConcatDataset(list(self.parts.values())[:-1]))
        if label is None and self.option.num_classes != 0 and lists_other_labels(scanner):
            label, self.reader.corrected = scanner.label, True
        found = find_classes(scanner, label, self.option.num_classes)
        if self._awaits_classes and is_first_process():
            for note in self._scanned_class_notes(found):
                log.warning("%s", note)
        return found

    @property
    def multilabel(self) -> Labels | None:
        """The labels, if a row may have any number of classes."""
        labels = self.reader.labels
        return labels if labels is not None and labels.is_multilabel else None

    @property
    def is_quantity(self) -> bool:
        """Whether the label is known to be one, and so not classes."""
        if (labels := self.reader.labels) is not None:
            is_named = labels.values.ndim == 1 or labels.several is not None
            return not labels.classes and is_named and not labels.is_multilabel
        return self._is_undeclared and self.option.num_classes == 0

    def column(self, key: str, field: Any, whole: bool = False) -> np.ndarray:
        """A value for each of `own_size` rows, or all. `field` names them, or is the values."""
        size = self.size if whole else self.own_size
        if self._is_undeclared:
            return (self.samples if whole else self._own_samples).column(key, field)
        if not isinstance(field, str | int):
            return given_column(key, field, size)
        values, labelled = self._named_column(key, field)[:size], self._labelled[:size]
        # Gaps in rows that are dropped anyway must not be refused.
        return values[np.where(labelled, np.arange(size), labelled.argmax())]

    def column_with_gaps(self, key: str, field: Any, whole: bool) -> np.ndarray:
        """As `column`, but a column of the reader's comes as it is, for all rows."""
        if self._is_undeclared:
            return self.column(key, field, whole)
        if isinstance(field, str | int) and str(field) != self.field_name("target"):
            return self._named_column(key, field)
        return self.column(key, field)

    def columns_in_words(self) -> list[str]:
        """Lines for a run's summary: the columns that it learns from, and those left out."""
        if not isinstance(self.reader, HasColumns):
            return []
        use = self.reader.column_use(self.fitted)
        return [f"columns: {use.in_words()}"] if any(use) else []

    def scanner(self, dataset: Any) -> FieldScanner:
        return FieldScanner(dataset, **self._scanning)

    @property
    def notes(self) -> list[str]:
        notes, labels = list(self.reader.notes), self.reader.labels
        if vars(self).get("drawn", self) is not self:  # notes are no reason to split
            notes += self.drawn.notes
        if labels is None:
            return notes + (self._ready_made_notes() if self._is_undeclared else [])
        missing = np.isin(labels.missing, self.reader.dropped, invert=True).sum()
        if missing and not self._context.predicts:
            notes.insert(0, f"{missing:,} of {self.size:,} rows have no label and are dropped.")
        is_settled = self.option.num_classes is not None or self.is_restored
        if self.reader.guesses_classes and not is_settled:
            notes += notes_on_kind(labels, self._labelled)
        if labels.classes and not self.is_restored:
            is_given = self._settings.split.name == "given"
            parts = self.rows if is_given else self.own_rows
            held = {part: distinct_values(labels.values, rows) for part, rows in parts.items()}
            notes += [note for note in unshared_classes(held, labels.classes) if note not in notes]
        return notes

    def _ready_made_notes(self) -> list[str]:
        """No samples are read for these, so some wait until the classes are needed anyway."""
        label = self.option.label
        notes = renumbered_classes(self.parts) if self.option.num_classes != 0 else []
        if notes or self.is_stream or len(self.parts) == 1 or self.option.num_classes == 0:
            return notes
        if not isinstance(label, str | int | None):  # it gives the training part's labels only
            return []
        listed = {part: labels_at_hand(dataset, label) for part, dataset in self.parts.items()}
        held = {part: values for part, values in listed.items() if values is not None}
        if "train" in held and len(held) == len(listed):
            return unshared_classes(comparable_labels(held))
        self._awaits_classes = "classes" not in vars(self)
        return [] if self._awaits_classes else self._scanned_class_notes(self.classes)

    def _scanned_class_notes(self, classes: Classes | None) -> list[str]:
        if classes is None:
            return []
        parts = {p: rows for p, rows in self.own_rows.items() if (rows < len(classes.codes)).all()}
        return unshared_classes({p: classes.codes[r] for p, r in parts.items()}, classes.values)

    @property
    def is_restored(self) -> bool:
        return self.record is not None and self.record.is_restored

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

    @property
    def _is_undeclared(self) -> bool:
        return self.record is None

    def _find_labelled(self) -> np.ndarray:
        labelled, labels = np.broadcast_to(True, self.size), self.reader.labels
        dropped = np.asarray(self.reader.dropped, np.int64)
        if labels is not None:
            self._require_size("labels", len(labels.values))
            dropped = np.r_[dropped, np.asarray(labels.missing, np.int64)]
        if len(dropped):  # otherwise it takes no memory
            labelled = labelled.copy()
            labelled[dropped] = False
        has_classes = bool(labels.classes if labels is not None else self.reader.target_classes)
        is_exempt = self._is_undeclared or self.is_stream or self.is_restored
        if self.option.num_classes and not has_classes and not is_exempt:
            raise ConfigError(
                f"dataset.num_classes={self.option.num_classes} has no effect, as there is not "
                "one label for each row.\nRemove it, or name such a label with dataset.label. A "
                "mask stays as it is stored, and needs a LightningModule of your own."
            )
        return labelled

    def _only_labelled(self, parts: Parts) -> Parts:
        if not any(self._labelled.strides):
            return parts

        def kept(rows: Any) -> Any:
            if isinstance(rows, RowSet):
                return rows.where(lambda start, stop: self._labelled[start:stop])
            return rows[self._labelled[rows]]

        return {part: kept(rows) for part, rows in parts.items()}

    def _take(self, datasets: Any) -> None:
        self.parts = dict(datasets) if isinstance(datasets, Mapping) else {"train": datasets}
        self.dataset = self.parts["train"]
        if not self.is_stream:
            if len(self.parts) > 1:
                self.dataset = ConcatDataset([self.parts[p] for p in PARTS if p in self.parts])
            self._require_size("samples", len(self.dataset))
        ragged = [name for name, spec in self.fields.items() if spec.padded_axis is not None]
        if getattr(self.option, "cache", False) and not self.reader.uses_cache:
            by_first_axis = [name for name in ragged if not self.fields[name].padded_axis]
            self.dataset = cached_samples(
                self.reader, self.option, self.fitted, self.dataset, by_first_axis
            )
        self.samples = FieldScanner(self.dataset, ragged, **self._scanning)
        self._has_samples = True

    def _require_size(self, what: str, count: int) -> None:
        if count != self.size:
            raise ConfigError(
                f"{type(self.reader).__name__} has size={self.size:,}, but gives {count:,} "
                f"{what}.\nIt must give one for each row."
            )

    @cached_property
    def _own_samples(self) -> FieldScanner:
        return self.samples if self.own_size == self.size else self.scanner(self.parts["train"])

    def _named_column(self, key: str, field: str | int) -> np.ndarray:
        names, labels = [*self.reader.columns, *self.reader.column_names], self.reader.labels
        name = str(Names(names).get(field) or field) if isinstance(field, int) else field
        if name not in names:
            if labels is not None and name == "label":
                return np.array(labels.classes)[labels.values] if labels.classes else labels.values
            if self._has_samples and self.samples.has(name):
                return self.samples.column(key, name)
        values = self.reader.column(key, name)
        self._require_size(f"values for {name}", len(values))
        return values


def _open_reader(option: Any, context: ReadContext) -> Any:
    builder = builder_of("dataset", option.name)
    reads_urls = getattr(builder, "reads_urls", False)
    misread: list[str] = []  # URLs of which release 0.1 took other files
    reader = builder(option if reads_urls else with_local_files(option, misread), context)
    if misread:
        reader.corrected = True
    return reader


def _where(reader: DatasetReader, row: int) -> str:
    places = reader.places() or {"row": range(row + 1)}
    return ", ".join(f"{name.replace('_', ' ')} {values[row]}" for name, values in places.items())
