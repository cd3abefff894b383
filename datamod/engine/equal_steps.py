"""`equal_steps`: keeping the ranks at the same step when they have unequal numbers of batches.

Before each batch, the ranks tell each other whether they have a batch. Training ends as soon as any
rank runs out. Evaluation goes on until all have run out, and meanwhile a rank without data delivers
a "filler": a repeat of its first batch, or of another rank's.
"""

import copy
import functools
import logging
from dataclasses import dataclass
from typing import TypeVar

import torch
import torch.distributed as dist

from datamod.aliases import Batch
from datamod.compat.lightning import trainer_is_fetching
from datamod.compat.torch import timeout_of
from datamod.engine.iterator import LoaderIterator
from datamod.engine.options import Fillers
from datamod.epoch.position import process_rank
from datamod.nested import map_leaves

log = logging.getLogger("datamod")

_COUNTED = 100  # the most left-over batches to count, because a stream may be endless
_NONE = object()  # stands for "no batch", because a batch may be None
T = TypeVar("T")


@dataclass(frozen=True)
class StepRule:
    """How ranks are kept in step. The defaults are what `equal_steps=True` means."""

    first_step_only: bool = False  # only ensure that each rank has at least one batch
    trainer_only: bool = False  # only in a Trainer's loops; elsewhere a rank may iterate alone
    length: int | None = None  # the agreed number of steps, where the ranks' lengths differ

    def applies(self) -> bool:
        """Whether the rule holds for the pass that is starting."""
        return process_rank()[1] > 1 and (not self.trainer_only or trainer_is_fetching())


class InStep:
    """An iterator that ends at the same step on all ranks. All ranks must iterate it together."""

    def __init__(
        self,
        batches: LoaderIterator,
        rule: StepRule,
        training: bool,
        fillers: Fillers,
        device: torch.device | None,
    ) -> None:
        self._batches, self._rule, self._training = batches, rule, training
        self._fillers, self._device = fillers, device
        self._step, self._filler, self._is_over = 0, _NONE, False

    def __iter__(self) -> "InStep":
        return self

    def __len__(self) -> int:
        return len(self._batches)

    def __next__(self) -> Batch:
        if self._is_over:
            raise StopIteration
        if self._step and self._rule.first_step_only:
            return next(self._batches)
        batch = next(self._batches, _NONE)
        if self._training and not self._step:
            batch = self._in_the_same_epoch(batch)
        having = _numbers_of_all_ranks(batch is not _NONE)
        self._is_over = not any(having) or (self._training and not all(having))
        if self._is_over:
            if batch is not _NONE:
                self._leave_the_rest(having.index(0))
            raise StopIteration
        if not self._training:
            batch = self._or_filler(batch, having)
        self._step += 1
        return batch

    def _in_the_same_epoch(self, batch: Batch) -> Batch:
        """The first batch of a pass, from the next epoch if another rank has moved on.

        After a resume from the last common step, only the ranks that had run out start a new epoch.
        """
        epoch = -1 if batch is _NONE else self._batches.epoch
        epochs = _numbers_of_all_ranks(epoch)
        if epoch < 0 or epoch + 1 not in epochs or not self._batches.leave_resumed_epoch(_COUNTED):
            return batch
        log.warning(
            "Rank %d has run out of the resumed epoch, so rank %d leaves out the rest of it.",
            epochs.index(epoch + 1),
            process_rank()[0],
        )
        return next(self._batches, _NONE)

    def _leave_the_rest(self, empty_rank: int) -> None:
        count = self._batches.end_before_last_batch(_COUNTED)
        _log_the_rest(self._step, empty_rank, f"{count} or more" if count == _COUNTED else count)

    def _or_filler(self, batch: Batch, having: list[int]) -> Batch:
        if not self._step:
            self._fillers.warn_if_unasked()
            self._fillers.steps = set()
            lent = _NONE if all(having) else self._lent(batch, having.index(1))
            if batch is _NONE:
                self._filler = lent
            elif not self._rule.first_step_only:
                self._filler = copy.deepcopy(batch)  # the consumer may modify the batch
        if batch is not _NONE:
            return batch
        self._fillers.steps.add(self._step)
        return copy.deepcopy(self._filler)

    def _lent(self, batch: Batch, lender: int) -> Batch:
        """Broadcast the batch of rank `lender`, as a filler for ranks that have no batch at all."""
        held = [_moved(batch, "cpu") if process_rank()[0] == lender else None]
        dist.broadcast_object_list(held, lender, _cpu_group(dist.group.WORLD), torch.device("cpu"))
        return _moved(held[0], self._device or "cpu")


def agreed_length(own: int, training: bool) -> int:
    """The ranks' fewest steps in training, and their most otherwise. All ranks must call it."""
    lengths = from_all_ranks(own)
    steps = min(lengths) if training else max(lengths)
    if own > steps:
        _log_the_rest(steps, lengths.index(steps), own - steps)
    return steps


def _log_the_rest(steps: int, empty_rank: int, left_out: int | str) -> None:
    log.warning(
        "The epoch ends after %d steps, when rank %d runs out. Rank %d leaves out %s batches. "
        "Give the ranks equal shares, or let the loader shard: dataset.shard=true.",
        steps,
        empty_rank,
        process_rank()[0],
        left_out,
    )


def from_all_ranks(value: T) -> list[T]:
    """Every rank's `value`. All ranks must call it, at a point where the ranks are in step."""
    values = [value] * process_rank()[1]
    dist.all_gather_object(values, value)
    return values


def _numbers_of_all_ranks(number: int) -> list[int]:
    """Every rank's `number`. It takes a single all-reduce, since it runs at every step."""
    rank, world_size = process_rank()
    numbers = torch.zeros(world_size, dtype=torch.int64, device="cpu")
    numbers[rank] = number
    dist.all_reduce(numbers, group=_cpu_group(dist.group.WORLD))
    return numbers.tolist()


@functools.lru_cache(maxsize=1)
def _cpu_group(world: dist.ProcessGroup) -> dist.ProcessGroup:
    """Our own gloo group, whose messages neither wait for a GPU nor mix with the model's."""
    return dist.new_group(backend="gloo", timeout=timeout_of(world))


def _moved(batch: Batch, device: torch.device | str) -> Batch:
    return map_leaves(batch, "to", lambda leaf: leaf.to(device))
