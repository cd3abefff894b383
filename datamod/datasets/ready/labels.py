"""Deciding whether the labels of a user's own dataset are classes, and numbering them."""

from dataclasses import dataclass

import numpy as np
import torch

from datamod.aliases import Cell, Sample
from datamod.config.schema.base import ColumnRef
from datamod.datasets.ready.scan import FieldScanner
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.wrappers import wrapped


@dataclass(frozen=True)
class Classes:
    """The distinct `values` of a column, and which of them each row has."""

    codes: Indices  # for each row, the index of its class in `values`
    values: list[Cell]

    @classmethod
    def of(cls, key: str, column: np.ndarray) -> "Classes":
        """Numbers the column's distinct values in sorted order. Missing values are refused."""
        if column.ndim != 1:
            raise ConfigError(f"{key} must have one value for each row, not shape {column.shape}.")
        missing = np.flatnonzero((column != column) | (column == None))  # noqa: E711  (elementwise)
        if len(missing):
            how = " with 'dataset.where={COLUMN:{not:null}}'" if key.endswith(".by") else ""
            raise ConfigError(
                f"{key} has no value in row {missing[0]} ({len(missing)} rows in all).\n"
                f"Fill those in, or leave the rows out{how}."
            )
        sortable = column.astype(str) if column.dtype == object else column
        values, codes = np.unique(sortable, return_inverse=True)
        return cls(codes.astype(np.int64), values.tolist())


def find_classes(
    fields: FieldScanner, label: ColumnRef | None, count: int | None
) -> Classes | None:
    """The dataset's classes; None if it has no label, or one that is a quantity or an id.

    `count` overrules the guess: 0 for none, or the number of classes.
    """
    column = None if count == 0 else _label_column(fields, label, is_guess=count is None)
    if column is None or column.ndim != 1:
        if count:
            raise ConfigError(
                f"dataset.num_classes={count} needs one label for each row.\nName it with "
                "dataset.label."
            )
        return None
    is_text = column.dtype.kind in "US"
    if count and not is_text:
        if len(wrong := np.flatnonzero(~np.isin(column, np.arange(count)))):
            raise ConfigError(
                f"Row {wrong[0]} has the label {column[wrong[0]]}, which does not fit "
                f"dataset.num_classes={count}.\nLabels must be whole numbers from 0 to {count - 1}."
            )
        return Classes(column.astype(np.int64), list(range(count)))
    if not (is_text or column.dtype.kind in "biu" or np.isin(column, (0, 1)).all()):
        return None
    classes = Classes.of("dataset.label", column if is_text else column.astype(np.int64))
    found = len(classes.values)
    if count and found != count:
        raise ConfigError(
            f"dataset.num_classes={count}, but the labels name {found} classes.\nRemove it."
        )
    if not count and found > max(20, len(column) // 2):
        return None
    # Integer labels are used as class ids unchanged, so a model needs outputs for unused ids too.
    if not is_text and classes.values[0] >= 0 and classes.values[-1] < 1000 + 2 * found:
        return Classes(column.astype(np.int64), list(range(classes.values[-1] + 1)))
    return classes


def _label_column(
    fields: FieldScanner, label: ColumnRef | None, is_guess: bool
) -> np.ndarray | None:
    if label is None and (offered := fields.offered_labels()) is not None:
        return offered
    if label is None and not fields.has(label := fields.label):  # type: ignore[arg-type]
        return None
    is_field = isinstance(label, str | int) and fields.has(str(label))
    if is_guess and is_field and not _may_be_class(fields.sample[str(label)]):
        return None  # known without a scan
    return fields.column("dataset.label", label)


def scalar_label(fields: FieldScanner) -> str | None:
    """The field that holds the label, if that is one value."""
    field = fields.label
    return field if field in fields.sample and not np.ndim(fields.sample[field]) else None


def lists_other_labels(fields: FieldScanner) -> bool:
    """Whether the first sample contradicts `targets` or the like, as after a target_transform."""
    if (listed := fields.offered_labels()) is None or (field := scalar_label(fields)) is None:
        return False
    is_name = listed.dtype.kind in "USO"  # a class name, where the sample may hold its id
    return listed.ndim == 1 and not is_name and bool(listed[0].item() != fields.sample[field])


def quantity_fault(wish: str, way_out: str) -> ConfigError:
    """The error for a setting `wish` that needs classes, when the label is a quantity."""
    return ConfigError(
        f"{wish} needs class labels, but the label was read as a quantity.\n{way_out}; or if the "
        "label's values are classes, set dataset.num_classes to their number."
    )


def class_names(dataset: object, classes: Classes) -> list[Cell]:
    """The dataset's `classes` attribute (as in torchvision), or else the label values."""
    while not hasattr(dataset, "classes") and (inner := wrapped(dataset)):
        dataset = inner[0]
    names = getattr(dataset, "classes", None)
    numbered = classes.values == list(range(len(classes.values)))
    fits = isinstance(names, list | tuple) and numbered and len(names) == len(classes.values)
    return list(names) if fits and names else classes.values


def _may_be_class(value: Sample) -> bool:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        value = value.item() if np.prod(value.shape) == 1 else None
    return isinstance(value, int | str) or (isinstance(value, float) and value in (0, 1))
