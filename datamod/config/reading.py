"""The options of the dataset group that read files, and what is fitted to their training rows."""

import pkgutil
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from datamod.config.loading import Data
from datamod.config.rules import samplers_of
from datamod.config.settings import Settings
from datamod.config.splitting import make_split
from datamod.datasets.fields import Fields
from datamod.datasets.labels import Classes
from datamod.datasets.source import Context, Source
from datamod.engine.state import require_version
from datamod.errors import ConfigError, StateError, show
from datamod.splits import PARTS, Parts

FITTED_VERSION = 1
_SOURCES = {
    "mnist": "mnist:MnistSource",
    "fashion_mnist": "mnist:MnistSource",
    "image_folder": "images.source:ImageFolderSource",
    "table": "tables.source:TableSource",
    "text": "texts.source:TextSource",
    "arrays": "arrays:ArraysSource",
    "huggingface": "huggingface:HuggingFaceSource",
}


class FileData(Data):
    """`saved` is an earlier run's `record`. With it nothing is fitted, and the split can wait."""

    def __init__(
        self,
        settings: Settings,
        fields_of: Callable[[Any], Fields],
        resizes: bool,
        saved: Mapping[str, Any] | None,
    ) -> None:
        option, self._split = settings.dataset, settings.split
        if saved is None and option.fitted is not None:
            saved = _record_in(option.fitted)
        if saved is not None:
            _check_record(saved, option.name)
        context = Context(
            fitted=saved["fitted"] if saved else None,
            classes=saved["classes"] if saved else None,
            skips=settings.loader.on_error == "skip",
            resizes=resizes,
            reserved=_reserved_columns(settings),
        )
        source: Source = pkgutil.resolve_name(f"datamod.datasets.{_SOURCES[option.name]}")(
            option, context
        )
        self.source, labels, self.is_restored = source, source.labels, saved is not None
        self._labelled = np.ones(source.size, bool)
        self._labelled[labels.missing if labels else []] = False
        self._own = {part: np.arange(source.size * (part == "train")) for part in PARTS}
        self._own |= source.parts or {}
        self.classes = Classes(labels.values, labels.classes) if labels and labels.classes else None
        self.own_fields = _SourceFields(source, self._labelled, self._own_size())
        self.record = dict(saved) if saved else {
            "version": FITTED_VERSION,
            "dataset": option.name,
            "classes": labels.classes if labels else None,
            "fitted": source.fit(self.rows["train"]),
        }  # fmt: skip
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
        parts = make_split(self._split, own, self.own_fields, lambda: self.classes)
        return {part: rows[self._labelled[rows]] for part, rows in parts.items()}

    def column(self, key: str, field: Any) -> np.ndarray:
        whole = _SourceFields(self.source, self._labelled, self.source.size)
        whole.samples = self.fields
        return whole.column(key, field)

    @property
    def notes(self) -> list[str]:
        count = np.count_nonzero(~self._labelled)
        dropped = f"{count:,} of {self.source.size:,} rows have no label and are dropped."
        return [dropped] * bool(count) + list(self.source.notes)

    def _own_size(self) -> int:
        """Per-row settings are about the training part, where it comes first."""
        train = self._own["train"]
        is_first = len(train) and train.max() == len(train) - 1 and self._split.name != "given"
        return len(train) if is_first else self.source.size


class _SourceFields(Fields):
    """The source's columns, which are there before its samples are."""

    samples: Fields | None = None

    def __init__(self, source: Source, labelled: np.ndarray, size: int) -> None:
        super().__init__(range(size))
        self._source, self._labelled = source, labelled[:size]

    def column(self, key: str, field: Any) -> np.ndarray:
        if not isinstance(field, str | int):
            return super().column(key, field)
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


def _reserved_columns(settings: Settings) -> tuple[str, ...]:
    named = [getattr(option, "weights", None) for option in samplers_of(settings).values()]
    if settings.split.name != "time":
        named.append(getattr(settings.split, "by", None))
    return tuple(name for name in named if isinstance(name, str))


def _record_in(path: Any) -> Mapping[str, Any]:
    found: Any = None
    try:
        checkpoint = torch.load(Path(path).expanduser(), "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ConfigError(
            f"Cannot read dataset.fitted={show(str(path))}: {str(error)[:300]}\n"
            "Give a run's checkpoints/last.ckpt."
        ) from None
    with suppress(AttributeError):
        # Lightning files a DataModule's state under its class's name.
        states = [checkpoint, *checkpoint.values()]
        found = next((s["dataset"] for s in states if _is_state(s)), None)
    if found is None:
        raise ConfigError(
            f"dataset.fitted={path} holds nothing that datamod has fitted.\n"
            "Give the checkpoint of a run on one of the built-in datasets."
        )
    return found  # type: ignore[no-any-return]


def _is_state(value: Any) -> bool:
    return isinstance(value, dict) and {"version", "train", "dataset"} <= value.keys()


def _check_record(record: Mapping[str, Any], name: str) -> None:
    require_version(record, FITTED_VERSION, "dataset")
    if record["dataset"] != name:
        raise StateError(
            f"The checkpoint was trained on dataset={record['dataset']}, but now dataset={name}.\n"
            "Use that dataset, or load only the model's weights."
        )
