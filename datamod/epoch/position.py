"""Places in a run."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist


class Mark(NamedTuple):
    """A place in a run. It is the same on every rank."""

    epoch: int
    step: int = 0  # batches behind it, on each rank
    position: int = 0  # global draws behind it
    over: bool = False  # nothing is left of the epoch
    detail: Any = None  # what it takes to get here without seeking

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Mark":
        return cls(*(state[name] for name in cls._fields))


Task = tuple[Any, Mark]  # the indices to read, and the place after they are delivered
Group = tuple[Any, bool, Any]  # one step's draws, whether it is the last, and its detail


def process_rank() -> tuple[int, int]:
    """This process's rank and the world size in torch.distributed."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def detail_rank(world_size: int) -> int:
    """The rank that a mark's detail is for. Ranks that the loader shards all draw as rank 0."""
    return process_rank()[0] if world_size == 1 else 0
