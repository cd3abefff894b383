"""The keys of the datasets of image files."""

from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    ComposedOptions,
    Count,
    FieldName,
    FieldOptions,
    Location,
)
from datamod.config.schema.files.tables import SeveralLabelsOptions
from datamod.config.value_types import Rule

ImageRange = Annotated[
    list[float], Rule(lambda r: len(r) == 2 and -1e38 < r[0] < r[1] < 1e38, "[black,white], rising")
]


@dataclass
class MediaKeys(FieldOptions):
    """For a column of files, or of their paths."""

    root: Location | None = None  # where relative paths start, if not beside the table


@dataclass
class ImageKeys(MediaKeys):
    """An image, as uint8 [C, H, W]."""

    kind: ClassVar[str] = "image"

    size: Count | list[Count] | Literal["own"] | None = None
    stretch: bool = False  # the whole image is brought to that size, and not its middle
    channels: Channels | Literal["auto"] | None = None  # unset, 3
    range: ImageRange | None = None  # of images with over 8 bits; unset, that of the training rows


@dataclass
class ImageFolderOptions(ComposedOptions, SeveralLabelsOptions):
    """Images in class folders, or listed in a manifest table."""

    proposing: ClassVar[tuple[str, ...]] = ("size", "channels", "range", "label_separator")

    size: Count | list[Count] | None = None
    channels: Channels | None = None  # 3, or what a checkpoint was trained on
    range: ImageRange | None = None  # of images with over 8 bits; unset, that of the training rows
    image: FieldName | None = None  # a manifest's column of paths
    root: Location | None = None  # where those paths start, if not beside the manifest
