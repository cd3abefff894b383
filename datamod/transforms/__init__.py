"""Image transforms for a whole batch [B, C, H, W], with a separate draw for each image."""

from datamod.transforms.base import Compose
from datamod.transforms.steps import (
    CenterCrop,
    Normalize,
    RandomCrop,
    RandomHorizontalFlip,
    RandomResizedCrop,
    Resize,
)

__all__ = [
    "CenterCrop",
    "Compose",
    "Normalize",
    "RandomCrop",
    "RandomHorizontalFlip",
    "RandomResizedCrop",
    "Resize",
]
