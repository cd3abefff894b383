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
    """The keys of datasets that are not read from files."""

    input: FieldName | None = None
    """The field that the model gets. Unset, the first with an axis, other than the label."""
    label: ColumnRef | None = None
    """The label's field, an attribute of the dataset, or a list of labels. Unset, the attribute
    `targets` or `labels`, a field with a usual name, or a tuple's second field."""
    num_classes: Whole | None = None
    """The number of classes, or 0 for regression. A plain network on a stream needs it."""


@dataclass
class DigitsOptions(ReadyDatasetOptions):
    """scikit-learn's 1,797 handwritten digits of 1×8×8 (Alpaydin and Kaynak, UCI; CC BY 4.0)."""


@dataclass
class CustomDatasetOptions(CustomOptions, ReadyDatasetOptions):
    """Your own map-style or iterable dataset."""

    source: Target = None
    """The dataset, or its `_target_` and arguments."""
    val_source: HeldOut = None
    """A ready validation set, or several by name or in a list."""
    test_source: HeldOut = None
    """A ready test set, or several."""
    shard: bool | None = None
    """For a stream on several ranks: `true` if every rank would read the same samples, `false` if
    it divides itself by rank."""


@dataclass
class MixedDatasetOptions(ReadyDatasetOptions, OpenOptions):
    """Several datasets, drawn in the shares of `sampler=mixture`.

    Any other key goes to each part that has it and does not set its own.
    """

    parts: dict[str, Any] | None = None
    """The datasets by name, as in `{web:{name:text,path:web/}}`. Each may have its own `split` and
    `sampler`. All are files or all are ready-made, and none is a stream."""
    fitted: Location | None = None
    """One checkpoint for all parts, whose scaling, vocabulary and classes are used."""

    def faults(self, key: str) -> Iterator[str]:
        if not self.parts:
            yield (
                f"{key}=mixture needs its parts.\n"
                f"Add '{key}.parts={{web:{{name:text,path:a.txt}},code:{{name:text,path:b.txt}}}}'."
            )
