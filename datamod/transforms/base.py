"""The base class of datamod's image transforms, and `Compose`, which fuses them."""

from collections.abc import Callable, Iterable

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.errors import ConfigError, show
from datamod.transforms.edit import MAX_COLOURS, Edit, Unread
from datamod.transforms.render import render

Step = Callable[..., Sample]  # any transform: ours, a library's or a user's function


class ImageTransform:
    """The base of our transforms. It takes [B, C, H, W] or [C, H, W], and gives a new tensor.

    A subclass's `extend` only records its work in an `Edit`. `render` then does all the work.
    """

    worker_safe = True
    moves = False  # whether it crops or flips, so that a mask would have to follow

    @property
    def resizes(self) -> bool:
        """Whether images of any size come out in one size."""
        return False

    def extend(self, edit: Edit) -> Edit:
        """Returns `edit` with this step's work added."""
        raise NotImplementedError

    def __call__(self, images: torch.Tensor | np.ndarray | Unread) -> torch.Tensor:
        images = checked_images(type(self).__name__, images)
        if images.ndim == 3:  # a single image is collated later, so it needs no shared memory
            return self._apply_to_one(images)
        return render(self.extend(Edit.of(images)), outgoing=True)

    def _apply_to_one(self, image: torch.Tensor | Unread) -> torch.Tensor:
        return render(self.extend(Edit.of(image)))[0]

    def __repr__(self) -> str:
        settings = ", ".join(f"{key}={value}" for key, value in vars(self).items())
        return f"{type(self).__name__}({settings})"


class Compose(ImageTransform):
    """Steps in order. A crop or resize, a flip and Normalize that follow each other are fused.

    Args:
        steps: instances of the classes in `datamod.transforms`.
    """

    def __init__(self, steps: Iterable[ImageTransform]) -> None:
        if not isinstance(steps, Iterable) or isinstance(steps, str):
            raise ConfigError(
                f"Compose takes a list of steps, not {show(steps)}.\nPut it in square brackets."
            )
        self.steps: list[ImageTransform] = []
        for step in steps:
            if not isinstance(step, ImageTransform):
                raise ConfigError(
                    f"Compose cannot take the step {show(step)}.\nUse instances of the classes in "
                    "datamod.transforms. To mix in others, call them from a function of your own."
                )
            self.steps += step.steps if type(step) is Compose else [step]

    @property
    def resizes(self) -> bool:
        return any(step.resizes for step in self.steps)

    def extend(self, edit: Edit) -> Edit:
        for step in self.steps:
            edit = step.extend(edit)
        return edit


def checked_images(who: str, images: object) -> torch.Tensor | Unread:
    """`images` as a tensor. Raises a `ConfigError` that names `who` if they are no images."""
    if isinstance(images, Unread):
        return images
    if isinstance(images, np.ndarray) and images.dtype.kind in "biuf":
        is_shareable = images.flags.writeable and min(images.strides, default=0) >= 0
        images = torch.from_numpy(images if is_shareable else images.copy())
    if not isinstance(images, torch.Tensor):
        raise ConfigError(
            f"{who} takes a tensor or an array of images, not a {type(images).__name__}.\n"
            "Give it the image field alone, as [B, C, H, W] or [C, H, W]."
        )
    if images.dtype != torch.uint8 and not images.is_floating_point():
        raise ConfigError(
            f"{who} takes uint8 or floating-point images, not {images.dtype}.\nConvert them first."
        )
    shape = list(images.shape)
    if len(shape) not in (3, 4) or 0 in shape[-3:]:
        way_out = "Give grey images a channel dimension of 1, and leave out empty ones."
    elif shape[-3] > MAX_COLOURS >= shape[-1]:
        way_out = "Its channels seem to come last; move them with movedim(-1, -3)."
    elif len(shape) == 3 and shape[0] > MAX_COLOURS:  # may be grey images, all given one draw
        way_out = "For a batch of grey images pass x[:, None]; for one of many channels, x[None]."
    else:
        return images
    raise ConfigError(f"{who} takes [B, C, H, W] or [C, H, W], not the shape {shape}.\n{way_out}")
