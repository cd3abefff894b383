"""The dataset group: the data, its labels, and each split's rows."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data

from datamod.config.parse import Settings
from datamod.config.targets import build
from datamod.datasets.digits import load_digits
from datamod.datasets.labels import Classes, find_classes
from datamod.datasets.scan import FieldScanner
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import length_of
from datamod.pipeline.split import make_split


class Data:
    """What the factory needs, wherever the data comes from."""

    dataset: Any  # all parts in one; of streams, the training stream
    parts: dict[str, Any]  # as they were given
    fields: FieldScanner
    own_fields: FieldScanner  # of the rows that per-row settings are about
    classes: Classes | None
    is_quantity: bool  # whether the label is known to be one, and so not classes
    rows: Parts  # empty for streams

    def column(self, key: str, field: Any) -> np.ndarray:
        """A value for each row of `dataset`."""
        return self.fields.column(key, field)

    @property
    def is_stream(self) -> bool:
        return isinstance(self.dataset, data.IterableDataset)


class GivenData(Data):
    """A dataset that comes ready-made. Its fields are found by looking at it."""

    def __init__(self, settings: Settings, fields_of: Callable[[Any], FieldScanner]) -> None:
        self._settings, self._fields_of = settings, fields_of
        self.parts = _load(settings.dataset)
        self.is_quantity = settings.dataset.num_classes == 0
        parts = list(self.parts.values())
        is_single = isinstance(parts[0], data.IterableDataset) or len(parts) == 1
        self.dataset = parts[0] if is_single else data.ConcatDataset(parts)
        self.fields = fields_of(self.dataset)
        # Per-row settings are about the source, unless split=given may take rows from any part.
        is_whole = is_single or settings.split.name == "given"
        self.own_fields = self.fields if is_whole else fields_of(parts[0])

    @cached_property
    def rows(self) -> Parts:  # type: ignore[override]
        if self.is_stream:
            return {}
        sizes = [len(self.parts.get(part, ())) for part in PARTS]
        own = dict(zip(PARTS, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])))
        option = self._settings.split
        return make_split(option, own, self.own_fields, lambda: self.classes, self.is_quantity)

    @cached_property
    def classes(self) -> Classes | None:  # type: ignore[override]
        if self.is_stream:
            return None
        fields, option = self.fields, self._settings.dataset
        if not isinstance(option.label, str | int | None):
            fields = self.own_fields
        elif "test" in self.parts:
            # A test part often has no labels, or stand-ins such as -1.
            fields = self.own_fields
            if "val" in self.parts or fields is self.fields:
                fields = self._fields_of(data.ConcatDataset(list(self.parts.values())[:-1]))
        return find_classes(fields, option.label, option.num_classes)


def _load(option: Any) -> dict[str, Any]:
    """The dataset, and the held-out parts that come with it."""
    if option.name == "digits":
        return {"train": load_digits()}
    keys = {"train": "source", "val": "val_source", "test": "test_source"}
    sources = {
        part: build(f"dataset.{key}", getattr(option, key))
        for part, key in keys.items()
        if getattr(option, key) is not None
    }
    streams = isinstance(sources["train"], data.IterableDataset)
    for part, source in sources.items():
        what = f"dataset.{keys[part]} is a {type(source).__name__}"
        if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "shape", None):
            raise ConfigError(
                f"{what} of arrays, which would each be one sample.\nIf they are columns, use "
                "datamod.sources.ArrayDataset(x, y)."
            )
        if isinstance(source, data.IterableDataset) != streams:
            raise ConfigError(f"{what}, unlike dataset.source.\nMake all parts streams, or none.")
        if not streams and (not hasattr(source, "__getitem__") or length_of(source) is None):
            raise ConfigError(
                f"{what}, not a dataset.\nIt needs __len__ and __getitem__, or must be an "
                "IterableDataset."
            )
        if not streams and not len(source):
            raise ConfigError(
                f"{what} with no rows, so the {part} split is empty.\nCheck its arguments."
            )
    return sources
