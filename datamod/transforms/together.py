"""Applying a step to an image together with the masks and boxes that its reader has declared."""

from collections.abc import Callable
from importlib.util import find_spec
from typing import NamedTuple

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.errors import ConfigError
from datamod.transforms import apply
from datamod.transforms.alignment import moves_pixels
from datamod.transforms.base import ImageTransform, Step, checked_images
from datamod.transforms.edit import Edit, Size, Unread
from datamod.transforms.overlays import Boxes, Masks, Overlay
from datamod.transforms.render import moved_overlays, render

Scene = dict[str, Sample]  # a sample or a batch that has an image with masks or boxes
# Mask values are shifted above this, to tell them from fill values. Masks may pass through float32,
# which is exact up to 16 times this number.
_ABOVE_FILLS = 1 << 20


class SceneFields(NamedTuple):
    """The names of an image and of the masks and boxes that lie over it."""

    image: str
    masks: dict[str, float]  # each mask's ignore index
    boxes: str | None
    box_values: tuple[str, ...]  # the fields that have a value for each box

    @property
    def overlays(self) -> list[str]:
        return [*self.masks, *([self.boxes] if self.boxes else [])]


class OnScene:
    """Applies a step to an image, its masks and its boxes. Checks sizes; drops empty boxes."""

    def __init__(self, fields: SceneFields, field: str | int | None, transform: Step) -> None:
        self.fields, self.transform = fields, transform
        self._way = _way_for(transform, fields, field)

    def __call__(self, scene: Scene) -> Sample:
        result = self._way(self.transform, self.fields, scene)
        if self._way is _by_user:  # a user's function may return any structure
            return result
        size = _size_of(result[self.fields.image])
        for name in self.fields.masks.keys() & result.keys():
            if (own := tuple(result[name].shape[-2:])) != size:
                raise ConfigError(
                    f"After {_name(self.transform)} the image is {size[0]}x{size[1]} pixels, but "
                    f"{name!r} is {own[0]}x{own[1]}.\nResize both in each step."
                )
        if self.fields.boxes not in result:
            return result
        return _without_empty_boxes(self.transform, self.fields, result)


def _way_for(step: Step, fields: SceneFields, field: str | int | None) -> Callable[..., Sample]:
    """The function below that applies this kind of step to a scene."""
    library = apply.library_of(step)
    if isinstance(step, ImageTransform):
        return _by_ours
    if apply.mixes_samples(step):
        raise ConfigError(
            f"MixUp and CutMix blend images, which cannot be done to {fields.overlays[0]!r}.\n"
            "Remove that step."
        )
    if library == "torchvision v2" and not apply.wants_pillow(step):
        return _by_torchvision
    if library == "albumentations" and not fields.boxes:
        return _by_albumentations
    if library is None and field is None:
        return _by_user
    if moves_pixels(step):
        raise _left_behind(step, fields)
    return _on_image_alone


def _by_ours(step: ImageTransform, fields: SceneFields, scene: Scene) -> Scene:
    """Apply one of our steps, which draws as it would for the image alone."""
    image, name = scene[fields.image], type(step).__name__
    is_ready = isinstance(image, torch.Tensor | Unread)
    images = checked_images(name, image if is_ready else apply.channels_first(image))
    is_batch = images.ndim == 4
    overlays: dict[str, Overlay] = {}
    for key in filter(scene.__contains__, fields.overlays):
        value = torch.as_tensor(scene[key])
        if key not in fields.masks:
            overlays[key] = Boxes(value)
        elif value.shape == (*images.shape[:-3], *images.shape[-2:]):
            overlays[key] = Masks(value if is_batch else value[None], fields.masks[key])
        else:
            raise ConfigError(
                f"{name} is given an image of {list(images.shape)} with {key!r} of "
                f"{list(value.shape)}.\nKeep them the same size in the steps before it."
            )
    edit = step.extend(Edit.of(images)._replace(overlays=tuple(overlays.values())))
    result = {fields.image: render(edit, outgoing=True) if is_batch else render(edit)[0]}
    for (key, before), after in zip(overlays.items(), moved_overlays(edit)):
        if isinstance(after, Masks):
            result[key] = after.values if is_batch else after.values[0]
        elif after is not before:
            if not _has_corners(scene[key]):
                raise ConfigError(
                    f"{name} moves boxes that are given by their corners.\n"
                    "Put ConvertBoundingBoxFormat after it."
                )
            result[key] = after.values
    return scene | result


