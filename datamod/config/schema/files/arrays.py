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
from datamod.config.schema.files.images import ImageKeys, ImageRange, MediaKeys
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.value_types import Rule

Url = Annotated[
    str, Rule(lambda url: url.startswith(("http://", "https://")), "an http:// or https:// address")
]


@dataclass
class ArrayKeys(MediaKeys):
    """The numbers in a cell, or in the .npy, .npz, HDF5 or NIfTI file that it names or holds."""

    kind: ClassVar[str] = "array"

    key: str | None = None
    """The array in each .npz or HDF5 file, such as `scan/t1`. Unset, the only one."""
    dtype: Literal["bool", "uint8", "int32", "int64", "float16", "float32", "float64"] | None = None
    """`bool`, `uint8`, `int32`, `int64`, `float16`, `float32` or `float64`. Unset, an array keeps
    its own. A value that does not fit is refused."""
    pad: float | None = None
    """Declares a value for each token, which is padded with this whatever `collate.value` is. -100
    declares labels."""
    target: bool = False
    """The model learns to predict it, as stored."""

    @property
    def is_target(self) -> bool:
        return self.target


@dataclass
class MnistOptions(FilterOptions, DatasetOptions):
    """70,000 handwritten digits of 28×28.

    If absent, they are downloaded to `path`, or else to the cache's folder.
    """

    url: Url | None = None
    """A mirror of the four published .gz files."""

    def faults(self, key: str) -> Iterable[str]:
        return ()  # without a path, the files are downloaded


@dataclass
class FashionMnistOptions(MnistOptions):
    """70,000 pictures of clothes of 28×28, downloaded as `mnist` is."""


@dataclass
class ArraysOptions(ComposedOptions, DatasetOptions):
    """Arrays in .npy, .npz, HDF5, safetensors or .pt files."""

    proposing = ("input",)

    path: Location | dict[str, Location] | None = None  # type: ignore[assignment]
    """A file, a folder of files, or a mapping from each field or part to its file."""
    input: FieldName | None = None
    """The array that the model gets. Unset, a usual name such as `x`, or the only candidate."""
    drop: FieldList = None
    """Arrays to leave unopened."""


@dataclass
class HuggingFaceOptions(ComposedOptions, PackingOptions, DatasetOptions):
    """A Hugging Face dataset.

    `path` is a folder from `save_to_disk`, or a name for `load_dataset`.
    """

    proposing = ("input", "drop", "channels", "size", "range")
    described_in = (ImageKeys,)

    subset: str | None = None
    """The `name` for `load_dataset`."""
    revision: str | None = None
    """The `revision` for `load_dataset`."""
    input: FieldName | None = None
    """The column that the model gets. Unset, the images, or else token ids, or else as for
    arrays."""
    drop: FieldList = None
    """Columns to leave out of the samples."""
    channels: Channels | None = None
    """1 or 3. Unset, 1 if a sample of the images are all grey."""
    size: Count | None = None
    """As an image's `size`, but only one number."""
    range: ImageRange | None = None
