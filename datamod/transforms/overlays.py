"""Segmentation masks and bounding boxes, which are cropped, flipped and padded with their image."""

from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

# Both classes have the same three methods, with these arguments:
#   cut      `windows` [B, 4], each crop's top, left, height and width, and the `size` to resize to
#   flipped  `flips` [B], whether to mirror each image, and the images' `width`
#   padded   `sides`, the pixels to add on the left, right, top and bottom


class Masks(NamedTuple):
    """The class label of each pixel of a batch of images."""

    values: torch.Tensor  # [B, H, W]
    ignore: float  # the ignore index, which fills any padding

    def cut(self, windows: np.ndarray, size: tuple[int, int]) -> "Masks":
        """Crops and resizes by nearest neighbour, so that no two classes are blended."""
        rows, columns = (
            beside(self.values, windows[:, axis, None] + nearest_source(windows[:, axis + 2], side))
            for axis, side in enumerate(size)
        )
        width = self.values.shape[2]
        picked_rows = self.values.gather(1, rows[:, :, None].expand(-1, -1, width))
        values = picked_rows.gather(2, columns[:, None].expand(-1, size[0], -1))
        return self._replace(values=values)

    def flipped(self, flips: np.ndarray, width: int) -> "Masks":
        chosen = beside(self.values, flips)[:, None, None]
        return self._replace(values=torch.where(chosen, self.values.flip(2), self.values))

    def padded(self, sides: tuple[int, ...]) -> "Masks":
        return self._replace(values=functional.pad(self.values, sides, value=self.ignore))


class Boxes(NamedTuple):
    """The boxes of a single image. One that is cropped away is left with no area."""

    values: torch.Tensor  # [N, 4]: left, top, right, bottom

    def cut(self, windows: np.ndarray, size: tuple[int, int]) -> "Boxes":
        top, left, height, width = windows[0].tolist()
        fractions = (self.values.double() - self._corners(left, top)) / self._corners(width, height)
        return Boxes(
            (fractions.clamp(0, 1) * self._corners(size[1], size[0])).to(self.values.dtype)
        )

    def flipped(self, flips: np.ndarray, width: int) -> "Boxes":
        left, top, right, bottom = self.values.unbind(1)
        return (
            Boxes(torch.stack([width - right, top, width - left, bottom], 1)) if flips[0] else self
        )

    def padded(self, sides: tuple[int, ...]) -> "Boxes":
        return Boxes(self.values + self._corners(sides[0], sides[2]))

    def _corners(self, x: int, y: int) -> torch.Tensor:
        return self.values.new_tensor([x, y, x, y])


Overlay = Masks | Boxes


def beside(tensor: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """`values` on the device of `tensor`, without waiting for that device's earlier work."""
    return torch.from_numpy(values).to(tensor.device, non_blocking=tensor.is_cuda)


def nearest_source(length: int | np.ndarray, side: int) -> np.ndarray:
    """The nearest source index of each pixel, when `length` pixels are resized to `side`."""
    return np.multiply.outer(length, 2 * np.arange(side) + 1) // (2 * side)  # type: ignore[no-any-return]
