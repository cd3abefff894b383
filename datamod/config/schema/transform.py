"""The keys of the transform group."""

import dataclasses
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from datamod.config.schema.base import Count, FieldName, Options
from datamod.config.value_types import Callback, Rule

Deviation = Annotated[float, Rule(lambda value: value > 0, "above 0")]


@dataclass
class TransformOptions(Options):
    """Samples as they are, unless `train` or `eval` is set."""

    train: Callback | list[Callback] = None
    """A callable for training, by import path or `_target_`, or a list. It replaces that half of a
    ready option."""
    eval: Callback | list[Callback] = None
    """The same for all other splits."""
    field: FieldName | None = None
    """The field that the steps get. Unset, those of image libraries get the image, and any other
    the whole sample."""
    per: Literal["auto", "sample", "batch"] = "auto"
    """Whether steps get each `sample` or the collated `batch`. `auto` gives batches to datamod's
    steps at the end of the list, and from a MixUp or CutMix on."""
    fields: dict[str, Any] | None = dataclasses.field(default=None, kw_only=True)
    """A transform for each of several fields, as in
    `{photo:imagenet,scan:{name:cifar,size:64}}`."""


@dataclass
class RecipeOptions(TransformOptions):
    """Steps for images that end by normalising with the subclass's `mean` and `std`."""

    def faults(self, key: str) -> Iterable[str]:
        unset = type(self)()
        for name in ("mean", "std") if None not in (self.train, self.eval) else ():
            if getattr(self, name) != getattr(unset, name):
                yield f"{key}.{name} has no effect beside {key}.train and {key}.eval.\nRemove it."


@dataclass
class ImageNetOptions(RecipeOptions):
    """Random resized crops and flips, normalised as for ImageNet; centre crops to evaluate."""

    size: Count = 224
    """The side of the resulting square."""
    mean: float | list[float] = dataclasses.field(default_factory=lambda: [0.485, 0.456, 0.406])
    """One number, or one for each channel, on the scale of 0 to 1."""
    std: Deviation | list[Deviation] = dataclasses.field(
        default_factory=lambda: [0.229, 0.224, 0.225]
    )
    """The standard deviation, in the same way."""


@dataclass
class CifarOptions(RecipeOptions):
    """For small images: resized, shifted by up to an eighth, flipped and normalised."""

    described_in = (ImageNetOptions,)

    size: Count = 32
    mean: float | list[float] = 0.5
    std: Deviation | list[Deviation] = 0.25
