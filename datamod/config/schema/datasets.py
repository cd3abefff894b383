"""The keys of datasets that come ready-made, or are made of others."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from datamod.config.schema.base import (
    ColumnRef,
    CustomOptions,
    FieldName,
    FilterOptions,
    Location,
    OpenOptions,
    Whole,
)
from datamod.config.value_types import Target

HeldOut = Target | dict[str, Target]  # one dataset, or several by name or in a list


@dataclass
class ReadyDatasetOptions(FilterOptions):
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


@dataclass
class MixedDatasetOptions(ReadyDatasetOptions, OpenOptions):
    """Several datasets by name; other keys go to each part that has them."""

    parts: dict[str, Any] | None = None
    fitted: Location | None = None

    def faults(self, key: str) -> Iterator[str]:
        if not self.parts:
            yield (
                f"{key}=mixture needs its parts.\n"
                f"Add '{key}.parts={{web:{{name:text,path:a.txt}},code:{{name:text,path:b.txt}}}}'."
            )
