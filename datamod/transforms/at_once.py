"""A whole batch in a few torch operations: for a device, and for small images on the CPU.

Nothing here reads a value back from the device.
"""

import numpy as np
import torch
from torch.nn import functional

from datamod.transforms.edit import Edit, Size


def render_at_once(edit: Edit, out: torch.Tensor) -> None:
    images = edit.images
    if edit.boxes is not None:
        images = _cut(images, edit.boxes, edit.size)
    if edit.flips is not None:
        rows = _beside(images, np.flatnonzero(edit.flips))
        images = images.index_copy(0, rows, images.index_select(0, rows).flip(3))
    out.copy_(images)
    if edit.affine is not None:
        factor, offset = _beside(images, edit.affine)
        out.mul_(factor).add_(offset)


def _cut(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    keeps_scale = (boxes[:, 2:] == size).all()
    if is_one_box := (boxes == boxes[0]).all():
        top, left, height, width = boxes[0].tolist()
        images = images[:, :, top : top + height, left : left + width]
    if keeps_scale:
        return images if is_one_box else _cropped(images, boxes, size)
    exact = images.to(torch.promote_types(images.dtype, torch.float32))
    if is_one_box:
        exact = functional.interpolate(exact, size, mode="bilinear", antialias=True)
    else:
        exact = _resampled(exact, boxes, size)
    return (exact.round_() if images.dtype == torch.uint8 else exact).to(images.dtype)


def _cropped(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)  # [B, C, top, left, h, w]
    rows, top, left = _beside(images, np.stack([np.arange(len(boxes)), *boxes.T[:2]]))
    return windows[rows, :, top, left]


def _resampled(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    """Cropping and resizing are linear, so each image has a matrix for either direction."""
    top, left, height, width = _beside(images, boxes.T).to(images.dtype)[..., None, None]
    down = _weights(top, height, images.shape[2], size[0])
    across = _weights(left, width, images.shape[3], size[1])
    with torch.autocast("cpu" if images.is_meta else images.device.type, enabled=False):
        narrowed = images.flatten(1, 2) @ across.mT
        return down[:, None] @ narrowed.unflatten(1, images.shape[1:3])


def _weights(start: torch.Tensor, length: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """[B, after, before]: the antialiased bilinear filter, which sees nothing outside the box."""
    centres = torch.arange(max(before, after), dtype=start.dtype, device=start.device) + 0.5
    sources, step = centres[:before] - start, length / after
    distances = (sources - centres[:after, None] * step).abs_()
    weights = distances.neg_().add_(step.clamp(min=1)).clamp_(min=0)
    weights *= (sources > 0) & (sources < length)
    return weights.div_(weights.sum(2, keepdim=True))


def _beside(images: torch.Tensor, values: np.ndarray) -> torch.Tensor:
    return torch.from_numpy(values).to(images.device, non_blocking=images.is_cuda)
