"""Handing a step the part of a sample or batch that it expects, in the form that it expects."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from datamod.errors import ConfigError, suggest
from datamod.nested import keys_of, part_of, rebuild
from datamod.transforms import alignment
from datamod.transforms.edit import MAX_COLOURS, Unread

_FROM_PILLOW = ("ToTensor", "PILToTensor", "MaybeToTensor", "MaybePILToTensor", "ToNumpy")
_TIMM = ("timm.data.transforms", "timm.data.auto_augment", "timm.data.random_erasing")


class OnField:
    """Applies `transform` to one field of a sample."""

    def __init__(self, field: str | int, transform: Callable[[Any], Any]) -> None:
        self.field, self.transform = str(field), transform
        self._moves = alignment.moves_pixels(transform)

    def __call__(self, sample: Any) -> Any:
        if self._moves:
            alignment.require_no_companions(sample, self.field, self.transform)
        return self._within(sample, self.field)

    def _within(self, value: Any, field: str) -> Any:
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

    `declared` is the field that the reader calls its image. An earlier step may have renamed it.
    `targets` are the fields that the reader says a model learns.
    """

    def __init__(
        self,
        field: str | int | None,
        transform: Callable[..., Any],
        declared: str | None = None,
        targets: tuple[str, ...] = (),
    ) -> None:
        self._declared, self._targets = declared, targets
        self.field, self.transform, self._library = field, transform, library_of(transform)
        self._wants_pillow = wants_pillow(transform)
        self._moves = alignment.moves_pixels(transform)

    def __call__(self, sample: Any) -> Any:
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

    def _is_among_scalars(self, sample: Any) -> bool:
        """Whether it is the declared image and a label or the like, which need no searching."""
        if type(sample) is not dict or self.field is not None:
            return False
        others = (value for name, value in sample.items() if name != self._declared)
        is_there = _axes(sample.get(self._declared)) >= 3
        return is_there and all(isinstance(value, np.integer) for value in others)

    def _apply(self, image: Any) -> Any:
        if self._library == "albumentations":
            return _through_albumentations(self.transform, image)
        if self._wants_pillow and getattr(image, "dtype", None) == torch.uint8 and image.ndim == 3:
            return _through_pillow(self.transform, image)
        if self._library is None and not isinstance(image, torch.Tensor | Unread):
            image = channels_first(image)
        return self.transform(image)


class OnSample:
    """Gives the whole sample to a step of torchvision's v2 that moves pixels."""

    def __init__(self, transform: Callable[[Any], Any]) -> None:
        self.transform = transform

    def __call__(self, sample: Any) -> Any:
        alignment.require_typed_companions(sample, self.transform)
        return self.transform(sample)


class OnFields:
    """Shows `transform` only some fields of a sample or a batch."""

    def __init__(self, names: list[str], transform: Callable[[Any], Any]) -> None:
        self.names, self.transform = names, transform
        self.takes_unread: list[str] = getattr(transform, "takes_unread", [])

    def __call__(self, sample: dict[str, Any]) -> Any:
        return sample | self.transform({name: sample[name] for name in self.names})


class Chain:
    """Steps in order. `takes_unread` names the images that they may be given as `Unread`."""

    def __init__(self, steps: list[Callable[[Any], Any]], takes_unread: Iterable[str] = ()) -> None:
        self.steps, self.takes_unread = steps, [*takes_unread]
        for step in steps:
            if isinstance(step, Chain | OnFields):
                self.takes_unread += step.takes_unread

    def __call__(self, value: Any) -> Any:
        for step in self.steps:
            value = step(value)
        return value


def as_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: as_tensors(part) for key, part in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.ndim else value


def only_image(sample: Any, transform: Any) -> Any:
    """A guess among several could move a mask and leave its image, so that is refused."""
    keys = keys_of(sample) or ()
    axes = {key: _axes(part_of(sample, key)) for key in keys}
    # A mask may lack the image's axis of channels. A batch's labels have two axes fewer at least.
    least = max(2, max(axes.values(), default=0) - 1)
    images = [key for key, count in axes.items() if count >= least]
    if len(images) != 1:
        found = f"the fields {images} could all be it" if images else f"none of {list(keys)} is one"
        raise ConfigError(
            f"{type(transform).__name__} takes one image, but {found}.\nName it with "
            "transform.field. To move an image and its mask alike, write a function of the sample."
        )
    return images[0]


def library_of(transform: Any) -> str | None:
    """Told by name, since none of the libraries need be installed."""
    module = type(transform).__module__
    if module.startswith("torchvision.transforms"):
        return "torchvision v2" if ".v2" in module else "torchvision v1"
    if module in _TIMM:
        return "timm"
    return "albumentations" if module.startswith("albumentations") else None


def mixes_samples(transform: Any) -> bool:
    return not {"MixUp", "CutMix"}.isdisjoint(step_names(transform))


def wants_pillow(transform: Any) -> bool:
    """Given a tensor, such a pipeline raises, or leaves it from 0 to 255."""
    for name in step_names(transform):
        if name in (*_FROM_PILLOW, "ToPILImage"):
            return name != "ToPILImage"
    return type(transform).__module__ == "timm.data.auto_augment"


def step_names(transform: Any) -> Iterator[str]:
    """The names of torchvision's and timm's steps in it, and "" for each of anyone else's."""
    if (library_of(transform) or "").startswith(("torchvision", "timm")):
        yield type(transform).__name__
        for inner in getattr(transform, "transforms", ()):
            yield from step_names(inner)
    else:
        yield ""


def _axes(value: Any) -> int:
    return 3 if hasattr(value, "getbands") else int(getattr(value, "ndim", 0))


def _has_channels_last(image: Any) -> bool:
    shape: Any = getattr(image, "shape", ())
    return len(shape) != 3 or shape[2] <= MAX_COLOURS < shape[0]


def channels_first(image: Any) -> torch.Tensor:
    """From Pillow's image, or an array or tensor in either layout."""
    pixels = image if isinstance(image, torch.Tensor) else torch.from_numpy(np.array(image))
    return torch.atleast_3d(pixels).permute(2, 0, 1) if _has_channels_last(image) else pixels


def _through_pillow(transform: Any, image: torch.Tensor) -> Any:
    """A grey image becomes RGB for a pipeline that normalises three channels, as timm's does."""
    from PIL import Image

    picture = Image.fromarray(channels_first(image).permute(1, 2, 0).squeeze(2).numpy())
    means = (getattr(step, "mean", ()) for step in getattr(transform, "transforms", ()))
    if picture.mode == "L" and any(np.shape(mean) == (3,) for mean in means):
        picture = picture.convert("RGB")
    result = transform(picture)
    return channels_first(result) if isinstance(result, Image.Image) else result


def _through_albumentations(transform: Any, image: Any) -> Any:
    """It takes arrays with the channels last, and by keyword."""
    if getattr(image, "ndim", 3) == 4:
        each = [_through_albumentations(transform, one) for one in image]
        return torch.stack(each).to(getattr(image, "device", "cpu"))
    pixels = channels_first(image).permute(1, 2, 0).numpy(force=True)
    return from_albumentations(transform(image=np.ascontiguousarray(pixels))["image"])


def from_albumentations(result: Any) -> torch.Tensor:
    if isinstance(result, torch.Tensor):
        return result
    return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
