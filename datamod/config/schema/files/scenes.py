"""The keys of masks and boxes."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, ClassVar, Literal

from datamod.config.schema.base import (
    Channels,
    ComposedOptions,
    Count,
    DatasetOptions,
    FieldName,
    Location,
)
from datamod.config.schema.files.images import ImageFolderOptions, ImageKeys, ImageRange, MediaKeys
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
    """A class for each pixel of an image, as int64 `[H, W]`. It is moved with that image."""

    kind: ClassVar[str] = "mask"

    of: str | None = None
    """The image's field. Unset, the one image before it."""
    classes: MaskClasses = None
    """Names for 0, 1, 2 and so on, or a mapping from each name to its number or `[r,g,b]` colour.
    Unset, the masks' numbers."""
    num_classes: Count | None = None
    """From 2 to 65,536. Unset, the largest number + 1."""
    ignore: Ignored = None
    """The pixels that have no class: a number, a list of numbers and colours, or `none`. Unset, -1,
    65535, and 255 unless that is a class."""

    def faults(self, key: str) -> Iterable[str]:
        return _class_faults(key, self.classes, self.num_classes)


@dataclass
class SegmentationOptions(ImageFolderOptions):
    """Images with a mask for each, matched by name or by a manifest table.

    `size` resizes the whole image. It takes no `label`.
    """

    proposing = (*ImageFolderOptions.proposing, "classes", "ignore")
    described_in = (ImageKeys, MaskKeys)

    image: FieldName | None = None
    """The images' folder inside `path`, or a manifest's column. Unset, a usual name."""
    mask: FieldName | None = None
    """The same for the masks."""
    image_suffix: str | None = None
    """An ending that only the images' names have, such as `_leftImg8bit`. Files without it are
    passed over."""
    mask_suffix: str | None = None
    """The same for the masks, such as `_gtFine_labelIds`."""
    classes: MaskClasses = None
    ignore: Ignored = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.label is not None or self.label_separator is not None:
            yield f"{key}.label has no effect on masks.\nName their column with {key}.mask."
        yield from _class_faults(key, self.classes, self.num_classes)


def _class_faults(key: str, classes: MaskClasses, num_classes: int | None) -> Iterable[str]:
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
    """Images with boxes.

    `path` is a JSON file in COCO's format, or a folder or glob with one for each part. It takes no
    `label` or `fields`.
    """

    described_in = (ImageKeys,)

    root: Location | None = None
    """Where the images' names start. Unset, the file's folder or the one above."""
    size: Count | list[Count] | None = None
    """The whole image is resized to it. Unset, each keeps its own."""
    channels: Channels | None = None
    range: ImageRange | None = None
    crowd: bool = False
    """Keep boxes that are flagged `iscrowd` or `ignore`, and mark them in the field `iscrowd`."""
    background: bool = False
    """Make class 0 the background, for torchvision's detectors."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.label is not None:
            yield f"{key}.label has no effect, as the labels are the boxes' categories.\nRemove it."
        if self.fields is not None:
            yield f"{key}.fields cannot declare boxes.\nRemove it; {key}.keep adds columns."
