"""What a model needs to know about the data."""

import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamod.config.factory import Factory
from datamod.datasets.fields import named_values
from datamod.datasets.labels import class_names
from datamod.engine.state import length_of
from datamod.errors import DataWarning
from datamod.splits import PARTS


@dataclass(frozen=True)
class Info:
    """Fields go by their keys, or in a tuple by their positions: "0", "1", ..."""

    sizes: dict[str, int | None]  # rows in train, val and test; None for a stream of unknown length
    shapes: dict[str, tuple[int | None, ...]]  # of one training sample; None for a ragged axis
    input: str | None  # the first field that is not the label
    label: str | None
    classes: list[Any] | None  # their names, or else their labels
    labels: list[Any] | None  # what each class is in the samples

    @property
    def num_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def input_shape(self) -> tuple[int | None, ...] | None:
        return None if self.input is None else self.shapes[self.input]


def describe_data(factory: Factory) -> Info:
    fields, classes, named = factory.fields, factory.classes, factory.settings.dataset.label
    values = named_values(fields.first_of(factory.view("train")))
    shapes = {name: _shape(value, name in fields.ragged) for name, value in values.items()}
    label = str(named) if isinstance(named, str | int) else fields.label
    if classes is not None and named is None and label is not None:
        listed, read = classes.values[classes.codes[0]], fields.sample[label]
        if fields.offered_labels() is not None and np.ndim(read) == 0 and listed != read:
            warnings.warn(
                f"The dataset lists {listed!r} as its first label, but the sample has {read!r}, so "
                f"classes and weights may be wrong.\nSet dataset.label={label} to read the "
                "samples.",
                DataWarning,
                stacklevel=2,
            )
    return Info(
        sizes={part: length_of(factory.view(part)) if factory.has(part) else 0 for part in PARTS},
        shapes=shapes,
        input=next((name for name in shapes if name != label), None),
        label=label,
        classes=class_names(factory.sources["train"], classes) if classes else None,
        labels=classes.values if classes else None,
    )


def _shape(value: Any, ragged: bool) -> tuple[int | None, ...]:
    shape = tuple(getattr(value, "shape", (len(value),) if isinstance(value, list) else ()))
    return (None, *shape[1:]) if ragged else shape
