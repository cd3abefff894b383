"""One file of COCO's JSON, checked and turned into arrays."""

import json
import math
import reprlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from datamod.datasets.tables.io.content import read_bytes
from datamod.errors import ConfigError

_LARGEST = 1e9  # pixels; float32 holds it
_SHAPE = "Give an object with the lists images, annotations and categories, as COCO's are."


class Annotations(NamedTuple):
    images: list[dict[str, Any]]  # as in the file
    sizes: np.ndarray  # [images, 2]: the height and width that it states, or 0
    categories: list[str]  # in the order of their ids
    is_annotated: bool
    # A row for each box:
    owners: np.ndarray  # places in `images`
    corners: np.ndarray  # [boxes, 4]: left, top, right, bottom
    classes: np.ndarray  # places in `categories`
    is_crowd: np.ndarray


def read_annotations(path: Path) -> Annotations:
    content = _load(path)
    images, categories, boxes = (
        _records(path, content, key) for key in ("images", "categories", "annotations")
    )
    if not images:
        raise ConfigError(f"{path} lists no images.\n{_SHAPE}")
    rows, numbers = _places(path, "images", images), _places(path, "categories", categories)
    by_id = sorted(numbers, key=lambda id: (0, len(id), id) if id.isdigit() else (1, 0, id))
    names = [str(_value(path, "categories", categories, numbers[id], "name")) for id in by_id]
    codes = {id: code for code, id in enumerate(by_id)}
    sizes = np.zeros((len(images), 2), np.int64)
    for row, image in enumerate(images):
        image["file_name"] = str(_value(path, "images", images, row, "file_name"))
        sizes[row] = [_side(image.get(key)) for key in ("height", "width")]

    def place(at: int, key: str, known: dict[str, int], among: str) -> int:
        if (id := _id(_value(path, "annotations", boxes, at, key))) not in known:
            raise ConfigError(
                f"{path}: annotations[{at}] has {key} {reprlib.repr(boxes[at][key])}, which is "
                f"not among the {among}.\nList it there, or remove the annotation."
            )
        return known[id]

    each = range(len(boxes))
    corners = np.array([_corners(path, boxes, at) for at in each], np.float32).reshape(-1, 4)
    if len(corners) and corners.max() <= 1.01 and sizes.max() != 1 and corners.max() > 0:
        raise ConfigError(
            f"{path} has no box that reaches past 1, so they seem to be shares of the sides.\n"
            "Give each bbox in pixels, as [left, top, width, height]."
        )
    return Annotations(
        images,
        sizes,
        names,
        "annotations" in content,
        np.array([place(at, "image_id", rows, "images") for at in each], np.int64),
        corners,
        np.array([place(at, "category_id", codes, "categories") for at in each], np.int64),
        np.array([str(box.get("iscrowd")).lower() in ("1", "1.0", "true") for box in boxes], bool),
    )


def _load(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(read_bytes(path)[0], object_hook=_without_outlines)
    except (ValueError, RecursionError) as error:
        if isinstance(error, ConfigError):
            raise
        raise ConfigError(
            f"{path} is not JSON: {error}.\nCheck that it is complete, and saved as UTF-8."
        ) from None
    if not isinstance(content, dict):
        raise ConfigError(f"{path} holds a {type(content).__name__}.\n{_SHAPE}")
    return content


def _without_outlines(record: dict[str, Any]) -> dict[str, Any]:
    """They would take most of the memory."""
    record.pop("segmentation", None)
    return record


def _records(path: Path, content: dict[str, Any], key: str) -> list[dict[str, Any]]:
    records = content.get(key) or []
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise ConfigError(f"{path}: {key} is not a list of objects.\n{_SHAPE}")
    return records


def _value(path: Path, kind: str, records: list[dict[str, Any]], at: int, key: str) -> Any:
    if (value := records[at].get(key)) in (None, ""):
        raise ConfigError(f"{path}: {kind}[{at}] has no {key}.\nAdd it, or remove that entry.")
    return value


def _places(path: Path, kind: str, records: list[dict[str, Any]]) -> dict[str, int]:
    places: dict[str, int] = {}
    for at in range(len(records)):
        id = _id(_value(path, kind, records, at, "id"))
        if (first := places.setdefault(id, at)) != at:
            raise ConfigError(
                f"{path}: {kind}[{first}] and {kind}[{at}] both have the id {id[:50]}.\n"
                "Give each its own, as is needed after joining two files."
            )
    return places


def _id(value: Any) -> str:
    """Tools write the same id as 7, 7.0 and "7"."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _side(value: Any) -> int:
    try:
        return int(side) if 0 < (side := float(value)) < _LARGEST else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _corners(path: Path, boxes: list[dict[str, Any]], at: int) -> tuple[float, ...]:
    box = _value(path, "annotations", boxes, at, "bbox")
    try:
        left, top, width, height = map(float, box if isinstance(box, list) else ())
    except (TypeError, ValueError, OverflowError):
        left = top = width = height = math.nan
    if not abs(left) + abs(top) + abs(width) + abs(height) < _LARGEST:
        raise ConfigError(
            f"{path}: annotations[{at}] has the bbox {reprlib.repr(box)}.\n"
            "Give four numbers: left, top, width and height, in pixels."
        )
    return left, top, left + width, top + height
