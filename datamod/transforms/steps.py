"""The public image transforms. Their geometry and random distributions match torchvision's.

A transform's `extend` only records its work in an `Edit`, and `render` later does all of it in one
pass. `settled` does the recorded work early, where a step cannot be fused with the ones before it.
"""

import math
from collections.abc import Iterable, Sequence
from numbers import Real

import numpy as np
import torch
from torch.nn import functional

from datamod.aliases import Cell
from datamod.errors import ConfigError, is_integer, show
from datamod.transforms.base import ImageTransform
from datamod.transforms.edit import Edit, Size, Unread
from datamod.transforms.per_image import cut_out
from datamod.transforms.render import goes_one_by_one, rendered, settled

_ATTEMPTS = 10  # RandomResizedCrop's tries at a box that fits, before it takes a central crop
_DRAWS = 2 * _ATTEMPTS + 2  # an area and a ratio for each attempt, and then the top and left
_MAX_PIXELS = 2**28  # the largest output image allowed


class Resize(ImageTransform):
    """Resizes bilinearly, with antialiasing.

    Args:
        size: the shorter side, or [height, width].
    """

    def __init__(self, size: int | Sequence[int]) -> None:
        pair = _size(self, size)
        self.size: int | Size = pair[0] if len(_listed(size)) == 1 else pair

    @property
    def resizes(self) -> bool:
        return not isinstance(self.size, int)  # with one number, the output sizes still differ

    def extend(self, edit: Edit) -> Edit:
        (height, width), size = edit.size, self.size
        if isinstance(size, int):
            shorter = min(height, width)
            size = size * height // shorter, size * width // shorter
        if size == edit.size:
            return edit
        if math.prod(size) > _MAX_PIXELS:
            raise ConfigError(
                f"{self} would turn {height}x{width} pixels into {size[0]}x{size[1]}, past the "
                f"limit of {_MAX_PIXELS:,}.\nGive it a smaller [height, width]."
            )
        return _cut(edit, size, 0, 0, height, width)


class _Crop(ImageTransform):
    moves = True

    def __init__(self, size: int | Sequence[int]) -> None:
        self.size = _size(self, size)

    @property
    def resizes(self) -> bool:
        return True


