"""Renders an `Edit` with whole-batch torch operations: on a GPU, or for small images on the CPU.

Reading a value back from the device would stall it. That is done only once, to check a new kernel.
"""

import logging

import numpy as np
import torch

from datamod.transforms.edit import Edit, Size
from datamod.transforms.overlays import beside
from datamod.transforms.resampling import resize_batch, resize_boxes

log = logging.getLogger("datamod")
_OLDEST_GPU = (8, 0)  # the compute capability that Triton needs
_LEVELS = 2.5  # of 255, by which rounding and torch's quicker matrix products may differ


class _OneKernel:
    """Renders with `one_kernel.py` for as long as that runs here and gives torch's pixels."""

    def __init__(self) -> None:
        self._works = True
        self._checked: set[object] = set()

    def rendered(self, edit: Edit, out: torch.Tensor) -> bool:
        """Fill `out`, or return False to leave that to torch."""
        if not (self._works and _suits_the_kernel(edit)):
            return False
        try:
            from datamod.transforms.one_kernel import render_in_one_kernel

            if (kernel := render_in_one_kernel(edit, out)) not in self._checked:
                _require_torchs_pixels(edit, out)
                self._checked.add(kernel)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # such as no Triton, or no C compiler
            self._works = False
            log.info("Images are resized by torch, as the faster GPU kernel failed: %r", error)
        return self._works


_one_kernel = _OneKernel()


def render_at_once(edit: Edit, out: torch.Tensor) -> None:
    if not _one_kernel.rendered(edit, out):
        _render_with_torch(edit, out)


def _suits_the_kernel(edit: Edit) -> bool:
    """Whether each image has its own box to resize, which is slow in torch's operations."""
    images, boxes = edit.images, edit.boxes
    if boxes is None or images.dtype != torch.uint8 or not _runs_triton(images.device):
        return False
    return bool((boxes != boxes[0]).any() and (boxes[:, 2:] != edit.size).any())


def _runs_triton(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= _OLDEST_GPU


def _require_torchs_pixels(edit: Edit, found: torch.Tensor) -> None:
    expected = torch.empty_like(found)
    _render_with_torch(edit, expected)
    level = 1 if edit.affine is None else beside(found, np.abs(edit.affine[0]))
    if not ((found.float() - expected.float()).abs() <= _LEVELS * level).all():
        raise ArithmeticError("its pixels differ from torch's")


def _render_with_torch(edit: Edit, out: torch.Tensor) -> None:
    images = edit.images
    if edit.boxes is not None:
        images = _cut(images, edit.boxes, edit.size)
    if edit.flips is not None:
        plain = np.arange(len(images))
        rows = beside(images, np.where(edit.flips, plain + len(images), plain))
        images = torch.cat([images, images.flip(3)]).index_select(0, rows)  # beats torch.where()
    out.copy_(images)
    if edit.affine is not None:
        factor, offset = beside(images, edit.affine)
        out.mul_(factor).add_(offset)


def _cut(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    keeps_scale = (boxes[:, 2:] == size).all()
    if (boxes == boxes[0]).all():
        top, left, height, width = boxes[0].tolist()
        images = images[:, :, top : top + height, left : left + width]
        return images if keeps_scale else resize_batch(images, size)
    if keeps_scale:
        return _cropped(images, boxes, size)
    return resize_boxes(images, beside(images, boxes), size)


def _cropped(images: torch.Tensor, boxes: np.ndarray, size: Size) -> torch.Tensor:
    windows = images.unfold(2, size[0], 1).unfold(3, size[1], 1)  # [B, C, top, left, h, w]
    places = np.stack([np.arange(len(boxes)), *boxes.T[:2]])
    if images.is_cpu and images.dtype == torch.uint8:  # NumPy copies whole lines, not each pixel
        return torch.from_numpy(windows.numpy()[places[0], :, places[1], places[2]])
    rows, top, left = beside(images, places)
    return windows[rows, :, top, left]
