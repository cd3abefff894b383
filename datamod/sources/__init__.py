"""Containers for data that the loader can batch, share with workers or shard efficiently."""

from datamod.sources.containers import ArrayDataset, PackedList, ShardedStream
from datamod.sources.ragged import Ragged

__all__ = ["ArrayDataset", "PackedList", "Ragged", "ShardedStream"]
