"""Drawing from a sampler that cannot seek, in a way that can still be resumed."""

import warnings
import zlib
from array import array
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from itertools import chain, islice, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from datamod import plain
from datamod.errors import DataWarning, StateError
from datamod.generators import HeldGenerators
from datamod.marks import Group, Mark, process_rank
from datamod.orders import regroup
from datamod.samplers import SequentialSampler
from datamod.seeding import derive, private_globals

if TYPE_CHECKING:
    from datamod.plan import Plan

_NOTHING = nullcontext()


class Replay:
    """The groups of a sampler that cannot seek. It resumes from its own state, or from the top."""

    def __init__(self, plan: "Plan", start: Mark) -> None:
        self.plan, self.start = plan, start
        self.head: list[Any] = []
        self.rank = process_rank()[0] if plan.world_size == 1 else 0
        # Lightning hands rank 0's state to every rank, where its details may not apply.
        self.saved = start.detail if start.detail and start.detail["rank"] == self.rank else {}
        self.owner = next(filter(plain.is_stateful, plan.samplers), None)
        self.position = 0
        if "own" in self.saved and self.owner is not None:
            self.owner.load_state_dict(plain.decode(self.saved["own"]))
            self.position = self.saved["at"]
        elif plan.seed is not None and self.owner is None:
            HeldGenerators(sampler=plan.source).seed(derive(plan.seed, "sampler", start.epoch))
        self.detail = {"rank": self.rank} | {
            key: self.saved[key] for key in ("own", "at") if key in self.saved
        }
        self.pulls: Iterator[Any]
        if plan.ours is not None and plan.batch_size:
            self.pulls = regroup(plan.ours._blocks(), plan.width)
        else:
            # torch opens a sampler at the first batch, or at once if it does no batching itself.
            lazily = plan.batch_size or plan.seed is not None or self.saved
            draws = chain.from_iterable([plan.source]) if lazily else opened(plan.source)
            self.pulls = iter(lambda: list(islice(draws, plan.width)), [])

    def groups(self) -> Iterator[Group]:
        groups = self._from_start()
        if self.plan.seed is None:
            return ((group, False, detail) for group, detail in groups)
        return self._with_last(groups)

    def _with_last(self, groups: Iterator[tuple[Any, Any]]) -> Iterator[Group]:
        # One step ahead, so that the sampler runs to its end with or without prefetching.
        shortest = self.plan.width if self.plan.drop_last else 1
        current = next(groups, None)
        while current is not None:
            following = next(groups, None)
            yield current[0], following is None or len(following[0]) < shortest, current[1]
            current = following

    def _from_start(self) -> Iterator[tuple[Any, Any]]:
        check, target = 0, self.start.position
        while True:
            with self._randomness():
                group = next(self.pulls, None)
            if group is None:
                break
            if not self.position and self.owner is None:
                self.head += list(group[: self.plan.world_size])
            self.position += len(group)
            check = _checksum(group, check, self.plan.batch_size is None and self.plan.batched)
            if self.owner is None:
                self.detail = self.detail | {"check": check}
            # A short group has run the sampler to its end, where it may have rewound itself.
            elif len(group) == self.plan.width and (own := plain.snapshot(self.owner)) is not None:
                self.detail = self.detail | {"own": own, "at": self.position}
            if self.position > target:
                yield group, self.detail
            elif self.position == target and self.saved.get("check") not in (None, check):
                self._complain()
        if self.position < target and not self.start.over:
            self._complain()

    def _randomness(self) -> AbstractContextManager[Any]:
        plan = self.plan
        if plan.seed is not None:
            return private_globals(derive(plan.seed, "sampler", self.start.epoch, self.position))
        if self.position or isinstance(plan.ours, SequentialSampler):
            return _NOTHING
        # Without a seed, the order follows from the state of torch's generator at this moment.
        own = getattr(plan.samplers[-1], "generator", None)
        generator = own if isinstance(own, torch.Generator) else torch.default_generator
        state = self.saved.get("generator", generator.get_state())
        self.detail["generator"] = state
        if "generator" not in self.saved:
            return _NOTHING
        if generator is not torch.default_generator:
            generator.set_state(state)
            return _NOTHING
        return _borrowed(state)

    def _complain(self) -> None:
        problem = (
            f"{type(self.plan.source).__name__} did not repeat the order that it had before the "
            "restart, so rows would be repeated or lost in this epoch."
        )
        if self.plan.seed is None:
            warnings.warn(f"{problem}\nGive the loader a seed.", DataWarning, stacklevel=2)
        else:
            raise StateError(
                f"{problem}\nMake its order follow set_epoch, or give it state_dict and "
                "load_state_dict."
            )


def opened(iterable: Any) -> Iterator[Any]:
    """Its iterator, hidden from further iter() calls, at which some start over."""
    return map(next, repeat(iter(iterable)))


@contextmanager
def _borrowed(state: torch.Tensor) -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.set_rng_state(state)
        yield


def _checksum(group: Any, running: int, of_batches: bool) -> int:
    if isinstance(group, np.ndarray) and group.dtype != object:
        return zlib.crc32(np.ascontiguousarray(group), running)  # type: ignore[arg-type]
    with suppress(TypeError, OverflowError):  # other keys may have no stable spelling
        for indices in group if of_batches else [group]:
            if hasattr(indices, "__len__"):  # reading a generator would use it up
                running = zlib.crc32(array("q", indices), running)
    return running
