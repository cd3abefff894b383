"""The options of the dataset group that read files, and what is fitted to their training rows."""

import pkgutil
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from datamod.config.parse import Settings
from datamod.config.rules import samplers_of
from datamod.datasets.column_names import Names
from datamod.datasets.file_labels import Labels
from datamod.datasets.labels import Classes
from datamod.datasets.reader import DatasetReader, ReadContext
from datamod.datasets.scan import FieldScanner
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, StateError
from datamod.pipeline import checkpoint_record
from datamod.pipeline.given_data import Data
from datamod.pipeline.split import make_split
from datamod.pipeline.transforms import Transforming

_SOURCES = {
    "mnist": "mnist.reader:MnistReader",
    "fashion_mnist": "mnist.reader:MnistReader",
    "image_folder": "images.reader:ImageFolderReader",
    "table": "tables.reader:TableReader",
    "text": "texts.reader:TextReader",
    "arrays": "arrays.reader:ArraysReader",
    "huggingface": "huggingface.reader:HuggingFaceReader",
}


class FileData(Data):
    """`saved` is an earlier run's `record`. With it nothing is fitted, and the split can wait.

    With it and `predicts`, the labels may be unusable, so the data must not be split at all.
    """

    def __init__(
        self,
        settings: Settings,
        fields_of: Callable[[Any], FieldScanner],
        transforming: Transforming,
        saved: Mapping[str, Any] | None,
        predicts: bool = False,
    ) -> None:
        option, self._split = settings.dataset, settings.split
        if saved is None and option.fitted is not None:
            saved = checkpoint_record.record_in(option.fitted)
        reader = pkgutil.resolve_name(f"datamod.datasets.{_SOURCES[option.name]}")
        if saved is not None:
            option = checkpoint_record.as_recorded(option, saved, reader.settled)
        self._option, self._predicts = option, predicts
        context = ReadContext(
            fitted=saved["fitted"] if saved else None,
            classes=saved["classes"] if saved else None,
            skips=settings.loader.on_error == "skip" and not predicts,
            resizes=transforming.resizes,
            resamples=transforming.resamples,
            reserved=_reserved_columns(settings),
            predicts=predicts,
        )
        source: DatasetReader = reader(option, context)
        self.source, labels, self.is_restored = source, source.labels, saved is not None
        if saved is None and option.num_classes and not (labels and labels.classes):
            raise ConfigError(
                f"dataset.num_classes={option.num_classes} has no effect, as there is not one "
                "label for each row.\nRemove it, or name such a label with dataset.label. A mask "
                "stays as it is stored, and needs a LightningModule of your own."
            )
        self._labelled = np.ones(source.size, bool)
        self._labelled[labels.missing if labels else []] = False
        self._own = {part: np.arange(source.size * (part == "train")) for part in PARTS}
        self._own |= source.parts or {}
        self.classes = Classes(labels.values, labels.classes) if labels and labels.classes else None
        self.is_quantity = bool(labels and not labels.classes and labels.values.ndim == 1)
        self.own_fields = _SourceFields(source, self._labelled, self._own_size())
        record = saved or checkpoint_record.new_record(
            option, source, source.fit(self.rows["train"])
        )
        self.record = {**record, "data": checkpoint_record.identity(option, source)}
        self._trained_on = record.get("data", self.record["data"])
        self.dataset = source.dataset(self.record["fitted"])
        self.parts, self.fields = {"train": self.dataset}, fields_of(self.dataset)
        self.own_fields.samples = self.fields
        self.facts = source.facts(self.record["fitted"])

    @cached_property
    def rows(self) -> Parts:  # type: ignore[override]
        own = {part: rows[self._labelled[rows]] for part, rows in self._own.items()}
        if not len(own["train"]):
            raise ConfigError(
                f"None of the dataset's {len(self._own['train']):,} training rows has a label.\n"
                "Check dataset.path and dataset.label."
            )
        parts = make_split(
            self._split, own, self.own_fields, lambda: self.classes, self.is_quantity
        )
        return {part: rows[self._labelled[rows]] for part, rows in parts.items()}

    def column(self, key: str, field: Any) -> np.ndarray:
        whole = _SourceFields(self.source, self._labelled, self.source.size)
        whole.samples = self.fields
        return whole.column(key, field)

    @property
    def notes(self) -> list[str]:
        count = np.count_nonzero(~self._labelled)
        dropped = f"{count:,} of {self.source.size:,} rows have no label and are dropped."
        notes = [dropped] * bool(count and not self._predicts) + list(self.source.notes)
        labels, is_open = self.source.labels, self._option.num_classes is None
        if labels and is_open and self.source.guesses_classes and not self.is_restored:
            notes += _guess_notes(labels, self._labelled)
        return notes

    def confirm(self) -> None:
        """A checkpoint has turned out to hold this very record."""
        self.is_restored, self._trained_on = True, self.record["data"]

    @property
    def is_training_data(self) -> bool:
        """Whether the record was made for these very rows."""
        return self._trained_on["digest"] == self.record["data"]["digest"]

    def require_rows_to_train_on(self) -> None:
        """A source that has only held-out parts lends their rows, so that it can be described."""
        if "train" in (self.source.parts or PARTS):
            return
        held_out = np.r_[self.rows["val"], self.rows["test"]]
        if len(shared := np.intersect1d(self.rows["train"], held_out)):
            raise ConfigError(
                f"dataset.path={self._option.path} has a val or test part, but no train part, so "
                f"{len(shared):,} rows would be both trained on and evaluated.\nAdd a train part; "
                "or to split one of the others, point dataset.path at it."
            )

    def require_training_data(self) -> None:
        if not self.is_training_data:
            then, now = self._trained_on, self.record["data"]
            raise StateError(
                f"The checkpoint was trained on other data ({then['name']}, {then['rows']:,} rows) "
                f"than {now['name']} holds now ({now['rows']:,} rows), so resuming would mix up "
                "training and validation rows.\nRestore that data; or start a new run with the "
                "model's weights, and set dataset.fitted to the checkpoint."
            )

    def doubt(self, split: str) -> str | None:
        """Why a model that was not trained through this object may be misled by the split."""
        if self.is_restored:
            name = self.record["data"]["name"]
            if split == "predict" or self.is_training_data or name != self._trained_on["name"]:
                return None
            return (
                f"{name} has changed since the checkpoint was trained on it, so rows that it was "
                "trained on may be evaluated.\nRestore it; or if it has only new rows, give it "
                "another name."
            )
        classes = (self.record["classes"] or []) if self.source.guesses_classes else []
        is_renumbered = split != "predict" and classes != list(range(len(classes)))
        if not (self.source.learns_inputs or is_renumbered):
            return None
        what = "scaling, categories or vocabulary" if self.source.learns_inputs else "class numbers"
        return (
            f"The {what} were fitted anew on these files, so they may not be the model's.\n"
            "Pass ckpt_path to the trainer, or set dataset.fitted to the checkpoint."
        )

    def _own_size(self) -> int:
        """Per-row settings are about the training part, where it comes first."""
        train = self._own["train"]
        is_first = len(train) and train.max() == len(train) - 1 and self._split.name != "given"
        return len(train) if is_first else self.source.size


