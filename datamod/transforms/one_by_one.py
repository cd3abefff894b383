"""Large images on the CPU: each goes through all steps while it is in the CPU's cache."""

import numpy as np
import torch
from torch.nn import functional

from datamod.transforms.edit import Edit, Size


def render_one_by_one(edit: Edit, out: torch.Tensor) -> None:
    boxes = None if edit.boxes is None else edit.boxes.tolist()
    for row, (image, target) in enumerate(zip(edit.images.numpy(), out.numpy())):
        if boxes:
            top, left, height, width = boxes[row]
            image = image[:, top : top + height, left : left + width]
            if (height, width) != edit.size:
                image = _resized(image, edit.size)
        if image.strides[2] != image.itemsize:
            image = np.ascontiguousarray(image)
        if edit.flips is not None and edit.flips[row]:
            image = torch.from_numpy(image).flip(2).numpy()  # ten times as fast as NumPy's
        target[...] = image
        if edit.affine is not None:
            target *= edit.affine[0]
            target += edit.affine[1]


def _resized(image: np.ndarray, size: Size) -> np.ndarray:
    # torch's uint8 kernel is fastest with the channels last, and NumPy puts them there faster.
    if image.strides[0] == image.itemsize:
        pixels = np.ascontiguousarray(image.transpose(1, 2, 0))
    else:
        pixels = np.stack(tuple(image), axis=2)
    batch = torch.from_numpy(pixels[None].transpose(0, 3, 1, 2))
    return functional.interpolate(batch, size, mode="bilinear", antialias=True).numpy()[0]
