"""`Source`: an opened dataset, whose labels and columns are read by splits and samplers."""

import copy
import logging
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
from torch.utils.data import ConcatDataset

from datamod.config.registry import builder_of
from datamod.config.schema.base import ColumnRef, Options
from datamod.datasets.column_names import Names
from datamod.datasets.composed import ComposedReader
from datamod.datasets.file_labels import Labels
from datamod.datasets.reader import DatasetReader, ReadContext
from datamod.datasets.ready.labels import Classes, find_classes, lists_other_labels
from datamod.datasets.ready.part_classes import (
    comparable_labels,
    labels_at_hand,
    renumbered_classes,
    unshared_classes,
)
from datamod.datasets.ready.scan import FieldScanner, given_column
from datamod.datasets.remote.mirror import with_local_files
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices, RowSet, rows_as_given, rows_where
from datamod.system.ranks import is_first_process

log = logging.getLogger(__name__)


class Source:
    """A wrapper of a `DatasetReader` that gives the labels, columns and usable rows.

    Args:
        option: the dataset's settings.
        scanning: the loader arguments for a pass over the samples, if a column needs one.
        takes_any_row: whether the split may reassign rows of the files' own val and test parts.
    """

    samples: FieldScanner | None = None  # set once the samples are built
    has_found_classes = False  # `classes` has been worked out from the samples
    clusters: Indices  # each row's cluster of near-duplicates; set only for split.by=similar

    def __init__(
        self,
        reader: DatasetReader,
        option: Any,
        context: ReadContext,
        scanning: dict[str, Any],
        takes_any_row: bool = False,
    ) -> None:
        self.reader, self.option, self.context, self.scanning = reader, option, context, scanning
        self.takes_any_row = takes_any_row
        self.size = reader.size or 0
        self.is_stream = reader.size is None
        self.is_usable = self._find_usable()  # a mask of the rows; None if all are usable
        self.excused: dict[str | int, np.ndarray] = {}  # by column, rows that may lack a value
        self.split_notes: list[str] = []

    @property
    def store(self) -> Any:
        """The reader's row store (`Rows`), or else the reader. Callers probe it for fast paths."""
        return self.reader.rows if isinstance(self.reader, ComposedReader) else self.reader

    @property
    def own_rows(self) -> Parts:
        """The usable rows of train, val and test as the files give them, before any split."""
        none = np.arange(0)
        parts = {"val": none, "test": none, **(self.reader.parts or {})}
        if "train" not in parts:  # with no train part, all rows stand in, for `Info`
            parts["train"] = np.arange(self.size)
        return self.only_usable({part: rows_as_given(parts[part]) for part in PARTS})

    @cached_property
    def own_size(self) -> int:
        """The length of per-row settings: the train part's size if it is first, or else `size`."""
        train = rows_as_given((self.reader.parts or {}).get("train", ()))
        ends = train[-1:] if isinstance(train, RowSet) else train
        is_first = len(train) > 0 and ends.max() == len(train) - 1
        return len(train) if is_first and not self.takes_any_row else self.size

    def only_usable(self, parts: Parts) -> Parts:
        """The parts without the rows that have no label, or that the reader has dropped."""
        if (is_usable := self.is_usable) is None:
            return parts
        return {part: rows_where(rows, lambda a, b: is_usable[a:b]) for part, rows in parts.items()}

    @cached_property
    def classes(self) -> Classes | None:
        labels = self.reader.labels
        return Classes(labels.values, labels.classes) if labels and labels.classes else None

    @property
    def multilabel(self) -> Labels | None:
        """The labels, if a row may have any number of classes."""
        labels = self.reader.labels
        return labels if labels is not None and labels.is_multilabel else None

    @property
    def is_quantity(self) -> bool:
        """Whether the label is known to be a regression target, and not classes."""
        if (labels := self.reader.labels) is None:
            return False
        is_named = labels.values.ndim == 1 or labels.several is not None
        return not labels.classes and is_named and not labels.is_multilabel

    def column(self, key: str, field: ColumnRef, whole: bool = False) -> np.ndarray:
        """The column `field` (a name, or the values) for `own_size` rows, or all if `whole`."""
        size = self.size if whole else self.own_size
        if not isinstance(field, str | int):
            return given_column(key, field, size)
        values = self._named_column(key, field)[:size]
        if self.is_usable is None and field not in self.excused:
            return values
        # Dropped rows take a usable row's value, so that their missing values cause no error.
        is_usable = np.ones(self.size, bool) if self.is_usable is None else self.is_usable.copy()
        is_usable[self.excused.get(field, [])] = False
        is_usable = is_usable[:size]
        return values[np.where(is_usable, np.arange(size), is_usable.argmax())]

    def column_with_gaps(self, key: str, field: ColumnRef, whole: bool = True) -> np.ndarray:
        """Like `column`, but missing values stay missing, and a named column has all rows."""
        if isinstance(field, str | int) and field != "label":
            return self._named_column(key, field)
        return self.column(key, field, whole)

    def scanner(self, dataset: object, ragged: Sequence[str] = ()) -> FieldScanner:
        return FieldScanner(dataset, ragged, **self.scanning)

    def with_samples(self, samples: FieldScanner) -> Self:
        """A source whose columns also include the fields of these samples."""
        built = copy.copy(self)
        built.samples = samples
        return built

    def require_size(self, what: str, count: int) -> None:
        if count != self.size:
            raise ConfigError(
                f"{type(self.reader).__name__} has size={self.size:,}, but gives {count:,} "
                f"{what}.\nIt must give one for each row."
            )

    def _find_usable(self) -> np.ndarray | None:
        dropped = np.asarray(self.reader.dropped, np.int64)
        if (labels := self.reader.labels) is not None:
            self.require_size("labels", len(labels.values))
            dropped = np.r_[dropped, np.asarray(labels.missing, np.int64)]
        if not len(dropped):
            return None
        is_usable = np.ones(self.size, bool)
        is_usable[dropped] = False
        return is_usable

    def _named_column(self, key: str, field: str | int) -> np.ndarray:
        names, labels = [*self.reader.columns, *self.reader.column_names], self.reader.labels
        name = str(Names(names).get(field) or field) if isinstance(field, int) else field
        if name not in names:
            if labels is not None and name == "label":
                return np.array(labels.classes)[labels.values] if labels.classes else labels.values
            if self.samples is not None and self.samples.has(name):
                return self.samples.column(key, name)
        values = self.reader.column(key, name)
        self.require_size(f"values for {name}", len(values))
        return values


