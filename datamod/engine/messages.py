"""The records that an iterator, its executor and the workers exchange."""

import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

from datamod.aliases import Batch, Sample
from datamod.engine.dataset_epoch import Told
from datamod.engine.fetch.trail import Trail
from datamod.epoch.position import Bookmark, Keys, Task


@dataclass(frozen=True)
class FetchSpec:
    """How to turn indices into batches. Workers get it once, when they start."""

    dataset: Any
    collate: Callable[[Sample], Batch]
    transform: Callable[[Batch], Batch] | None  # applied to each batch, after the collate
    batched: bool  # False with batch_size=None
    plain_keys: bool  # the plan made the index arrays, so the dataset gets Python ints
    skips: bool  # on_error="skip"
    seed: int | None
    seed_rank: int  # the rank from which random draws are seeded
    batch_size: int | None  # None also where a batch sampler does not say
    # The rest is for streams, which have no plan to do their batching and sharding.
    stream: bool
    drop_last: bool
    rank: int
    world_size: int
    training: bool
    in_blocks: bool = False  # as in `Sampling`
    resident: Any = None  # with resident=True, the `Gather` that reads the copy on the device
    pins: bool = False  # batches are delivered in pinned memory

    @property
    def stream_width(self) -> int:
        """The number of samples that all ranks together take at each step."""
        return (self.batch_size or 1) * self.world_size


class StreamOffset(NamedTuple):
    """The position of one worker in its copy of a stream."""

    batches: int = 0
    ended: bool = False
    own: object = None  # the stream's encoded state_dict(), if it has one
    at: int = 0  # the value of `batches` when `own` was taken
    generators: object = None  # the state of the stream's random generators at that time
    trail: Trail | None = None  # checksums of the samples so far, kept while `own` is None


class EpochSetup(NamedTuple):
    """What a worker needs to begin an epoch."""

    epoch: int
    dataset_epochs: Sequence[Told | None] = ()  # for `pass_on_epochs`
    spares: Sequence[Keys] = ()  # keys of batches that can replace a fully skipped one
    offsets: Sequence[StreamOffset] = ()  # where each worker resumes a stream
    pipe_seed: int | None = None  # for a DataPipe's shuffling
    is_alone: bool = False  # only one rank's position was saved, so a stream is not reopened


class Nothing(enum.Enum):
    """Markers for a missing batch. None cannot serve, because a batch may itself be None."""

    EMPTIED = enum.auto()  # every sample was skipped
    ENDED = enum.auto()  # the stream has no more


@dataclass
class BatchReport:
    """A batch's skipped samples, stream position and warnings. Most batches have no report."""

    tried: int = 0  # samples read, including skipped ones
    skipped: list[str] = field(default_factory=list)  # a message for each skipped sample
    replaced: int = 0  # rows delivered in place of a fully skipped batch
    kept: Keys | None = None  # the keys in the batch, if they are not all those asked for
    cloned_generators: list[str] = field(default_factory=list)  # paths; see `CloneWatch`
    worker: int = 0
    offset: StreamOffset | None = None
    asked_worker_id: bool = False  # the worker's id was read, so the stream probably shards itself
    digest: bytes | None = None  # a hash of a worker's first batch, to detect duplicated streams
    doubt: str | None = None  # a warning that a replayed stream gave different samples


Fetched = tuple[Batch, BatchReport | None]
# An executor's result for one task: the resume position after it, the batch or a `Nothing`, and the
# report. A named tuple would take five times as long to make and unpack.
Delivery = tuple[Bookmark, Batch, BatchReport | None]


class Executor(Protocol):
    """Turns tasks into batches: in this thread, on workers, or by wrapping another executor."""

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        """Begin a pass, dropping any unfinished pass. `first_worker` gets the first task."""

    def next(self) -> Delivery | None:
        """The next task's result, or None after the last. A task's error is raised in order."""
