"""A training epoch as row numbers, worked out from the plan without reading a sample."""

import time
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamod.epoch.plan import Plan
from datamod.epoch.position import Mark
from datamod.epoch.replay import Replay
from datamod.indices import Indices
from datamod.inspection.findings import CannotTell
from datamod.inspection.inspected import Inspected
from datamod.randomness.seeding import derive
from datamod.sources.ragged import Ragged, spans

MAX_DRAWS, _SECONDS = 20_000_000, 3.0
_DRAWN_AT_ONCE = 1024


@dataclass
class Epoch:
    """All ranks' batches in the order of their steps. Rows are positions in the training view."""

    rows: Indices
    sizes: Indices  # of each batch
    draws: int  # rows or whole batches, as the sampler gave them
    dropped: int  # rows, by drop_last
    repeated: int | None  # rows, to even out the ranks; unknown if the sampler shards itself
    is_whole: bool

    @property
    def starts(self) -> Indices:
        return self.sizes.cumsum() - self.sizes


def plan_epoch(inspected: Inspected, world_size: int) -> Epoch:
    if inspected.data.is_stream:
        raise CannotTell("a stream decides its own order")
    with inspected.borrowed():
        plan = inspected.factory.loader("train", 0, world_size).plan()
        assert plan is not None
        width, ranks, drops = plan.width, plan.world_size, plan.drop_last
        draws, is_whole = draws_of(plan, 0, MAX_DRAWS)
    # The arithmetic of `Plan.tasks`, for all ranks at once.
    count = len(draws)
    kept = count // width * width if drops or not is_whole else count
    order = np.r_[np.arange(kept), np.arange(-kept % ranks) % max(min(count, ranks), 1)]
    full = len(order) // width * width
    by_rank = np.r_[
        order[:full].reshape(-1, width // ranks, ranks).swapaxes(1, 2).reshape(-1),
        order[full:].reshape(-1, ranks).T.reshape(-1),
    ]
    lengths = draws.lengths
    sizes = lengths[by_rank]
    rows = draws.values[spans(draws.offsets[by_rank], sizes)]
    if plan.batch_size is not None:
        last = [(len(order) - full) // ranks] * ranks * (len(order) > full)
        sizes = np.r_[np.full(full // plan.batch_size, plan.batch_size), last].astype(np.int64)
    dropped, repeated = int(lengths[kept:].sum()) * is_whole, int(lengths[order[kept:]].sum())
    if is_one_share := plan.presharded and plan.replicas > 1:
        inspected.log.gap(
            "sampling",
            f"Partial: the sampler shards itself, so the draws, padding and dropped rows are those "
            f"of rank {plan.seed_rank} alone, out of {plan.replicas}.",
        )
    return Epoch(rows, sizes, count, dropped, None if is_one_share else repeated, is_whole)


def draws_of(plan: Plan, epoch: int, most: int) -> tuple[Ragged, bool]:
    """The rows of each draw in the global order, and whether that is all of the epoch."""
    plan.tell_epoch(epoch)
    if plan.regroups:
        return plan.source.epoch_batches(derive(plan.seed or 0, "order", epoch)), True
    if plan.seeks:
        order = plan.order(epoch)
        rows = order[: min(most, len(order))]
        return Ragged.from_flat(rows, np.ones(len(rows), np.int64)), len(rows) == len(order)
    plan.width, plan.drop_last = _DRAWN_AT_ONCE, False
    drawn: list[Any] = []
    deadline = time.monotonic() + _SECONDS
    for group, is_last, _ in Replay(plan, Mark(epoch)).groups():
        drawn.extend(group)
        if not is_last and (len(drawn) >= most or time.monotonic() > deadline):
            return _as_rows(drawn), False
    return _as_rows(drawn), True


def _as_rows(drawn: list[Any]) -> Ragged:
    try:
        if drawn and np.ndim(drawn[0]):
            rows, lengths = np.concatenate(drawn), np.fromiter(map(len, drawn), np.int64)
        else:
            rows, lengths = np.array(drawn or np.empty(0, int)), np.ones(len(drawn), np.int64)
        if rows.dtype.kind in "iu" and rows.ndim == 1:
            return Ragged.from_flat(rows.astype(np.int64), lengths)
    except (TypeError, ValueError):
        pass
    raise CannotTell("the sampler's keys are not row numbers")
