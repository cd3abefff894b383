"""What a loader hands to its iterators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from datamod.engine.autotune.timing import Choice
from datamod.engine.dataset_epoch import EpochRelay
from datamod.engine.diagnostics.warnings import Traps
from datamod.engine.fetch.gather import Gather
from datamod.engine.fetch.skipping import Skips
from datamod.engine.messages import Job
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.plan import Plan


@dataclass
class Memory:
    """What a loader keeps between passes."""

    cursor: Cursor
    relay: EpochRelay
    skips: Skips
    traps: Traps
    sampler_epochs: list[Any]
    choice: Choice = field(default_factory=Choice)  # of num_workers="auto"
    resident: Gather | None = None
    waited: float = 0  # seconds that the consumer has spent in next()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "resident": None}


@dataclass(frozen=True)
class Settings:
    """A loader's attributes at `iter()`. Not the loader itself, so dropping that ends workers."""

    job: Job
    plan: Plan | None
    memory: Memory
    backend: str  # "inline", "thread", "process" or "tuned"
    gathers_in_runs: bool
    workers: int
    prefetch: int
    persistent: bool
    timeout: float
    in_order: bool
    pins: bool
    device: torch.device | None
    evaluates: bool
    init: Callable[[int], None] | None
    context: Any
    generator: torch.Generator | None
    length: Callable[[], int]
