"""Aspect-ratio bucketing: groups images by shape, and adapts crops to each group's shape."""

import copy
import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

from datamod.transforms.base import Compose, ImageTransform
from datamod.transforms.edit import Edit, Size
from datamod.transforms.steps import CenterCrop, RandomCrop, RandomResizedCrop, Resize

_WIDE = ((4, 3), (3, 2), (16, 9), (2, 1), (5, 2), (3, 1), (4, 1))
# Each group's width and height, from tall to wide. Changing them would change a seed's order.
PROPORTIONS = (*(each[::-1] for each in reversed(_WIDE)), (1, 1), *_WIDE)
RATIOS = tuple(width / height for width, height in PROPORTIONS)
_BORDERS = np.sqrt(np.multiply(RATIOS[:-1], RATIOS[1:]))
_CROPS = (CenterCrop, RandomCrop, RandomResizedCrop)


def aspect_group(height: Any, width: Any) -> Any:
    """The index of the nearest aspect ratio in `RATIOS`, for numbers or arrays."""
    return _BORDERS.searchsorted(width / height)


class Aspects(NamedTuple):
    """How the groups' shapes are chosen. Their sides are multiples of `multiple_of`."""

    multiple_of: int | None = None

    def shapes(self, size: Size) -> tuple[Size, ...]:
        """For each group, a shape of about the area of `size`."""
        side = math.sqrt(math.prod(size))
        # Keep the divisibility that a network for this size may need: 32 for 224, and 64 for 512.
        usual = (n for n in (64, 32, 16, 8, 4, 2) if math.gcd(*size) % n == 0 and 7 * n <= side)
        step = self.multiple_of or next(usual, 1)

        def rounded(length: float) -> int:
            return max(round(length / step), 1) * step

        return tuple((rounded(side / r**0.5), rounded(side * r**0.5)) for r in RATIOS)


class InGroupShape(Compose):
    """A Compose whose fixed output size is replaced by the shape of the image's group."""

    def __init__(self, steps: Iterable[ImageTransform], aspects: Aspects) -> None:
        super().__init__(steps)
        self._by_group = [self._for_group(group, aspects) for group in range(len(RATIOS))]

    def extend(self, edit: Edit) -> Edit:
        return self._by_group[aspect_group(*edit.size)].extend(edit)

    def _for_group(self, group: int, aspects: Aspects) -> Compose:
        steps: list[ImageTransform] = list(map(copy.copy, self.steps))
        side, shape = 1, (1, 1)  # the next sized step's shorter side, and its group shape
        for place, step in reversed(list(enumerate(steps))):
            if isinstance(step, Resize) and isinstance(step.size, int):
                steps[place] = _Cover(shape[0] * step.size / side, shape[1] * step.size / side)
            elif isinstance(step, (Resize, *_CROPS)):
                size = step.size
                assert isinstance(size, tuple)
                side, shape = min(size), aspects.shapes(size)[group]
                step.size = shape
                if isinstance(step, RandomResizedCrop):
                    change = shape[1] / shape[0] * size[0] / size[1]
                    step.ratio = step.ratio[0] * change, step.ratio[1] * change
        return Compose(steps)


class _Cover(ImageTransform):
    """Resizes an image, keeping its aspect ratio, so that it just covers this height and width."""

    def __init__(self, height: float, width: float) -> None:
        self.height, self.width = height, width

    def extend(self, edit: Edit) -> Edit:
        scale = max(self.height / edit.size[0], self.width / edit.size[1])
        return Resize([max(round(side * scale), 1) for side in edit.size]).extend(edit)
