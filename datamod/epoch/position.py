"""Resume positions, and the rank of this process."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch.distributed as dist


class Mark(NamedTuple):
    """A resume position: an epoch, and how much of it is delivered. All ranks count alike."""

    epoch: int
    step: int = 0  # batches delivered, on each rank
    position: int = 0  # draws used, by all ranks together
    over: bool = False  # nothing is left of the epoch
    detail: Any = None  # the state and checksums that resume a source that cannot seek

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> "Mark":
        return cls(*(state[name] for name in cls._fields))


Task = tuple[Any, Mark]  # the indices to read, and the position after they are delivered
Group = tuple[Any, bool, Any]  # one step's draws, whether it is the last, and its detail


def process_rank() -> tuple[int, int]:
    """This process's rank and the world size in torch.distributed."""
    if dist.is_available() and dist.is_initialized():
        return dist.get_rank(), dist.get_world_size()
    return 0, 1


def detail_rank(world_size: int) -> int:
    """The rank that a mark's detail belongs to.

    It is 0 if the loader shards the data (`world_size` > 1), as all ranks then draw alike.
    """
    return process_rank()[0] if world_size == 1 else 0
