"""Draws training images as the model gets them, with masks, boxes and classes, for HTML pages."""

import colorsys
import io
from collections.abc import Sequence
from itertools import islice
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image, ImageDraw

from datamod.aliases import Batch
from datamod.indices import Indices
from datamod.inspection.checks.batches import leaves
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected, normalisers
from datamod.inspection.render.shown import Examples, Picture
from datamod.pipeline.factory import aspects_of, batch_size_of
from datamod.pipeline.transforms import scene_fields

PICTURES = 24
_KINDS = ("array", "image")  # of inputs that may be images
# In pixels: a thumbnail's longer side, the shortest side that counts as an image, and the longer
# side of a picture with masks or boxes.
_SIDE, _SMALLEST_SIDE, _MARKED_SIDE = 160, 8, 256
_OPACITY, _STRIPE = 0.45, 4  # of a mask's tint; the width of the stripes on ignored pixels
_GOLDEN = 0.618034  # steps of this share of the colour wheel keep any number of hues apart


class _Shown(NamedTuple):
    image: np.ndarray  # [H, W, C]
    fields: dict[str, Batch]  # this sample's values in the batch


def gather_pictures(inspected: Inspected, positions: Indices | None) -> Examples | None:
    """Returns pictures of the training samples at `positions`, or None if they are not images."""
    rows = None if positions is None else inspected.factory.numbers("train")[positions]
    return pictures_in(inspected, _batches(inspected, positions), rows, PICTURES)


def pictures_in(
    inspected: Inspected, batches: list[dict[str, Batch]], numbers: Indices | None, most: int
) -> Examples | None:
    """Returns the first `most` images in the batches, or None. `numbers` are their rows."""
    if inspected.data.input.kind not in _KINDS or not (shown := _samples(batches, most)):
        return None
    images, how = _displayable(inspected, [each.image for each in shown])
    rows: list[int | None] = [None] * len(shown)
    if numbers is not None and len(numbers) == len(shown):  # else samples were skipped
        rows = numbers.tolist()
    names, pictures, drawn = inspected.data.reader.target_classes or [], [], set()
    for pixels, (_, fields), row in zip(images, shown, rows):
        picture = Image.fromarray(
            np.ascontiguousarray(pixels.squeeze(2) if pixels.shape[2] == 1 else pixels)
        )
        if scene_fields(inspected.data.fields) is None:
            picture.thumbnail((_SIDE, _SIDE))
            caption = _classes(inspected, fields, row)
        else:
            picture, codes = _marked(inspected, picture, fields)
            drawn.update(codes)
            caption = [", ".join(_name(names, code) for code in codes) or "(nothing)"]
        if aspects_of(inspected.settings):
            caption.append(f"{pixels.shape[0]}x{pixels.shape[1]}")
        if row is not None:
            caption.append(inspected.data.reader.readable(row).get("path") or f"row {row}")
        picture.save(file := io.BytesIO(), "PNG")
        pictures.append(Picture(file.getvalue(), caption))
    legend = {_name(names, code): "#" + bytes(_colour(code)).hex() for code in sorted(drawn)}
    note = f"Training samples after their transforms{how}."
    if any(spec.kind == "mask" for spec in inspected.data.fields.values()):
        note += " Striped pixels are ignored."
    return Examples(pictures, note=note, legend=legend)


def _batches(inspected: Inspected, positions: Indices | None) -> list[dict[str, Batch]]:
    if inspected.data.input.kind not in _KINDS:
        return []
    if batch_size_of(inspected.settings) is None:
        with inspected.loader("train") as loader:
            batches = [{n: [v] for n, v in leaves(each)} for each in islice(loader, PICTURES)]
    elif positions is None:
        with inspected.loader("train") as loader:
            batches = [dict(leaves(each)) for each in islice(loader, 1)]
    else:
        groups = inspected.batch_groups  # each group needs a batch of its own
        cuts: Indices | list[int] = (
            [] if groups is None else np.flatnonzero(np.diff(groups.codes[positions])) + 1
        )
        batches = [dict(leaves(inspected.batch_of(each))) for each in np.split(positions, cuts)]
    return batches


def _samples(batches: list[dict[str, Batch]], most: int) -> list[_Shown]:
    shown = []
    for batch in batches:
        images = next(filter(None, (_as_images(field, most) for field in batch.values())), [])
        rowed = {n: v for n, v in batch.items() if isinstance(v, list) or getattr(v, "ndim", None)}
        for at, image in enumerate(images):
            shown.append(_Shown(image, {n: v[at] for n, v in rowed.items() if at < len(v)}))
    return shown[:most]


