"""Wrappers that give a transform step the field that it expects, in the format that it expects.

`pipeline/transforms.py` chooses one for each step of the config.
"""

from collections.abc import Iterable, Iterator

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.errors import ConfigError, suggest
from datamod.nested import Key, keys_of, part_of, rebuild
from datamod.transforms import alignment
from datamod.transforms.base import Step
from datamod.transforms.edit import MAX_COLOURS, Unread

_FROM_PILLOW = ("ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor", "ToNumpy")
_TIMM = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")


class OnField:
    """Applies `transform` to one field of a sample."""

    def __init__(self, field: str | int, transform: Step) -> None:
        self.field, self.transform = str(field), transform
        self._moves = alignment.moves_pixels(transform)

    def __call__(self, sample: Sample) -> Sample:
        if self._moves:
            alignment.require_no_companions(sample, self.field, self.transform)
        return self._within(sample, self.field)

    def _within(self, value: Sample, field: str) -> Sample:
        keys = keys_of(value) or []
        names = [str(key) for key in keys]
        if field in names:  # a name may have a dot in it
            name, rest = field, ""
        else:
            name, _, rest = field.partition(".")
        if name not in names:
            raise ConfigError(
                f"transform.field={self.field} is not a field.\n{suggest(name, names)}"
            )
        parts, at = [part_of(value, key) for key in keys], names.index(name)
        parts[at] = self._within(parts[at], rest) if rest else self.transform(parts[at])
        return rebuild(value, keys, parts)


class OnImage:
    """Applies an image transform to `field`, or else to the one field that is an image.

    `declared` is the image field that the reader declares; an earlier step may have renamed it.
    `targets` are the target fields that the reader declares.
    """

    def __init__(
        self,
        field: str | int | None,
        transform: Step,
        declared: str | None = None,
        targets: tuple[str, ...] = (),
    ) -> None:
        self._declared, self._targets = declared, targets
        self.field, self.transform, self._library = field, transform, library_of(transform)
        self._wants_pillow = wants_pillow(transform)
        self._moves = alignment.moves_pixels(transform)

    def __call__(self, sample: Sample) -> Sample:
        if self._is_among_scalars(sample):
            return sample | {self._declared: self._apply(sample[self._declared])}
        if keys_of(sample) is None:
            return self._apply(sample)
        if (field := self.field) is None:
            is_there = isinstance(sample, dict) and _axes(sample.get(self._declared)) >= 3
            field = self._declared if is_there else only_image(sample, self.transform)
        if self._moves:
            alignment.require_no_companions(sample, str(field), self.transform, self._targets)
        return OnField(str(field), self._apply)(sample)

    def _is_among_scalars(self, sample: Sample) -> bool:
        """Whether the sample is only the declared image and integers, so it needs no search."""
        if type(sample) is not dict or self.field is not None:
            return False
        others = (value for name, value in sample.items() if name != self._declared)
        is_there = _axes(sample.get(self._declared)) >= 3
        return is_there and all(isinstance(value, np.integer) for value in others)

    def _apply(self, image: Sample) -> Sample:
        if self._library == "albumentations":
            return _through_albumentations(self.transform, image)
        if self._wants_pillow and getattr(image, "dtype", None) == torch.uint8 and image.ndim == 3:
            return _through_pillow(self.transform, image)
        if self._library is None and not isinstance(image, torch.Tensor | Unread):
            image = channels_first(image)
        return self.transform(image)


class OnSample:
    """Gives the whole sample to a step of torchvision's v2 that moves pixels."""

    def __init__(self, transform: Step) -> None:
        self.transform = transform

    def __call__(self, sample: Sample) -> Sample:
        alignment.require_typed_companions(sample, self.transform)
        return self.transform(sample)


class OnFields:
    """Shows `transform` only some fields of a sample or a batch."""

    def __init__(self, names: list[str], transform: Step) -> None:
        self.names, self.transform = names, transform
        self.takes_unread: list[str] = getattr(transform, "takes_unread", [])

    def __call__(self, sample: dict[str, Sample]) -> Sample:
        return sample | self.transform({name: sample[name] for name in self.names})


