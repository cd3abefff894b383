"""A GPU kernel that crops, resizes, flips and normalises uint8 images in a single pass.

It is written in Triton, which comes with torch's CUDA builds for Linux and needs a C compiler.
`batched.py` checks its pixels before it relies on it.
"""

import math
from contextlib import nullcontext

import numpy as np
import torch
import triton
import triton.language as tl

from datamod.transforms.edit import Edit
from datamod.transforms.overlays import beside

_PIXELS = 256  # for each block of threads


def render_in_one_kernel(edit: Edit, out: torch.Tensor) -> object:
    """Fill `out`, and return the compiled kernel that did so. Triton makes one for each layout."""
    images, (count, channels, height, width) = edit.images, out.shape
    # For each image: its box, whether it is flipped, and each channel's factor and offset.
    plans = np.empty((count, 5 + 2 * channels), np.float32)
    plans[:, :4] = edit.boxes
    plans[:, 4] = False if edit.flips is None else edit.flips
    plans[:, 5:] = np.repeat([1, 0], channels) if edit.affine is None else edit.affine.ravel()
    taps = _taps(plans[:, 2].max(), height), _taps(plans[:, 3].max(), width)
    sent = beside(images, plans)
    grid = (count * channels * triton.cdiv(height * width, _PIXELS),)
    with torch.cuda.device(images.device) if images.is_cuda else nullcontext():
        return _render[grid](images, sent, out, *images.stride(), *out.shape[1:], *taps, _PIXELS)


def _taps(before: float, after: int) -> int:
    """The most source pixels along one axis that count towards one pixel of the result."""
    return math.ceil(2 * max(float(before) / after, 1))


@triton.jit
def _weight(source: tl.tensor, centre: tl.tensor, reach: tl.tensor, length: tl.tensor) -> tl.tensor:
    """The triangle filter, which sees nothing outside the box."""
    weight = tl.maximum(reach - tl.abs(source + 0.5 - centre), 0.0)
    return tl.where((source >= 0) & (source < length), weight, 0.0)


# These vary from batch to batch, and each special value would be compiled anew.
@triton.jit(do_not_specialize=["image_step", "channel_step", "line_step", "down", "across"])
def _render(
    images: tl.tensor,
    plans: tl.tensor,
    out: tl.tensor,
    image_step: tl.tensor,
    channel_step: tl.tensor,
    line_step: tl.tensor,
    pixel_step: tl.tensor,
    channels: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    down: tl.tensor,
    across: tl.tensor,
    pixels: tl.constexpr,
) -> None:
    """Each thread makes one value of `out`, from `down` × `across` values of its image."""
    blocks = tl.cdiv(height * width, pixels)
    plane = (tl.program_id(0) // blocks).to(tl.int64)
    image, channel = plane // channels, plane % channels
    at = tl.program_id(0) % blocks * pixels + tl.arange(0, pixels)
    is_inside = at < height * width
    plan = plans + image * (5 + 2 * channels)
    top, left = tl.load(plan).to(tl.int32), tl.load(plan + 1).to(tl.int32)
    tall, wide = tl.load(plan + 2), tl.load(plan + 3)
    column = tl.where(tl.load(plan + 4) > 0, width - 1 - at % width, at % width)
    y, x = (at // width + 0.5) * (tall / height), (column + 0.5) * (wide / width)
    y_reach, x_reach = tl.maximum(tall / height, 1.0), tl.maximum(wide / width, 1.0)
    first_y = tl.floor(y - y_reach + 0.5).to(tl.int32)
    first_x = tl.floor(x - x_reach + 0.5).to(tl.int32)
    source = images + image * image_step + channel * channel_step
    total, weights = tl.zeros([pixels], tl.float32), tl.zeros([pixels], tl.float32)
    for dy in range(down):
        y_weight = _weight(first_y + dy, y, y_reach, tall)
        line = source + (top + first_y + dy) * line_step
        for dx in range(across):
            weight = y_weight * _weight(first_x + dx, x, x_reach, wide)
            place = line + (left + first_x + dx) * pixel_step
            total += weight * tl.load(place, is_inside & (weight > 0), other=0).to(tl.float32)
            weights += weight
    level = tl.floor(total / tl.maximum(weights, 1e-9) + 0.5)
    value = level * tl.load(plan + 5 + channel) + tl.load(plan + 5 + channels + channel)
    tl.store(out + plane * height * width + at, value.to(out.dtype.element_ty), is_inside)
