"""Measures how fast the training loader delivers batches without a model."""

from itertools import chain, repeat
from time import perf_counter

from datamod.aliases import Batch
from datamod.epoch.plan import Epoch
from datamod.inspection.checks.batches import leaves
from datamod.inspection.findings import CannotTell, Facts
from datamod.inspection.inspected import Inspected
from datamod.inspection.speed_advice import speed_advice
from datamod.pipeline.factory import batch_size_of

_SECONDS = 1.0
_SETTLING_SECONDS = 4.0  # the longest wait for num_workers=auto to finish tuning
_EPOCHS = 3
_NO_BATCH = object()


def describe_engine(inspected: Inspected, epoch: Epoch | None) -> Facts:
    """Returns how the loader reads (its route), its measured speed, and advice to speed it up."""
    with inspected.loader("train", tunes=True) as loader:
        is_tuned, began = loader.route().is_tuned, perf_counter()
        batches = chain.from_iterable(repeat(loader, _EPOCHS))
        if (first := next(batches, _NO_BATCH)) is _NO_BATCH:
            raise CannotTell("training has no batch")
        start = now = perf_counter()
        waited, steps, is_settling = start - began, 0, is_tuned
        rate = 1 / waited
        for _ in batches:
            steps, now = steps + 1, perf_counter()
            rate = steps / (now - start)
            if is_settling and not loader.stats().is_tuning:  # restart the clock
                start, steps, is_settling = now, 0, False
            elif now - start > (_SETTLING_SECONDS if is_settling else _SECONDS):
                break
        if is_settling:
            inspected.log.gap(
                "speed",
                "Partial: num_workers=auto had not settled yet, so a longer run may be faster.",
            )
        return {
            "path": loader.route().in_words(),
            "first_batch_seconds": waited,
            "batches_per_second": rate,
            "samples_per_second": rate * _rows_in(inspected, epoch, first),
            "settled": not is_settling,
            "advice": speed_advice(inspected.factory, loader),
        }


def _rows_in(inspected: Inspected, epoch: Epoch | None, batch: Batch) -> float:
    if epoch is not None and len(epoch.sizes):
        return float(epoch.sizes.mean())
    if (size := batch_size_of(inspected.settings)) is None:
        return 1
    counts = (len(value) for _, value in leaves(batch) if getattr(value, "ndim", 0))
    return min(size, min(counts, default=size))
