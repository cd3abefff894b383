"""`datamod.DataLoader`: its arguments and its public methods.

The work is done elsewhere. `core.py` turns the sampler into a plan, `routing.py` chooses how to
read it, and `iterator.py` makes the pass. `hosts/frameworks.py` connects training frameworks.
"""

import weakref
from collections.abc import Callable, Iterable
from multiprocessing.context import BaseContext
from typing import Any, Literal, Self, TypeVar

import torch
from torch.utils import data

from datamod.aliases import Batch, Sample, State
from datamod.engine.arguments import AssertedError, ExtraArguments, check_arguments, needs_workers
from datamod.engine.autotune.timing import Auto
from datamod.engine.core import LoaderCore, core_of
from datamod.engine.equal_steps import StepRule
from datamod.engine.hosts import frameworks
from datamod.engine.iterator import LoaderIterator
from datamod.engine.lifetime import WorkerSet
from datamod.engine.messages import FetchSpec
from datamod.engine.resume import saving
from datamod.engine.resume.cursor import Cursor
from datamod.engine.status import Route, Stats
from datamod.engine.stream_iterator import StreamIterator
from datamod.epoch.plan import Plan
from datamod.epoch.position import Keys, process_rank
from datamod.system.cpus import cpus_per_rank, ranks_on_node

T_co = TypeVar("T_co", covariant=True)


