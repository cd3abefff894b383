"""What a batch looks like, how much of it is padding, and how large it gets."""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from datamod.collate import Pack, Pad
from datamod.collate.structure import Path, dotted, keys_of, part_of
from datamod.config.factory import batch_size_of
from datamod.datasets.fields import named_values
from datamod.inspection.epochs import Epoch
from datamod.inspection.findings import CannotTell
from datamod.inspection.hashing import as_array
from datamod.inspection.subject import Subject
from datamod.orders import Indices

LOOKED_AT = 4  # batches, in each pass that really reads
MEASURED_SAMPLES = 4096
_MAX_FIELDS = 16  # a longer list is a sequence of values
_WASTEFUL = 0.4
_BINS = 40


def leaves(value: Any, path: Path = ()) -> Iterator[tuple[str, Any]]:
    keys = keys_of(value)
    is_listed = isinstance(value, list | tuple) and not hasattr(value, "_fields")
    holds_values = is_listed and (len(value) > _MAX_FIELDS or all(map(np.isscalar, value)))
    if keys is None or (path and type(value) is list) or holds_values:
        yield dotted(path), value
    else:
        for key in keys:
            yield from leaves(part_of(value, key), (*path, key))


def describe_structure(subject: Subject) -> dict[str, Any]:
    """Of the first batches of each split. An axis that differs between them is None."""
    found = {}
    for split in subject.splits:
        with subject.loader(split) as loader:
            batches = list(islice(loader, LOOKED_AT))
        if not batches:
            subject.log.finding("no_batches", f"{split} gives no batch.", "Check its source.")
            continue
        fields: dict[str, list[Any]] = {}
        for name, value in (leaf for batch in batches for leaf in leaves(batch)):
            fields.setdefault(name, []).append(value)
        found[split] = {
            "container": type(batches[0]).__name__,
            "fields": [_field(subject, split, name, values) for name, values in fields.items()],
        }
    _compare_splits(subject, found)
    return found


def _field(subject: Subject, split: str, name: str, values: list[Any]) -> dict[str, Any]:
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
        is_mask = "mask" in name.lower() and not np.isnan(ends).any()  # -inf is usual there
        if not (np.isfinite(ends).all() or is_mask):
            subject.log.finding(
                "not_finite",
                f"Batches of {split} hold NaN or infinity in {name or 'the sample'!r}.",
                "Fill those values in, or leave their rows out.",
            )
    return entry


def _shape(value: Any) -> list[int]:
    if isinstance(value, torch.Tensor | np.ndarray):
        return list(as_array(value).shape if getattr(value, "is_nested", 0) else value.shape)
    return [len(value)] if isinstance(value, list | tuple) else []


def _compare_splits(subject: Subject, found: dict[str, Any]) -> None:
    """A transform that was given for training only."""
    trained = {field["name"]: field for field in found.get("train", {}).get("fields", ())}
    for split in [each for each in found if each != "train"]:
        for field in found[split]["fields"]:
            own = trained.get(field["name"])
            if own is None or own["dtype"] == field["dtype"] or subject.is_label(own["name"]):
                continue
            subject.log.finding(
                "dtype_differs",
                f"{own['name']!r} is {own['dtype']} in train, but {field['dtype']} in {split}.",
                "Give transform.eval the conversion and scaling that transform.train has.",
            )


