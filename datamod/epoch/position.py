"""Bookmarks, which say where a loader resumes, and the rank of this process.

A `Plan` puts a bookmark on each task, the `Cursor` keeps the latest, and `engine/resume/state.py`
stores it. So the fields of `Bookmark` and the keys of `ResumeDetail` must not be renamed.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple, TypeAlias, TypedDict

import torch
import torch.distributed as dist


class ResumeDetail(TypedDict, total=False):
    """The extra state for resuming a sampler or stream that cannot jump to a position."""

    rank: int  # whose detail this is; see `detail_rank`
    alone: bool  # saved after an exception or a signal, so the other ranks' details are missing
    # For a sampler. `Replay` writes and reads these.
    check: int  # the checksum of all draws so far
    next: int  # the checksum of the next step's draws
    any_key: bool  # the checksums cover keys that are not ints
    first: object  # the sampler's encoded state_dict() at the start of the epoch
    own: object  # the sampler's encoded state_dict() after `at` draws
    at: int
    unsaved: object  # a copy of that state_dict() if it cannot be encoded; it stays in this process
    generator: torch.Tensor  # without a seed, the RNG state from which the order was drawn
    # For a stream. `StreamTracker` writes and reads these.
    lanes: list[list[Any]]  # each worker's `StreamOffset`, without its trail
    trails: list[list[list[int]] | None]  # each worker's `Trail`
    turn: int  # the worker that makes the next batch
    left: list[Any]  # the `Bookmark` at the end of the previous epoch


class Bookmark(NamedTuple):
    """A resume position: an epoch, and how much of it is delivered. All ranks count alike."""

    epoch: int
    step: int = 0  # batches delivered, on each rank
    position: int = 0  # draws used, by all ranks together
    over: bool = False  # nothing is left of the epoch
    detail: ResumeDetail | None = None  # None if the order can be computed from the seed

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Bookmark":
        """Return the bookmark in a loader's saved state."""
        return cls(*(state[name] for name in cls._fields))

    @property
    def is_alone(self) -> bool:
        """Whether one rank saved it after an exception or a signal, without the other ranks."""
        return "alone" in (self.detail or ())

    def is_another_ranks(self, world_size: int) -> bool:
        """Whether its detail was saved by another rank. `world_size` is as in `detail_rank`."""
        return bool(self.detail and self.detail["rank"] != detail_rank(world_size))

    def without_state(self) -> "Bookmark":
        """Return a copy with only the detail that checks a replay, and no sampler state."""
        detail, kept = self.detail or {}, ResumeDetail()
        for key in ("rank", "check", "any_key"):
            if key in detail:
                kept[key] = detail[key]
        return self._replace(detail=kept)


# What a user's sampler gives for a batch or a step: an array or a list of keys, or a single key.
Keys: TypeAlias = Any
Task = tuple[Keys, Bookmark]  # the keys to read, and the position after they are delivered
Group = tuple[Keys, bool, ResumeDetail | None]  # a step's draws, whether it is the last, its detail


def process_rank() -> tuple[int, int]:
    """This process's rank and the world size in torch.distributed."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def detail_rank(world_size: int) -> int:
    """The rank that a bookmark's detail belongs to.

    It is 0 if the loader shards the data (`world_size` > 1), because all ranks then draw alike.
    """
    return process_rank()[0] if world_size == 1 else 0
