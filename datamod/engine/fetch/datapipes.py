"""The seeding and sharding that torch's DataPipes expect from a loader."""

import torch
import torch.distributed as dist
from torch.utils.data import IterDataPipe, MapDataPipe, graph_settings

from datamod.epoch.position import process_rank
from datamod.randomness.seeding import draw_seed


def shared_seed(generator: torch.Generator | None) -> int:
    """Draw one seed for all ranks, so that they shuffle alike before they shard."""
    seed = torch.tensor(draw_seed(generator))
    if process_rank()[1] > 1:
        group = dist.new_group(backend="gloo")
        dist.broadcast(seed, src=0, group=group)
        dist.destroy_process_group(group)
    return int(seed)


def seed(pipe: IterDataPipe, value: int) -> None:
    """Seed the random operations of a DataPipe."""
    graph_settings.apply_random_seed(pipe, torch.Generator().manual_seed(value))


def shard(dataset: object, ranks: tuple[int, int], worker: int = 0, workers: int = 1) -> None:
    """Shard a DataPipe over ranks and workers. `ranks` is (rank, world size)."""
    if isinstance(dataset, IterDataPipe | MapDataPipe):
        rank, world_size = ranks
        graph_settings.apply_sharding(dataset, workers * world_size, worker * world_size + rank)
