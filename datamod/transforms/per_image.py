"""Large images on the CPU: each goes through all steps while it is in the CPU's cache."""

import numpy as np
import torch

from datamod.transforms.edit import Edit
from datamod.transforms.resampling import resize_image


def render_one_by_one(edit: Edit, out: torch.Tensor) -> None:
    boxes = None if edit.boxes is None else edit.boxes.tolist()
    for row, (image, target) in enumerate(zip(edit.images.numpy(), out.numpy())):
        if boxes:
            top, left, height, width = boxes[row]
            image = image[:, top : top + height, left : left + width]
            if (height, width) != edit.size:
                image = resize_image(image, edit.size)
        if image.strides[2] != image.itemsize:  # its channels come last
            image = np.ascontiguousarray(image)
        if edit.flips is not None and edit.flips[row]:
            image = torch.from_numpy(image).flip(2).numpy()  # ten times as fast as NumPy's
        target[...] = image
        if edit.affine is not None:
            target *= edit.affine[0]
            target += edit.affine[1]