class ReadySource(Source):
    """A dataset object that the user gave. Its labels and columns are found in its samples."""

    samples: FieldScanner

    def __init__(self, *arguments: Any, **keys: Any) -> None:
        super().__init__(*arguments, **keys)
        self.parts, self.dataset = datasets_of(self, self.reader.dataset({}))
        self.samples = self.scanner(self.dataset)
        self._awaits_classes = False  # `notes` ran before the classes were known

    @cached_property
    def classes(self) -> Classes | None:
        if self.is_stream:
            return None
        label, scanner = self.option.label, self._labelled_samples()
        if label is None and self.option.num_classes != 0 and lists_other_labels(scanner):
            label, self.reader.corrected = scanner.label, True
        found = find_classes(scanner, label, self.option.num_classes)
        self.has_found_classes = True
        if self._awaits_classes and is_first_process():
            for note in self._scanned_class_notes(found):
                log.warning("%s", note)
        return found

    @property
    def is_quantity(self) -> bool:
        return bool(self.option.num_classes == 0)

    def column(self, key: str, field: ColumnRef, whole: bool = False) -> np.ndarray:
        return (self.samples if whole else self._own_samples).column(key, field)

    def column_with_gaps(self, key: str, field: ColumnRef, whole: bool = True) -> np.ndarray:
        return self.column(key, field, whole)

    def notes(self) -> list[str]:
        """Messages on classes that the splits do not share. Any that need a scan come later."""
        if self.option.num_classes == 0:
            return []
        notes, label = renumbered_classes(self.parts), self.option.label
        if notes or self.is_stream or len(self.parts) == 1:
            return notes
        if not isinstance(label, str | int | None):  # a list of labels covers only train
            return []
        listed = {part: labels_at_hand(dataset, label) for part, dataset in self.parts.items()}
        held = {part: values for part, values in listed.items() if values is not None}
        if "train" in held and len(held) == len(listed):
            return unshared_classes(comparable_labels(held))
        self._awaits_classes = not self.has_found_classes
        return [] if self._awaits_classes else self._scanned_class_notes(self.classes)

    def _labelled_samples(self) -> FieldScanner:
        if not isinstance(self.option.label, str | int | None):
            return self._own_samples
        if "test" not in self.parts:
            return self.samples
        # A test part often has no labels, or placeholders such as -1.
        if "val" in self.parts or self._own_samples is self.samples:
            return self.scanner(ConcatDataset(list(self.parts.values())[:-1]))
        return self._own_samples

    def _scanned_class_notes(self, classes: Classes | None) -> list[str]:
        if classes is None:
            return []
        parts = {p: rows for p, rows in self.own_rows.items() if (rows < len(classes.codes)).all()}
        return unshared_classes({p: classes.codes[r] for p, r in parts.items()}, classes.values)

    @cached_property
    def _own_samples(self) -> FieldScanner:
        return self.samples if self.own_size == self.size else self.scanner(self.parts["train"])


def open_reader(option: Options, context: ReadContext) -> DatasetReader:
    """Builds the dataset's reader. A reader that cannot open URLs is given local copies."""
    builder = builder_of("dataset", option.name)
    misread: list[str] = []  # URLs that release 0.1 resolved to other files
    reads_urls = getattr(builder, "reads_urls", False)  # a builder may be a plain function
    reader: DatasetReader = builder(
        option if reads_urls else with_local_files(option, misread), context
    )
    if not hasattr(reader, "size"):
        raise ConfigError(
            f"{type(reader).__name__} has no size.\nSet it to the number of rows, or to None for "
            "a stream."
        )
    if misread:
        reader.corrected = True
    return reader


def datasets_of(source: Source, given: Any) -> tuple[dict[str, Any], Any]:
    """The reader's datasets by split, and their concatenation (for streams, the train stream)."""
    parts = dict(given) if isinstance(given, Mapping) else {"train": given}
    if source.is_stream:
        return parts, parts["train"]
    pieces = [parts[part] for part in PARTS if part in parts]
    dataset = ConcatDataset(pieces) if len(pieces) > 1 else parts["train"]
    source.require_size("samples", len(dataset))
    return parts, dataset
