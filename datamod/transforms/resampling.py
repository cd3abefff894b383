"""Antialiased bilinear resizing, as Pillow and torchvision do it."""

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.nn import functional

from datamod.transforms.edit import Size


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """One uint8 or float32 array [C, H, W], in any memory layout."""
    channels = len(image)
    if image.dtype != np.uint8 or channels > 4 or 1 in (*image.shape[1:], *size):
        return resize_batch(torch.from_numpy(image.copy())[None], size).numpy()[0]
    # torch's uint8 kernel wants four bytes for each pixel. Shifts pack and unpack them with SIMD,
    # which makes the whole three times as fast as leaving that to torch.
    has_channels_last = image.strides[0] == 1 and image.strides[2] >= 3
    pixels = _as_words(image) if has_channels_last else _packed(image)
    packed = _resize_pixels(pixels, size).view("<u4")[..., 0]
    planes = np.empty((channels, *size), np.uint8)
    planes[0] = packed
    for plane in planes[1:]:
        packed >>= 8
        plane[...] = packed
    return planes


def _as_words(image: np.ndarray) -> np.ndarray:
    """[H, W, 4]. Each pixel is copied as one word, with whatever byte follows it."""
    channels, height, width = image.shape
    pixels = np.empty((height, width, 4), np.uint8)
    words = as_strided(image[0], (height, width - 1, 4), (*image.strides[1:], 1))
    pixels.view("<u4")[:, :-1] = words.view("<u4")
    pixels[:, -1, :channels] = image[:, :, -1].T  # no byte need follow these
    return pixels


def _packed(image: np.ndarray) -> np.ndarray:
    packed = image[-1].astype("<u4", order="C")
    for plane in image[-2::-1]:
        packed <<= 8
        packed |= plane.astype("<u4")  # faster than leaving the cast to the operator
    return packed[..., None].view(np.uint8)


def _resize_pixels(pixels: np.ndarray, size: Size) -> np.ndarray:
    """[H, W, C] in and out."""
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    batch = _interpolate(batch, size)
    return np.ascontiguousarray(batch.numpy()[0].transpose(1, 2, 0))


def resize_batch(images: torch.Tensor, size: Size) -> torch.Tensor:
    exact = _widened(images)
    if size[1] == 1:  # torch repeats the first row of a result that is one pixel wide
        return _like(images, _interpolate(exact.mT.contiguous(), size[::-1]).mT)
    return _like(images, _interpolate(exact, size))


def resize_boxes(images: torch.Tensor, boxes: torch.Tensor, size: Size) -> torch.Tensor:
    """Cropping and resizing are linear, so each image has a matrix for either direction."""
    exact = _widened(images)
    top, left, height, width = boxes.T.to(exact.dtype)[..., None, None]
    down = _weights(top, height, images.shape[2], size[0])
    across = _weights(left, width, images.shape[3], size[1])
    with torch.autocast("cpu" if images.is_meta else images.device.type, enabled=False):
        narrowed = (exact.flatten(1, 2) @ across.mT).unflatten(1, images.shape[1:3])
        return _like(images, down[:, None] @ narrowed)


def _weights(start: torch.Tensor, length: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """[B, after, before]: the triangle filter, which sees nothing outside the box."""
    centres = torch.arange(max(before, after), dtype=start.dtype, device=start.device) + 0.5
    sources, step = centres[:before] - start, length / after
    distances = (sources - centres[:after, None] * step).abs_()
    weights = distances.neg_().add_(step.clamp(min=1)).clamp_(min=0)
    weights *= ((sources > 0) & (sources < length)).to(weights.dtype)
    return weights.div_(weights.sum(2, keepdim=True))


def _interpolate(images: torch.Tensor, size: Size) -> torch.Tensor:
    return functional.interpolate(images, size, mode="bilinear", antialias=True)


def _widened(images: torch.Tensor) -> torch.Tensor:
    return images.to(torch.promote_types(images.dtype, torch.float32))


def _like(images: torch.Tensor, exact: torch.Tensor) -> torch.Tensor:
    return (exact.round_() if images.dtype == torch.uint8 else exact).to(images.dtype)
