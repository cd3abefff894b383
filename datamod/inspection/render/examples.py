"""A few real training samples, for the page."""

import io
import reprlib
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from datamod.datasets.scan import named_values
from datamod.epoch.plan import Epoch
from datamod.indices import Indices
from datamod.inspection.checks.batches import leaves
from datamod.inspection.hashing import as_array
from datamod.inspection.inspected import Inspected, normalisers
from datamod.pipeline.factory import batch_size_of

_PICTURES, _ROWS = 24, 10
_SIDE, _SMALLEST_SIDE = 160, 8
_CELL = 300  # characters


class Picture(NamedTuple):
    png: bytes
    caption: list[str]


class Examples(NamedTuple):
    pictures: list[Picture]
    rows: list[dict[str, str]]
    note: str


def gather_examples(inspected: Inspected, epoch: Epoch | None) -> Examples:
    positions = None
    if not inspected.data.is_stream:
        first = epoch.rows if epoch is not None and len(epoch.rows) else np.arange(_PICTURES)
        positions = first[first < len(inspected.factory.numbers("train"))][:_PICTURES]
    if not (images := _images(inspected, positions)):
        return Examples([], _rows(inspected, positions), "The first training samples of an epoch.")
    images, how = _displayable(inspected, images)
    captions: list[list[str]] = [[] for _ in images]
    if positions is not None and len(positions) == len(images):  # else some were skipped
        captions = [_caption(inspected, row) for row in inspected.rows["train"][positions].tolist()]
    pictures = [Picture(_png(image), caption) for image, caption in zip(images, captions)]
    return Examples(pictures, [], f"Training samples after their transforms{how}.")


def _images(inspected: Inspected, positions: Indices | None) -> list[np.ndarray]:
    """Each as [H, W, C]; none if the batches hold no images."""
    if inspected.data.input.kind not in ("array", "image"):
        return []
    if batch_size_of(inspected.settings) is None:
        with inspected.loader("train") as loader:
            batches = [[[v] for _, v in leaves(each)] for each in islice(loader, _PICTURES)]
    elif positions is None:
        with inspected.loader("train") as loader:
            batches = [[v for _, v in leaves(each)] for each in islice(loader, 1)]
    else:
        batches = [[value for _, value in leaves(inspected.batch_of(positions))]]
    found = [next(filter(None, map(_as_images, fields)), []) for fields in batches]
    return [image for images in found for image in images][:_PICTURES]


def _as_images(field: Any) -> list[np.ndarray]:
    if not isinstance(field, list | tuple) and getattr(field, "ndim", 0) < 3:
        return []
    images = []
    for item in field[:_PICTURES]:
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


def _png(pixels: np.ndarray) -> bytes:
    image = Image.fromarray(
        np.ascontiguousarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
    )
    image.thumbnail((_SIDE, _SIDE))
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _caption(inspected: Inspected, row: int) -> list[str]:
    code = inspected.classes_of(np.array([row]))
    where = inspected.data.reader.readable(row).get("path")
    return [*([] if code is None else [inspected.class_names[code[0]]]), where or f"row {row}"]


def _rows(inspected: Inspected, positions: Indices | None) -> list[dict[str, str]]:
    data, lines = inspected.data.drawn, []
    vocabulary = (
        data.fitted.get("vocabulary") if inspected.settings.dataset.name == "text" else None
    )
    known = ["<pad>", "<unknown>", *(vocabulary or ())]
    for at, sample in inspected.samples(inspected.factory.view("train"), positions, _ROWS, 1.0):
        row = at if positions is None else int(data.rows["train"][at])
        fields = named_values(sample)
        cells = dict(data.reader.readable(row))
        if data.input.kind != "table":
            cells |= {n or "sample": _short(v) for n, v in fields.items() if n not in cells}
        if vocabulary and (tokens := fields.get("tokens")) is not None:
            ids = as_array(tokens).reshape(-1)[:_CELL].tolist()
            if all(isinstance(id, int) and 0 <= id < len(known) for id in ids):
                cells["tokens"] = " ".join(known[id] for id in ids)
        lines.append({"#": str(row)} | {name: _cut(text) for name, text in cells.items()})
    data.reader.release()  # the file's text may have been read for this alone
    return lines


def _short(value: Any) -> str:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        flat = as_array(value).reshape(-1)
        texts = [f"{v:.4g}" if isinstance(v, float) else str(v) for v in flat[:12].tolist()]
        return ", ".join([*texts, "…"] if len(flat) > 12 else texts)
    return value if isinstance(value, str) else reprlib.repr(value)


def _cut(text: str) -> str:
    return text if len(text) <= _CELL else text[:_CELL] + "…"
