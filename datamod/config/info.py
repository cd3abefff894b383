"""What a model needs to know about the data."""

import warnings
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch

from datamod.collate import Pad
from datamod.config.factory import Factory
from datamod.datasets.fields import Fields, label_field, named_values
from datamod.datasets.labels import Classes, class_names
from datamod.engine.loader import DataLoader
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
    # The rest is known for built-in datasets only.
    kind: str | None = None  # "image", "text", "windows" or "table"
    categories: tuple[int, ...] = ()  # the number of codes in each categorical column
    vocab_size: int | None = None
    pad_id: int | None = None  # what texts are padded with
    version: int = field(default=1, repr=False)  # checkpoints may hold it, under this module's name

    @property
    def num_classes(self) -> int | None:
        return None if self.classes is None else len(self.classes)

    @property
    def input_shape(self) -> Shape | None:
        return self.shapes.get(self.input) if self.input is not None else None


torch.serialization.add_safe_globals([Info])  # models keep it among their hyperparameters


def describe_data(factory: Factory) -> Info:
    data, option = factory.data, factory.settings.dataset
    fields, classes = data.fields, data.classes
    sample = fields.first_of(factory.view("train"))
    varying = {*factory.collating("train").varying, *fields.ragged}
    shapes = {name: _shape(value, name in varying) for name, value in named_values(sample).items()}
    if factory.stages("train").batch:
        shapes |= _shapes_in_a_batch(factory, sample, shapes.keys() - varying)
    sizes = {part: length_of(factory.view(part)) if factory.has(part) else 0 for part in PARTS}
    if files := factory.files:
        source, names = files.source, files.record["classes"]
        return Info(
            sizes,
            shapes,
            input=source.input or _input(None, shapes, source.label),
            label=source.label if source.label in shapes else None,
            classes=names,
            labels=list(range(len(names))) if names else None,
            kind=source.kind,
            categories=tuple(files.facts.categories),
            vocab_size=files.facts.vocab_size,
            pad_id=_pad_id(factory.collating("train").collate, source.input),
        )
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
    if data.is_stream and option.num_classes:
        labels = list(range(option.num_classes))
    return Info(
        sizes=sizes,
        shapes=shapes,
        input=chosen_input,
        label=label,
        classes=class_names(data.parts["train"], classes) if classes else labels,
        labels=labels,
    )


def _shapes_in_a_batch(factory: Factory, sample: Any, names: set[str]) -> dict[str, Shape]:
    """A transform of whole batches may change them."""
    loader = DataLoader[Any](
        [sample, sample],
        batch_size=2,
        collate_fn=factory.collating("train").collate,
        batch_transform=factory.stages("train").batch,
        seed=0,
    )
    batch = named_values(next(iter(loader))).items()
    return {n: tuple(v.shape[1:]) for n, v in batch if n in names and getattr(v, "ndim", 0) > 2}


def _pad_id(collate: Any, field: str | None) -> int | None:
    if not isinstance(collate, Pad):
        return None
    value: Any = collate.value
    return int(value.get(field, 0) if isinstance(value, dict) else value)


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
