"""A declared size of images."""

import math
from typing import Any

from datamod.datasets.images.decoding import MAX_PIXELS
from datamod.errors import ConfigError, show
from datamod.transforms.edit import Size


def size_pair(size: Any) -> Size:
    sides = [size] * 2 if isinstance(size, int) else list(size)
    if len(sides) != 2 or math.prod(sides) > MAX_PIXELS:
        raise ConfigError(
            f"dataset.size={show(size)} is not a size of at most {MAX_PIXELS:,} pixels.\n"
            "Give one number for a square, or [height,width]."
        )
    return sides[0], sides[1]
