"""Reads the class numbers or colours in segmentation masks, and counts their pixels."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image

from datamod.config.schema.files.scenes import MAX_MASK_CLASSES
from datamod.datasets.images.decoding import BadImage, load_upright
from datamod.datasets.rows.base import Media
from datamod.errors import ConfigError

_COLOUR = 1 << 24  # the flag bit of a colour, whose red, green and blue are the three low bytes


def stored_value(given: int | Sequence[int]) -> int:
    """A class number or an RGB colour as one int. A grey gives its level, as in a grey image."""
    if not isinstance(given, Sequence):
        return int(given)
    red, green, blue = map(int, given)
    return red if red == green == blue else _COLOUR | red << 16 | green << 8 | blue


def spelled(value: int) -> str:
    """A stored value as it is typed in `dataset.classes`."""
    return f"[{','.join(map(str, value.to_bytes(4)[1:]))}]" if is_colour(value) else str(value)


def is_colour(value: int) -> bool:
    """Whether a `stored_value` is a colour, and not a number or a grey."""
    return _COLOUR <= value < 2 * _COLOUR


def read_mask(path: Media, by_colour: bool = False) -> np.ndarray:
    """A mask's stored values, [H, W]. A palette gives its indices, or its colours `by_colour`."""
    return _values(path, *load_upright(path), by_colour)


def _values(path: Media, image: Image.Image, kind: str | None, by_colour: bool) -> np.ndarray:
    if kind in ("JPEG", "MPO"):
        raise BadImage(
            f"The mask {path} is a JPEG, whose compression blends the classes.\n"
            "Export the masks as PNG."
        )
    if image.mode in ("L", "1") or (image.mode == "P" and not by_colour):
        return np.asarray(image.convert("L") if image.mode == "1" else image)
    if image.mode[0] not in "IF":
        return _colours(path, image)
    values = np.asarray(image)
    if not (np.abs(values) < _COLOUR).all() or (values != values.round()).any():
        raise BadImage(
            f"The mask {path} has values that are no class numbers.\nSave it with whole numbers."
        )
    return values.astype(np.int32)


def _colours(path: Media, image: Image.Image) -> np.ndarray:
    red, green, blue, alpha = (np.asarray(band) for band in image.convert("RGBA").split())
    if image.mode != "P" and alpha.min() < alpha.max():
        raise BadImage(
            f"The mask {path} is partly transparent, so its classes are unclear.\n"
            "Save it without transparency, with a number or a colour for each class."
        )
    if (is_grey := (red == green) & (green == blue)).all():
        return red
    packed = _COLOUR | red.astype(np.int32) << 16 | green.astype(np.int32) << 8 | blue
    return np.where(is_grey, red, packed)


def count_levels(masks: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """For each value below 256: its pixel count, and how many of those have 8 equal neighbours."""
    pixels, inner = np.zeros((2, 256), np.int64)
    for mask in masks:
        if mask.dtype == np.uint8:
            is_level = (mask[:, :-2] == mask[:, 1:-1]) & (mask[:, 2:] == mask[:, 1:-1])
            centres = mask[1:-1, 1:-1]
            is_inner = is_level[:-2] & is_level[1:-1] & is_level[2:]
            is_inner &= (mask[:-2, 1:-1] == centres) & (mask[2:, 1:-1] == centres)
            pixels += np.bincount(mask.ravel(), minlength=256)
            inner += np.bincount(centres[is_inner], minlength=256)
    return pixels, inner


class MaskCounts(NamedTuple):
    """What one mask holds."""

    path: str
    counts: dict[int, int]  # the pixels that hold each value
    palette: list[int]


def tally(path: Media, key: str) -> MaskCounts:
    """Counts the values of one mask. `key` is the setting of the classes, for messages."""
    image, kind = load_upright(path)
    counts = _counts_in(path, _values(path, image, kind, False), key)
    return MaskCounts(str(path), counts, (image.getpalette() or []) if image.mode == "P" else [])


def total(tallies: Iterable[MaskCounts], key: str) -> dict[int, int]:
    """How many pixels hold each value, in all the masks."""
    pixels: Counter[int] = Counter()
    palettes: dict[tuple[int, int], str] = {}  # a file for each pair of a number and its colour
    for path, counts, colours in tallies:
        pixels.update(counts)
        for value in counts:
            if colour := colours[3 * value : 3 * value + 3]:
                palettes.setdefault((value, stored_value(colour)), path)
    _require_one_numbering(palettes, key)
    return dict(sorted(pixels.items()))


def _require_one_numbering(palettes: dict[tuple[int, int], str], key: str) -> None:
    """Refuses palettes that number a colour differently, as PNG optimisers leave them."""
    if len({value for value, _ in palettes}) == len(palettes):  # each index has one colour
        return
    first: dict[int, tuple[int, str]] = {}
    for (value, colour), path in sorted(palettes.items()):
        other, where = first.setdefault(colour, (value, path))
        if other != value:
            raise ConfigError(
                f"The same colour is number {other} in the palette of {where}, but {value} in that "
                f"of {path}.\nGive each class its colour, as in "
                f"'{key}={{road:[128,64,128],car:[0,0,142]}}'."
            )


def _counts_in(path: Media, mask: np.ndarray, key: str) -> dict[int, int]:
    if mask.dtype == np.uint8:
        return {value: n for value, n in enumerate(Image.fromarray(mask).histogram()) if n}
    values, counts = (each.tolist() for each in np.unique(mask, return_counts=True))
    if is_colour(values[-1]):
        common = sorted(zip(counts, values), reverse=True)[:3]
        pairs = ",".join(f"{name}:{spelled(value)}" for name, (_, value) in zip("abc", common))
        raise ConfigError(
            f"The mask {path} has {len(values):,} colours, and no class numbers.\nGive each class "
            f"its colour, as in '{key}={{{pairs}}}'."
        )
    if values[-1] >= MAX_MASK_CLASSES:
        raise ConfigError(
            f"The mask {path} holds {values[-1]:,}, past the limit of {MAX_MASK_CLASSES:,} "
            f"classes.\nGive each class its value, as in '{key}={{road:7,car:26}}'."
        )
    return dict(zip(values, counts))
