"""Which indices a rank reads at each step of an epoch.

All ranks see one global order of draws. A draw is a row, or a whole batch if a batch sampler
makes the batches. Each step takes the next group of draws, and each rank strides over the group.
"""

from collections.abc import Iterator
from itertools import chain, islice
from typing import Any

import numpy as np
from torch.utils import data

from datamod.batch_samplers import ArrayBatchSampler
from datamod.epoch.position import Group, Mark, Task
from datamod.epoch.replay import Replay
from datamod.randomness.permutations import Order, regroup
from datamod.randomness.seeding import derive
from datamod.samplers import BatchSampler, SequentialSampler, as_array_sampler

_SPARES = 32


def is_plain_batching(batch_sampler: Any) -> bool:
    kind = type(batch_sampler)
    cuts = getattr(kind, "__iter__", None) in (data.BatchSampler.__iter__, BatchSampler.__iter__)
    return cuts and kind.__len__ is data.BatchSampler.__len__


def replicas_of(sampler: Any) -> int:
    """The number of ranks that a sampler shards itself over, or 0 if it does not."""
    if isinstance(sampler, data.DistributedSampler):
        return getattr(sampler, "num_replicas", 1)
    counts = (getattr(sampler, name, None) for name in ("num_replicas", "world_size"))
    count = next((each for each in counts if isinstance(each, int)), 0)
    return count if count > 1 and isinstance(getattr(sampler, "rank", None), int) else 0


class Plan:
    def __init__(
        self,
        index_sampler: Any,
        batched: bool,
        seed: int | None = None,
        rank: int = 0,
        world_size: int = 1,
        training: bool | None = None,
    ) -> None:
        self.source, self.batched, self.seed = index_sampler, batched, seed
        self.batch_size: int | None = None
        self.drop_last = batched and getattr(index_sampler, "drop_last", False) is True
        if batched and is_plain_batching(index_sampler):
            self.source, self.batch_size = index_sampler.sampler, index_sampler.batch_size
        draws_batches = batched and self.batch_size is None
        # The source and the sampler inside it: either may want the epoch, or be sharded already.
        inner = getattr(self.source, "sampler", None) if draws_batches else None
        self.samplers = [self.source] if inner is None else [self.source, inner]
        self.ours = as_array_sampler(self.samplers[-1], seeded=seed is not None)
        regroups = getattr(type(self.source), "__iter__", None) is ArrayBatchSampler.__iter__
        self.regroups = regroups and seed is not None
        if draws_batches and not self.regroups:
            self.ours = None
        self.seeks = seed is not None and self.ours is not None

        sharder = next(filter(replicas_of, self.samplers), None)
        self.rank, self.world_size = (0, 1) if sharder is not None else (rank, world_size)
        self.presharded = sharder is not None
        self.seed_rank = getattr(sharder, "rank", rank)
        self.replicas = replicas_of(sharder) or world_size
        if training is None:
            in_order = isinstance(self.ours, SequentialSampler) and not draws_batches
            training = self.drop_last or not (in_order or getattr(sharder, "shuffle", 1) is False)
        self.training = training
        self.width = (self.batch_size or 1) * self.world_size

    def __len__(self) -> int:
        return self.steps_in(len(self.source))

    def steps_in(self, draws: int) -> int:
        return count_steps(draws, self.width, self.drop_last, 0 if self.training else self.rank)

    @property
    def is_settled(self) -> bool:
        """Whether batches are of one size, and nobody could tell if they were drawn early."""
        is_private = self.seed is not None or getattr(self.ours, "generator", None) is None
        return self.ours is not None and self.batch_size is not None and is_private

    @property
    def wants_epoch(self) -> bool:
        return any(hasattr(sampler, "set_epoch") for sampler in self.samplers)

    def tell_epoch(self, epoch: int) -> None:
        for sampler in self.samplers:
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)

    def sampler_epochs(self) -> list[Any]:
        return [getattr(sampler, "epoch", None) for sampler in self.samplers]

    def tasks(self, start: Mark) -> Iterator[Task]:
        """This rank's tasks from `start` on."""
        if self.seed is not None:
            self.tell_epoch(start.epoch)
        if self.seeks or self.regroups:
            order = self.order(start.epoch)
            head = order[: self.world_size].tolist()
            return self._share(self._seek(order, start.position), start, head)
        replay = Replay(self, start)
        return self._share(replay.groups(), start, replay.head)

    def with_spares(self, start: Mark) -> tuple[Iterator[Task], list[Any]]:
        """The tasks, and some of the epoch's batches that can stand in for one that empties."""
        tasks = self.tasks(start)
        if not self.seeks:
            first = list(islice(tasks, _SPARES))
            return chain(first, tasks), [indices for indices, _ in first]
        order, size = self.order(start.epoch), self.batch_size
        starts = np.linspace(0, max(len(order) - (size or 1), 0), _SPARES).astype(int)
        spares = [order[at : at + (size or 1)] for at in np.unique(starts) if len(order)]
        return tasks, spares if size else [spare.tolist()[0] for spare in spares]

    def settle(self, left: Mark) -> None:
        """Put a sampler's own state where the epoch that ended at `left` had put it."""
        if left.detail and not (self.seeks or self.regroups):
            if self.seed is not None:
                self.tell_epoch(left.epoch)
            Replay(self, left).settle()

    def order(self, epoch: int) -> Order:
        key = derive(self.seed or 0, "order", epoch)
        if not self.regroups:
            assert self.ours is not None
            return self.ours.checked_order(key)
        batches = self.source.epoch_batches(key)
        return Order(len(batches), lambda at: np.fromiter((batches[n] for n in at), object))

    def _seek(self, order: Order, position: int) -> Iterator[Group]:
        last_start = len(order) - (self.width if self.drop_last else 1)
        for group in regroup(order.blocks(position), self.width):
            position += self.width
            yield group, position > last_start, None

    def _share(self, groups: Iterator[Group], start: Mark, head: list[Any]) -> Iterator[Task]:
        epoch, step, position = start[:3]
        rank, world_size, size = self.rank, self.world_size, self.batch_size
        for group, last, detail in groups:
            position += len(group)
            if len(group) < self.width:
                if self.drop_last:
                    return
                if self.training:
                    group = even_out(group, head, world_size)
            if world_size > 1 and not len(group := group[rank::world_size]):
                return
            if size is None:
                group = group[0] if isinstance(group, list) else group.tolist()[0]
            step += 1
            yield group, tuple.__new__(Mark, (epoch, step, position, last, detail))  # half the time


def count_steps(draws: int, width: int, drop_last: bool, first: int) -> int:
    """Groups of `width` in `draws`; a short one counts if it reaches position `first`."""
    return draws // width if drop_last else max(0, -(-(draws - first) // width))


def even_out(group: Any, head: list[Any], world_size: int) -> Any:
    """Top up the last group with the epoch's first draws, or its own, to a draw for each rank."""
    if not (missing := -len(group) % world_size):
        return group
    draws = group if isinstance(group, list) else group.tolist()
    return draws + ((head or draws) * missing)[:missing]
