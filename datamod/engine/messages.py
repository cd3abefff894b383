"""What the parent and its workers tell each other."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from datamod.epoch.position import Mark, Task


@dataclass(frozen=True)
class FetchSpec:
    """How to turn indices into batches. Workers get it once, when they start."""

    dataset: Any
    collate: Callable[[Any], Any]
    transform: Callable[[Any], Any] | None  # of each batch, after the collate
    batched: bool
    plain_keys: bool  # index arrays are the plan's, and the dataset expects Python ints
    skips: bool
    seed: int | None
    seed_rank: int
    batch_size: int | None  # None also where a batch sampler does not say
    # The rest is for streams, which have no plan to do their batching and sharding.
    stream: bool
    drop_last: bool
    rank: int
    world_size: int
    training: bool
    in_blocks: bool = False  # as in `Sampling`
    resident: Any = None  # a gather from a copy of the data on a device
    pins: bool = False  # batches are delivered in pinned memory

    @property
    def stream_width(self) -> int:
        """Samples that all ranks together take at each step."""
        return (self.batch_size or 1) * self.world_size


class Lane(NamedTuple):
    """How far one worker's copy of a stream has come."""

    batches: int = 0
    ended: bool = False
    own: Any = None  # the stream's own state ...
    at: int = 0  # ... as it was after this many batches
    generators: Any = None  # and that of the generators it holds
    trail: Any = None  # of what it has given, until it has a state of its own


class EpochSetup(NamedTuple):
    """What a worker needs to begin an epoch."""

    epoch: int
    dataset_epochs: Sequence[Any] = ()
    spares: Sequence[Any] = ()
    lanes: Sequence[Lane] = ()
    pipe_seed: int | None = None
    is_alone: bool = False  # the other ranks' lanes were not saved, so they open a stream only once


class Nothing(enum.Enum):
    """Stands in for a batch, which may itself be None."""

    EMPTIED = enum.auto()  # every sample was skipped
    ENDED = enum.auto()  # the stream has no more


@dataclass
class BatchReport:
    """What came with a batch. Most batches have none."""

    tried: int = 0
    skipped: list[str] = field(default_factory=list)
    replaced: int = 0
    kept: Sequence[Any] | None = None  # the keys in the batch, if they are not all those asked for
    cloned_generators: list[str] = field(default_factory=list)
    worker: int = 0
    lane: Lane | None = None
    asked_worker_id: bool = False
    digest: bytes | None = None  # of a stream's first batch
    doubt: str | None = None  # about a stream that was read again


Fetched = tuple[Any, BatchReport | None]


class Delivery(NamedTuple):
    """What an executor gives for one task."""

    mark: Mark  # the place after it
    batch: Any  # or a `Nothing`
    report: BatchReport | None


class Executor(Protocol):
    """Turns tasks into batches: in this thread, on workers, or by wrapping another executor."""

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        """Begin a pass, and drop what is left of the last. A stream goes on at `first_worker`."""

    def next(self) -> Delivery | None:
        """The next task's result, or None after the last. A task's error is raised in its turn."""
