"""The keys of datasets that come as arrays, or from Hugging Face."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    ComposedOptions,
    Count,
    DatasetOptions,
    FieldList,
    FieldName,
    FilterOptions,
    Location,
)
from datamod.config.schema.files.images import ImageRange, MediaKeys
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.value_types import Rule

Url = Annotated[
    str, Rule(lambda url: url.startswith(("http://", "https://")), "an http:// or https:// address")
]


@dataclass
class ArrayKeys(MediaKeys):
    """The numbers in each cell, or in the .npy, .npz, HDF5 or NIfTI file that it names."""

    kind: ClassVar[str] = "array"

    key: str | None = None  # of the array in a .npz or HDF5 file
    dtype: Literal["bool", "uint8", "int32", "int64", "float16", "float32", "float64"] | None = None
    pad: float | None = None
    target: bool = False

    @property
    def is_target(self) -> bool:
        return self.target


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
class ArraysOptions(ComposedOptions, DatasetOptions):
    """Arrays in .npy, .npz, HDF5, safetensors or .pt files."""

    proposing = ("input",)

    path: Location | dict[str, Location] | None = None  # type: ignore[assignment]
    input: FieldName | None = None
    drop: FieldList = None


@dataclass
class HuggingFaceOptions(ComposedOptions, PackingOptions, DatasetOptions):
    """A Hugging Face dataset, by name or from disk."""

    proposing = ("input", "drop", "channels", "size", "range")

    subset: str | None = None
    revision: str | None = None
    input: FieldName | None = None
    drop: FieldList = None
    channels: Channels | None = None
    size: Count | None = None
    range: ImageRange | None = None
