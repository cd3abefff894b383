"""Ways to turn a list of samples into a batch. Each works as any loader's `collate_fn`."""

from datamod.collate.sequences import Pack, Packed, Pad, Padded
from datamod.collate.stacking import AsList, Collate, auto, default

__all__ = ["AsList", "Collate", "Pack", "Packed", "Pad", "Padded", "auto", "default"]
