"""`datamod.DataLoader`."""

import copy
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from datamod.compat import accelerate
from datamod.compat.torch import set_past_guard
from datamod.engine.arguments import (
    AssertedError,
    ExtraArguments,
    check_arguments,
    needs_workers,
    weights_fault,
)
from datamod.engine.autotune.timing import Auto
from datamod.engine.dataset_epoch import DatasetEpochs
from datamod.engine.device.copy import resolve_device
from datamod.engine.diagnostics.warnings import Diagnostics
from datamod.engine.equal_steps import StepRule
from datamod.engine.fetch.skipping import Skips
from datamod.engine.hosts.accelerate.handover import Handover
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.engine.hosts.lightning import LightningHost, join_set_up
from datamod.engine.iterator import LoaderIterator
from datamod.engine.lifetime import WorkerSet
from datamod.engine.messages import FetchSpec
from datamod.engine.options import LoaderMemory
from datamod.engine.resume import saving
from datamod.engine.resume.cursor import Cursor
from datamod.engine.resume.sampler_view import SamplerHandle, handle_kind, no_plan
from datamod.engine.routing import Routing
from datamod.engine.status import Route, Stats
from datamod.epoch.plan import Plan
from datamod.epoch.position import process_rank
from datamod.epoch.sampling import is_plain_batching
from datamod.errors import ConfigError, DataWarning
from datamod.indices import length_of
from datamod.system.cpus import cpus_per_rank, ranks_on_node

T_co = TypeVar("T_co", covariant=True)


class _SkipCount:
    """A read-only counter, like a property, except that a subclass may assign to its name."""

    def __init__(self, read: Callable[[Any], int]) -> None:
        self._read = read

    def __get__(self, loader: Any, owner: type) -> int:
        return 0 if loader is None else self._read(loader)


