"""Carrying out an edit, by whichever way is faster."""

import math

import torch

from datamod.batch_memory import large_tensor
from datamod.transforms.batched import render_at_once
from datamod.transforms.edit import Edit
from datamod.transforms.per_image import render_one_by_one

_SMALL = 48 * 48  # up to here, Python for each image costs more than the CPU's cache saves


def render(edit: Edit, outgoing: bool = False) -> torch.Tensor:
    """A new contiguous batch. If it is `outgoing`, a worker builds it in its shared memory."""
    images = edit.images
    shape = (*images.shape[:2], *edit.size)
    is_plain = images.is_cpu and not images.requires_grad
    if outgoing and is_plain and len(images):
        out = large_tensor(shape, edit.dtype)
    else:
        out = torch.empty(shape, dtype=edit.dtype, device=images.device)
    is_large = max(math.prod(images.shape[2:]), math.prod(edit.size)) > _SMALL
    if is_plain and is_large and images.dtype in (torch.uint8, torch.float32):
        render_one_by_one(edit, out)
    elif len(images):
        render_at_once(edit, out)
    return out


def settled(edit: Edit) -> Edit:
    """The same result with nothing left to do, for a step that cannot be fused."""
    return edit if edit.is_empty else Edit.of(render(edit))
