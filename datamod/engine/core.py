"""What a `DataLoader` holds beyond torch's attributes, and how its sampler becomes a `Plan`.

All of this is in one private attribute, because users' subclasses may use any other name.
"""

import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils import data

from datamod.aliases import Sample
from datamod.compat.torch import set_past_guard
from datamod.engine.arguments import ExtraArguments, weights_fault
from datamod.engine.dataset_epoch import DatasetEpochs
from datamod.engine.options import LoaderMemory
from datamod.engine.resume.cursor import Cursor
from datamod.engine.resume.sampler_view import SamplerHandle, handle_kind, no_plan
from datamod.engine.routing import Routing
from datamod.epoch.plan import Plan
from datamod.epoch.sampling import is_plain_batching
from datamod.errors import ConfigError, DataWarning
from datamod.indices import length_of

TorchLoader = data.DataLoader[Sample]


class LoaderCore:
    """The private part of one loader.

    Its methods take the loader and never store it, so that dropping the loader ends its workers at
    once. Building it replaces a seeded loader's `sampler` with a `SamplerHandle`.

    Attributes:
        batches_itself: whether torch made the batch sampler, from `batch_size`.
        shares_cursor: whether other loaders share the `Cursor`, which holds the resume position.
        handle: the proxy that stands in for the sampler, or None without a seed.
    """

    def __init__(
        self,
        loader: TorchLoader,
        extras: ExtraArguments,
        cursor: Cursor,
        shares_cursor: bool,
        batches_itself: bool,
    ) -> None:
        self.extras, self.shares_cursor, self.batches_itself = extras, shares_cursor, batches_itself
        self.handle: SamplerHandle | None = None
        self._own_source = _index_source(loader)
        if (plan := self.plan(loader)) is not None:
            self._check_weights(loader, plan)
        sampler_epochs = plan.sampler_epochs() if plan is not None else []
        self.memory = LoaderMemory(cursor, DatasetEpochs(loader.dataset), sampler_epochs)
        if extras.seed is not None:
            self._show_handle(loader, plan)

    def plan(self, loader: TorchLoader) -> Plan | None:
        """Return a new plan, because samplers may change between passes. None for a stream."""
        return self._planner(loader)()

    def routing(self, loader: TorchLoader) -> Routing:
        """Return the decisions that follow from the loader's current attributes."""
        return Routing(loader, self.extras, self.memory, self.plan(loader))

    def unwrapped_source(self, loader: TorchLoader) -> Any:
        """Return the sampler or batch sampler without the handle, even if it was replaced."""
        source, own, handle = _index_source(loader), self._own_source, self.handle
        if handle is None or source is own:
            return source
        if source is handle:
            return own
        if self.batches_itself and is_plain_batching(source) and source.sampler is handle:
            own.batch_size, own.drop_last = source.batch_size, source.drop_last
            return own
        if (self.extras.world_size or 1) > 1:
            raise ConfigError(
                f"The loader's sampler or batch sampler was replaced by a {type(source).__name__} "
                "after it was built, so it cannot know what is sharded already.\nPass that to the "
                "constructor, or use a DistributedSampler in place of rank and world_size."
            )
        handle.step_aside()
        return source

    def _planner(self, loader: TorchLoader) -> Callable[[], Plan | None]:
        if isinstance(loader.dataset, data.IterableDataset):
            return no_plan
        extras = self.extras
        ranks = extras.rank or 0, extras.world_size or 1
        source, is_batched = self.unwrapped_source(loader), loader.batch_sampler is not None
        return partial(
            Plan, source, is_batched, extras.seed, *ranks, extras.training, extras.in_blocks
        )

    def _check_weights(self, loader: TorchLoader, plan: Plan) -> None:
        if fault := weights_fault(plan.samplers[-1], length_of(loader.dataset)):
            if fault.is_our_sampler or self.extras.seed is not None:
                raise ConfigError(fault.message)
            warnings.warn(fault.message, DataWarning, stacklevel=4)  # torch accepts this too

    def _show_handle(self, loader: TorchLoader, plan: Plan | None) -> None:
        shards = plan is not None and (self.extras.world_size is not None or plan.presharded)
        kind = handle_kind(shards, plan is not None and plan.draws_batches)
        handle = kind(loader.sampler, self._planner(loader), self.memory.cursor)
        set_past_guard(loader, "sampler", handle)
        if self.batches_itself:
            batching = data.BatchSampler(handle, loader.batch_size or 1, loader.drop_last)
            set_past_guard(loader, "batch_sampler", batching)
        self.handle = handle


def core_of(loader: Any) -> LoaderCore:
    """Return the core of a `DataLoader`, for modules that cannot import that class (a cycle)."""
    return loader._datamod  # noqa: SLF001


def _index_source(loader: TorchLoader) -> Any:
    return loader.sampler if loader.batch_sampler is None else loader.batch_sampler