class _SourceFields(FieldScanner):
    """The source's columns, which are there before its samples are."""

    samples: FieldScanner | None = None

    def __init__(self, source: DatasetReader, labelled: np.ndarray, size: int) -> None:
        super().__init__(range(size))
        self._source, self._labelled = source, labelled[:size]

    def column(self, key: str, field: Any) -> np.ndarray:
        if not isinstance(field, str | int):
            return super().column(key, field)
        if isinstance(field, int):
            field = Names(self._source.column_names).get(field) or field
        values, kept = self._named(key, str(field))[: len(self.dataset)], self._labelled
        # Gaps in rows that are dropped anyway must not be refused.
        return values[np.where(kept, np.arange(len(kept)), kept.argmax())]

    def _named(self, key: str, name: str) -> np.ndarray:
        source, labels = self._source, self._source.labels
        if labels and name == source.label and name not in source.column_names:
            return np.array(labels.classes)[labels.values] if labels.classes else labels.values
        if self.samples and self.samples.has(name) and name not in source.column_names:
            return self.samples.column(key, name)
        return source.column(key, name)


def _guess_notes(labels: Labels, labelled: np.ndarray) -> list[str]:
    """Whole numbers may be classes or a quantity."""
    start = "The label's whole numbers are taken as"
    if labels.classes:
        other = "dataset.num_classes=0 makes them a quantity"
        is_whole = type(labels.classes[0]) is int
        return [f"{start} {len(labels.classes):,} classes; {other}."] * is_whole
    values = labels.values[labelled]
    if values.ndim != 1 or (values != values.round()).any():
        return []
    return [f"{start} a quantity; dataset.num_classes={len(np.unique(values))} makes them classes."]


def _reserved_columns(settings: Settings) -> tuple[str | int, ...]:
    named = [getattr(option, "weights", None) for option in samplers_of(settings).values()]
    if settings.split.name != "time":
        named.append(getattr(settings.split, "by", None))
    return tuple(name for name in named if isinstance(name, str | int))
