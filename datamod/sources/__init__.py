"""Containers for data that the engine can gather, share or shard efficiently."""

from datamod.sources.containers import ArrayDataset, PackedList, ShardedStream
from datamod.sources.ragged import Ragged

__all__ = ["ArrayDataset", "PackedList", "Ragged", "ShardedStream"]