class _SkipCount:
    """A read-only counter, like a property, except that a subclass may assign to its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: object, owner: type) -> int:
        return 0 if loader is None else getattr(core_of(loader).memory.skips, self._name)


class DataLoader(data.DataLoader[T_co], frameworks.FrameworkHooks):
    """A drop-in replacement for torch's DataLoader that is faster and can resume in mid-epoch.

    It subclasses torch's because training frameworks shard and rebuild only those.

    Args:
        dataset: a map-style dataset or an IterableDataset.
        batch_size: the samples in a batch, on each rank. None delivers samples one by one.
        shuffle: whether each epoch has a new random order.
        sampler: gives the order of the indices, in place of `shuffle`.
        batch_sampler: gives each batch's indices, in place of `batch_size`, `shuffle`, `sampler`
            and `drop_last`.
        num_workers: as in torch, or "auto", which times the first batches and then starts as many
            workers as help, or none. "auto" needs a seed, and the attribute then holds the upper
            limit.
        collate_fn: makes a batch from a list of samples.
        pin_memory: deliver tensors in pinned memory, which a GPU copies faster.
        drop_last: leave out an epoch's last batch if it is short.
        timeout: the seconds to wait for a worker's batch before raising, or 0 for no limit.
        worker_init_fn: is called in each new worker, with its number.
        multiprocessing_context: how worker processes are started, such as "spawn".
        generator: draws the order and the workers' seeds, if there is no `seed`.
        prefetch_factor: the batches that each worker makes ahead, by default 2.
        persistent_workers: keep the workers from one pass to the next.
        pin_memory_device: as in torch, which has deprecated it.
        in_order: False delivers batches as they are ready. With a seed they are always in order.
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
    skipped = _SkipCount()
    # Rows that were delivered in place of batches whose samples were all skipped.
    replaced = _SkipCount()

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Keys] | None = None,
        batch_sampler: Iterable[Keys] | None = None,
        num_workers: int | Literal["auto"] = 0,
        collate_fn: Callable[[Sample], Batch] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], None] | None = None,
        multiprocessing_context: BaseContext | str | None = None,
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
        batch_transform: Callable[[Batch], Batch] | None = None,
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
        extras = ExtraArguments.among(given)
        # Frameworks rebuild a loader from its attributes. A subclass may already use these names.
        for name, value in vars(extras).items():
            if name in given and not hasattr(self, name):
                setattr(self, name, value)
        self._worker_sets: weakref.WeakSet[WorkerSet] = weakref.WeakSet()
        # Our own code uses only this core, never the public methods or the attributes set above.
        self._datamod = LoaderCore(
            self,
            extras,
            resume_cursor or Cursor(frameworks.default_host()),
            shares_cursor=resume_cursor is not None,
            batches_itself=batch_sampler is None and batch_size is not None,
        )
        frameworks.after_init()

    def __iter__(self) -> Any:  # torch's return type is a private class
        frameworks.before_iter()
        core = self._datamod
        latest: object = self._iterator
        is_unseeded = core.extras.seed is None
        if is_unseeded and isinstance(latest, LoaderIterator) and not latest.worker_set.is_closed:
            batches = latest  # as in torch, persistent workers have one iterator for all passes
            batches.restart(core.routing(self).pass_options())
        else:
            batches = new = self._get_iterator()
            self._iterator = new if self.persistent_workers else None
        return core.routing(self).in_step(batches) if core.extras.equal_steps else batches

    def _get_iterator(self) -> Any:
        """Return a new iterator. The name is torch's, and subclasses override it."""
        if self.timeout and not self.num_workers:
            raise AssertedError(needs_workers("timeout", self.timeout))
        worker_set = getattr(self._iterator, "worker_set", None)
        if worker_set is None or worker_set.is_closed:
            worker_set = WorkerSet()
        self._worker_sets.add(worker_set)
        options = self._datamod.routing(self).pass_options()
        return (StreamIterator if options.plan is None else LoaderIterator)(options, worker_set)

    def __len__(self) -> int:
        frameworks.before_len()
        return len(self._datamod.routing(self))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, object]:
        return {**self.__dict__, "_iterator": None, "_worker_sets": None}

    def __setstate__(self, attributes: dict[str, object]) -> None:
        self.__dict__.update(attributes, _worker_sets=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Choose the epoch of the next pass. Later passes count on from it.

        Args:
            epoch: its number, from 0.
        """
        core = self._datamod
        core.memory.cursor.set_epoch(int(epoch))
        if core.extras.seed is None and (plan := core.plan(self)) is not None:
            plan.tell_epoch(epoch)

    def state_dict(self) -> State:
        """Return the position after the last delivered batch, as plain data for a checkpoint."""
        return saving.save(self._datamod.routing(self), self._datamod.memory.cursor)

    def load_state_dict(self, state_dict: State) -> None:
        """Make the next pass continue from a saved position.

        Args:
            state_dict: a result of `state_dict()`.

        Raises:
            StateError: if it was saved with another dataset length, split, order or seed.
        """
        saving.load(state_dict, self._datamod.routing(self), self._datamod.memory.cursor)

    def close(self) -> None:
        """End all workers now, and free the memory kept for batches. The loader stays usable."""
        for worker_set in list(self._worker_sets):
            worker_set.close()
        self._iterator = None
        self._datamod.memory.recycler.release()
        self._datamod.memory.fillers.warn_if_unasked()

    def is_filler(self, step: int) -> bool:
        """Return whether a batch of the latest pass is a repeat that `equal_steps` added.

        Args:
            step: the batch's number in that pass, from 0.
        """
        return self._datamod.memory.fillers.has(step)

    def plan(self) -> Plan | None:
        """Return the `Plan` of this rank's indices at each step, or None for a stream."""
        return self._datamod.plan(self)

    def route(self) -> Route:
        """Return how this loader reads, orders and delivers its batches, and why."""
        return self._datamod.routing(self).route()

    def explain(self) -> str:
        """Return `route()` as text, with one line for each aspect."""
        lines = self._datamod.routing(self).route().in_words().items()
        return "\n".join(f"{heading + ':':9}{text}" for heading, text in lines)

    def stats(self) -> Stats:
        """Return the time waited for batches, the workers in use and the samples skipped so far."""
        return self._datamod.routing(self).stats()


def fetch_spec(loader: DataLoader[Sample]) -> FetchSpec:
    """Return the `FetchSpec` by which `loader` turns indices into a batch."""
    return core_of(loader).routing(loader).spec
