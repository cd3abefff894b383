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
    """Samples as they are, unless train or eval is set."""

    train: Callback | list[Callback] = None
    eval: Callback | list[Callback] = None
    field: FieldName | None = None
    per: Literal["auto", "sample", "batch"] = "auto"
    fields: dict[str, Any] | None = dataclasses.field(default=None, kw_only=True)  # each one's own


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
    mean: float | list[float] = dataclasses.field(default_factory=lambda: [0.485, 0.456, 0.406])
    std: Deviation | list[Deviation] = dataclasses.field(
        default_factory=lambda: [0.229, 0.224, 0.225]
    )


@dataclass
class CifarOptions(RecipeOptions):
    """Small shifts and flips for small images, normalised."""

    size: Count = 32
    mean: float | list[float] = 0.5
    std: Deviation | list[Deviation] = 0.25
