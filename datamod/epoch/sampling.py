"""Classifying a loader's sampler, and counting the draws (indices or whole batches) in a step."""

from typing import Any

from torch.utils import data

from datamod import state_codec
from datamod.batch_samplers import ArrayBatchSampler
from datamod.randomness.rewinder import runs_out
from datamod.samplers import BatchSampler, SequentialSampler, as_array_sampler


def is_plain_batching(batch_sampler: Any) -> bool:
    """Whether a batch sampler only cuts its sampler's indices into batches, as torch's does."""
    kind = type(batch_sampler)
    if getattr(kind, "__iter__", None) not in (data.BatchSampler.__iter__, BatchSampler.__iter__):
        return False
    return kind.__len__ is data.BatchSampler.__len__


def replicas_of(sampler: object) -> int:
    """The number of ranks that a sampler shards itself over, or 0 if it does not."""
    if isinstance(sampler, data.DistributedSampler):
        return getattr(sampler, "num_replicas", 1)
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
    count = next((each for each in counts if isinstance(each, int)), 0)
    return count if count > 1 and isinstance(getattr(sampler, "rank", None), int) else 0


class Sampling:
    """The properties of a loader's sampler that `Plan` and `Replay` both need.

    Attributes:
        source: what gives the draws: the sampler, or a batch sampler that makes its own batches.
        samplers: the source, and the sampler inside it if it has one.
        ours: the innermost sampler as an `ArraySampler`, or None if it cannot be read as one.
        draws_batches: whether each draw is a whole batch, from a custom batch sampler.
        batch_size: None if each draw is a whole batch, or batching is off.
        width: the number of draws in one step, over all ranks.
        seeks: whether any position in an epoch can be computed from the seed.
        regroups: whether the source is a batch sampler that computes its batches from the seed.
        is_one_shot: whether the source is a generator or a built-in iterator, so that a draw that
            is read ahead and never delivered is lost.
        may_peek: whether to draw one step ahead, which shows that a step is the last, and lets the
            sampler run to its end even with no prefetch.
        presharded: whether the sampler shards itself over `replicas` ranks. `world_size` is then 1.
        training: whether a short last step is padded, so that all ranks take equally many steps.
        in_blocks: whether each rank takes a contiguous block of a step's draws. The last step is
            then padded to full size.
    """

    def __init__(
        self,
        index_sampler: Any,
        batched: bool,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        training: bool | None = None,
        in_blocks: bool = False,
    ) -> None:
        self.source, self.batched, self.seed = index_sampler, batched, seed
        self.batch_size: int | None = None
        self.drop_last = batched and getattr(index_sampler, "drop_last", False) is True
        if batched and is_plain_batching(index_sampler):
            self.source, self.batch_size = index_sampler.sampler, index_sampler.batch_size
        self.draws_batches = draws_batches = batched and self.batch_size is None
        # The source and the sampler inside it: either may have set_epoch, or shard itself.
        inner = getattr(self.source, "sampler", None) if draws_batches else None
        self.samplers = [self.source] if inner is None else [self.source, inner]
        self.ours = as_array_sampler(self.samplers[-1], seeded=seed is not None)
        can_regroup = getattr(type(self.source), "__iter__", None) is ArrayBatchSampler.__iter__
        self.regroups = can_regroup and seed is not None
        if draws_batches and not self.regroups:
            self.ours = None
        self.seeks = seed is not None and self.ours is not None
        self.is_one_shot = runs_out(self.source) and self.stateful_sampler() is None
        self.may_peek = seed is not None and not self.is_one_shot

        sharder = next(filter(replicas_of, self.samplers), None)
        self.presharded = sharder is not None
        self.rank, self.world_size = (0, 1) if self.presharded else (rank, world_size)
        self.seed_rank = getattr(sharder, "rank", rank)
        self.replicas = replicas_of(sharder) or world_size
        if training is None:
            is_sequential = isinstance(self.ours, SequentialSampler) and not draws_batches
            is_in_order = is_sequential or getattr(sharder, "shuffle", None) is False
            training = self.drop_last or not is_in_order
        self.in_blocks = in_blocks and self.world_size > 1
        self.training = training or self.in_blocks
        self.width = (self.batch_size or 1) * self.world_size

    def stateful_sampler(self) -> state_codec.Stateful | None:
        """The sampler that saves its own state, or None."""
        return next(filter(state_codec.is_stateful, self.samplers), None)

    @property
    def differs_by_rank(self) -> bool:
        """Whether each rank may need its own saved state to resume."""
        if self.world_size > 1 or self.seeks or self.regroups:
            return False
        is_stock = getattr(type(self.source), "__iter__", None) is data.DistributedSampler.__iter__
        follows_epoch = is_stock or isinstance(self.ours, SequentialSampler)
        return not follows_epoch or self.stateful_sampler() is not None

    @property
    def wants_epoch(self) -> bool:
        return any(hasattr(sampler, "set_epoch") for sampler in self.samplers)

    def tell_epoch(self, epoch: int) -> None:
        """Call `set_epoch` on the samplers that have it."""
        for sampler in self.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def sampler_epochs(self) -> list[object]:
        """Each sampler's `epoch` attribute, or None where it has none."""
        return [getattr(sampler, "epoch", None) for sampler in self.samplers]
