"""Checks the lengths of the training rows, and how much of their batches is padding."""

import numpy as np

from datamod.collate import Pack, Pad
from datamod.collate.axes import axis_of, length_along
from datamod.datasets.ready.scan import named_values
from datamod.epoch.plan import Epoch
from datamod.indices import Indices
from datamod.inspection.findings import CannotTell, Facts
from datamod.inspection.inspected import Inspected
from datamod.pipeline.factory import batch_size_of

MEASURED_SAMPLES = 4096
_WASTEFUL = 0.4  # the share of padding above which a remark is made
_BINS = 40


def describe_padding(inspected: Inspected, epoch: Epoch | None) -> Facts | None:
    """Returns the length and padding figures, or None if no field varies in length.

    `largest` is the index in the epoch of the batch with the most tokens, padding included.
    """
    with inspected.borrowed():
        collating = inspected.factory.collating("train")
        fields = collating.varying or collating.ragged
    if not fields or (epoch is not None and not len(epoch.rows)):
        return None
    lengths, sizes = _lengths(inspected, fields, epoch)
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
    if not is_known and batch_size_of(inspected.settings) is not None:
        inspected.log.gap("padding", "Skipped: only collate=pad and collate=pack are understood.")
    if waste > _WASTEFUL and inspected.settings.batch_sampler.name == "none":
        way_out = "collate=pack" if epoch is None else "batch_sampler=bucket or collate=pack"
        if epoch is not None and "attention_mask" in inspected.data.fields:  # for an encoder
            way_out = "batch_sampler=bucket"
        inspected.log.remark(
            "padding", f"{waste:.0%} of the training batches is padding.", f"Use {way_out}."
        )
    if cut:
        inspected.log.remark(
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


def _lengths(
    inspected: Inspected, fields: list[str], epoch: Epoch | None
) -> tuple[np.ndarray, Indices]:
    """Returns the lengths as [field, draw], and the batch sizes.

    Both cover the whole epoch, or only its start if samples must be read.
    """
    factory = inspected.factory
    measures = [getattr(inspected.columns.get(name), "lengths", None) for name in fields]
    if epoch is not None:
        rows, sizes = inspected.rows["train"][epoch.rows], epoch.sizes[epoch.sizes > 0]
        if all(measures) and factory.stages("train").sample is None:
            return np.array([measure()[rows] for measure in measures if measure]), sizes
        is_stated = inspected.data.input.kind == "audio" and factory.stages("train").sample is None
        is_sorted = inspected.settings.batch_sampler.name in ("bucket", "token_budget")
        if len(fields) == 1 and (is_stated or is_sorted):
            return factory.collating("train").lengths()[rows][None], sizes
    elif not inspected.data.is_stream:
        raise CannotTell("the epoch's rows are not known")
    drawn = None if epoch is None else epoch.rows
    read = inspected.samples(factory.view("train"), drawn, MEASURED_SAMPLES, 1.5)
    axes = {name: axis_of(factory.collating("train").axes, name) for name in fields}
    named = (named_values(each) for _, each in read)
    lengths = np.array([[length_along(axes[n], each[n]) for n in fields] for each in named])
    if epoch is None:
        sizes = np.full(len(lengths), batch_size_of(inspected.settings) or 1)
    if epoch is None or len(lengths) < len(epoch.rows):
        why = f"Partial: measured on the first {len(lengths):,} samples, as each has to be read."
        inspected.log.gap("padding and the largest batch", why)
    return lengths.T, np.diff(np.unique(np.r_[0, sizes.cumsum()].clip(max=len(lengths))))


def _histogram(lengths: Indices) -> tuple[Indices, Indices]:
    low, high = int(lengths.min()), int(lengths.max()) + 1
    step = -(-(high - low) // _BINS)
    return np.histogram(lengths, np.arange(low, high + step, step))  # type: ignore[return-value]
