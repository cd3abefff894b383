"""The keys of datasets that come ready-made."""

from dataclasses import dataclass

from datamod.config.schema.base import (
    ColumnRef,
    CustomOptions,
    FieldName,
    Options,
    Whole,
)
from datamod.config.value_types import Target

HeldOut = Target | dict[str, Target]  # one dataset, or several by name or in a list


@dataclass
class ReadyDatasetOptions(Options):
    input: FieldName | None = None
    label: ColumnRef | None = None
    num_classes: Whole | None = None


@dataclass
class DigitsOptions(ReadyDatasetOptions):
    """scikit-learn's 1,797 handwritten digits; no download."""


@dataclass
class CustomDatasetOptions(CustomOptions, ReadyDatasetOptions):
    """Any map-style or iterable dataset."""

    val_source: HeldOut = None
    test_source: HeldOut = None
    shard: bool | None = None
