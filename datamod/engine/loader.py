"""`datamod.DataLoader`."""

import multiprocessing
import sys
import warnings
import weakref
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeVar

import torch
from torch.utils import data

from datamod.engine.arguments import AssertedError, check_arguments, needs_workers, weights_fault
from datamod.engine.autotune.timing import Auto
from datamod.engine.backend import Backend, choose_backend, tuned_backend
from datamod.engine.dataset_epoch import DatasetEpochs
from datamod.engine.device.copy import resolve_device
from datamod.engine.device.pinning import can_pin
from datamod.engine.device.resident import compile_resident
from datamod.engine.diagnostics.warnings import Diagnostics
from datamod.engine.fetch.skipping import Skips
from datamod.engine.hosts.lightning import LightningHost
from datamod.engine.iterator import LoaderIterator
from datamod.engine.lifetime import WorkerSet
from datamod.engine.messages import FetchSpec
from datamod.engine.options import LoaderMemory, PassOptions
from datamod.engine.resume import state
from datamod.engine.resume.cursor import Cursor
from datamod.engine.resume.sampler_view import SamplerHandle, ShardHandle
from datamod.engine.status import Route, Stats, describe_route
from datamod.epoch.plan import Plan, count_steps
from datamod.epoch.position import process_rank
from datamod.errors import ConfigError, DataWarning
from datamod.indices import length_of
from datamod.system.cpus import cpus_per_rank

T_co = TypeVar("T_co", covariant=True)


class _Extras(NamedTuple):
    seed: int | None
    backend: str
    on_error: str
    rank: int | None
    world_size: int | None
    training: bool | None
    batch_transform: Callable[[Any], Any] | None = None
    device: Any = None
    resident: bool = False


