"""Applies an `Edit`'s deferred operations, image by image or to the whole batch, as is faster."""

import math

import torch

from datamod.batch_memory import large_tensor
from datamod.transforms.batched import render_at_once
from datamod.transforms.edit import Edit, Size
from datamod.transforms.overlays import Overlay
from datamod.transforms.per_image import render_one_by_one

_SMALL = 48 * 48  # pixels; up to this size, a Python loop costs more than cache locality saves


def render(edit: Edit, outgoing: bool = False) -> torch.Tensor:
    """The edited batch, new and contiguous. If `outgoing`, a worker builds it in shared memory."""
    if edit.unread is not None:
        box = (0, 0, *edit.size) if edit.boxes is None else edit.boxes[0].tolist()
        pixels = torch.from_numpy(edit.unread.read(box, edit.size))
        pixels = pixels.expand(*edit.images.shape[:2], -1, -1)  # grey may have become colour
        edit = edit._replace(images=pixels, boxes=None, unread=None)
    images = edit.images
    shape = (*images.shape[:2], *edit.size)
    if outgoing and images.is_cpu and not images.requires_grad and len(images):
        out = large_tensor(shape, edit.dtype)
    else:
        out = torch.empty(shape, dtype=edit.dtype, device=images.device)
    if goes_one_by_one(images, edit.size):
        render_one_by_one(edit, out)
    elif len(images):
        render_at_once(edit, out)
    return out


def goes_one_by_one(images: torch.Tensor, size: Size) -> bool:
    """Whether rendering these images at `size` is faster one by one, as NumPy arrays."""
    is_plain = images.is_cpu and not images.requires_grad
    is_large = max(math.prod(images.shape[-2:]), math.prod(size)) > _SMALL
    return is_plain and is_large and images.dtype in (torch.uint8, torch.float32)


def settled(edit: Edit) -> Edit:
    """The edit with its pending work applied, for a next step that cannot be fused with it."""
    return edit if edit.is_empty else rendered(edit)


def rendered(edit: Edit) -> Edit:
    """Like `settled`, but it also reads an `Unread` image."""
    return Edit.of(render(edit))._replace(overlays=moved_overlays(edit))


def moved_overlays(edit: Edit) -> tuple[Overlay, ...]:
    """The edit's masks and boxes, cut and flipped as its images are."""
    overlays = edit.overlays
    if edit.boxes is not None:
        overlays = tuple(each.cut(edit.boxes, edit.size) for each in overlays)
    if edit.flips is not None:
        overlays = tuple(each.flipped(edit.flips, edit.size[1]) for each in overlays)
    return overlays
