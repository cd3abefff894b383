"""Which indices a rank reads at each step of an epoch.

All ranks see one global order of draws. A draw is a row, or a whole batch if a batch sampler makes
the batches. Each step takes the next group of draws, of which a rank gets every `world_size`-th.
With `in_blocks` it gets a contiguous block instead, for a framework that concatenates the ranks'
batches.
"""

import copy
import math
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import chain, cycle, islice, repeat
from typing import Self

import numpy as np

from datamod.epoch.position import Bookmark, Group, Keys, Task
from datamod.epoch.replay import Replay
from datamod.epoch.sampling import Sampling
from datamod.indices import Indices
from datamod.randomness.permutations import Order, regroup
from datamod.randomness.rewinder import Rewinder
from datamod.randomness.seeding import derive, private_globals
from datamod.sources.ragged import Ragged, spans

_SPARES = 32  # the batches kept to replace a batch whose samples were all skipped
_DRAWN_AT_ONCE = 1024  # the draws between checks of the limits in `run_sampler`


class NotRows(TypeError):
    """The sampler's keys are not row numbers."""


@dataclass
class Epoch:
    """The batches of all ranks in one epoch, step by step, as rows of the loader's dataset."""

    rows: Indices  # the rows of all batches, concatenated
    sizes: Indices  # the size of each batch
    draws: int  # how many rows or whole batches the sampler gave
    dropped: int  # rows left out by drop_last
    repeated: int | None  # rows repeated to even out the ranks; None if the sampler shards
    is_whole: bool  # False if a limit cut it short

    @property
    def starts(self) -> Indices:
        """The offset of each batch in `rows`."""
        return self.sizes.cumsum() - self.sizes


