"""Deciding whether labels are classes, and numbering them."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from datamod.datasets.fields import Fields
from datamod.errors import ConfigError
from datamod.layout import wrapped
from datamod.orders import Indices


@dataclass(frozen=True)
class Classes:
    codes: Indices  # for each row, its class's place in `values`
    values: list[Any]

    @classmethod
    def of(cls, key: str, column: np.ndarray) -> "Classes":
        """Each distinct value is a class."""
        if column.ndim != 1:
            raise ConfigError(f"{key} must have one value for each row, not shape {column.shape}.")
        missing = np.flatnonzero((column != column) | (column == None))  # noqa: E711  (elementwise)
        if len(missing):
            raise ConfigError(
                f"{key} has no value in row {missing[0]} ({len(missing)} rows in all).\n"
                "Fill those in, or leave the rows out."
            )
        values, codes = np.unique(
            column.astype(str) if column.dtype == object else column, False, True
        )
        return cls(codes.astype(np.int64), values.tolist())


def find_classes(fields: Fields, label: Any) -> Classes | None:
    """The dataset's classes; None if it has no label, or one that is a quantity or an id."""
    column = fields.offered_labels() if label is None else None
    if column is None:
        field = fields.label if label is None else label
        is_named = isinstance(field, str | int) and fields.has(str(field))
        if field is None or (is_named and not _may_be_class(fields.sample[str(field)])):
            return None
        column = fields.column("dataset.label", field)
    kind = column.dtype.kind
    if (
        column.ndim != 1
        or kind not in "biufUS"
        or (kind == "f" and not np.isin(column, (0, 1)).all())
    ):
        return None
    classes = Classes.of("dataset.label", column if kind in "US" else column.astype(np.int64))
    count = len(classes.values)
    if count > max(20, len(column) // 2):
        return None
    # Whole labels are class numbers as they stand, so a model needs an output for the gaps too.
    if kind not in "US" and classes.values[0] >= 0 and classes.values[-1] < 1000 + 2 * count:
        return Classes(column.astype(np.int64), list(range(classes.values[-1] + 1)))
    return classes


def class_names(dataset: Any, classes: Classes) -> list[Any]:
    """The names in the dataset's `classes`, as torchvision's have them, or else the labels."""
    while not hasattr(dataset, "classes") and (inner := wrapped(dataset)):
        dataset = inner[0]
    names = getattr(dataset, "classes", None)
    numbered = classes.values == list(range(len(classes.values)))
    fits = isinstance(names, list | tuple) and numbered and len(names) == len(classes.values)
    return list(names) if fits and names else classes.values


def _may_be_class(value: Any) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else None
    return isinstance(value, int | str) or (isinstance(value, float) and value in (0, 1))