class Chain:
    """Applies steps in order. `takes_unread` names the images that may be passed undecoded."""

    def __init__(self, steps: list[Step], takes_unread: Iterable[str] = ()) -> None:
        self.steps, self.takes_unread = steps, [*takes_unread]
        for step in steps:
            if isinstance(step, Chain | OnFields):
                self.takes_unread += step.takes_unread

    def __call__(self, value: Sample) -> Sample:
        for step in self.steps:
            value = step(value)
        return value


def as_tensors(value: Sample) -> Sample:
    """The value, with each array in it as a tensor."""
    if type(value) is dict:
        return {key: as_tensors(part) for key, part in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.ndim else value


def only_image(sample: Sample, transform: Step) -> Key:
    """The key of the one field that is an image. A guess among several might move a mask alone."""
    keys = keys_of(sample) or ()
    axes = {key: _axes(part_of(sample, key)) for key in keys}
    # A mask may lack the channel axis. A batch's labels have at least two axes fewer than images.
    least = max(2, max(axes.values(), default=0) - 1)
    images = [key for key, count in axes.items() if count >= least]
    if len(images) != 1:
        found = f"the fields {images} could all be it" if images else f"none of {list(keys)} is one"
        raise ConfigError(
            f"{type(transform).__name__} takes one image, but {found}.\nName it with "
            "transform.field. To move an image and its mask alike, write a function of the sample."
        )
    return images[0]


def library_of(transform: object) -> str | None:
    """The transform's library, recognised by module name so that none has to be installed."""
    module = type(transform).__module__
    if module.startswith("torchvision.transforms"):
        return "torchvision v2" if ".v2" in module else "torchvision v1"
    if module in _TIMM:
        return "timm"
    return "albumentations" if module.startswith("albumentations") else None


def mixes_samples(transform: Step) -> bool:
    """Whether the transform contains MixUp or CutMix, which blend the samples of a batch."""
    return not {"MixUp", "CutMix"}.isdisjoint(step_names(transform))


def wants_pillow(transform: Step) -> bool:
    """Whether the transform needs a Pillow image: on a tensor it would raise or skip scaling."""
    for name in step_names(transform):
        if name in (*_FROM_PILLOW, "ToPILImage"):
            return name != "ToPILImage"
    return type(transform).__module__ == "timm.data.auto_augment"


def step_names(transform: Step) -> Iterator[str]:
    """The class name of each nested torchvision or timm step, and "" for any other step."""
    if (library_of(transform) or "").startswith(("torchvision", "timm")):
        yield type(transform).__name__
        for inner in getattr(transform, "transforms", ()):
            yield from step_names(inner)
    else:
        yield ""


def _axes(value: Sample) -> int:
    return 3 if hasattr(value, "getbands") else int(getattr(value, "ndim", 0))


def _has_channels_last(image: Sample) -> bool:
    shape: tuple[int, ...] = getattr(image, "shape", ())
    return len(shape) != 3 or shape[2] <= MAX_COLOURS < shape[0]


def channels_first(image: Sample) -> torch.Tensor:
    """A tensor [C, H, W], from a Pillow image or from an array or tensor in either layout."""
    pixels = image if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))
    return torch.atleast_3d(pixels).permute(2, 0, 1) if _has_channels_last(image) else pixels


def _through_pillow(transform: Step, image: torch.Tensor) -> Sample:
    """Apply `transform` to a Pillow copy. Grey becomes RGB if it normalises three channels."""
    from PIL import Image

    picture = Image.fromarray(channels_first(image).permute(1, 2, 0).squeeze(2).numpy())
    means = (getattr(step, "mean", ()) for step in getattr(transform, "transforms", ()))
    if picture.mode == "L" and any(np.shape(mean) == (3,) for mean in means):
        picture = picture.convert("RGB")
    result = transform(picture)
    return channels_first(result) if isinstance(result, Image.Image) else result


def _through_albumentations(transform: Step, image: Sample) -> Sample:
    """Apply `transform`, which takes arrays with the channels last, and by keyword."""
    if getattr(image, "ndim", 3) == 4:
        each = [_through_albumentations(transform, one) for one in image]
        return torch.stack(each).to(getattr(image, "device", "cpu"))
    pixels = channels_first(image).permute(1, 2, 0).numpy(force=True)
    return from_albumentations(transform(image=np.ascontiguousarray(pixels))["image"])


def from_albumentations(result: Sample) -> torch.Tensor:
    """albumentations' image as a tensor [C, H, W]."""
    if isinstance(result, torch.Tensor):
        return result
    return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
