"""Bare loops: the unavoidable work for one batch, with no checks and no hand-over.

Each function prepares what it can, and returns the function from rows to a batch. Batches may
share one buffer.
"""

import functools
import math
import random
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.nn.functional import interpolate

from datamod.randomness.seeding import private_globals

Fill = Callable[[np.ndarray], Any]

SIDE, CACHED_SIDE = 224, 256
_DETAIL_SIDE = 792  # from which no crop of a 4:3 image is enlarged
MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_GAIN = 1 / (255 * np.float32(STD)).reshape(3, 1, 1)
_SHIFT = -(np.float32(MEAN) / np.float32(STD)).reshape(3, 1, 1)


def gather(images: np.ndarray, labels: np.ndarray) -> Fill:
    return lambda rows: (torch.from_numpy(images.take(rows, 0)), torch.from_numpy(labels[rows]))


def pad(values: np.ndarray, lengths: np.ndarray) -> Fill:
    longest = lengths.max()
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(values, (0, longest)), longest)
    starts, masks = lengths.cumsum() - lengths, np.tri(longest + 1, longest, -1, np.int64)

    def fill(rows: np.ndarray) -> torch.Tensor:
        counts = lengths[rows]
        width = counts.max()
        return torch.from_numpy(windows[starts[rows], :width] * masks[counts, :width])

    return fill


def stack(dataset: Any, batch_size: int) -> Fill:
    out = torch.empty(batch_size, *dataset[0][0].shape)

    def fill(rows: np.ndarray) -> Any:
        samples, labels = zip(*[dataset[row] for row in rows.tolist()])
        return torch.stack(samples, out=out[: len(rows)]), torch.from_numpy(np.array(labels))

    return fill


def copy_each(dataset: Any, batch_size: int) -> Fill:
    """A large sample is copied while it is still in the CPU's cache."""
    first = dataset[0][0]
    out: Any = torch.empty(batch_size, *first.shape)
    out = out.numpy() if isinstance(first, np.ndarray) else out
    labels = np.empty(batch_size, np.int64)

    def fill(rows: np.ndarray) -> Any:
        for number, row in enumerate(rows.tolist()):
            out[number], labels[number] = dataset[row]
        return torch.as_tensor(out[: len(rows)]), torch.from_numpy(labels[: len(rows)])

    return fill


def seeded(prepare: Callable[[int], Fill], batch_size: int) -> Fill:
    """Another loop, which also seeds the global generators for each batch and puts them back."""
    unseeded = prepare(batch_size)

    def fill(rows: np.ndarray) -> Any:
        with private_globals(1 << 62):
            return unseeded(rows)

    return fill


def decode(samples: list[tuple[str, int]], batch_size: int) -> Fill:
    from simplejpeg import decode_jpeg

    def crop(row: int) -> torch.Tensor:
        return _random_crop(decode_jpeg(Path(samples[row][0]).read_bytes()))

    return _crops(crop, samples, batch_size)


def decode_for_crop(samples: list[tuple[str, int]], batch_size: int) -> Fill:
    """The decoder shrinks each photo as far as its crop allows."""
    from simplejpeg import decode_jpeg, decode_jpeg_header

    def crop(row: int) -> torch.Tensor:
        raw = Path(samples[row][0]).read_bytes()
        height, width = decode_jpeg_header(raw)[:2]
        box = random_box(height, width)
        factor = next((n for n in (8, 4, 2) if n * SIDE <= min(box[2:])), 1)
        pixels = decode_jpeg(raw, min_height=height // factor, min_width=width // factor)
        return _crop(pixels, *(side // factor for side in box))

    return _crops(crop, samples, batch_size)


def crop_decoded(samples: list[tuple[str, int]], batch_size: int) -> Fill:
    """From whole images, which are shrunk as in the cache."""
    paths = [Path(path).resolve() for path, _ in samples]
    is_mixed = len({Image.open(path).size for path in set(paths)}) > 1

    @functools.cache
    def shrunk(path: Path) -> Image.Image:
        image = Image.open(path).convert("RGB")
        side, least = (CACHED_SIDE, CACHED_SIDE) if is_mixed else (_DETAIL_SIDE, 2 * _DETAIL_SIDE)
        return ImageOps.cover(image, (side, side)) if min(image.size) >= least else image

    pixels = [np.array(shrunk(path)) for path in paths]
    return _crops(lambda row: _random_crop(pixels[row]), samples, batch_size)


def random_box(height: int, width: int) -> tuple[int, int, int, int]:
    """Top, left, height and width, drawn as RandomResizedCrop does."""
    for _ in range(10):
        area, aspect = height * width * random.uniform(0.08, 1), (4 / 3) ** random.uniform(-1, 1)
        high, wide = round(math.sqrt(area / aspect)), round(math.sqrt(area * aspect))
        if 0 < high <= height and 0 < wide <= width:
            return random.randint(0, height - high), random.randint(0, width - wide), high, wide
    side = min(height, width)
    return (height - side) // 2, (width - side) // 2, side, side


def normalise(pixels: np.ndarray, out: np.ndarray) -> None:
    out[...] = pixels
    out *= _GAIN
    out += _SHIFT


def _random_crop(pixels: np.ndarray) -> torch.Tensor:
    return _crop(pixels, *random_box(*pixels.shape[:2]))


def _crop(pixels: np.ndarray, top: int, left: int, height: int, width: int) -> torch.Tensor:
    # With the channels last, torch resizes uint8 with SIMD.
    box = torch.from_numpy(pixels[None, top : top + height, left : left + width])
    image = interpolate(box.permute(0, 3, 1, 2), (SIDE, SIDE), mode="bilinear", antialias=True)
    image = torch.from_numpy(np.ascontiguousarray(image[0].numpy()))
    return image.flip(2) if random.random() < 0.5 else image


def _crops(crop: Callable[[int], torch.Tensor], samples: list[Any], batch_size: int) -> Fill:
    out = np.empty((batch_size, 3, SIDE, SIDE), np.float32)
    labels = np.array([label for _, label in samples])

    def fill(rows: np.ndarray) -> Any:
        for row, target in zip(rows.tolist(), out):
            normalise(crop(row).numpy(), target)
        return torch.from_numpy(out[: len(rows)]), torch.from_numpy(labels[rows])

    return fill
