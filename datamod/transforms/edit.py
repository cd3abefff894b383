"""`Edit`: the deferred operations on a batch of images, so that steps can be fused in one pass."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from datamod.transforms.overlays import Overlay

Size = tuple[int, int]  # height, width
MAX_COLOURS = 4  # a longer axis is not taken for the channels


@dataclass(slots=True)
class Unread:
    """A lazily decoded uint8 image. Decoding waits for the crop, so that less is decoded.

    `read` takes a box (top, left, height, width) and a size, and gives that part at that size.
    """

    shape: tuple[int, ...]  # [C, H, W]
    read: Callable[[Sequence[int], Size], np.ndarray]
    ndim = 3


class Edit(NamedTuple):
    """Pending work, in this order: cut out `boxes`, resize to `size`, flip, multiply and add."""

    images: torch.Tensor  # [B, C, H, W]
    size: Size
    boxes: np.ndarray | None = None  # [B, 4]: top, left, height, width
    flips: np.ndarray | None = None  # [B] bool
    affine: np.ndarray | None = None  # [2, C, 1, 1] float32: factor, offset
    overlays: tuple[Overlay, ...] = ()  # masks and boxes, cropped and flipped with `images`
    unread: Unread | None = None  # an undecoded image; `images` then holds only its shape

    @classmethod
    def of(cls, images: torch.Tensor | Unread) -> "Edit":
        """The edit that leaves a batch as it is. One image counts as a batch of one."""
        size = images.shape[-2], images.shape[-1]
        if isinstance(images, Unread):
            blank = torch.empty(1, *images.shape, dtype=torch.uint8, device="meta")
            return cls(blank, size, unread=images)
        return cls(images if images.ndim == 4 else images[None], size)

    @property
    def is_empty(self) -> bool:
        return self.boxes is None and self.flips is None and self.affine is None

    @property
    def dtype(self) -> torch.dtype:
        return self.images.dtype if self.affine is None else torch.float32
