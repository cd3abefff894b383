"""What a loader tells others about itself."""

from typing import NamedTuple

import torch

from datamod.engine.backend import Backend
from datamod.engine.messages import FetchSpec
from datamod.epoch.plan import Plan


class Route(NamedTuple):
    """The path that a loader's batches take."""

    backend: str  # "inline", "thread" or "process"
    workers: int  # 0 if it is inline
    why: str  # it has that backend
    is_tuned: bool  # num_workers="auto" chooses the backend by timing batches
    obstacle: str | None  # to gathering whole batches from arrays; None if it does that
    order: str
    device: str | None
    ranks: str | None

    def in_words(self) -> dict[str, str]:
        """The lines of `DataLoader.explain()`, by their headings."""
        reading = "gather: whole batches are taken from the arrays, with no Python for each row"
        if self.obstacle is not None:
            reading = f"sample by sample, because {self.obstacle}"
        count = "" if self.backend == "inline" else f", {self.workers} workers"
        lines = {
            "reading": reading,
            "backend": f"{self.backend}{count} ({self.why})",
            "order": self.order,
            "device": self.device,
            "ranks": self.ranks,
        }
        return {heading: text for heading, text in lines.items() if text is not None}


class Stats(NamedTuple):
    """A loader's figures on this rank, over all its passes."""

    waited: float  # seconds that the consumer has spent in next()
    workers: int  # in use now
    is_tuning: bool  # num_workers="auto" has yet to settle on that number
    skipped: int  # samples that on_error="skip" has left out
    replaced: int  # rows that were delivered in place of batches that it had emptied


def describe_route(
    backend: Backend,
    workers: int,
    spec: FetchSpec,
    plan: Plan | None,
    device: torch.device | None,
    is_resident: bool,
) -> Route:
    name, is_tuned = backend.name, backend.name == "tuned"
    if is_tuned:
        name = "process" if workers else "inline"
    on_device = "holds a copy of the arrays" if is_resident else "gets each batch"
    return Route(
        backend=name,
        workers=0 if name == "inline" else int(workers),
        why=backend.why,
        is_tuned=is_tuned,
        obstacle=backend.obstacle,
        order=_order(spec, plan),
        device=None if device is None else f"{device} {on_device}",
        ranks=_ranks(spec, plan),
    )


def _order(spec: FetchSpec, plan: Plan | None) -> str:
    if spec.seed is None:
        return "as in torch, from its generator"
    if plan is not None and plan.seeks:
        return f"computed from seed {spec.seed}; a resume is a seek"
    return f"its own, under seed {spec.seed}; a resume loads its state or replays it"


def _ranks(spec: FetchSpec, plan: Plan | None) -> str | None:
    if plan is not None and plan.presharded:
        return "sharded by its DistributedSampler"
    if spec.world_size == 1:
        return None
    rule = "equal steps on all ranks" if spec.training else "no row repeated"
    return f"rank {spec.rank} of {spec.world_size}, {rule}"
