"""Detects transforms that would crop or flip an image but leave its masks or boxes unchanged."""

import re
from collections.abc import Collection, Iterator

from datamod.aliases import Sample
from datamod.errors import ConfigError
from datamod.nested import keys_of, part_of
from datamod.transforms.base import Compose, ImageTransform
from datamod.transforms.edit import MAX_COLOURS, Size

# Class names of geometric steps in torchvision and timm.
_MOVING = re.compile(
    "Flip|Crop|Rotation|Affine|Perspective|Elastic|Pad|ZoomOut|Augment|AugMix|TrimBorder"
)
# Class names of albumentations' DualTransforms that do not count as moving pixels.
_IN_PLACE = re.compile("^Resize$|MaxSize|RandomScale|Dropout|Erasing|Masking|NoOp|Lambda")
_TARGETS = re.compile(r"mask|seg|depth|heatmap|(^|\.)(labels?|targets?|y)(\.|$)", re.IGNORECASE)
_COORDINATES = re.compile(r"(^|[._])(b?box(es)?|keypoints|landmarks)$", re.IGNORECASE)


def moves_pixels(step: object) -> bool:
    """Whether a step crops, flips or otherwise moves pixels. A plain resize does not.

    Libraries' steps are recognised by class name. A user's own function is assumed not to move any.
    """
    if isinstance(step, Compose):
        return any(map(moves_pixels, step.steps))
    if isinstance(step, ImageTransform):
        return step.moves
    name, library = type(step).__name__, type(step).__module__.partition(".")[0]
    if library not in ("torchvision", "timm", "albumentations"):
        return False
    if hasattr(step, "transforms"):
        return any(map(moves_pixels, step.transforms))
    if library != "albumentations":
        return bool(_MOVING.search(name))
    is_dual = any(base.__name__ == "DualTransform" for base in type(step).__mro__)
    return is_dual and not _IN_PLACE.search(name)


def companions(sample: Sample, field: str, targets: Collection[str] = ()) -> dict[str, Sample]:
    """The fields that are aligned with the image in `field`: masks, dense targets and boxes.

    Another image with as many channels may be a second view, so it counts only if its name
    suggests a target, it is among the declared `targets`, or it is the second item of a pair.
    """
    values = dict(_leaves(sample, ""))
    image = values.pop(field, None)
    if (layout := _layout(image)) is None:
        return {}
    (height, width), channels = layout
    is_pair = isinstance(sample, tuple | list) and len(sample) == 2 and field == "0"
    is_batch, found = getattr(image, "ndim", 3) == 4, {}
    for name, value in values.items():
        if _COORDINATES.search(name) and value is not None:
            found[name] = value
        elif (own := _layout(value, is_batch)) is not None:
            (rows, columns), count = own
            is_target = is_pair or name in targets or bool(_TARGETS.search(name))
            is_scaled = rows * width == columns * height and min(rows, columns) > MAX_COLOURS
            is_as_large = (rows, columns) == (height, width)
            if (is_target and is_scaled) or (is_as_large and (is_target or count != channels)):
                found[name] = value
    return found


def require_no_companions(
    sample: Sample, field: str, step: object, targets: Collection[str] = ()
) -> None:
    """Raise a `ConfigError` if `step` would move the image and leave a mask or boxes behind."""
    if left := companions(sample, field, targets):
        raise _left_behind(step, field, next(iter(left)))


def require_typed_companions(sample: Sample, step: object) -> None:
    """As `require_no_companions`, for torchvision v2: it moves tv_tensors and one plain tensor."""
    images = [(name, value) for name, value in _leaves(sample, "") if _layout(value)]
    if not images:
        return
    field = next((name for name, value in images if getattr(value, "ndim", 3) > 2), images[0][0])
    for name, value in companions(sample, field).items():
        is_typed = any(".tv_tensors" in base.__module__ for base in type(value).__mro__)
        if not (is_typed or hasattr(value, "getbands")):
            raise _left_behind(step, field, name)


def _left_behind(step: object, field: str, other: str) -> ConfigError:
    return ConfigError(
        f"{type(step).__name__} would move the image in the field {field!r} and leave {other!r} "
        "where it is, so they would no longer match.\nRemove transform.field, and give a function "
        "of the whole sample that moves both, as torchvision's v2 does with tv_tensors.Mask. "
        "With dataset=segmentation or dataset=coco, every step moves both."
    )


def _leaves(value: Sample, name: str) -> Iterator[tuple[str, Sample]]:
    keys = None if name and isinstance(value, list) else keys_of(value)
    if keys is None:
        yield name, value
    for key in keys or ():
        yield from _leaves(part_of(value, key), f"{name}.{key}" if name else str(key))


def _layout(value: Sample, is_batch: bool = False) -> tuple[Size, int] | None:
    """An image's size and channel count (0 without a channel axis), or None for a non-image."""
    if hasattr(value, "getbands"):
        return (value.height, value.width), len(value.getbands())
    shape = tuple(getattr(value, "shape", ()))
    shape = shape[1:] if is_batch or len(shape) == 4 else shape
    if len(shape) == 3 and shape[2] <= MAX_COLOURS < shape[0]:
        return (shape[0], shape[1]), shape[2]
    if len(shape) in (2, 3):
        return (shape[-2], shape[-1]), shape[0] if len(shape) == 3 else 0
    return None