class DataLoader(data.DataLoader[T_co]):
    """A drop-in replacement for torch's DataLoader that is faster and can resume in mid-epoch.

    It subclasses torch's because Lightning and Fabric shard and rebuild only those. Arguments that
    are not listed here mean what they do in torch.

    Args:
        num_workers: as in torch, or "auto", which times the first batches and then starts as many
            workers as help, or none. "auto" needs a seed, and the attribute then holds the upper
            limit.
        seed: makes the order, and every random draw in the dataset and the collate, a function of
            (seed, epoch, rank, step) alone. The caller's generators are left untouched.
        backend: where batches are made when there are workers: "process", "thread", or "inline" in
            the calling thread. "auto" is "process", except for small batches of array data, which
            are faster "inline".
        on_error: "raise", or "skip" to leave out samples that raise or are None.
        rank: this process's rank, from 0. It is given together with `world_size`.
        world_size: the number of ranks that share each epoch. Without a seed, it implies `seed=0`.
        training: True evens out the ranks' step counts by repeating a few rows. False never repeats
            a row, and makes every pass the same. By default, ranks are evened out unless the loader
            is sequential.
        batch_transform: a function that is applied to each collated batch. Array data stays on the
            fast path.
        device: the device to deliver batches on, where `batch_transform` then runs. "auto" is CUDA
            if it is available.
        resident: keep a copy of the dataset's arrays on `device`, and gather batches from that.
        worker_safe: whether `num_workers="auto"` may start workers. True declares that a sample
            depends only on its index, the seeded generators and `set_epoch`, and that each process
            opens its own files. False starts none. By default, the dataset, the collate and the
            transforms must each be known to datamod or have the attribute `worker_safe = True`.
        equal_steps: keeps the ranks of torch.distributed at the same step, so all must iterate.
            Training ends when one of them runs out. In evaluation, a rank that has run out repeats
            a batch, which `is_filler` identifies.
        resume_cursor: for `DataPipeline` only, whose training loaders share one resume position.
    """

    # Samples that on_error="skip" has left out on this rank, in all passes.
    skipped = _SkipCount(lambda self: self._memory.skips.skipped)
    # Rows that were delivered in place of batches whose samples were all skipped.
    replaced = _SkipCount(lambda self: self._memory.skips.replaced)
    _is_accelerate_prepared = accelerate.NotPrepared()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: Any = None,
        generator: torch.Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        backend: Literal["auto", "inline", "thread", "process"] = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        rank: int | None = None,
        world_size: int | None = None,
        training: bool | None = None,
        batch_transform: Callable[[Any], Any] | None = None,
        device: torch.device | str | int | None = None,
        resident: bool = False,
        worker_safe: bool | None = None,
        equal_steps: bool | StepRule | None = None,
        resume_cursor: Cursor | None = None,
    ) -> None:
        given = dict(locals())
        check_arguments(given)
        if num_workers == "auto":
            num_workers = Auto(cpus_per_rank(ranks_on_node(process_rank()[1])))
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            in_order=in_order,
        )
        self._extras = ExtraArguments.among(given)
        # Lightning rebuilds a loader from its attributes. A subclass may already use these names.
        for name, value in vars(self._extras).items():
            if name in given and not hasattr(self, name):
                setattr(self, name, value)
        self._batches_itself = batch_sampler is None and batch_size is not None
        self._shared_cursor = resume_cursor
        self._set_up()
        accelerate.connect()

    def _set_up(self) -> None:
        self._worker_sets: weakref.WeakSet[WorkerSet] = weakref.WeakSet()
        self._own_sampler = self._index_source()  # before a `SamplerHandle` replaces it
        self._handle: SamplerHandle | None = None
        if (plan := self._plan()) is not None:
            self._check_weights(plan)
        epochs = plan.sampler_epochs() if plan is not None else []
        cursor = self._shared_cursor or Cursor(LightningHost())
        told = DatasetEpochs(self.dataset)
        self._memory = LoaderMemory(cursor, told, Skips(), Diagnostics(), epochs)
        if self._extras.seed is not None:
            self._show_handle(plan)

    def __iter__(self) -> Any:
        join_set_up(DataLoader._gave_filler, is_opening=True)
        latest: Any = self._iterator
        is_reusable = isinstance(latest, LoaderIterator) and not latest.worker_set.is_closed
        if is_reusable and self._extras.seed is None:
            # torch has one iterator for its persistent workers.
            batches = latest
            batches.restart(self._routing().pass_options())
        else:
            batches = self._get_iterator()
            self._iterator = batches if self.persistent_workers else None
        return self._routing().in_step(batches) if self._extras.equal_steps else batches

    def __len__(self) -> int:
        accelerate.connect()  # it may have been imported since the loader was built
        join_set_up(DataLoader._gave_filler, is_opening=False)
        return len(self._routing())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterator": None, "_worker_sets": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _worker_sets=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass epoch number `epoch`. Later passes count on from it."""
        self._memory.cursor.set_epoch(int(epoch))
        if self._extras.seed is None and (plan := self._plan()) is not None:
            plan.tell_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """Return the position after the last delivered batch, as plain data for a checkpoint."""
        return saving.save(self._routing(), self._memory.cursor)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass continue from `state_dict`, a result of `state_dict()`.

        Raises StateError if it was saved with another dataset length, split, order or seed.
        """
        saving.load(state_dict, self._routing(), self._memory.cursor)

    def close(self) -> None:
        """End all workers now, and free the memory kept for batches. The loader stays usable."""
        for worker_set in list(self._worker_sets):
            worker_set.close()
        self._iterator = None
        self._memory.recycler.release()
        self._memory.fillers.warn_if_unasked()

    def is_filler(self, step: int) -> bool:
        """Whether batch number `step` of the latest pass is a repeat that `equal_steps` added."""
        return self._memory.fillers.has(step)

    def plan(self) -> Plan | None:
        """Return the `Plan` of this rank's indices at each step, or None for a stream."""
        return self._plan()

    def route(self) -> Route:
        """Return how this loader reads, orders and delivers its batches, and why."""
        return self._routing().route()

    def explain(self) -> str:
        """Return `route()` as text, with one line for each aspect."""
        lines = self._routing().route().in_words().items()
        return "\n".join(f"{heading + ':':9}{text}" for heading, text in lines)

    def stats(self) -> Stats:
        """Return the time waited for batches, the workers in use and the samples skipped so far."""
        return self._routing().stats()

    # Our own code calls private methods, as a subclass may have the public names for its own use.
    def _routing(self) -> Routing:
        device = partial(resolve_device, self._extras.device)
        return Routing(self, self._extras, self._memory, self._plan(), device)

    def _gave_filler(self: object, step: int) -> bool:
        """Like `is_filler`, but it accepts any loader and does not silence the filler warning."""
        return isinstance(self, DataLoader) and step in self._memory.fillers.steps

    def _datamod_handover(self) -> Handover:
        """The hook through which `compat/accelerate.py` reaches this loader."""
        return Handover(self._parts())

    def _parts(self) -> LoaderParts:
        return LoaderParts(self, self._extras, self._memory.cursor, self._routing, self._changed)

    def _changed(self, batch_size: int | None = None, **extras: Any) -> LoaderParts:
        """The parts of an unread copy of this loader, with another batch size or other extras."""
        twin, source = copy.copy(self), self._unwrapped_source()
        if batch_size is not None:
            source = copy.copy(source)
            source.batch_size = batch_size
            set_past_guard(twin, "batch_size", batch_size)
        if self._handle is not None and self.sampler is self._handle:
            set_past_guard(twin, "sampler", self._handle.sampler)
        set_past_guard(twin, "sampler" if self.batch_sampler is None else "batch_sampler", source)
        shown = {name for name in extras if vars(self).get(name, self) is vars(self._extras)[name]}
        vars(twin).update({name: extras[name] for name in shown})
        vars(twin).update(_extras=replace(self._extras, **extras))
        DataLoader._set_up(twin)
        return DataLoader._parts(twin)

    def _get_iterator(self) -> Any:
        if self.timeout and not self.num_workers:
            raise AssertedError(needs_workers("timeout", self.timeout))
        worker_set = getattr(self._iterator, "worker_set", None)
        if worker_set is None or worker_set.is_closed:
            worker_set = WorkerSet()
        self._worker_sets.add(worker_set)
        return LoaderIterator(self._routing().pass_options(), worker_set)

    def _check_weights(self, plan: Plan) -> None:
        if fault := weights_fault(plan.samplers[-1], length_of(self.dataset)):
            if fault.is_our_sampler or self._extras.seed is not None:
                raise ConfigError(fault.message)
            warnings.warn(fault.message, DataWarning, stacklevel=4)  # torch lets it run

    def _show_handle(self, plan: Plan | None) -> None:
        """Replace `self.sampler` with a `SamplerHandle`, for frameworks that inspect it."""
        shards = plan is not None and (self._extras.world_size is not None or plan.presharded)
        kind = handle_kind(shards, plan is not None and plan.batched and plan.batch_size is None)
        handle = kind(self.sampler, self._planner(), self._memory.cursor)
        set_past_guard(self, "sampler", handle)
        if self._batches_itself:
            batching = data.BatchSampler(handle, self.batch_size or 1, self.drop_last)
            set_past_guard(self, "batch_sampler", batching)
        self._handle = handle

    def _index_source(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def _unwrapped_source(self) -> Any:
        """The sampler or batch sampler without the handle. A subclass may have replaced it."""
        source, own, handle = self._index_source(), self._own_sampler, self._handle
        if handle is None or source is own:
            return source
        if source is handle:
            return own
        if self._batches_itself and is_plain_batching(source) and source.sampler is handle:
            own.batch_size, own.drop_last = source.batch_size, source.drop_last
            return own
        if (self._extras.world_size or 1) > 1:
            raise ConfigError(
                f"The loader's sampler or batch sampler was replaced by a {type(source).__name__} "
                "after it was built, so it cannot know what is sharded already.\nPass that to the "
                "constructor, or use a DistributedSampler in place of rank and world_size."
            )
        handle.step_aside()
        return source

    def _planner(self) -> Callable[[], Plan | None]:
        """A function that builds the plan, anew for each pass as samplers may be changed."""
        if isinstance(self.dataset, data.IterableDataset):
            return no_plan
        extras = self._extras
        ranks = extras.rank or 0, extras.world_size or 1
        source, is_batched = self._unwrapped_source(), self.batch_sampler is not None
        return partial(
            Plan, source, is_batched, extras.seed, *ranks, extras.training, extras.in_blocks
        )

    def _plan(self) -> Plan | None:
        return self._planner()()


def fetch_spec(loader: DataLoader[Any]) -> FetchSpec:
    """Return the `FetchSpec` by which `loader` turns indices into a batch."""
    return loader._routing().spec  # noqa: SLF001  (a method could clash with a subclass's)
