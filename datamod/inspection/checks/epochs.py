"""The indices that a training epoch would draw, for the checks of sampling, padding and ranks."""

from datamod.epoch.plan import Epoch, NotRows
from datamod.inspection.findings import CannotTell
from datamod.inspection.inspected import Inspected

# Limits on running a sampler. A draw is one item from it: an index, or a batch of indices.
MAX_DRAWS, DRAWING_SECONDS = 20_000_000, 3.0


def plan_epoch(inspected: Inspected, world_size: int) -> Epoch:
    """Returns the first training epoch of all `world_size` ranks, without reading a sample.

    Past the limits above it has only the first draws. Raises `CannotTell` for a stream, or for a
    sampler whose keys are not integers.
    """
    if inspected.data.is_stream:
        raise CannotTell("a stream decides its own order")
    with inspected.borrowed():  # restores the state of the user's sampler afterwards
        plan = inspected.factory.loader("train", rank=0, world_size=world_size).plan()
        assert plan is not None  # only a stream has none
        try:
            epoch = plan.whole_epoch(0, MAX_DRAWS, DRAWING_SECONDS)
        except NotRows as reason:
            raise CannotTell(str(reason)) from None
    if epoch.repeated is None:  # unknown, because the sampler pads and shards by itself
        inspected.log.gap(
            "sampling",
            f"Partial: the sampler shards itself, so the draws, padding and dropped rows are those "
            f"of rank {plan.seed_rank} alone, out of {plan.replicas}.",
        )
    return epoch
