"""Choosing where and how batches are made."""

from collections.abc import Callable
from typing import Any, NamedTuple

from datamod.engine.autotune.timing import Choice
from datamod.engine.fetch.gather import compile_gather
from datamod.engine.messages import FetchSpec
from datamod.epoch.plan import Plan
from datamod.errors import ConfigError
from datamod.sources.columns import NotArrays

# Below this, gathering a batch costs the consumer less than receiving it from a worker.
_INLINE_GATHER_BYTES = 1 << 20
_USUAL_BATCH = 64


class Route(NamedTuple):
    backend: str
    why: str
    obstacle: str | None  # to gathering

    @property
    def reading(self) -> str:
        if self.obstacle is not None:
            return f"sample by sample, because {self.obstacle}"
        return "gather: whole batches are taken from the arrays, with no Python for each row"


def choose_route(
    spec: FetchSpec, backend: str, workers: int, init: Callable[[int], Any] | None
) -> Route:
    try:
        gather, obstacle = compile_gather(spec), None
    except (NotArrays, ConfigError) as reason:
        gather, obstacle = None, str(reason)
    if not workers:
        return Route("inline", "num_workers=0", obstacle)
    if backend != "auto":
        return Route(backend, f"backend={backend}", obstacle)
    if gather is None:
        return Route("process", f"num_workers={workers}", obstacle)
    if spec.transform is not None:
        return Route("process", "the batch transform can run ahead", obstacle)
    # Lightning's own function only seeds generators, and a gather draws from none.
    if init is not None and not _is_lightnings(init):
        return Route("process", "worker_init_fn must run", obstacle)
    if gather.on_disk:
        return Route("process", "memory-mapped data may have to wait for the disk", obstacle)
    if gather.row_bytes * (spec.batch_size or _USUAL_BATCH) > _INLINE_GATHER_BYTES:
        return Route("process", "batches are large enough to be worth gathering ahead", obstacle)
    return Route("inline", "gathering a batch this small is faster than any hand-over", obstacle)


def tuned_route(route: Route, spec: FetchSpec, choice: Choice, can_start: bool) -> Route:
    """Where a fixed number of workers would be processes, `num_workers="auto"` measures first."""
    if spec.stream:
        return Route(
            "inline", "a stream's batches would depend on the worker count", route.obstacle
        )
    if route.backend != "process":
        return route
    if not can_start:
        why = "num_workers=auto starts workers on this system only with multiprocessing_context"
        return Route("inline", why, route.obstacle)
    return Route(
        "tuned", f"num_workers=auto: {choice.why or 'it will time batches'}", route.obstacle
    )


def describe_path(
    route: Route, workers: int, spec: FetchSpec, plan: Plan | None, device: Any, resident: bool
) -> str:
    if spec.seed is None:
        order = "as in torch, from its generator"
    elif plan is not None and plan.seeks:
        order = f"computed from seed {spec.seed}; a resume is a seek"
    else:
        order = f"its own, under seed {spec.seed}; a resume loads its state or replays it"
    count = "" if route.backend == "inline" else f", {workers} workers"
    lines = [f"reading: {route.reading}", f"backend: {route.backend}{count} ({route.why})"]
    lines.append(f"order:   {order}")
    if device is not None:
        how = "holds a copy of the arrays" if resident else "gets each batch"
        lines.append(f"device:  {device} {how}")
    if plan is not None and plan.presharded:
        lines.append("ranks:   sharded by its DistributedSampler")
    elif spec.world_size > 1:
        rule = "equal steps on all ranks" if spec.training else "no row repeated"
        lines.append(f"ranks:   rank {spec.rank} of {spec.world_size}, {rule}")
    return "\n".join(lines)


def _is_lightnings(init: Any) -> bool:
    return getattr(getattr(init, "func", init), "__name__", "") == "pl_worker_init_function"
