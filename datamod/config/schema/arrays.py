"""The keys of datasets that come as arrays, or from Hugging Face."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from datamod.config.schema.base import (
    Channels,
    Count,
    DatasetOptions,
    FieldList,
    FieldName,
    FilterOptions,
    Location,
)
from datamod.config.schema.images import ImageRange
from datamod.config.value_types import Rule

Url = Annotated[
    str, Rule(lambda url: url.startswith(("http://", "https://")), "an http:// or https:// address")
]


@dataclass
class MnistOptions(FilterOptions, DatasetOptions):
    """70,000 handwritten digits of 28×28; downloaded if absent."""

    url: Url | None = None

    def faults(self, key: str) -> Iterable[str]:
        return ()  # without a path, the files are downloaded


@dataclass
class FashionMnistOptions(MnistOptions):
    """70,000 pictures of clothes of 28×28; downloaded if absent."""


@dataclass
class ArraysOptions(DatasetOptions):
    """Arrays in .npy, .npz, safetensors or .pt files."""

    path: Location | dict[str, Location] | None = None  # type: ignore[assignment]
    input: FieldName | None = None
    drop: FieldList = None


@dataclass
class HuggingFaceOptions(DatasetOptions):
    """A Hugging Face dataset, by name or from disk."""

    subset: str | None = None
    revision: str | None = None
    input: FieldName | None = None
    drop: FieldList = None
    channels: Channels | None = None
    size: Count | None = None
    range: ImageRange | None = None
