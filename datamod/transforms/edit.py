"""Work on a batch that is decided but not yet done, so that steps can share one pass."""

from typing import NamedTuple

import numpy as np
import torch

from datamod.transforms.overlays import Overlay

Size = tuple[int, int]  # height, width
MAX_COLOURS = 4  # a longer axis is not taken for the channels


class Edit(NamedTuple):
    """In this order: cut out `boxes`, resize them to `size`, flip, then multiply and add."""

    images: torch.Tensor  # [B, C, H, W]
    size: Size
    boxes: np.ndarray | None = None  # [B, 4]: top, left, height, width
    flips: np.ndarray | None = None  # [B] bool
    affine: np.ndarray | None = None  # [2, C, 1, 1] float32: factor, offset
    overlays: tuple[Overlay, ...] = ()  # they lie over `images`, and are cut and flipped alike

    @classmethod
    def of(cls, images: torch.Tensor) -> "Edit":
        return cls(images, (images.shape[2], images.shape[3]))

    @property
    def is_empty(self) -> bool:
        return self.boxes is None and self.flips is None and self.affine is None

    @property
    def dtype(self) -> torch.dtype:
        return self.images.dtype if self.affine is None else torch.float32