class _SkipCount:
    """Like a property, but a subclass may assign to its name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, loader: Any, owner: type) -> int:
        return 0 if loader is None else int(getattr(loader._memory.skips, self.name))


class DataLoader(data.DataLoader[T_co]):
    """torch's DataLoader, with its arguments and its results, on a faster engine.

    It subclasses torch's because Lightning and Fabric shard and rebuild nothing else.

    Args:
        num_workers: as in torch, or "auto", which times the first batches and then takes none or
            as many as help. That needs a seed, and the attribute is then the most that it may take.
        seed: makes the order, and every random draw in the dataset and the collate, a function
            of (seed, epoch, rank, step) alone. The caller's generators are left untouched.
        backend: where batches are made when there are workers. "auto" is "process", except for
            small batches of array data, which are faster "inline".
        on_error: "skip" leaves out samples that raise or are None.
        rank, world_size: give this process its share of each epoch. They imply `seed=0`.
        training: True evens out the ranks' step counts by repeating a few rows. False never
            repeats a row, and makes every pass the same. By default, ranks are evened out unless
            the loader is sequential.
        batch_transform: is called with each collated batch. Array data stays on the fast path.
        device: deliver batches there, and run `batch_transform` there. "auto" is CUDA, if any.
        resident: keep a copy of the dataset's arrays on `device`, and gather batches from that.
        resume_cursor: is for `DataPipeline`, whose training loaders share one place and one host.
    """

    skipped = _SkipCount()  # samples that on_error="skip" has left out on this rank, in all passes
    replaced = _SkipCount()  # rows that were delivered in place of batches that it had emptied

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
        resume_cursor: Cursor | None = None,
    ) -> None:
        check_arguments(dict(locals()))
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=Auto(cpus_per_rank(process_rank()[1]))
            if num_workers == "auto"
            else num_workers,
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
        seed = None if seed is None and world_size is None else int(seed or 0)
        self._extras = _Extras(
            seed, backend, on_error, rank, world_size, training, batch_transform, device, resident
        )
        # Shown for Lightning to rebuild from. A subclass may have these names for its own use.
        for name, value in self._extras._asdict().items():
            if not hasattr(self, name):
                setattr(self, name, value)
        self._worker_sets: weakref.WeakSet[WorkerSet] = weakref.WeakSet()
        self._own_sampler = self._index_sampler  # as it was before a handle took its place
        self._batches_itself = batch_sampler is None and batch_size is not None
        if (plan := self._plan()) is not None:
            self._check_weights(plan)
        epochs = plan.sampler_epochs() if plan is not None else []
        cursor = resume_cursor or Cursor(LightningHost())
        self._memory = LoaderMemory(cursor, DatasetEpochs(dataset), Skips(), Diagnostics(), epochs)
        if seed is not None:
            self._show_handle(plan)

    def __iter__(self) -> Any:
        latest: Any = self._iterator
        is_reusable = isinstance(latest, LoaderIterator) and not latest.worker_set.is_closed
        if is_reusable and self._extras.seed is None:
            # torch has one iterator for its persistent workers.
            latest.restart(self._pass_options())
            return latest
        batches = self._get_iterator()
        self._iterator = batches if self.persistent_workers else None
        return batches

    def __len__(self) -> int:
        plan = self._plan()
        return self._measure(self._spec(plan), plan)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_iterator": None, "_worker_sets": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _worker_sets=weakref.WeakSet())

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch. Later passes count on from it."""
        self._memory.cursor.set_epoch(int(epoch))
        if self._extras.seed is None and (plan := self._plan()) is not None:
            plan.tell_epoch(epoch)

    def state_dict(self) -> dict[str, Any]:
        """The place after the last delivered batch, as plain data that is equal on all ranks."""
        return state.dump(self._memory.cursor.mark(), *self._identity(self._plan()))

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Make the next pass continue from there. State of a different loader is refused."""
        plan = self._plan()
        saved = mark = state.parse(state_dict, *self._identity(plan))
        if plan is not None and plan.seeks and mark.position:
            # On another world size, the rows that are left make another number of steps.
            left = 0 if mark.over else plan.steps_in(len(plan.source) - mark.position)
            mark = mark._replace(step=len(plan) - left, over=not left)
        self._memory.cursor.load(mark, mark.step - saved.step)

    def close(self) -> None:
        """End all workers now. The loader stays usable, and starts new ones when needed."""
        for worker_set in list(self._worker_sets):
            worker_set.close()
        self._iterator = None

    def plan(self) -> Plan | None:
        """Which indices this rank reads at each step of any epoch. A stream has no plan."""
        return self._plan()

    def route(self) -> Route:
        """The path that this loader takes, and why."""
        return self._route()

    def explain(self) -> str:
        """`route()` as text."""
        lines = self._route().in_words().items()
        return "\n".join(f"{heading + ':':9}{text}" for heading, text in lines)

    def stats(self) -> Stats:
        """The time waited, the workers in use and the samples skipped, so far."""
        route, memory = self._route(), self._memory
        is_tuning = route.is_tuned and memory.choice.why is None
        skips = memory.skips
        return Stats(memory.waited, route.workers, is_tuning, skips.skipped, skips.replaced)

    # Our own code calls the private twins, as a subclass may have the public names for its own use.
    def _route(self) -> Route:
        spec = self._spec(plan := self._plan())
        backend, device = self._backend(spec), resolve_device(self._extras.device)
        workers = self._memory.choice.workers if backend.name == "tuned" else self.num_workers
        return describe_route(backend, workers, spec, plan, device, self._extras.resident)

    @property
    def _tunes(self) -> bool:
        return isinstance(self.num_workers, Auto)

    def _get_iterator(self) -> Any:
        if self.timeout and not self.num_workers:
            raise AssertedError(needs_workers("timeout", self.timeout))
        worker_set = getattr(self._iterator, "worker_set", None)
        worker_set = WorkerSet() if worker_set is None or worker_set.is_closed else worker_set
        self._worker_sets.add(worker_set)
        return LoaderIterator(self._pass_options(), worker_set)

    def _check_weights(self, plan: Plan) -> None:
        if fault := weights_fault(plan.samplers[-1], length_of(self.dataset)):
            if fault[1] or self._extras.seed is not None:
                raise ConfigError(fault[0])
            warnings.warn(fault[0], DataWarning, stacklevel=3)  # torch lets it run, so we must

    def _show_handle(self, plan: Plan | None) -> None:
        shards = plan is not None and (self._extras.world_size is not None or plan.presharded)
        kind = ShardHandle if shards else SamplerHandle
        handle = kind(self.sampler, self._planner(), self._memory.cursor)
        object.__setattr__(self, "sampler", handle)  # past torch's guard
        if self._batches_itself:
            batching = data.BatchSampler(handle, self.batch_size or 1, self.drop_last)
            object.__setattr__(self, "batch_sampler", batching)

    def _planner(self) -> Callable[[], Plan | None]:
        """Plans are made anew for each pass, since samplers get changed between epochs."""
        if isinstance(self.dataset, data.IterableDataset):
            return _no_plan
        extras = self._extras
        source = self._index_sampler if extras.seed is None else self._own_sampler
        if self._batches_itself and extras.seed is not None:
            source.batch_size = self._index_sampler.batch_size
        ranks = extras.rank or 0, extras.world_size or 1
        return partial(Plan, source, self._auto_collation, extras.seed, *ranks, extras.training)

    def _plan(self) -> Plan | None:
        return self._planner()()

    def _spec(self, plan: Plan | None) -> FetchSpec:
        batch_size = getattr(self.batch_sampler, "batch_size", None)
        return FetchSpec(
            dataset=self.dataset,
            collate=self.collate_fn,
            transform=self._extras.batch_transform,
            batched=self._auto_collation,
            plain_keys=plan is not None and (plan.ours is not None or plan.regroups),
            skips=self._extras.on_error == "skip",
            seed=self._extras.seed,
            # Ranks that share out one stream must all read it in the same order.
            seed_rank=plan.seed_rank if plan is not None else 0,
            stream=plan is None,
            batch_size=batch_size if isinstance(batch_size, int) else None,
            drop_last=self.drop_last,
            rank=self._extras.rank or 0,
            world_size=self._extras.world_size or 1,
            training=plan.training if plan is not None else self._extras.training is not False,
        )

    def _identity(self, plan: Plan | None) -> tuple[dict[str, Any], dict[str, int]]:
        spec = self._spec(plan)
        workers = 0 if self._extras.backend == "inline" or self._tunes else self.num_workers
        return state.fingerprint(spec, plan), state.layout(spec, plan, workers)

    def _backend(self, spec: FetchSpec) -> Backend:
        backend, device = self._extras.backend, resolve_device(self._extras.device)
        if device is not None:
            backend = "inline" if self._extras.resident else backend
            spec = replace(spec, transform=None)  # it runs on the device
        fixed = choose_backend(spec, backend, self.num_workers, self.worker_init_fn)
        if self._tunes and (backend == "auto" or spec.stream):
            can_start = self._context(tuned=True) is not None
            return tuned_backend(fixed, spec, self._memory.choice, can_start)
        return fixed

    def _context(self, tuned: bool) -> Any:
        """Unasked, workers are only forked: other ways run the main script again in each one."""
        if tuned and self.multiprocessing_context is None and sys.platform == "linux":
            return multiprocessing.get_context("fork")
        return self.multiprocessing_context

    def _with_resident(self, spec: FetchSpec, device: torch.device | None) -> FetchSpec:
        if device is None or not self._extras.resident:
            return spec
        memory = self._memory
        if memory.resident is None or not all(holds() for holds in memory.resident.guards):
            memory.resident = compile_resident(spec, device)
        return replace(spec, resident=memory.resident)

    @staticmethod
    def _measure(spec: FetchSpec, plan: Plan | None) -> int:
        if plan is not None:
            return len(plan)
        first = 0 if spec.training else spec.rank
        return count_steps(len(spec.dataset), spec.stream_width, spec.drop_last, first)

    def _pass_options(self) -> PassOptions:
        spec = self._spec(plan := self._plan())
        backend, _, obstacle = self._backend(spec)
        device = resolve_device(self._extras.device)
        return PassOptions(
            spec=self._with_resident(spec, device),
            plan=plan,
            memory=self._memory,
            backend=backend,
            gathers_in_runs=obstacle is None and plan is not None and plan.is_settled,
            workers=self.num_workers,
            prefetch=self.prefetch_factor or 2,
            persistent=self.persistent_workers and self.num_workers > 0,
            timeout=self.timeout,
            in_order=self.in_order or self._extras.seed is not None or backend == "inline",
            pins=self.pin_memory and device is None and can_pin(self.pin_memory_device),
            device=device,
            evaluates=self._extras.training is False,
            init=self.worker_init_fn,
            context=self._context(backend == "tuned"),
            generator=self.generator,
            length=partial(self._measure, spec, plan),
        )


def _no_plan() -> None:
    """For a stream. A lambda could not be pickled with its loader."""