class CenterCrop(_Crop):
    """Cuts out the middle of each image. One that is too small is padded with zeros.

    Args:
        size: the side of a square, or [height, width].
    """

    def extend(self, edit: Edit) -> Edit:
        rows, columns = (max(0, wanted - has) for wanted, has in zip(self.size, edit.size))
        edit = _padded(edit, columns // 2, (columns + 1) // 2, rows // 2, (rows + 1) // 2)
        top, left = (round((has - wanted) / 2) for wanted, has in zip(self.size, edit.size))
        return _cut(edit, self.size, top, left, *self.size)


class RandomCrop(_Crop):
    """Cuts out a part of each image at a random place.

    Args:
        size: the side of a square, or [height, width].
        padding: the zeros that are first added on every side.
    """

    def __init__(self, size: int | Sequence[int], padding: int = 0) -> None:
        super().__init__(size)
        if not is_integer(padding) or padding < 0:
            raise _bad(self, "padding", padding, "a whole number of 0 or more")
        self.padding = int(padding)

    def extend(self, edit: Edit) -> Edit:
        places = np.subtract(edit.size, self.size) + 2 * self.padding + 1
        if places.min() < 1:
            raise ConfigError(
                f"{self} does not fit into images of {edit.size[0]}x{edit.size[1]} pixels.\n"
                "Lower its size, raise its padding, or put Resize before it."
            )
        top, left = (_draw(edit, 2) * places).T
        return _cut(_padded(edit, *[self.padding] * 4), self.size, top, left, *self.size)


class RandomResizedCrop(_Crop):
    """Cuts out a random part of each image, and resizes it.

    Args:
        size: the side of a square, or [height, width].
        scale: the lowest and highest share of the image's area.
        ratio: the lowest and highest width / height of the part.
    """

    def __init__(
        self,
        size: int | Sequence[int],
        scale: Sequence[float] = (0.08, 1.0),
        ratio: Sequence[float] = (3 / 4, 4 / 3),
    ) -> None:
        super().__init__(size)
        self.scale, self.ratio = _span(self, "scale", scale), _span(self, "ratio", ratio)
        if self.scale[0] > 1:
            raise _bad(self, "scale", scale, "shares of the area, such as [0.08, 1.0]")

    def extend(self, edit: Edit) -> Edit:
        draws = _draw(edit, _DRAWS).tolist()
        boxes = np.array([self._box(*edit.size, own) for own in draws], np.int64)
        return settled(edit)._replace(size=self.size, boxes=boxes.reshape(-1, 4))

    def _apply_to_one(self, image: torch.Tensor | Unread) -> torch.Tensor:
        """Crops an image that comes alone. This is a fifth quicker than a batch of one."""
        has_quick_path = isinstance(image, Unread) or goes_one_by_one(image, self.size)
        if type(self) is not RandomResizedCrop or not has_quick_path:
            return super()._apply_to_one(image)
        draws = torch.rand(_DRAWS, dtype=torch.float64, device="cpu").tolist()
        box = list(map(int, self._box(image.shape[1], image.shape[2], draws)))
        if isinstance(image, Unread):
            crop = image.read(box, self.size)
        else:
            crop = cut_out(image.numpy(), box, self.size)
        return torch.from_numpy(crop if crop.base is None else crop.copy())

    def _box(self, height: int, width: int, draws: list[float]) -> tuple[float, float, int, int]:
        """A random (top, left, height, width), in plain Python because NumPy is slower for one."""
        (least, most), (narrowest, widest) = self.scale, self.ratio
        for attempt in range(_ATTEMPTS):
            area = height * width * (least + (most - least) * draws[attempt])
            ratio = narrowest * (widest / narrowest) ** draws[_ATTEMPTS + attempt]
            tall, wide = round(math.sqrt(area / ratio)), round(math.sqrt(area * ratio))
            if 0 < tall <= height and 0 < wide <= width:
                return draws[-2] * (height - tall + 1), draws[-1] * (width - wide + 1), tall, wide
        # The largest middle part that has an allowed ratio.
        tall = max(1, min(height, round(width / narrowest)))
        wide = max(1, min(width, round(height * widest)))
        return (height - tall) / 2, (width - wide) / 2, tall, wide


class RandomHorizontalFlip(ImageTransform):
    """Mirrors images at random.

    Args:
        p: the probability for each image.
    """

    moves = True

    def __init__(self, p: float = 0.5) -> None:
        if not _is_number(p) or not 0 <= p <= 1:
            raise _bad(self, "p", p, "a probability from 0 to 1")
        self.p = float(p)

    def extend(self, edit: Edit) -> Edit:
        flips = _draw(edit, 1)[:, 0] < self.p
        return edit._replace(flips=flips if edit.flips is None else flips ^ edit.flips)


class GreyToColour(ImageTransform):
    """Repeats a single channel three times, for recipes whose statistics are of colour."""

    def extend(self, edit: Edit) -> Edit:
        if edit.images.shape[1] != 1:
            return edit
        edit = edit if edit.affine is None else settled(edit)
        return edit._replace(images=edit.images.expand(-1, 3, -1, -1))


class Normalize(ImageTransform):
    """Gives (x - mean) / std in float32. uint8 is first read as 0 to 1.

    Args:
        mean: one value, or one for each channel.
        std: one value, or one for each channel.
    """

    def __init__(self, mean: float | Sequence[float], std: float | Sequence[float]) -> None:
        means, stds = _listed(mean), _listed(std)
        if not means or not all(map(_is_number, means)):
            raise _bad(self, "mean", mean, "a number, or a list with one for each channel")
        if not stds or not all(_is_number(value) and value > 0 for value in stds):
            raise _bad(self, "std", std, "a number above 0, or a list with one for each channel")
        if len(means) > 1 and len(stds) not in (1, len(means)):
            raise _bad(self, "std", std, f"one number, or {len(means)} as in mean")
        self.mean, self.std = tuple(map(float, means)), tuple(map(float, stds))

    def extend(self, edit: Edit) -> Edit:
        channels, given = edit.images.shape[1], max(len(self.mean), len(self.std))
        if given not in (1, channels):
            raise ConfigError(
                f"{self} has values for {given} channels, but the images have {channels}.\n"
                "Give one value, or one for each channel."
            )
        if edit.affine is not None:
            edit = settled(edit)
        white = 255 if edit.dtype == torch.uint8 else 1
        if white == 255 and min(self.mean) > 1:
            raise ConfigError(
                f"{self} is meant for values up to 255, but uint8 is read as 0 to 1.\n"
                "Divide mean and std by 255."
            )
        affine = np.empty((2, channels), np.float32)
        affine[0], affine[1] = np.divide(1 / white, self.std), -np.divide(self.mean, self.std)
        return edit._replace(affine=affine[..., None, None])


def _draw(edit: Edit, count: int) -> np.ndarray:
    """[B, count] uniform draws below 1. Made on the CPU, they are the same for every device."""
    return torch.rand(len(edit.images), count, dtype=torch.float64, device="cpu").numpy()


def _cut(edit: Edit, size: Size, *box: float | np.ndarray) -> Edit:
    """Adds a crop to `size`. `box` is its top, left, height and width, for all images or each."""
    boxes = np.empty((len(edit.images), 4), np.int64)
    boxes[:, 0], boxes[:, 1], boxes[:, 2], boxes[:, 3] = box
    return settled(edit)._replace(size=size, boxes=boxes)


def _padded(edit: Edit, *sides: int) -> Edit:
    if not any(sides):
        return edit
    # Padding needs the pixels, so an image that is still undecoded is read now.
    edit = settled(edit) if edit.unread is None else rendered(edit)
    overlays = tuple(each.padded(sides) for each in edit.overlays)
    return Edit.of(functional.pad(edit.images, sides))._replace(overlays=overlays)


def _listed(value: object) -> list[Cell]:
    value = value.tolist() if isinstance(value, np.ndarray | torch.Tensor) else value
    return list(value) if isinstance(value, Iterable) else [value]


def _is_number(value: object) -> bool:
    return isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value)


def _size(step: ImageTransform, size: object) -> Size:
    sides = _listed(size)
    if len(sides) not in (1, 2) or not all(is_integer(side) and side > 0 for side in sides):
        raise _bad(step, "size", size, "a whole number of 1 or more, or [height, width]")
    if int(sides[0]) * int(sides[-1]) > _MAX_PIXELS:
        raise _bad(step, "size", size, f"a size of at most {_MAX_PIXELS:,} pixels")
    return int(sides[0]), int(sides[-1])


def _span(step: ImageTransform, key: str, span: object) -> tuple[float, float]:
    ends = _listed(span)
    if len(ends) != 2 or not all(map(_is_number, ends)) or not 0 < ends[0] <= ends[1]:
        raise _bad(step, key, span, "[lowest, highest], both above 0")
    return float(ends[0]), float(ends[1])


def _bad(step: ImageTransform, key: str, value: object, wanted: str) -> ConfigError:
    return ConfigError(f"{type(step).__name__} cannot take {key}={show(value)}.\nGive {wanted}.")