def describe_padding(subject: Subject, epoch: Epoch | None) -> dict[str, Any] | None:
    """None if no field varies in length. `largest` is that batch's place in the epoch."""
    with subject.borrowed():
        collating = subject.factory.collating("train")
        fields = collating.varying or collating._raw.ragged
    if not fields or (epoch is not None and not len(epoch.rows)):
        return None
    lengths, sizes = _lengths(subject, fields, epoch)
    collate, longest = collating.collate, lengths.max(axis=0)
    counts, edges = _histogram(longest)
    entry = {
        "fields": fields,
        "shortest": longest.min(),
        "median": np.median(longest),
        "longest": longest.max(),
        "histogram": {"counts": counts, "edges": edges},
    }
    is_known = isinstance(collate, Pad | Pack)
    limit = (getattr(collate, "max_length", None) if is_known else None) or longest.max()
    lengths, starts = np.minimum(lengths, limit), sizes.cumsum() - sizes
    real = slots = np.add.reduceat(lengths, starts, axis=1)
    if isinstance(collate, Pad):
        widths = np.maximum.reduceat(lengths, starts, axis=1)
        widths[:] = widths.max(axis=0) if collate.shared else widths
        slots = sizes * np.minimum(
            widths + -widths % collate.multiple_of, collate.max_length or np.inf
        )
    waste, cut = 1 - real.sum() / slots.sum() if slots.any() else 0.0, int((longest > limit).sum())
    if not is_known and batch_size_of(subject.settings) is not None:
        subject.log.gap("padding", "Skipped: only collate=pad and collate=pack are understood.")
    if waste > _WASTEFUL and subject.settings.batch_sampler.name == "none":
        way_out = "collate=pack" if epoch is None else "batch_sampler=bucket or collate=pack"
        subject.log.remark(
            "padding", f"{waste:.0%} of the training batches is padding.", f"Use {way_out}."
        )
    if cut:
        subject.log.remark(
            "truncated",
            f"{cut:,} of {len(longest):,} rows are cut to the length {limit:,}.",
            "Raise collate.max_length to keep them whole.",
        )
    totals = slots.sum(axis=0)
    return entry | {
        "waste": waste if is_known else None,
        "truncated": cut,
        "most_tokens": int(totals.max()),
        "largest": int(totals.argmax()),
    }


def _lengths(subject: Subject, fields: list[str], epoch: Epoch | None) -> tuple[Any, Indices]:
    """Lengths [field, draw] and batch sizes: of the whole epoch, unless samples must be read."""
    factory = subject.factory
    measures = [getattr(subject.columns.get(name), "lengths", None) for name in fields]
    if epoch is not None:
        rows, sizes = subject.rows["train"][epoch.rows], epoch.sizes[epoch.sizes > 0]
        if all(measures) and factory.stages("train").sample is None:
            return np.array([measure()[rows] for measure in measures if measure]), sizes
        if len(fields) == 1 and subject.settings.batch_sampler.name in ("bucket", "token_budget"):
            return factory.collating("train").lengths()[rows][None], sizes
    elif not subject.data.is_stream:
        raise CannotTell("the epoch's rows are not known")
    read = subject.samples(factory.view("train"), epoch and epoch.rows, MEASURED_SAMPLES, 1.5)
    lengths = np.array([[len(named_values(each)[name]) for name in fields] for _, each in read])
    if epoch is None:
        sizes = np.full(len(lengths), batch_size_of(subject.settings) or 1)
    if epoch is None or len(lengths) < len(epoch.rows):
        why = f"Partial: measured on the first {len(lengths):,} samples, as each has to be read."
        subject.log.gap("padding and the largest batch", why)
    return lengths.T, np.diff(np.unique(np.r_[0, sizes.cumsum()].clip(max=len(lengths))))


def _histogram(lengths: Indices) -> tuple[Indices, Indices]:
    low, high = int(lengths.min()), int(lengths.max()) + 1
    step = -(-(high - low) // _BINS)
    return np.histogram(lengths, np.arange(low, high + step, step))  # type: ignore[return-value]


def describe_largest(subject: Subject, epoch: Epoch | None, place: int | None) -> dict[str, Any]:
    """That batch is really made, so that its bytes are measured."""
    if epoch is None or not len(epoch.rows):
        raise CannotTell("the epoch's batches are not known in advance")
    starts, sizes = epoch.starts[epoch.sizes > 0], epoch.sizes[epoch.sizes > 0]
    place = int(sizes.argmax()) if place is None else place
    rows = epoch.rows[starts[place] :][: sizes[place]]
    if batch_size_of(subject.settings) is None:
        batch = next(
            iter(dict(subject.samples(subject.factory.view("train"), rows, 1, 1)).values())
        )
    else:
        batch = subject.batch_of(rows)
    arrays = dict(_arrays(batch))
    return {
        "rows": len(rows),
        "bytes": sum(as_array(v).size * v.dtype.itemsize for v in arrays.values()),
        "shapes": {name: _shape(value) for name, value in leaves(batch) if _shape(value)},
    }


def _arrays(value: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(value, torch.Tensor | np.ndarray):
        yield path, value
    for key in keys_of(value) or ():
        yield from _arrays(part_of(value, key), (*path, key))
