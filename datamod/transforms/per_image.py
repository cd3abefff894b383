"""Renders large images on the CPU one by one, so that each stays in cache through all steps."""

from collections.abc import Iterable

import numpy as np
import torch

from datamod.transforms.edit import Edit, Size
from datamod.transforms.resampling import resize_image


def cut_out(image: np.ndarray, box: Iterable[int], size: Size) -> np.ndarray:
    """The box of one image, at `size`. It is a view if the box has that size already."""
    top, left, height, width = box
    image = image[:, top : top + height, left : left + width]
    return image if (height, width) == size else resize_image(image, size)


def render_one_by_one(edit: Edit, out: torch.Tensor) -> None:
    boxes = None if edit.boxes is None else edit.boxes.tolist()
    for row, (image, target) in enumerate(zip(edit.images.numpy(), out.numpy())):
        if boxes:
            image = cut_out(image, boxes[row], edit.size)
        if image.strides[2] != image.itemsize:  # its channels come last
            image = np.ascontiguousarray(image)
        if edit.flips is not None and edit.flips[row]:
            image = torch.from_numpy(image).flip(2).numpy()  # ten times as fast as NumPy's
        target[...] = image
        if edit.affine is not None:
            target *= edit.affine[0]
            target += edit.affine[1]
