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
    Options,
)
from datamod.config.schema.files.tables import SeveralLabelsOptions
from datamod.config.value_types import Rule

ImageRange = Annotated[
    list[float], Rule(lambda r: len(r) == 2 and -1e38 < r[0] < r[1] < 1e38, "[black,white], rising")
]


@dataclass
class MediaKeys(FieldOptions):
    """The keys of a field whose column holds files, or their paths."""

    root: Location | None = None
    """Where relative paths start, if not beside the table."""


@dataclass
class ImageKeys(MediaKeys):
    """An image from a path or a cell's bytes, as uint8 `[C, H, W]`."""

    kind: ClassVar[str] = "image"

    size: Count | list[Count] | Literal["own"] | None = None
    """A number for a square, `[height,width]`, or in a field `own` to resize none. Unset, the
    transform's, or else the images' shared size, or 256."""
    stretch: bool = False
    """Resize the whole image, and not its largest middle part of that shape."""
    channels: Channels | Literal["auto"] | None = None
    """1 for grey; unset, 3. In a field, `auto` is 1 if a sample of the images is grey."""
    range: ImageRange | None = None
    """`[black,white]`, for images of more than 8 bits; values beyond are clipped. Unset, learnt
    from the training images."""


@dataclass
class ImageFolderOptions(ComposedOptions, SeveralLabelsOptions):
    """Images in class folders, or listed in a manifest table."""

    proposing: ClassVar[tuple[str, ...]] = ("size", "channels", "range", "label_separator")
    described_in: ClassVar[tuple[type[Options], ...]] = (ImageKeys,)

    size: Count | list[Count] | None = None
    channels: Channels | None = None
    range: ImageRange | None = None
    image: FieldName | None = None
    """A manifest's column of paths. Unset, the only one."""
    root: Location | None = None
