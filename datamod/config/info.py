"""What a model needs to know about the data."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from datamod.config.factory import Factory
from datamod.datasets.fields import Fields, label_field, named_values
from datamod.datasets.labels import Classes, class_names
from datamod.engine.state import length_of
from datamod.errors import ConfigError, DataWarning, suggest
from datamod.splits import PARTS

Shape = tuple[int | None, ...]


@dataclass
class Info:
    """Fields go by their keys, or in a tuple by their positions: "0", "1", ..."""

    sizes: dict[str, int | None]  # rows in train, val and test; None for a stream of unknown length
    shapes: dict[str, Shape]  # of one training sample; None for an axis that varies
    input: str | None
    label: str | None
    classes: list[Any] | None  # their names, or else their labels
    labels: list[Any] | None  # what each class is in the samples
    version: int = field(default=1, repr=False)  # checkpoints may hold it, under this module's name

    @property
    def num_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def input_shape(self) -> Shape | None:
        return self.shapes.get(self.input) if self.input is not None else None


torch.serialization.add_safe_globals([Info])  # models keep it among their hyperparameters


def describe_data(factory: Factory) -> Info:
    option, fields, classes = factory.settings.dataset, factory.fields, factory.classes
    sample = fields.first_of(factory.view("train"))
    varying = {*factory.collating("train").varying, *fields.ragged}
    shapes = {name: _shape(value, name in varying) for name, value in named_values(sample).items()}
    # A transform may have renamed it.
    label = (
        str(option.label)
        if isinstance(option.label, str | int) and str(option.label) in shapes
        else label_field(sample)
    )
    chosen_input, labels = _input(option.input, shapes, label), classes.values if classes else None
    if classes and not (isinstance(option.label, str | int) and fields.has(str(option.label))):
        labels = _labels_in_samples(fields, classes, is_named=option.label is not None)
        label = label if labels else None
    if factory.is_stream and option.num_classes:
        labels = list(range(option.num_classes))
    return Info(
        sizes={part: length_of(factory.view(part)) if factory.has(part) else 0 for part in PARTS},
        shapes=shapes,
        input=chosen_input,
        label=label,
        classes=class_names(factory.sources["train"], classes) if classes else labels,
        labels=labels,
    )


def _labels_in_samples(fields: Fields, classes: Classes, is_named: bool) -> list[Any] | None:
    """The samples' label for each class that an attribute lists; None if they are unrelated."""
    field, values = fields.label, classes.values
    if field not in fields.sample or field is None or np.ndim(fields.sample[field]):
        return None if is_named else values
    if not is_named and (
        fields.offered_labels() is None or values[classes.codes[0]] == fields.sample[field]
    ):
        return values
    present, firsts = np.unique(classes.codes, return_index=True)
    lasts = len(classes.codes) - 1 - np.unique(classes.codes[::-1], return_index=True)[1]
    read, again = (fields.values_at(field, rows.tolist()) for rows in (firsts, lasts))
    if read == [values[code] for code in present] == again:
        return values
    if read == again and len(set(read)) == len(values) and (is_named or isinstance(values[0], str)):
        return read
    if not is_named:
        warnings.warn(
            "The labels that the dataset lists are not those of its samples, so classes and "
            f"weights may be wrong.\nSet dataset.label={field} to read the samples.",
            DataWarning,
            stacklevel=2,
        )
    return None if is_named else values


def _input(named: Any, shapes: dict[str, Shape], label: str | None) -> str | None:
    """By default the first field beside the label that has an axis, so not an id or a path."""
    others = [name for name in shapes if label not in (name, name.split(".")[0])]
    if named is None:
        chosen = next((name for name in others if shapes[name]), next(iter(others), None))
        holds_label = chosen and label and chosen.split(".")[0] == label.split(".")[0]
        return chosen if chosen is None or holds_label else chosen.split(".")[0]
    if not any(f"{name}.".startswith(f"{named}.") for name in shapes):
        raise ConfigError(f"dataset.input={named} is not a field.\n{suggest(named, others)}")
    return str(named)


def _shape(value: Any, varies: bool) -> Shape:
    shape = tuple(getattr(value, "shape", (len(value),) if isinstance(value, list) else ()))
    return (None, *shape[1:]) if varies else shape
