"""Getting a value for every row of a user's dataset without reading its samples.

This works if the dataset holds arrays, or lists the values in an attribute, even under a Subset or
ConcatDataset. Otherwise these functions return None.
"""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from datamod.aliases import Cell
from datamod.indices import as_indices, length_of
from datamod.sources.columns import COLUMN_HOLDERS
from datamod.sources.ragged import Ragged
from datamod.sources.wrappers import reads_like


def column(dataset: object, name: str) -> np.ndarray | None:
    """Every row's value of a field, if the dataset holds that as an array."""
    return _in_row_order(dataset, partial(_named_column, name))


def attribute(dataset: object, name: str) -> np.ndarray | None:
    """The dataset's attribute of this name, if it has a value for each row."""
    return _in_row_order(dataset, lambda inner: getattr(inner, name, None))


def labels(dataset: object) -> np.ndarray | None:
    """Every row's label, if the dataset lists them, as torchvision datasets do in `targets`."""
    return _in_row_order(dataset, _targets)


def ragged_fields(dataset: Any) -> set[str]:
    if isinstance(dataset, Ragged):
        return {""}
    if reads_like(dataset, data.Subset):
        return ragged_fields(dataset.dataset)
    if reads_like(dataset, data.ConcatDataset):
        return set().union(*map(ragged_fields, dataset.datasets))
    held = _held(dataset).items()
    return {f"{key}.{rest}".rstrip(".") for key, part in held for rest in ragged_fields(part)}


def to_array(values: Cell) -> np.ndarray:
    """A tensor, list or pandas column as an array, without the extra axes of single values."""
    if isinstance(values, torch.Tensor):
        values = values.clone()  # numpy() would stop the user's tensor from being resized
        values = (values.float() if values.dtype == torch.bfloat16 else values).numpy(force=True)
    array = np.asarray(values)
    if array.dtype == object and len({isinstance(item, str) for item in array.flat}) == 1:
        array = np.array(array.tolist())  # pandas gives text, and some numbers, as objects
    return array.reshape(len(array)) if array.ndim > 1 and array.size == len(array) else array


def _in_row_order(dataset: Any, read: Callable[[object], Cell]) -> np.ndarray | None:
    """What `read` finds on the datasets under any Subset and ConcatDataset, in row order."""
    if reads_like(dataset, data.Subset):
        values, rows = _in_row_order(dataset.dataset, read), as_indices(dataset.indices)
        return None if values is None or rows is None else values[rows]
    if reads_like(dataset, data.ConcatDataset):
        parts = [_in_row_order(part, read) for part in dataset.datasets]
        return None if any(part is None for part in parts) else np.concatenate(parts)  # type: ignore[arg-type]
    values = read(dataset)
    if values is None or isinstance(values, str | dict) or length_of(values) != len(dataset):
        return None
    with suppress(TypeError, ValueError):
        return to_array(values)
    return None


def _targets(dataset: object) -> Cell:
    if getattr(dataset, "target_transform", None) is not None:
        return None
    listed = getattr(dataset, "targets", None)
    return getattr(dataset, "labels", None) if listed is None else listed


def _named_column(name: str, dataset: Any) -> Cell:
    if name in (getattr(dataset, "column_names", None) or ()):  # a Hugging Face dataset
        return dataset[name][:]
    if not name and isinstance(dataset, np.ndarray | torch.Tensor):
        return dataset
    held, (first, _, rest) = _held(dataset), name.partition(".")
    if first in held and isinstance(dataset, data.StackDataset):
        return column(held[first], rest)
    return held.get(name)


def _held(dataset: object) -> dict[str, Cell]:
    """The columns of an ArrayDataset, TensorDataset or StackDataset, by name or position."""
    for kind, holder in COLUMN_HOLDERS:
        if reads_like(dataset, kind):
            held = getattr(dataset, holder)
            return held if isinstance(held, dict) else {str(n): c for n, c in enumerate(held)}
    return {}
