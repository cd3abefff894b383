"""Finding where the parts of a dataset (train, val and test) disagree about their classes."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from datamod.aliases import Cell
from datamod.datasets.ready import offered
from datamod.datasets.ready.scan import LABEL_NAMES
from datamod.errors import ConfigError, abbreviate
from datamod.sources.wrappers import wrapped


def unshared_classes(labels: Mapping[str, np.ndarray], names: Sequence[Cell] = ()) -> list[str]:
    """Notes on classes that only train, or only val or test, has.

    `labels` are those of each part's rows. With `names`, they are indices into that list.
    """
    present = {
        part: set(np.unique(values).tolist()) for part, values in labels.items() if len(values)
    }
    notes = []
    for part in ("val", "test"):
        for has, lacks in ((part, "train"), ("train", part)):
            if has not in present or lacks not in present:
                continue
            if only := sorted(present[has] - present[lacks]):
                listed = abbreviate([str(names[each] if names else each) for each in only])
                notes.append(f"The {has} part has classes that the {lacks} part lacks: {listed}.")
    return notes


def renumbered_classes(parts: Mapping[str, object]) -> list[str]:
    """Refuses datasets that number the same classes differently, as torchvision's ImageFolder may.

    Lists that have no name in common cannot be compared, and get a note.
    """
    listed = [(part, names) for part, dataset in parts.items() for names in _class_lists(dataset)]
    notes: dict[str, str] = {}
    for part, names in listed[1:]:
        first, expected = listed[0]
        number = next((n for n, (a, b) in enumerate(zip(expected, names)) if a != b), None)
        if number is None:
            continue
        other = f"another piece of the {part} part" if part == first else f"the {part} part"
        clash = f"Class {number} is {expected[number]!r} in the {first} part, but {names[number]!r}"
        if set(names) & set(expected):
            raise ConfigError(
                f"{clash} in {other}.\nGive every part the same list of classes. If the labels "
                "are not used, set dataset.num_classes=0."
            )
        notes[part] = f"{clash} in {other}, and their classes have no name in common."
    return list(notes.values())


def labels_at_hand(dataset: object, label: str | int | None) -> np.ndarray | None:
    """Every row's label, or None if getting them would mean reading samples."""
    if label is None and (listed := offered.labels(dataset)) is not None:
        return listed
    names = (*LABEL_NAMES, "1") if label is None else (str(label),)
    return next((found for n in names if (found := offered.column(dataset, n)) is not None), None)


def comparable_labels(labels: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """The labels that can be compared as classes: no quantities, ids or placeholders."""
    train = labels["train"]
    if train.dtype.kind not in "biuUS" or len(np.unique(train)) > max(20, len(train) // 2):
        return {}
    return {
        part: values
        for part, values in labels.items()
        if values.ndim == 1
        and values.dtype != object
        and (part != "test" or (values != values[0]).any())
    }


def _class_lists(dataset: object) -> Iterator[list[Cell]]:
    names, features = getattr(dataset, "classes", None), getattr(dataset, "features", None)
    if names is None and isinstance(features, dict):  # a Hugging Face dataset
        names = next((each.names for each in features.values() if hasattr(each, "names")), None)
    if getattr(dataset, "target_transform", None) is not None:
        return  # a target_transform may renumber the classes
    if isinstance(names, list | tuple):
        yield list(names)
    else:
        for inner in wrapped(dataset) or ():
            yield from _class_lists(inner)
