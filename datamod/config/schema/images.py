"""The keys of the datasets of image files."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    Count,
    DatasetOptions,
    FieldName,
    FieldOptions,
    Location,
)
from datamod.config.schema.tables import SeveralLabelsOptions
from datamod.config.value_types import Rule
from datamod.errors import conflict

MAX_MASK_CLASSES = 1 << 16
Colour = Annotated[
    list[int], Rule(lambda c: len(c) == 3 and 0 <= min(c) <= max(c) <= 255, "a colour [r,g,b]")
]
MaskValue = int | Colour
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
class ImageFolderOptions(SeveralLabelsOptions):
    """Images in class folders, or listed in a manifest table."""

    size: Count | list[Count] | None = None
    channels: Channels | None = None  # 3, or what a checkpoint was trained on
    range: ImageRange | None = None  # of images with over 8 bits; unset, that of the training rows
    image: FieldName | None = None  # a manifest's column of paths
    root: Location | None = None  # where those paths start, if not beside the manifest


@dataclass
class SegmentationOptions(ImageFolderOptions):
    """Images with a mask of classes for each, matched by name or by a manifest table."""

    mask: FieldName | None = None  # a manifest's column or, like `image` here, a folder
    image_suffix: str | None = None  # endings by which the names differ, before the extension
    mask_suffix: str | None = None
    classes: list[FieldName] | dict[FieldName, MaskValue] | None = None  # names, with any values
    ignore: Literal["none"] | int | list[MaskValue] | None = None  # 255, unless that is a class

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.label is not None or self.label_separator is not None:
            yield f"{key}.label has no effect on masks.\nName their column with {key}.mask."
        count = self.num_classes if self.classes is None else len(self.classes)
        if count is not None and not 2 <= count <= MAX_MASK_CLASSES:
            yield (
                f"Masks need from 2 to {MAX_MASK_CLASSES:,} classes, not {count:,}.\nCount the "
                f"background too, in {key}.classes or {key}.num_classes."
            )
        if self.num_classes not in (None, count):
            clash = f"{key}.num_classes={self.num_classes}, but {key}.classes names {count}"
            yield conflict(clash, f"Remove {key}.num_classes")
        values = [*map(str, self.classes.values())] if isinstance(self.classes, Mapping) else []
        if len(set(values)) < len(values):
            yield f"{key}.classes gives two classes the same value.\nGive each its own."


@dataclass
class CocoOptions(DatasetOptions):
    """Images with boxes, from annotations in COCO's JSON."""

    root: Location | None = None  # where the images' file names start
    size: Count | list[Count] | None = None  # unset, each image keeps its own
    channels: Channels | None = None
    range: ImageRange | None = None
    crowd: bool = False  # keep crowd boxes, marked in the field iscrowd
    background: bool = False  # leave class 0 for it, as torchvision's detectors need

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.label is not None:
            yield f"{key}.label has no effect, as the labels are the boxes' categories.\nRemove it."
