"""What a loader hands to its iterators."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from datamod.batch_memory import Recycler
from datamod.engine.autotune.timing import Choice
from datamod.engine.autotune.worker_safety import Undeclared
from datamod.engine.dataset_epoch import DatasetEpochs
from datamod.engine.diagnostics.warnings import Diagnostics
from datamod.engine.equal_steps import Fillers
from datamod.engine.fetch.gather import Gather
from datamod.engine.fetch.skipping import Skips
from datamod.engine.messages import FetchSpec
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.plan import Plan


@dataclass
class LoaderMemory:
    """The state that a loader keeps between passes."""

    cursor: Cursor
    dataset_epochs: DatasetEpochs
    skips: Skips
    diagnostics: Diagnostics
    sampler_epochs: list[Any]  # as last seen, to notice the user's own set_epoch calls
    choice: Choice = field(default_factory=Choice)  # of num_workers="auto"
    fillers: Fillers = field(default_factory=Fillers)
    recycler: Recycler = field(default_factory=Recycler)  # for batches made without workers
    resident: Gather | None = None
    waited: float = 0  # seconds that the consumer has spent in next()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "resident": None}


@dataclass(frozen=True)
class PassOptions:
    """A loader's settings at the time of `iter()`.

    It holds no reference to the loader, so dropping the loader ends its workers.
    """

    spec: FetchSpec
    plan: Plan | None
    memory: LoaderMemory
    backend: str  # "inline", "thread", "process" or "tuned"
    gathers_in_runs: bool  # several batches may be gathered from arrays in one go
    workers: int
    prefetch: int
    persistent: bool
    timeout: float
    in_order: bool
    device: torch.device | None
    evaluates: bool
    init: Callable[[int], None] | None
    context: Any
    generator: torch.Generator | None
    length: Callable[[], int]
    find_undeclared: Callable[[], Undeclared | None]
