"""Helpers for `Pad`, for fields whose length varies along an axis other than the first."""

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.errors import ConfigError
from datamod.nested import Path, name

Axes = int | Mapping[str, int]  # one axis for all fields, or one by field name (default 0)


def axis_of(axes: Axes, field: str) -> int:
    """The axis along which this field varies."""
    return axes.get(field, 0) if isinstance(axes, Mapping) else axes


def length_along(axis: int, value: Sample) -> int:
    """The length of one sample's value along `axis`."""
    if not axis:
        return len(value)
    shape = np.shape(value)
    return int(shape[from_the_front(axis, len(shape), "a field")])


def from_the_front(axis: int, ndim: int, what: str) -> int:
    """`axis` as a non-negative number. `what` names the field in the error for a missing axis."""
    if not -ndim <= axis < ndim:
        raise ConfigError(
            f"axis={axis} does not exist in {what}, which has {ndim} in each sample.\nUse -1 for "
            "every field's last axis, or give each field its own, as in collate.axis={audio:1}."
        )
    return axis % ndim


def turned(values: Sequence[Sample], axis: int, path: Path) -> tuple[Sequence[Sample], int]:
    """Each sample's value with that axis first, and the axis as counted from the front."""
    axis = from_the_front(axis, max(np.ndim(values[0]), 1), name(path))
    if not axis:
        return values, 0
    return [
        np.moveaxis(value, axis, 0)
        if isinstance(value, np.ndarray)
        else torch.as_tensor(value).movedim(axis, 0)
        for value in values
    ], axis
