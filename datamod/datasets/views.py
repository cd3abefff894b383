"""One split's view of the dataset that all splits share, and the transforms in it."""

from array import array
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils import data

from datamod.collate.structure import keys_of, part_of, rebuild
from datamod.errors import ConfigError, suggest
from datamod.orders import Indices
from datamod.sources import Transformed, TransformedStream


def split_view(dataset: Any, rows: Indices | None, transform: Callable[[Any], Any] | None) -> Any:
    """A view, not a subset sampler, so even a sampler that Lightning swaps in stays inside."""
    if rows is None:
        kind = TransformedStream if isinstance(dataset, data.IterableDataset) else Transformed
        return dataset if transform is None else kind(dataset, transform)
    # Packed like an ndarray, but its items are Python ints, which is what datasets expect.
    numbers = array("q", rows.astype("q").tobytes())
    return data.Subset(split_view(dataset, None, transform), numbers)


class OnField:
    """Applies `transform` to one field of a sample."""

    def __init__(self, field: str | int, transform: Callable[[Any], Any]) -> None:
        self.field, self.transform = str(field), transform

    def __call__(self, sample: Any) -> Any:
        keys = keys_of(sample) or []
        names = [str(key) for key in keys]
        if self.field not in names:
            raise ConfigError(
                f"transform.field={self.field} is not a field.\n{suggest(self.field, names)}"
            )
        parts, at = [part_of(sample, key) for key in keys], names.index(self.field)
        parts[at] = self.transform(parts[at])
        return rebuild(sample, keys, parts)


class OnImage:
    """Applies an image transform to `field`, or else to the first field that is an image."""

    def __init__(self, field: str | int | None, transform: Callable[..., Any]) -> None:
        self.field, self.transform, self._library = field, transform, library_of(transform)

    def __call__(self, sample: Any) -> Any:
        keys, field = keys_of(sample), self.field
        if keys is None:
            return self._apply(sample)
        if field is None:
            images = [key for key in keys if _is_image(part_of(sample, key))]
            if not images:
                raise ConfigError(
                    f"{type(self.transform).__name__} needs an image, but none of the fields "
                    f"{list(keys)} is one.\nName it with transform.field."
                )
            field = "image" if "image" in images else images[0]
        return OnField(field, self._apply)(sample)

    def _apply(self, image: Any) -> Any:
        if self._library == "albumentations":
            return _through_albumentations(self.transform, image)
        if self._library is None and not isinstance(image, torch.Tensor):
            image = _as_tensor(image)
        return self.transform(image)


class Chain:
    def __init__(self, steps: list[Callable[[Any], Any]]) -> None:
        self.steps = steps

    def __call__(self, value: Any) -> Any:
        for step in self.steps:
            value = step(value)
        return value


def as_tensors(value: Any) -> Any:
    if type(value) is dict:
        return {key: as_tensors(part) for key, part in value.items()}
    return torch.from_numpy(value) if isinstance(value, np.ndarray) and value.ndim else value


def library_of(transform: Any) -> str | None:
    """Told by name, since neither library need be installed."""
    module = type(transform).__module__
    if module.startswith("torchvision.transforms"):
        return "torchvision v2" if ".v2" in module else "torchvision v1"
    return "albumentations" if module.startswith("albumentations") else None


def _is_image(value: Any) -> bool:
    return getattr(value, "ndim", 0) >= 2 or hasattr(value, "getbands")


def _as_tensor(image: Any) -> torch.Tensor:
    """Channels first. Pillow's images have them last, and so may arrays."""
    pixels = torch.from_numpy(np.atleast_3d(np.array(image)))
    is_last = hasattr(image, "getbands") or pixels.shape[2] <= min(4, pixels.shape[0])
    return pixels.permute(2, 0, 1) if is_last else pixels


def _through_albumentations(transform: Any, image: Any) -> Any:
    """It takes arrays with the channels last, and by keyword."""
    if getattr(image, "ndim", 3) == 4:
        return torch.stack([_through_albumentations(transform, each) for each in image]).to(
            image.device
        )
    pixels = image if isinstance(image, torch.Tensor) else _as_tensor(image)
    result = transform(image=np.ascontiguousarray(pixels.permute(1, 2, 0).numpy(force=True)))[
        "image"
    ]
    if isinstance(result, torch.Tensor):
        return result
    return torch.from_numpy(np.ascontiguousarray(np.atleast_3d(result).transpose(2, 0, 1)))
