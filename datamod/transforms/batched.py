"""Renders an `Edit` with whole-batch torch operations: on a GPU, or for small images on the CPU.

Nothing here reads a value back from the device, which would force a synchronisation.
"""

import numpy as np
import torch

from datamod.transforms.edit import Edit, Size
from datamod.transforms.resampling import resize_batch, resize_boxes


def render_at_once(edit: Edit, out: torch.Tensor) -> None:
    images = edit.images
    if edit.boxes is not None:
        images = _cut(images, edit.boxes, edit.size)
    if edit.flips is not None:
        plain = np.arange(len(images))
        rows = _beside(images, np.where(edit.flips, plain + len(images), plain))
        images = torch.cat([images, images.flip(3)]).index_select(0, rows)  # beats torch.where()
    out.copy_(images)
    if edit.affine is not None:
        factor, offset = _beside(images, edit.affine)
        out.mul_(factor).add_(offset)


def _cut(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    keeps_scale = (boxes[:, 2:] == size).all()
    if (boxes == boxes[0]).all():
        top, left, height, width = boxes[0].tolist()
        images = images[:, :, top : top + height, left : left + width]
        return images if keeps_scale else resize_batch(images, size)
    if keeps_scale:
        return _cropped(images, boxes, size)
    return resize_boxes(images, _beside(images, boxes), size)


def _cropped(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)  # [B, C, top, left, h, w]
    places = np.stack([np.arange(len(boxes)), *boxes.T[:2]])
    if images.is_cpu and images.dtype == torch.uint8:  # NumPy copies whole lines, not each pixel
        return torch.from_numpy(windows.numpy()[places[0], :, places[1], places[2]])
    rows, top, left = _beside(images, places)
    return windows[rows, :, top, left]


def _beside(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    """`values` as a tensor on the device of `images`."""
    return torch.from_numpy(values).to(images.device, non_blocking=images.is_cuda)
