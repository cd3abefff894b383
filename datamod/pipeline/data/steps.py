"""Turns a dataset's settings into `SplitData` in four steps: open, split, fit and build."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from datamod.aliases import Cell, State
from datamod.config import rules
from datamod.config.parse import Settings
from datamod.config.schema.base import Options
from datamod.datasets.reader import ReadContext
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.pipeline.data.checkpoint_record import CheckpointRecord
from datamod.pipeline.data.dataset import FileData, ReadyData, SplitData
from datamod.pipeline.data.filters import excuse_gaps, filtered, filtered_columns
from datamod.pipeline.data.source import ReadySource, Source, open_reader
from datamod.pipeline.near_copies import cluster, on_one_side, splits_by_near_copies
from datamod.pipeline.split import make_split

Split = Callable[[], Parts]


class Opened(NamedTuple):
    """A dataset that is open, and its record for checkpoints."""

    source: Source
    record: CheckpointRecord | None  # None for a user's own dataset object


@dataclass(frozen=True)
class Opener:
    """Opens the datasets of one run. `scanning` has the loader arguments for scans of samples."""

    context: ReadContext
    scanning: dict[str, Any]

    def __call__(
        self, settings: Settings, saved: State | None, classes: list[Cell] | None = None
    ) -> Opened:
        """Opens a dataset. `saved` is a checkpoint's record; `classes` are a mixture's classes."""
        record = CheckpointRecord(settings.dataset, saved) if settings.reads_files else None
        option, saved = (record.option, record.saved) if record else (settings.dataset, None)
        context = replace(
            self.context,
            fitted=saved["fitted"] if saved else None,
            classes=saved["classes"] if saved else classes,
            reserved=_reserved_columns(settings),
            consulted=(*_consulted_columns(settings), *filtered_columns(option)),
        )
        reader, kind = open_reader(option, context), Source if record else ReadySource
        source = kind(reader, option, context, self.scanning, settings.split.name == "given")
        excuse_gaps(source, (*context.reserved, *_consulted_columns(settings)))
        has_classes = reader.labels.classes if reader.labels else reader.target_classes
        if record and option.num_classes and not (has_classes or saved or source.is_stream):
            raise ConfigError(
                f"dataset.num_classes={option.num_classes} has no effect, as there is not one "
                "label for each row.\nRemove it, or name such a label with dataset.label. A mask "
                "stays as it is stored, and needs a LightningModule of your own."
            )
        return Opened(source, record)


class LazySplit:
    """A function that returns each split's rows. It makes the split once, at its first call."""

    def __init__(self, options: Options, opened: Opened) -> None:
        self._options, self._opened = options, opened
        self._rows: Parts | None = None

    def __call__(self) -> Parts:
        if self._rows is None:
            source, record = self._opened
            if is_similar := splits_by_near_copies(self._options, source):
                cluster([source])
            rows = make_split(self._options, source)
            # Without a train part, "train" only repeats held-out rows, so the overlap is expected.
            if is_similar and "train" in (source.reader.parts or PARTS):
                (rows,) = on_one_side([(source, rows)])
            self._rows = filtered(rows, source, record)
        return self._rows


def fit(opened: Opened, split: Split) -> None:
    """Records the reader's preprocessing: from the checkpoint, or fitted to the training rows."""
    source, record = opened
    if record is not None and record.saved is not None:
        record.keep(source.reader)
    elif record is not None:
        record.keep(source.reader, source.reader.fit(split().get("train", np.arange(0))))


def build(opened: Opened, split: Split) -> SplitData:
    """Builds the samples, once the dataset is fitted."""
    source, record = opened
    if isinstance(source, ReadySource):
        return ReadyData(source, split)
    assert record is not None
    return FileData(source, split, record)


def read_data(settings: Settings, saved: State | None, open_data: Opener) -> SplitData:
    """Takes one dataset through all the steps."""
    opened = open_data(settings, saved)
    split = LazySplit(settings.split, opened)
    fit(opened, split)
    return build(opened, split)


def _consulted_columns(settings: Settings) -> tuple[str | int, ...]:
    """The columns that the split or a sampler will read."""
    options = settings.split, settings.batch_sampler, *rules.samplers_of(settings).values()
    named = (getattr(option, "by", None) for option in options)
    return tuple(name for name in named if isinstance(name, str | int))


def _reserved_columns(settings: Settings) -> tuple[str | int, ...]:
    """The columns that decide the split or the weights, and so must not become inputs."""
    named = [getattr(option, "weights", None) for option in rules.samplers_of(settings).values()]
    if settings.split.name != "time":
        named.append(getattr(settings.split, "by", None))
    return tuple(name for name in named if isinstance(name, str | int))
