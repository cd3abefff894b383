"""Building `Info`: the sizes, shapes and classes that a model needs to know."""

from dataclasses import replace
from typing import Any

import numpy as np

from datamod.aliases import Cell, Sample
from datamod.collate import Pad
from datamod.collate.axes import axis_of
from datamod.config.info import FieldInfo, Info, Shape
from datamod.config.schema.base import FieldName
from datamod.datasets.reader import FieldSpec, Kind
from datamod.datasets.ready.labels import Classes, class_names, scalar_label
from datamod.datasets.ready.scan import FieldScanner, label_field, named_values
from datamod.engine.loader import DataLoader
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, suggest
from datamod.indices import length_of
from datamod.pipeline.factory import Factory, aspects_of

# `Info.kind` for each kind of input field.
_MODEL_KINDS = {Kind.TOKENS: "text"} | {
    kind: kind for kind in (Kind.IMAGE, Kind.TABLE, Kind.AUDIO, Kind.SERIES)
}
# `Info.kind` for each kind of target field. This takes precedence over the input's kind.
_TASK_KINDS = {Kind.NEXT_TOKENS: "windows", Kind.MASK: "segmentation", Kind.BOXES: "detection"}


def describe_data(factory: Factory) -> Info:
    """The `Info` of the factory's data, as its training batches have it."""
    info, names = _described_by_name(factory), factory.collating("train").tuple_names
    return _by_position(info, names) if names else info


def describe_unsplit(factory: Factory) -> Info:
    """The `Info` of rows that are only predicted on. This overwrites the factory's split."""
    factory.assign("train", np.arange(factory.data.size))
    return replace(describe_data(factory), sizes=dict.fromkeys(PARTS, 0))


def _by_position(info: Info, names: list[str]) -> Info:
    """The info with positions in place of field names, for collate.as_tuple."""

    def placed(field: str | None) -> str | None:
        name, dot, part = (field or "").partition(".")
        return f"{names.index(name)}{dot}{part}" if field and name in names else None

    shapes = {place: shape for name, shape in info.shapes.items() if (place := placed(name))}
    return replace(info, shapes=shapes, input=placed(info.input), label=placed(info.label))


def _described_by_name(factory: Factory) -> Info:
    data = factory.data.regrouped
    fields = data.samples
    sample = fields.first_of(factory.view("train"))
    varying = {*factory.collating("train").varying, *fields.ragged}
    axes = {name: axis_of(factory.collating("train").axes, name) for name in varying}
    shapes = {name: _shape(value, axes.get(name)) for name, value in named_values(sample).items()}
    if not any(factory.stages("train")):  # an image's sides may vary
        shapes |= {n: s.shape for n, s in data.fields.items() if s.kind == Kind.IMAGE and s.shape}
    if factory.stages("train").batch:
        shapes |= _shapes_in_a_batch(factory, sample, shapes.keys() - varying)
    if aspects_of(factory.settings):  # each aspect-ratio group has its own height and width
        planar = {n for n, s in data.fields.items() if s.kind in (Kind.IMAGE, Kind.MASK)}
        shapes |= {name: (*shapes[name][:-2], None, None) for name in planar & shapes.keys()}
    sizes = {part: length_of(factory.view(part)) if factory.has(part) else 0 for part in PARTS}
    if not data.fields:
        return Info(sizes, shapes, **_given_fields(factory, sample, shapes))
    name, label, spec = data.field_name("input"), data.field_name("target"), data.input
    if not any(f"{each}.".startswith(f"{name}.") for each in fields.sample):
        raise ConfigError(
            f"{type(data.reader).__name__} declares the input {name!r}, which its samples lack.\n"
            f"{suggest(name, fields.sample)}"
        )
    classes = data.record.content["classes"] if data.record else None
    several = data.reader.labels.several if data.reader.labels else None
    names, multilabel = (several.names, several.multilabel) if several else (None, False)
    classes = names if multilabel else classes
    target = data.fields.get(label or "", spec)
    kind = _TASK_KINDS.get(target.kind) or _MODEL_KINDS.get(spec.kind)
    collate = factory.collating("train").collate
    each = {n: _field_info(n, s, shapes.get(n), collate) for n, s in data.fields.items()}
    first = _field_info(name or "", spec, None, collate)
    if label in each and classes:
        each[label].num_classes = len(classes)
    return Info(
        sizes,
        shapes,
        input=name,
        label=label if label in shapes else None,
        classes=classes,
        labels=list(range(len(classes))) if classes else None,
        kind=kind,
        categories=first.categories,
        vocab_size=first.vocab_size,
        pad_id=first.pad_id,
        ignore_index=int(target.pad or 0) if kind == "segmentation" else None,
        multilabel=multilabel,
        targets=None if multilabel else names,
        fields=each,
    )


