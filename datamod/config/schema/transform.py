"""The keys of the transform group."""

import dataclasses
from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, FieldName, Options
from datamod.config.value_types import Callback


@dataclass
class TransformOptions(Options):
    """Samples as they are, unless train or eval is set."""

    train: Callback | list[Callback] = None
    eval: Callback | list[Callback] = None
    field: FieldName | None = None
    per: Literal["auto", "sample", "batch"] = "auto"
    fields: dict[str, Any] | None = dataclasses.field(default=None, kw_only=True)  # each one's own


@dataclass
class ImageNetOptions(TransformOptions):
    """Random resized crops and flips, normalised as for ImageNet; centre crops to evaluate."""

    size: Count = 224


@dataclass
class CifarOptions(TransformOptions):
    """Small shifts and flips for small images, normalised."""

    size: Count = 32
