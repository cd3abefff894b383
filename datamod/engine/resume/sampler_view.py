"""The proxy that a seeded loader exposes as its `sampler`.

Lightning and Fabric call `set_epoch` only on `loader.sampler`, and shard every loader again unless
its sampler is a DistributedSampler.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils import data

from datamod.engine.hosts.base import Host
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.plan import Plan
from datamod.epoch.position import Bookmark, Keys


def no_plan() -> None:
    """The plan factory of a stream. It is a named function so that its loader can be pickled."""


class SamplerHandle(data.Sampler[Keys]):
    """A proxy for the sampler that yields this rank's indices for the loader's next pass.

    Iterating it does not advance the loader's epoch. Public attributes go to the sampler.
    """

    def __init__(
        self, sampler: Iterable[Keys], make_plan: Callable[[], Plan | None], cursor: Cursor
    ) -> None:
        vars(self).update(sampler=sampler, _make_plan=make_plan, _cursor=cursor)

    @property
    def datamod_host(self) -> Host:
        """The loader's host, by which a host recognises its loaders among the framework's."""
        return self._cursor.host

    def set_epoch(self, epoch: int) -> None:
        """Take the epoch that a framework or the user announces."""
        self._cursor.announce(epoch)
        if self._make_plan is no_plan and hasattr(self.sampler, "set_epoch"):
            self.sampler.set_epoch(epoch)

    def step_aside(self) -> None:
        """Yield the sampler's own indices from now on, because another sampler wraps the proxy."""
        self._make_plan = no_plan

    def __iter__(self) -> Iterator[Keys]:
        if (plan := self._make_plan()) is None:
            yield from self.sampler
            return
        for indices, _ in plan.tasks(Bookmark(self._cursor.upcoming())):
            if not plan.batched:
                yield indices
            else:
                yield from indices.tolist() if hasattr(indices, "tolist") else indices

    def __len__(self) -> int:
        plan = self._make_plan()
        if plan is None:
            return len(self.sampler)
        if plan.draws_batches:
            with plan.borrowed():
                return sum(1 for _ in self)
        if plan.drop_last or plan.in_blocks:  # every step is full
            return len(plan) * (plan.batch_size or 1)
        return len(range(0 if plan.training else plan.rank, len(plan.source), plan.world_size))

    def __getattr__(self, name: str) -> Any:
        # The state methods are not forwarded: the sampler's state does not fix the proxy's order.
        if name.startswith("_") or name in ("sampler", "state_dict", "load_state_dict"):
            raise AttributeError(name)
        return getattr(self.sampler, name)

    def __setattr__(self, name: str, value: object) -> None:
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self.sampler, name, value)


class ShardHandle(SamplerHandle, data.DistributedSampler[Keys]):
    """A handle that is a DistributedSampler, so that frameworks do not shard the loader again."""

    def __init__(
        self, sampler: Iterable[Keys], make_plan: Callable[[], Plan | None], cursor: Cursor
    ) -> None:
        super().__init__(sampler, make_plan, cursor)
        plan = make_plan()
        assert plan is not None
        vars(self).update(rank=plan.seed_rank, num_replicas=plan.replicas)


# The next two are for a loader with a batch sampler, where torch's `sampler` is an unused
# SequentialSampler. Under overfit_batches Lightning rebuilds a loader that has any other sampler,
# and it cannot rebuild most batch samplers.
class IdleHandle(SamplerHandle, data.SequentialSampler):  # type: ignore[misc]
    pass


class IdleShardHandle(ShardHandle, data.SequentialSampler):  # type: ignore[misc]
    pass


def handle_kind(shards: bool, has_batch_sampler: bool) -> type[SamplerHandle]:
    """The handle class for a loader, by whether it is sharded and has a custom batch sampler."""
    if has_batch_sampler:
        return IdleShardHandle if shards else IdleHandle
    return ShardHandle if shards else SamplerHandle
