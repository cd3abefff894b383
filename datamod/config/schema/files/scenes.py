"""The keys of masks and boxes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    ComposedOptions,
    Count,
    DatasetOptions,
    FieldName,
    Location,
)
from datamod.config.schema.files.images import ImageFolderOptions, ImageRange, MediaKeys
from datamod.config.value_types import Rule
from datamod.errors import conflict

MAX_MASK_CLASSES = 1 << 16
Colour = Annotated[
    list[int], Rule(lambda c: len(c) == 3 and 0 <= min(c) <= max(c) <= 255, "a colour [r,g,b]")
]
MaskValue = int | Colour
MaskClasses = list[FieldName] | dict[FieldName, MaskValue] | None  # names, with any values
Ignored = Literal["none"] | int | list[MaskValue] | None  # unset, 255 unless that is a class


@dataclass
class MaskKeys(MediaKeys):
    """A class for each pixel of an image."""

    kind: ClassVar[str] = "mask"

    of: str | None = None  # the image's field, if there are several
    classes: MaskClasses = None
    num_classes: Count | None = None
    ignore: Ignored = None

    def faults(self, key: str) -> Iterable[str]:
        return _class_faults(key, self.classes, self.num_classes)


@dataclass
class SegmentationOptions(ImageFolderOptions):
    """Images with a mask of classes for each, matched by name or by a manifest table."""

    proposing = (*ImageFolderOptions.proposing, "classes", "ignore")

    mask: FieldName | None = None  # a manifest's column or, like `image` here, a folder
    image_suffix: str | None = None  # endings by which the names differ, before the extension
    mask_suffix: str | None = None
    classes: MaskClasses = None
    ignore: Ignored = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.label is not None or self.label_separator is not None:
            yield f"{key}.label has no effect on masks.\nName their column with {key}.mask."
        yield from _class_faults(key, self.classes, self.num_classes)


def _class_faults(key: str, classes: Any, num_classes: int | None) -> Iterable[str]:
    count = num_classes if classes is None else len(classes)
    if count is not None and not 2 <= count <= MAX_MASK_CLASSES:
        yield (
            f"Masks need from 2 to {MAX_MASK_CLASSES:,} classes, not {count:,}.\nCount the "
            f"background too, in {key}.classes or {key}.num_classes."
        )
    if num_classes not in (None, count):
        clash = f"{key}.num_classes={num_classes}, but {key}.classes names {count}"
        yield conflict(clash, f"Remove {key}.num_classes")
    values = [*map(str, classes.values())] if isinstance(classes, Mapping) else []
    if len(set(values)) < len(values):
        yield f"{key}.classes gives two classes the same value.\nGive each its own."


@dataclass
class CocoOptions(ComposedOptions, DatasetOptions):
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
        if self.fields is not None:
            yield f"{key}.fields cannot declare boxes.\nRemove it; {key}.keep adds columns."
