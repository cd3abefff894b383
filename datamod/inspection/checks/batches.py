"""Checks the batches' fields, dtypes, values and size."""

from collections.abc import Iterator
from itertools import islice

import numpy as np
import torch

from datamod.aliases import Batch
from datamod.epoch.plan import Epoch
from datamod.inspection.findings import CannotTell, Facts, abbreviate
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected, normalisers
from datamod.nested import Path, dotted, keys_of, part_of
from datamod.pipeline.factory import batch_size_of

LOOKED_AT = 3  # the number of batches read in each pass
FILL_IN = "Fill those values in, or leave their rows out."
_MAX_FIELDS = 16  # a longer list or tuple is one field's values, not separate fields


def leaves(value: Batch, path: Path = ()) -> Iterator[tuple[str, Batch]]:
    """Yields the dotted name and the value of each field in a nested batch."""
    keys = keys_of(value)
    is_listed = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    holds_values = is_listed and (len(value) > _MAX_FIELDS or all(map(np.isscalar, value)))
    if keys is None or (path and type(value) is list) or holds_values:
        yield dotted(path), value
    else:
        for key in keys:
            yield from leaves(part_of(value, key), (*path, key))


def describe_structure(inspected: Inspected) -> Facts:
    """Returns the fields of each split's first batches.

    `varies` lists the axes whose sizes differ between those batches.
    """
    found, not_finite = {}, {}
    for split in inspected.splits:
        with inspected.loader(split) as loader:
            batches = list(islice(loader, LOOKED_AT))
        if not batches:
            inspected.log.finding("no_batches", f"{split} gives no batch.", "Check its source.")
            continue
        fields: dict[str, list[Batch]] = {}
        for name, value in (leaf for batch in batches for leaf in leaves(batch)):
            fields.setdefault(name, []).append(value)
        found[split] = {
            "container": type(batches[0]).__name__,
            "fields": [_field(name, values) for name, values in fields.items()],
        }
        not_finite[split] = [name for name in fields if holds_not_finite(name, fields[name])]
    _report_not_finite(inspected, not_finite)
    _compare_dtypes(inspected, found)
    _compare_scaling(inspected)
    return found


def _field(name: str, values: list[Batch]) -> Facts:
    first = values[0]
    is_array = isinstance(first, torch.Tensor | np.ndarray)
    shapes = [_shape(value) for value in values]
    entry = {
        "name": name,
        "dtype": str(first.dtype).removeprefix("torch.") if is_array else type(first).__name__,
        "shape": shapes[0],
        "varies": [n for n, sizes in enumerate(zip(*shapes)) if len(set(sizes)) > 1],
        "range": None,
    }
    arrays = [as_array(value).reshape(-1) for value in values if is_array]
    if arrays := [array for array in arrays if array.size and array.dtype.kind in "biuf"]:
        ends = np.array([(array.min(), array.max()) for array in arrays])
        entry["range"] = [ends.min().item(), ends.max().item()]
    return entry


def _report_not_finite(inspected: Inspected, fields: dict[str, list[str]]) -> None:
    """Logs a single finding, because a collate that does not stack gives a field for each row."""
    if known := inspected.not_finite_columns:  # reported already; derived fields may repeat them
        others = inspected.columns.keys() - known
        fields = {split: [n for n in names if n in others] for split, names in fields.items()}
    if splits := [split for split in fields if fields[split]]:
        names = list(dict.fromkeys(name or "the sample" for s in splits for name in fields[s]))
        message = f"Batches of {' and '.join(splits)} hold NaN or infinity in {abbreviate(names)}."
        inspected.log.finding("not_finite", message, FILL_IN)


def is_not_finite(name: str, array: np.ndarray) -> np.ndarray:
    """Returns where the array is NaN or infinite. A field named as a mask may hold infinity."""
    return np.isnan(array) if "mask" in name.lower() else ~np.isfinite(array)


def holds_not_finite(name: str, value: Batch) -> bool:
    """Returns whether `is_not_finite` holds anywhere in a nested value."""
    if isinstance(value, torch.Tensor | np.ndarray | np.floating | float):
        array = as_array(value)
        return array.dtype.kind == "f" and bool(is_not_finite(name, array).any())
    keys = keys_of(value) or ()
    return any(holds_not_finite(f"{name}.{key}", part_of(value, key)) for key in keys)


def _shape(value: Batch) -> list[int]:
    if isinstance(value, torch.Tensor | np.ndarray):
        return list(as_array(value).shape if getattr(value, "is_nested", 0) else value.shape)
    return [len(value)] if isinstance(value, list | tuple) else []


def _compare_dtypes(inspected: Inspected, found: Facts) -> None:
    """Reports dtypes that differ from train's, as when only training has a transform."""
    dtypes = {s: {field["name"]: field["dtype"] for field in found[s]["fields"]} for s in found}
    trained = dtypes.pop("train", {})
    differing: dict[tuple[str, str, str], list[str]] = {}
    for split, fields in dtypes.items():
        for name, dtype in fields.items():
            if trained.get(name, dtype) != dtype and not inspected.is_label(name):
                differing.setdefault((trained[name], dtype, split), []).append(name)
    for (own, other, split), names in differing.items():
        subject = f"{abbreviate(names)} {'are' if names[1:] else 'is'}"
        inspected.log.finding(
            "dtype_differs",
            f"{subject} {own} in train, but {other} in {split}.",
            "Give transform.eval the conversion and scaling that transform.train has.",
        )


def _compare_scaling(inspected: Inspected) -> None:
    def figures(holder: object) -> list[tuple[tuple[float, ...], ...]]:
        return [
            tuple(tuple(as_array(v).astype(float).ravel().round(4)) for v in (s.mean, s.std))
            for s in normalisers(holder)
        ]

    def scaling(split: str) -> list[tuple[tuple[float, ...], ...]]:
        parts = inspected.data.parts
        # A dataset may hold one Normalize under several names, as torchvision's do.
        own = sorted(set(figures(parts.get(split, parts["train"]))))
        return own + [each for stage in inspected.factory.stages(split) for each in figures(stage)]

    if differing := [split for split in inspected.splits[1:] if scaling(split) != scaling("train")]:
        inspected.log.finding(
            "scaling_differs",
            f"train does not have the same Normalize as {' and '.join(differing)}.",
            "Use one mean and std in transform.train, transform.eval and each part's transform.",
        )


def describe_largest(inspected: Inspected, epoch: Epoch | None, place: int | None) -> Facts:
    """Builds the epoch's largest batch, and returns its rows, bytes and shapes.

    `place` is its index in the epoch; None takes the batch with the most rows.
    """
    if epoch is None or not len(epoch.rows):
        raise CannotTell("the epoch's batches are not known in advance")
    starts, sizes = epoch.starts[epoch.sizes > 0], epoch.sizes[epoch.sizes > 0]
    place = int(sizes.argmax()) if place is None else place
    rows = epoch.rows[starts[place] :][: sizes[place]]
    if batch_size_of(inspected.settings) is None:
        batch = dict(inspected.samples(inspected.factory.view("train"), rows, 1, 1)).get(rows[0])
    else:
        batch = inspected.batch_of(rows)
    arrays = dict(_arrays(batch))
    return {
        "rows": len(rows),
        "bytes": sum(as_array(v).size * v.dtype.itemsize for v in arrays.values()),
        "shapes": {name: _shape(value) for name, value in leaves(batch) if _shape(value)},
    }


def _arrays(value: Batch, path: Path = ()) -> Iterator[tuple[Path, Batch]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
    for key in keys_of(value) or ():
        yield from _arrays(part_of(value, key), (*path, key))
