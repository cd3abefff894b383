"""Deriving the backend, length and options of a pass from a loader's current attributes."""

import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from multiprocessing.context import BaseContext

import torch
from torch.utils import data

from datamod.aliases import Batch, Sample, State
from datamod.engine.arguments import ExtraArguments
from datamod.engine.autotune.timing import Auto, remedy
from datamod.engine.autotune.worker_safety import Undeclared, find_undeclared
from datamod.engine.backend import Backend, choose_backend, tuned_backend
from datamod.engine.device.copy import resolve_device
from datamod.engine.device.pinning import can_pin
from datamod.engine.device.resident import compile_resident
from datamod.engine.equal_steps import InStep, StepRule
from datamod.engine.iterator import LoaderIterator
from datamod.engine.messages import FetchSpec
from datamod.engine.options import LoaderMemory, PassOptions
from datamod.engine.resume import state
from datamod.engine.status import Route, Stats
from datamod.epoch.plan import Plan, count_steps

_DEEPEST_PREFETCH = 4096  # batches for each worker; more would only delay the first one


class Routing:
    """A view of a loader's current attributes, and of the decisions that follow from them.

    The loader builds a new one for each call, since its attributes may change. Nothing that it
    returns refers to the loader.
    """

    def __init__(
        self,
        loader: data.DataLoader[Sample],
        extras: ExtraArguments,
        memory: LoaderMemory,
        plan: Plan | None,
    ) -> None:
        self._loader, self._extras, self._memory, self.plan = loader, extras, memory, plan
        self._is_auto = isinstance(loader.num_workers, Auto)
        batch_size = getattr(loader.batch_sampler, "batch_size", None)
        in_blocks = extras.in_blocks and (extras.world_size or 1) > 1
        evens_out = in_blocks or extras.training is not False
        self.spec = FetchSpec(
            dataset=loader.dataset,
            collate=loader.collate_fn,
            transform=extras.batch_transform,
            batched=loader.batch_sampler is not None,
            plain_keys=plan is not None and (plan.ours is not None or plan.regroups),
            skips=extras.on_error == "skip",
            seed=extras.seed,
            # Ranks that share out one stream must all read it in the same order.
            seed_rank=plan.seed_rank if plan is not None else 0,
            stream=plan is None,
            batch_size=batch_size if isinstance(batch_size, int) else None,
            drop_last=loader.drop_last,
            rank=extras.rank or 0,
            world_size=extras.world_size or 1,
            training=plan.training if plan is not None else evens_out,
            in_blocks=in_blocks,
        )

    def _device(self) -> torch.device | None:
        """The device to deliver on. It is resolved lazily, because resolving may start CUDA."""
        return resolve_device(self._extras.device)

    @property
    def _read_spec(self) -> FetchSpec:
        """The spec without the batch transform, if that runs on a device."""
        if self._device() is None:
            return self.spec
        return replace(self.spec, transform=None)

    def __len__(self) -> int:
        return _count_batches(self.spec, self.plan, self._extras.step_rule)

    def in_step(self, batches: LoaderIterator) -> Iterator[Batch]:
        """Wrap `batches` in `InStep` if `equal_steps` is set and the ranks could differ."""
        rule, spec, plan = self._extras.step_rule, self.spec, self.plan
        shards_itself = self._extras.world_size is None if plan is None else plan.presharded
        if rule is None or (spec.training and not shards_itself) or not rule.applies():
            return batches
        return InStep(batches, rule, spec.training, self._memory.fillers, self._device())

    def has_worker_processes(self) -> bool:
        """Whether the backend is "process". "tuned" is only for datasets that do not change."""
        return self._backend().name == "process"

    def fingerprint(self) -> State:
        """Return the settings that a saved state must match."""
        return state.fingerprint(self.spec, self.plan)

    def layout(self) -> dict[str, int]:
        """Return the process counts that a state from mid-epoch must match as well."""
        is_inline = self._extras.backend == "inline" or self._is_auto
        return state.layout(self.spec, self.plan, 0 if is_inline else self._loader.num_workers)

    def pass_options(self) -> PassOptions:
        """Return the settings for a pass that starts now."""
        loader, extras, plan = self._loader, self._extras, self.plan
        backend, device = self._backend(), self._device()
        spec = self.spec
        if device is not None and extras.resident:
            memory = self._memory
            if memory.resident is None or not all(holds() for holds in memory.resident.guards):
                memory.resident = compile_resident(spec, device)
            spec = replace(spec, resident=memory.resident)
        is_tuned = backend.name == "tuned"
        context = self._tuned_context() if is_tuned else loader.multiprocessing_context
        if loader.pin_memory and device is None and can_pin(loader.pin_memory_device):
            spec = replace(spec, pins=True)
        return PassOptions(
            spec=spec,
            plan=plan,
            memory=self._memory,
            backend=backend.name,
            gathers_in_runs=backend.obstacle is None and plan is not None and plan.can_draw_ahead,
            workers=loader.num_workers,
            prefetch=min(loader.prefetch_factor or 2, _DEEPEST_PREFETCH),
            persistent=loader.persistent_workers and loader.num_workers > 0,
            timeout=loader.timeout,
            in_order=loader.in_order or extras.seed is not None or backend.name == "inline",
            device=device,
            evaluates=extras.training is False,
            init=loader.worker_init_fn,
            context=context,
            generator=loader.generator,
            length=partial(_count_batches, self.spec, plan, extras.step_rule),
            find_undeclared=partial(_undeclared, extras, self._read_spec, loader.worker_init_fn),
        )

    def route(self) -> Route:
        """Return the result of `DataLoader.route()`."""
        backend, choice = self._backend(), self._memory.choice
        name, why, undeclared = backend.name, backend.why, None
        workers = self._workers(backend)
        if backend.name == "tuned":
            name = "process" if workers else "inline"
            reason, undeclared = choice.why, choice.undeclared
            if reason is None:
                found = _undeclared(self._extras, self._read_spec, self._loader.worker_init_fn)
                reason = "it will time batches"
                if found is not None:
                    reason, undeclared = remedy(found), str(found)
            why = f"{why}: {reason}"
        device = self._device()
        on_device = "holds a copy of the arrays" if self._extras.resident else "gets each batch"
        return Route(
            backend=name,
            workers=workers,
            why=why,
            is_tuned=backend.name == "tuned",
            obstacle=backend.obstacle,
            order=self._order(),
            device=None if device is None else f"{device} {on_device}",
            ranks=self._ranks(),
            undeclared=undeclared,
            has_doubts=choice.has_doubts,
        )

    def stats(self) -> Stats:
        """Return the result of `DataLoader.stats()`."""
        backend, memory = self._backend(), self._memory
        is_tuning = backend.name == "tuned" and memory.choice.why is None
        workers, skips = self._workers(backend), memory.skips
        return Stats(memory.waited, workers, is_tuning, skips.skipped, skips.replaced)

    def _backend(self) -> Backend:
        loader, extras, spec = self._loader, self._extras, self._read_spec
        is_resident = extras.resident and self._device() is not None
        wish = "inline" if is_resident else extras.backend
        fixed = choose_backend(spec, wish, loader.num_workers, loader.worker_init_fn)
        if not self._is_auto:
            return fixed
        if spec.stream:
            why = "a stream's batches would depend on the worker count"
            return Backend("inline", why, fixed.obstacle)
        if self.plan is not None and self.plan.is_one_shot:
            why = "the sampler can be read only once, so a break would lose what workers read ahead"
            return Backend("inline", why, fixed.obstacle)
        if extras.worker_safe is False and fixed.name != "inline":
            return Backend("inline", "num_workers=auto with worker_safe=False", fixed.obstacle)
        if wish != "auto":
            return fixed
        return tuned_backend(fixed, can_start=self._tuned_context() is not None)

    def _tuned_context(self) -> BaseContext | None:
        """The user's multiprocessing context, else fork on Linux, else None.

        Other start methods are never chosen, since they run the main script again in each worker.
        """
        context = self._loader.multiprocessing_context
        if context is None and sys.platform == "linux":
            return multiprocessing.get_context("fork")
        return context

    def _workers(self, backend: Backend) -> int:
        if backend.name == "tuned":
            return int(self._memory.choice.workers)
        return 0 if backend.name == "inline" else int(self._loader.num_workers)

    def _order(self) -> str:
        seed = self.spec.seed
        if seed is None:
            return "as in torch, from its generator"
        if self.plan is not None and self.plan.seeks:
            return f"computed from seed {seed}; a resume is a seek"
        return f"its own, under seed {seed}; a resume loads its state or replays it"

    def _ranks(self) -> str | None:
        spec = self.spec
        if self.plan is not None and self.plan.presharded:
            return "sharded by its DistributedSampler"
        if spec.world_size == 1:
            return None
        rule = "equal steps on all ranks" if spec.training else "no row repeated"
        return f"rank {spec.rank} of {spec.world_size}, {rule}"


def _count_batches(spec: FetchSpec, plan: Plan | None, rule: StepRule | None) -> int:
    if rule is not None and rule.length is not None:
        return rule.length
    # Repeats pad a rank to rank 0's count.
    is_filled = rule is not None and not rule.first_step_only
    if plan is not None:
        return len(plan.for_rank(0) if is_filled else plan)
    first = 0 if spec.training or is_filled else spec.rank
    return count_steps(len(spec.dataset), spec.stream_width, spec.drop_last, first)


def _undeclared(extras: ExtraArguments, spec: FetchSpec, init: object) -> Undeclared | None:
    return None if extras.worker_safe else find_undeclared(spec, init)