def _field_info(name: str, spec: FieldSpec, shape: Shape | None, collate: object) -> FieldInfo:
    count = spec.codes[0] if spec.codes else None
    is_padded = spec.role == "input" or spec.kind == Kind.TOKENS
    return FieldInfo(
        spec.kind,
        spec.role,
        shape,
        vocab_size=count if spec.kind == Kind.TOKENS else None,
        pad_id=int(collate.value_for(name)) if is_padded and isinstance(collate, Pad) else None,
        categories=tuple(spec.codes) if spec.kind == Kind.TABLE else (),
        num_classes=count if spec.kind == "label" else None,
    )


def _given_fields(factory: Factory, sample: Sample, shapes: dict[str, Shape]) -> dict[str, Any]:
    """The input, label, classes and labels of a dataset that declares no fields."""
    data, option = factory.data, factory.settings.dataset
    fields, classes = data.samples, data.source.classes
    named = str(option.label) if isinstance(option.label, str | int) else None
    label = named if named in shapes else label_field(sample)  # a transform may have renamed it
    found: dict[str, Any] = {
        "input": _input(getattr(option, "input", None), shapes, label),
        "label": label,
    }
    if classes is None:
        labels = list(range(option.num_classes)) if data.is_stream and option.num_classes else None
        return found | {"classes": labels, "labels": labels}
    if option.label is None:
        labels = _listed_labels(fields, classes)
    elif named is not None and fields.has(named):
        labels = classes.values
    elif (labels := _labels_in_samples(fields, classes)) is None:
        found["label"] = None  # the named column is not what the samples hold
    return found | {"classes": class_names(data.parts["train"], classes), "labels": labels}


def _shapes_in_a_batch(factory: Factory, sample: Sample, names: set[str]) -> dict[str, Shape]:
    """The shapes of these fields after the batch transform, which may change them."""
    loader = DataLoader[Any](
        [sample, sample],
        batch_size=2,
        collate_fn=factory.collating("train").collate,
        batch_transform=factory.stages("train").batch,
        seed=0,
    )
    batch = named_values(next(iter(loader))).items()
    return {n: tuple(v.shape[1:]) for n, v in batch if n in names and getattr(v, "ndim", 0) > 2}


def _listed_labels(fields: FieldScanner, classes: Classes) -> list[Cell]:
    """The label of each class. `dataset.targets` is trusted if the first sample agrees."""
    values, field = classes.values, scalar_label(fields)
    if field is None or fields.offered_labels() is None:
        return values
    if values[classes.codes[0]] == fields.sample[field]:
        return values
    found = _labels_in_samples(fields, classes)
    if found == values or (found and isinstance(values[0], str)):  # names may stand for numbers
        return found
    raise ConfigError(
        "The labels that the dataset lists are not those of its samples.\n"
        f"Set dataset.label={field} to read the samples."
    )


def _labels_in_samples(fields: FieldScanner, classes: Classes) -> list[Cell] | None:
    """Each class's label as its first and last sample hold it, or None if those disagree."""
    if (field := scalar_label(fields)) is None:
        return None
    present, firsts = np.unique(classes.codes, return_index=True)
    lasts = len(classes.codes) - 1 - np.unique(classes.codes[::-1], return_index=True)[1]
    read, again = (fields.values_at(field, rows.tolist()) for rows in (firsts, lasts))
    if read == again == [classes.values[code] for code in present]:
        return classes.values
    return read if read == again and len(set(read)) == len(classes.values) else None


def _input(named: FieldName | None, shapes: dict[str, Shape], label: str | None) -> str | None:
    """The input's name. By default the first field with an axis, other than the label."""
    others = [name for name in shapes if label not in (name, name.split(".")[0])]
    if named is None:
        chosen = next((name for name in others if shapes[name]), next(iter(others), None))
        holds_label = chosen and label and chosen.split(".")[0] == label.split(".")[0]
        return chosen if chosen is None or holds_label else chosen.split(".")[0]
    if not any(f"{name}.".startswith(f"{named}.") for name in shapes):
        raise ConfigError(f"dataset.input={named} is not a field.\n{suggest(named, others)}")
    return str(named)


def _shape(value: Sample, varying: int | None) -> Shape:
    shape = tuple(getattr(value, "shape", (len(value),) if isinstance(value, list) else ()))
    if varying is None:
        return shape
    at = varying % max(len(shape), 1)
    return (*shape[:at], None, *shape[at + 1 :])
