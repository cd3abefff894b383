"""Computes a training epoch's rows from the loader's plan, without reading a sample."""

from datamod.epoch.plan import Epoch, NotRows
from datamod.inspection.findings import CannotTell
from datamod.inspection.inspected import Inspected

MAX_DRAWS, DRAWING_SECONDS = 20_000_000, 3.0


def plan_epoch(inspected: Inspected, world_size: int) -> Epoch:
    """Returns the first training epoch on `world_size` ranks, or its start if it is too long."""
    if inspected.data.is_stream:
        raise CannotTell("a stream decides its own order")
    with inspected.borrowed():
        plan = inspected.factory.loader("train", 0, world_size).plan()
        assert plan is not None
        try:
            epoch = plan.whole_epoch(0, MAX_DRAWS, DRAWING_SECONDS)
        except NotRows as reason:
            raise CannotTell(str(reason)) from None
    if epoch.repeated is None:
        inspected.log.gap(
            "sampling",
            f"Partial: the sampler shards itself, so the draws, padding and dropped rows are those "
            f"of rank {plan.seed_rank} alone, out of {plan.replicas}.",
        )
    return epoch
