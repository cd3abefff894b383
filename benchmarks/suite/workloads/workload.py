"""What a row of samples a second is made of."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from suite.figures.results import TORCH
from suite.workloads import limits


@dataclass
class Workload:
    title: str
    dataset: Any  # as a user of torch holds it
    batch_size: int
    workers: int  # ours, for the goal
    goal: float
    limit: Callable[[int], limits.Fill]  # for a batch size
    against: str = TORCH
    torch_workers: tuple[int, ...] = (0, 1, 2)
    collate: Callable[[Any], Any] | None = None
    variants: dict[str, Any] = field(default_factory=dict)  # named ways to write torch's dataset
    our_dataset: Any = None
    our_collate: Callable[[Any], Any] | None = None
    module: dict[str, Any] | None = None  # the DataModule's arguments, if it reads the files itself
    numpy_dataset: Any = None  # for the peers that work in NumPy
    numpy_collate: Callable[[Any], Any] | None = None
    is_random: bool = False
    has_peers: bool = True
    trial: int = 100  # batches that are enough to tell a peer's settings apart
    rounds: int = 5
    notes: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.dataset)

    @property
    def steps(self) -> int:
        return -(-len(self) // self.batch_size)