class Plan(Sampling):
    """What a loader will read, worked out without reading a sample.

    `len(plan)` is this rank's steps in an epoch. `whole_epoch` gives the rows of every batch, and
    `for_rank` another rank's plan. `Sampling` lists the attributes.
    """

    is_frozen = False  # if True, every epoch has the order of epoch 0

    def __len__(self) -> int:
        return self.steps_in(len(self.source))

    def for_rank(self, rank: int) -> Self:
        """The plan of `rank`. If the sampler shards itself, this plan is returned as it is."""
        if self.presharded:
            return self
        if not 0 <= rank < self.world_size:
            raise ValueError(f"rank={rank} must be from 0 to {self.world_size - 1}.")
        plan = copy.copy(self)
        plan.rank = plan.seed_rank = rank
        return plan

    def steps_in(self, draws: int) -> int:
        """The number of steps that this rank takes for `draws` global draws."""
        return count_steps(draws, self.width, self.drop_last, 0 if self.training else self.rank)

    @property
    def can_draw_ahead(self) -> bool:
        """Whether batches have a fixed size, and drawing them early has no visible effect."""
        is_private = self.seed is not None or getattr(self.ours, "generator", None) is None
        return self.ours is not None and self.batch_size is not None and is_private

    @property
    def _multiple(self) -> int:
        """A short last step is padded to a multiple of this number of draws."""
        return self.width if self.in_blocks else self.world_size

    def tasks(self, start: Bookmark) -> Iterator[Task]:
        """This rank's tasks from `start` on: each step's indices, and the position after it."""
        if self.seed is not None:
            self.tell_epoch(start.epoch)
        if self.seeks or self.regroups:
            order = self.order(start.epoch)
            head = order[: self._multiple].tolist()
            return self._share(self._seek(order, start.position), start, head)
        replay = Replay(self, start)
        return self._share(replay.groups(), start, replay.head)

    def with_spares(self, start: Bookmark) -> tuple[Iterator[Task], list[Keys]]:
        """The tasks, and the keys of some batches that can replace a fully skipped one."""
        tasks = self.tasks(start)
        if not self.seeks:
            first = list(islice(tasks, _SPARES))
            return chain(first, tasks), [indices for indices, _ in first]
        order, size = self.order(start.epoch), self.batch_size
        starts = np.linspace(0, max(len(order) - (size or 1), 0), _SPARES).astype(int)
        spares = [order[at : at + (size or 1)] for at in np.unique(starts) if len(order)]
        if size is None:
            return tasks, [spare.tolist()[0] for spare in spares]
        return tasks, spares

    def restore_sampler(self, end: Bookmark) -> None:
        """Restore a sampler that cannot seek to `end`, where the previous epoch stopped."""
        if end.detail and not (self.seeks or self.regroups):
            if self.seed is not None:
                self.tell_epoch(end.epoch)
            Replay(self, end).restore_sampler()

    def order(self, epoch: int) -> Order:
        """The global draws of an epoch, for a plan that can compute them from its seed."""
        if not self.regroups:
            assert self.ours is not None
            return self.ours.checked_order(self._key(epoch))
        batches = self.source.epoch_batches(self._key(epoch))
        return Order(len(batches), lambda at: np.fromiter((batches[n] for n in at), object))

    def draws(
        self, epoch: int, most: float = math.inf, seconds: float = math.inf
    ) -> tuple[Ragged, bool]:
        """Return the rows of each global draw of `epoch`, and whether they are the whole epoch.

        Drawing may stop early after `most` draws or `seconds`. The sampler's state is restored
        afterwards, so a sampler that counts its own passes shows its next pass.
        """
        with self.borrowed():
            return self.run_sampler(epoch, most, seconds)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """A context for running the sampler, which then restores it and the global generators."""
        if self.seeks and not self.wants_epoch:  # its order is a pure function
            yield
            return
        rewinder = Rewinder(sampler=self.source)
        if rewinder.obstacle and not self.seeks:
            raise TypeError(f"{rewinder.obstacle} is an iterator, which drawing would use up.")
        try:
            with private_globals(self._key(0)):
                yield
        finally:
            rewinder.rewind()

    def run_sampler(self, epoch: int, most: float, seconds: float) -> tuple[Ragged, bool]:
        """Like `draws`, but it leaves the sampler advanced, as a real pass would."""
        self.tell_epoch(epoch)
        if self.regroups:
            return self.source.epoch_batches(self._key(epoch)), True
        if self.seeks:
            order = self.order(epoch)
            rows = order[: int(min(most, len(order)))]
            return Ragged.from_flat(rows, np.ones(len(rows), np.int64)), len(rows) == len(order)
        in_bulk = copy.copy(self)
        in_bulk.width, in_bulk.drop_last = _DRAWN_AT_ONCE, False
        drawn: list[Keys] = []
        deadline = time.monotonic() + seconds
        for group, is_last, _ in Replay(in_bulk, Bookmark(epoch)).groups():
            drawn.extend(group)
            if not is_last and (len(drawn) >= most or time.monotonic() > deadline):
                return _as_rows(drawn), False
        return _as_rows(drawn), True

    def whole_epoch(self, epoch: int, most: float = math.inf, seconds: float = math.inf) -> Epoch:
        """The batches of all ranks in `epoch`. The limits are those of `draws`."""
        draws, is_whole = self.draws(epoch, most, seconds)
        count, lengths, ranks = len(draws), draws.lengths, self.world_size
        in_full_steps = count - count % self.width
        last_step = list(range(in_full_steps, count)) if is_whole else []
        dropped, repeated = 0, 0
        if self.drop_last:
            dropped, last_step = int(lengths[last_step].sum()), []
        elif self.training:
            short = len(last_step)
            # A sampler that resumes by its own state could not give the first draws again.
            has_head = self.seeks or self.regroups or self.stateful_sampler() is None
            head = list(range(min(count, self._multiple))) if has_head else []
            last_step = even_out(last_step, head, self._multiple)
            repeated = int(lengths[last_step[short:]].sum())
        full_steps = np.arange(in_full_steps).reshape(-1, self.width // ranks, ranks)
        last_shares = [last_step[rank::ranks] for rank in range(min(ranks, len(last_step)))]
        by_rank = np.concatenate([full_steps.swapaxes(1, 2).ravel(), *last_shares])
        if self.in_blocks:
            by_rank = np.append(full_steps, np.array(last_step, np.int64))
        sizes = lengths[by_rank]
        rows = draws.values[spans(draws.offsets[by_rank], sizes)]
        if self.batch_size is not None:
            sizes = np.full(len(full_steps) * ranks, self.batch_size)
            sizes = np.append(sizes, np.fromiter(map(len, last_shares), np.int64))
        is_one_share = self.presharded and self.replicas > 1
        return Epoch(rows, sizes, count, dropped, None if is_one_share else repeated, is_whole)

    def _key(self, epoch: int) -> int:
        return derive(self.seed or 0, "order", 0 if self.is_frozen else epoch)

    def _seek(self, order: Order, position: int) -> Iterator[Group]:
        last_start = len(order) - (self.width if self.drop_last else 1)
        before_last = (last_start - position) // self.width
        are_last = chain(repeat(False, before_last), repeat(True))
        return zip(regroup(order.blocks(position), self.width), are_last, repeat(None))

    def _share(self, groups: Iterator[Group], start: Bookmark, head: list[Keys]) -> Iterator[Task]:
        """Yield this rank's task from each group. Draws from `head` pad a short last group."""
        epoch, step, position = start[:3]
        world_size, size, width = self.world_size, self.batch_size, self.width
        share = share_of_step(self.rank, world_size, width, self.in_blocks)
        for group, last, detail in groups:
            position += (drawn := len(group))
            if drawn < width:
                if self.drop_last:
                    return
                if self.training:
                    group = even_out(group, head, self._multiple)
            if world_size > 1 and not len(group := group[share]):
                return
            if size is None:
                group = group[0] if isinstance(group, list) else group.tolist()[0]
            step += 1
            # Measured: this takes half the time of Bookmark(...).
            yield group, tuple.__new__(Bookmark, (epoch, step, position, last, detail))


def count_steps(draws: int, width: int, drop_last: bool, first: int) -> int:
    """The number of steps of `width` in `draws`. A short step counts if it has an index `first`."""
    return draws // width if drop_last else max(0, -(-(draws - first) // width))


def share_of_step(rank: int, world_size: int, width: int, in_blocks: bool) -> slice:
    """The slice of a step's `width` draws that belongs to `rank`."""
    each = width // world_size
    return slice(rank * each, (rank + 1) * each) if in_blocks else slice(rank, None, world_size)


def even_out(group: Keys, head: list[Keys], multiple: int) -> Keys:
    """`group` padded to a multiple of `multiple`, with draws from `head` or else from itself."""
    if not (missing := -len(group) % multiple):
        return group
    draws = group if isinstance(group, list) else group.tolist()
    return draws + list(islice(cycle(head or draws), missing))


def _as_rows(drawn: list[Keys]) -> Ragged:
    with suppress(TypeError, ValueError):
        if drawn and np.ndim(drawn[0]):
            rows, lengths = np.concatenate(drawn), np.fromiter(map(len, drawn), np.int64)
        else:
            rows, lengths = np.array(drawn or np.empty(0, int)), np.ones(len(drawn), np.int64)
        if rows.dtype.kind in "iu" and rows.ndim == 1:
            return Ragged.from_flat(rows.astype(np.int64), lengths)
    raise NotRows("the sampler's keys are not row numbers")