def _by_torchvision(step: Step, fields: SceneFields, scene: Scene) -> Scene:
    masks = {name: ignore for name, ignore in fields.masks.items() if name in scene}
    if not moves_pixels(step) or {"Lambda", "ToDtype", ""} & set(apply.step_names(step)):
        return _plain(step(_typed(fields, scene)))
    # torchvision fills a mask's new pixels with 0 or the image's fill, which would read as a class.
    # So the real values are shifted up, and unshifted pixels get the ignore index.
    raised = {name: scene[name].long() + 2 * _ABOVE_FILLS for name in masks}
    result = _plain(step(_typed(fields, scene | raised)))
    for name, ignore in masks.items():
        values = torch.where(result[name] > _ABOVE_FILLS, result[name] - 2 * _ABOVE_FILLS, ignore)
        result[name] = values.to(scene[name].dtype)
    return result


def _by_user(step: Step, fields: SceneFields, scene: Scene) -> Sample:
    """Apply a user's function, giving it tv_tensors in case it calls torchvision's transforms."""
    if not find_spec("torchvision"):
        return step(scene)
    result = step(_typed(fields, scene))
    if not isinstance(result, dict):
        return result
    has_typed_boxes = hasattr(result.get(fields.boxes), "canvas_size")  # so their format is known
    return _without_empty_boxes(step, fields, _plain(result)) if has_typed_boxes else _plain(result)


def _by_albumentations(step: Step, fields: SceneFields, scene: Scene) -> Scene:
    if not (names := [name for name in fields.masks if name in scene]):
        return apply.OnImage(fields.image, step)(scene)  # type: ignore[no-any-return]
    pixels = apply.channels_first(scene[fields.image]).permute(1, 2, 0).numpy()
    masks = np.stack([scene[name].numpy() for name in names], 2).astype(np.int32)
    moved = step(image=np.ascontiguousarray(pixels), mask=masks)
    planes = torch.atleast_3d(torch.as_tensor(np.ascontiguousarray(moved["mask"]))).unbind(2)
    return scene | {
        fields.image: apply.from_albumentations(moved["image"]),
        **{name: plane.to(scene[name].dtype) for name, plane in zip(names, planes)},
    }


def _on_image_alone(step: Step, fields: SceneFields, scene: Scene) -> Sample:
    placed = apply.OnImage if apply.library_of(step) else apply.OnField
    result = placed(fields.image, step)(scene)
    if _size_of(result[fields.image]) != _size_of(scene[fields.image]):
        raise _left_behind(step, fields)
    return result


def _without_empty_boxes(step: Step, fields: SceneFields, scene: Scene) -> Scene:
    boxes = scene[str(fields.boxes)]
    names = [name for name in fields.box_values if name in scene]
    for name in names:
        if len(scene[name]) != len(boxes):
            raise ConfigError(
                f"After {_name(step)} there are {len(boxes)} boxes, but {len(scene[name])} "
                f"values in {name!r}.\nRemove SanitizeBoundingBoxes: boxes that are cropped "
                "away are dropped without it."
            )
    if not _has_corners(boxes) or (kept := (boxes[:, 2:] > boxes[:, :2]).all(1)).all():
        return scene
    return scene | {name: scene[name][kept] for name in (str(fields.boxes), *names)}


def _name(step: Step) -> str:
    return str(getattr(step, "__name__", type(step).__name__))


def _left_behind(step: Step, fields: SceneFields) -> ConfigError:
    return ConfigError(
        f"{_name(step)} would move or resize the image and "
        f"leave {fields.overlays[0]!r} as it is, so they would no longer match.\nUse the steps of "
        "datamod.transforms or torchvision.transforms.v2, or a function of the whole sample."
    )


def _typed(fields: SceneFields, scene: Scene) -> Scene:
    from torchvision import tv_tensors

    image = scene[fields.image]
    typed = {name: tv_tensors.Mask(scene[name]) for name in fields.masks if name in scene}
    if isinstance(image, torch.Tensor):
        typed[fields.image] = tv_tensors.Image(image)
    if (name := fields.boxes) and name in scene and _has_corners(scene[name]):
        size = _size_of(image)
        typed[name] = tv_tensors.BoundingBoxes(scene[name], format="XYXY", canvas_size=size)
    return scene | typed


def _plain(scene: Scene) -> Scene:
    """The scene in plain tensors. Boxes that are not XYXY keep their type, for its format."""
    from torchvision.tv_tensors import TVTensor

    return {
        name: value.as_subclass(torch.Tensor)
        if isinstance(value, TVTensor) and _has_corners(value)
        else value
        for name, value in scene.items()
    }


def _has_corners(boxes: Sample) -> bool:
    return not hasattr(boxes, "format") or boxes.format.name == "XYXY"


def _size_of(image: Sample) -> Size:
    if hasattr(image, "getbands"):
        return image.height, image.width
    return image.shape[-2], image.shape[-1]
