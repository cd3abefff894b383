"""What a loader hands to its iterators: its settings, and the state that outlasts a pass."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.context import BaseContext

import torch

from datamod.batch_memory import Recycler
from datamod.engine.autotune.timing import Choice
from datamod.engine.autotune.worker_safety import Undeclared
from datamod.engine.dataset_epoch import DatasetEpochs
from datamod.engine.diagnostics.warnings import Diagnostics
from datamod.engine.fetch.gather import Gather
from datamod.engine.fetch.skipping import Skips
from datamod.engine.messages import FetchSpec
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.plan import Plan
from datamod.epoch.position import process_rank
from datamod.errors import DataWarning


@dataclass
class Fillers:
    """The steps of the latest pass at which this rank repeated a batch to stay in step."""

    steps: set[int] = field(default_factory=set)
    was_asked: bool = False

    def has(self, step: int) -> bool:
        self.was_asked = True
        return step in self.steps

    def warn_if_unasked(self) -> None:
        if self.steps and not self.was_asked:
            self.was_asked = True
            warnings.warn(
                f"Rank {process_rank()[0]} repeated a batch to keep in step with the others. "
                "Lightning's self.log and a module's torchmetrics leave it out.\nIf you collect "
                "results yourself, ask is_filler(batch_idx) of the DataModule or the loader.",
                DataWarning,
                stacklevel=2,
            )


@dataclass
class LoaderMemory:
    """The state that a loader keeps between passes."""

    cursor: Cursor
    dataset_epochs: DatasetEpochs
    sampler_epochs: list[object]  # each sampler's `epoch` as last seen, for `follow_samplers`
    skips: Skips = field(default_factory=Skips)
    diagnostics: Diagnostics = field(default_factory=Diagnostics)
    choice: Choice = field(default_factory=Choice)  # what num_workers="auto" decided
    fillers: Fillers = field(default_factory=Fillers)
    recycler: Recycler = field(default_factory=Recycler)  # for batches made without workers
    resident: Gather | None = None  # with resident=True, reads the dataset's copy on the device
    waited: float = 0  # seconds that the consumer has spent in next()

    def follow_samplers(self, plan: Plan) -> None:
        """Tell the cursor if the user has called `set_epoch` on their own sampler."""
        for was, now in zip(self.sampler_epochs, plan.sampler_epochs()):
            if now != was and isinstance(now, int):
                self.cursor.announce(now)

    def __getstate__(self) -> dict[str, object]:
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
    context: BaseContext | None
    generator: torch.Generator | None
    length: Callable[[], int]
    find_undeclared: Callable[[], Undeclared | None]
