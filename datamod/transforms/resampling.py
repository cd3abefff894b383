"""Antialiased bilinear resizing, as Pillow and torchvision do it."""

import numpy as np
import torch
from numpy.lib.stride_tricks import as_strided
from torch.nn import functional

from datamod.transforms.edit import Size


def resize_image(image: np.ndarray, size: Size) -> np.ndarray:
    """Resize one uint8 or float32 array [C, H, W], in any memory layout."""
    channels = len(image)
    if image.dtype != np.uint8 or channels > 4 or 1 in (*image.shape[1:], *size):
        return resize_batch(torch.from_numpy(image.copy())[None], size).numpy()[0]
    channel_step, line_step, pixel_step = image.strides
    has_word_pixels = channel_step == 1 and pixel_step == 4
    is_packed = has_word_pixels and line_step % 4 == 0 and image.ctypes.data % 4 == 0
    if channels == 3 and channel_step == 1 and not is_packed:
        return _resize_pixels(image.transpose(1, 2, 0).copy(), size).transpose(2, 0, 1)
    # torch's uint8 kernel needs four bytes per pixel. Packing them with SIMD shifts and casts
    # makes the resize three times as fast as letting torch pack them.
    if is_packed:  # each pixel is an aligned 32-bit word, so its fourth byte is safe to read
        pixels = as_strided(image[0], (*image.shape[1:], 4), (line_step, 4, 1)).copy()
    else:
        pixels = _packed(image)
    return resize_packed(pixels, channels, size)


def resize_packed(pixels: np.ndarray, channels: int, size: Size) -> np.ndarray:
    """Resize contiguous uint8 [H, W, 4] to [C, *size]. No side may be of one pixel."""
    pixels = _resize_pixels(pixels, size)
    planes = np.empty((channels, *size), np.uint8)
    flat = planes.reshape(channels, -1)
    # A cast keeps a word's first byte, so each channel is cast from the words that begin with it.
    flat[:, :-1] = np.ndarray((channels, flat.shape[1] - 1), "<u4", pixels, 0, (1, 4))
    flat[:, -1] = pixels[-1, -1, :channels]
    return planes


def _packed(image: np.ndarray) -> np.ndarray:
    packed = image[-1].astype("<u4", order="C")
    for plane in image[-2::-1]:
        packed <<= 8
        packed |= plane.astype("<u4")  # faster than leaving the cast to the operator
    return packed[..., None].view(np.uint8)


def _resize_pixels(pixels: np.ndarray, size: Size) -> np.ndarray:
    """Resize an array [H, W, C], keeping that layout."""
    batch = torch.from_numpy(pixels.reshape(1, *pixels.shape).transpose(0, 3, 1, 2))
    batch = _interpolate(batch, size)
    return np.ascontiguousarray(batch.numpy()[0].transpose(1, 2, 0))


def resize_batch(images: torch.Tensor, size: Size) -> torch.Tensor:
    exact = _widened(images)
    if size[1] == 1:  # torch repeats the first row of a result that is one pixel wide
        return _like(images, _interpolate(exact.mT.contiguous(), size[::-1]).mT)
    return _like(images, _interpolate(exact, size))


def resize_boxes(images: torch.Tensor, boxes: torch.Tensor, size: Size) -> torch.Tensor:
    """Cut a box out of each image and resize it, with a matrix for either direction."""
    exact = _widened(images)
    top, left, height, width = boxes.T.to(exact.dtype)[..., None, None]
    down = _weights(top, height, images.shape[2], size[0])
    across = _weights(left, width, images.shape[3], size[1])
    with torch.autocast("cpu" if images.is_meta else images.device.type, enabled=False):
        narrowed = (exact.flatten(1, 2) @ across.mT).unflatten(1, images.shape[1:3])
        return _like(images, down[:, None] @ narrowed)


def _weights(start: torch.Tensor, length: torch.Tensor, before: int, after: int) -> torch.Tensor:
    """The triangle filter's weights [B, after, before], which are zero outside the box."""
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
