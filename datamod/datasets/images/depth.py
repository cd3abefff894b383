"""Converts "deep" images (over 8 bits) to uint8, with one scale for the whole dataset."""

import math
import re
import sys
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
from PIL import ExifTags, Image, ImageFile

DEEP_SUFFIXES = (".png", ".apng", ".tif", ".tiff", ".pgm", ".pnm", ".pfm", ".jp2", ".j2k")
_DEEP_COLOUR = re.compile(r"RGB[AX]?;16[BLN]")
_OTHER_BYTE = {"B": "L", "L": "B", "N": "B" if sys.byteorder == "little" else "L"}
_IN_PLANES = 2  # TIFF's PlanarConfiguration for separate colour planes
# An image is refused if over 1% of its values lie over 25% outside a fitted range.
_MARGIN, _STRAY_SHARE = 0.25, 0.01


class ValueRange(NamedTuple):
    """The stored values that become 0 and 255. Those beyond are clipped."""

    black: float
    white: float
    is_declared: bool = False  # otherwise an image that lies far outside is refused

    @classmethod
    def of(cls, declared: Sequence[float] | None, fitted: Mapping[str, Any]) -> Self | None:
        """dataset.range, or else the one that was fitted, if any."""
        if declared is not None:
            return cls(declared[0], declared[1], True)
        if "range" in fitted:
            return cls(fitted["range"][0], fitted["range"][1], fitted.get("range_declared", False))
        return None

    @classmethod
    def covering(cls, extremes: Iterable[Sequence[float]]) -> Self | None:
        """The range from 0 to the top of the bit depth that holds the values; None if empty.

        Values that are negative, or that all lie far from 0, give their own minimum and maximum.
        """
        if not (values := [value for pair in extremes for value in pair]):
            return None
        least, most = min(values), max(values)
        if least < 0 or most / 2 < least < most:
            return cls(least, most if most > least else 0)
        if most > 1:
            return cls(0, 2 ** math.ceil(most).bit_length() - 1)
        return cls(0, 2 ** math.ceil(math.log2(most or 1)))


def to_8_bits(values: np.ndarray, scale: ValueRange | None) -> np.ndarray:
    """The values scaled to uint8. Raises `OutOfRange` if many lie far outside a fitted scale."""
    least, most = float(values.min()), float(values.max())
    if not math.isfinite(most - least):
        raise ValueError("it holds NaN or infinity")
    black, white, is_declared = scale or _usual_range(least, most, values.dtype.kind == "f")
    shares = (values.astype(np.float32) - np.float32(black)) * np.float32(255 / (white - black))
    if black <= least and most <= white:
        return np.rint(shares).astype(np.uint8)
    is_stray = (shares < -255 * _MARGIN) | (shares > 255 * (1 + _MARGIN))
    if not is_declared and is_stray.mean() > _STRAY_SHARE:
        raise OutOfRange(least, most, f"{black:g} to {white:g}, as in training")
    return np.rint(shares.clip(0, 255)).astype(np.uint8)


class OutOfRange(ValueError):
    def __init__(self, least: float, most: float, expected: str) -> None:
        super().__init__(f"its values run from {least:g} to {most:g}, not from {expected}")


def _usual_range(least: float, most: float, is_float: bool) -> ValueRange:
    """The range to assume if none was fitted, because the training images had 8 bits."""
    # Floats that end a little above 1 could be on either scale, and are refused.
    white = 65535 if not is_float else 1 if most < 2 else 255
    if least < 0 or most > white:
        raise OutOfRange(least, most, "0 to 1, or 0 to 255" if is_float else "0 to 65535")
    return ValueRange(0, white)


def is_deep_grey(image: Image.Image) -> bool:
    """Whether the image is grey with more than 8 bits."""
    return image.mode[0] in "IF"


def is_deep_colour(unloaded: ImageFile.ImageFile) -> bool:
    """Whether the image has 16 bits a channel, of which Pillow loads the high byte."""
    if unloaded.format == "TIFF" and unloaded.mode.startswith("RGB"):
        tags = unloaded.getexif()
        bits = np.max(tags.get(ExifTags.Base.BitsPerSample, 8))
        if bits > 8 and tags.get(ExifTags.Base.PlanarConfiguration) == _IN_PLANES:
            raise ValueError("Pillow reads 16-bit colour only if it is interleaved, not in planes")
    return bool(unloaded.tile and _DEEP_COLOUR.fullmatch(_raw_mode(unloaded.tile[0].args)))


def low_bytes(unloaded: ImageFile.ImageFile) -> np.ndarray:
    """The low bytes of 16-bit colour, which Pillow loads if it is told the other byte order."""

    def swapped(args: Any) -> Any:
        mode = _raw_mode(args)[:-1] + _OTHER_BYTE[_raw_mode(args)[-1]]
        return mode if isinstance(args, str) else (mode, *args[1:])

    unloaded.tile = [tile._replace(args=swapped(tile.args)) for tile in unloaded.tile]
    return np.asarray(unloaded)


def _raw_mode(args: object) -> str:
    return str(args[0] if isinstance(args, tuple) and args else args)