def _as_images(field: Batch, most: int) -> list[np.ndarray]:
    if not isinstance(field, list | tuple) and getattr(field, "ndim", 0) < 3:
        return []
    images = []
    for item in field[:most]:
        is_pillow = hasattr(item, "getbands")
        if not (is_pillow or isinstance(item, torch.Tensor | np.ndarray)):
            return []
        image = as_array(item.convert("RGB") if is_pillow else item)
        if image.ndim == 2 and (image.dtype == np.uint8 or len(set(image.shape)) == 1):
            image = image[..., None]
        elif image.ndim == 3 and image.shape[0] in (1, 3, 4) and not is_pillow:
            image = image.transpose(1, 2, 0)
        is_image = image.ndim == 3 and image.shape[2] in (1, 3, 4) and image.dtype.kind in "biuf"
        if not is_image or min(image.shape[:2]) < _SMALLEST_SIDE:
            return []
        images.append(image[..., :3])
    return images


def _displayable(inspected: Inspected, images: list[np.ndarray]) -> tuple[list[np.ndarray], str]:
    """Returns the images as uint8, and a phrase that says how their values were changed."""
    if images[0].dtype == np.uint8:
        return images, ""
    how, images = "", [np.nan_to_num(i.astype(np.float32), posinf=0, neginf=0) for i in images]
    steps = [s for stage in inspected.factory.stages("train") for s in normalisers(stage)]
    for step in reversed(steps or normalisers(inspected.data.parts["train"])[:1]):
        mean, std = (as_array(value).reshape(-1) for value in (step.mean, step.std))
        if {len(mean), len(std)} <= {1, images[0].shape[2]}:
            images, how = [image * std + mean for image in images], ", with Normalize undone"
    low, high = min(image.min() for image in images), max(image.max() for image in images)
    if low < -0.05 or high > 1.05:
        images = [(image - low) / ((high - low) or 1) for image in images]
        how += f", with {low:.3g} as black and {high:.3g} as white"
    return [(image.clip(0, 1) * 255).round().astype(np.uint8) for image in images], how


def _classes(inspected: Inspected, fields: dict[str, Batch], row: int | None) -> list[str]:
    """Returns the row's class, or the two largest shares if MixUp or the like has mixed rows."""
    names, label = inspected.class_names, fields.get(inspected.label or "")
    if isinstance(label, torch.Tensor) and label.is_floating_point() and len(names) > 1:
        shares = as_array(label)
        if shares.shape == (len(names),) and abs(shares.sum() - 1) < 0.01 and shares.max() < 0.995:
            largest = [code for code in np.argsort(-shares)[:2] if shares[code] > 0]
            return [f"{shares[code]:.0%} {names[code]}" for code in largest]
    codes = None if row is None else inspected.classes_of(np.array([row]))
    return [] if codes is None else [names[codes[0]]]


def _marked(
    inspected: Inspected, image: Image.Image, fields: dict[str, Batch]
) -> tuple[Image.Image, list[int]]:
    """Returns the picture with its masks and boxes drawn on it, and their classes."""
    scene, scale = scene_fields(inspected.data.fields), _MARKED_SIDE / max(image.size)
    assert scene is not None
    size = max(1, round(image.width * scale)), max(1, round(image.height * scale))
    picture, codes = image.convert("RGB").resize(size), []
    for name, ignore in scene.masks.items():
        if np.shape(fields.get(name, ())) == image.size[::-1]:
            mask = Image.fromarray(as_array(fields[name]).astype(np.int32))
            codes += [code for code in np.unique(np.asarray(mask)).tolist() if code != ignore]
            picture = _tinted(
                picture, np.asarray(mask.resize(size, Image.Resampling.NEAREST)), ignore
            )
    if np.shape(boxes := fields.get(scene.boxes or "", ()))[1:] == (4,):
        labels = as_array(fields.get(next(iter(scene.box_values), ""), [0] * len(boxes)))
        for box, code in zip((as_array(boxes) * scale).tolist(), labels.tolist()):
            if box[0] < box[2] and box[1] < box[3]:  # not padding
                # Pillow's rectangles include their right and bottom edges.
                box[2:] = max(box[0], box[2] - 1), max(box[1], box[3] - 1)
                ImageDraw.Draw(picture).rectangle(box, outline=_colour(code), width=2)
                codes.append(code)
    return picture, sorted(set(codes))


def _tinted(picture: Image.Image, mask: np.ndarray, ignore: float) -> Image.Image:
    codes, places = np.unique(mask, return_inverse=True)
    colours = np.array([_colour(code) for code in codes.tolist()], np.uint8)[
        places.reshape(mask.shape)
    ]
    is_light = np.indices(mask.shape).sum(0) // _STRIPE % 2
    colours[mask == ignore] = 255 * is_light[mask == ignore, None]
    return Image.blend(picture, Image.fromarray(colours), _OPACITY)


def _colour(code: int) -> tuple[int, ...]:
    return tuple(
        round(255 * each) for each in colorsys.hsv_to_rgb((0.6 + code * _GOLDEN) % 1, 0.9, 1)
    )


def _name(names: Sequence[object], code: int) -> str:
    return str(names[code] if 0 <= code < len(names) else code)
