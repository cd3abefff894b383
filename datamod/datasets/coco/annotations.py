"""Reads and validates a COCO annotation file, and turns its boxes into arrays."""

import json
import math
import reprlib
from pathlib import Path
from typing import NamedTuple

import numpy as np

from datamod.aliases import Cell
from datamod.datasets.tables.io.content import read_bytes
from datamod.errors import ConfigError

_LARGEST = 1e9  # pixels; float32 holds it
_FLAGS = ("iscrowd", "is_crowd", "ignore")
_CORNERS, _SIDES = 0, 1  # Detectron2's bbox_mode: XYXY_ABS and XYWH_ABS
_SHAPE = "Give an object with the lists images, annotations and categories, as COCO's are."


CocoRecord = dict[str, Cell]  # an object of the user's JSON


class Annotations(NamedTuple):
    images: list[CocoRecord]  # as in the file
    sizes: np.ndarray  # [images, 2]: the height and width that it states, or 0
    categories: list[str]  # in the order of their ids
    is_annotated: bool
    # A row for each box:
    owners: np.ndarray  # indices into `images`
    corners: np.ndarray  # [boxes, 4]: left, top, right, bottom
    classes: np.ndarray  # indices into `categories`
    is_crowd: np.ndarray  # a crowd box, or a box that is marked to be ignored
    corrected: bool  # as `DatasetReader.corrected`


def read_annotations(path: Path) -> Annotations:
    """The images, categories and boxes of one file. A bad entry is refused by its number."""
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
    is_crowd = np.array([_is_flagged(box) for box in boxes], bool)
    is_corrected = (
        _attributes(box).get("rotation")
        or box.get("bbox_mode") == _CORNERS
        or flag != _is_on(box.get("iscrowd"))
        for box, flag in zip(boxes, is_crowd)
    )
    return Annotations(
        images,
        sizes,
        names,
        "annotations" in content,
        np.array([place(at, "image_id", rows, "images") for at in each], np.int64),
        corners,
        np.array([place(at, "category_id", codes, "categories") for at in each], np.int64),
        is_crowd,
        any(is_corrected),
    )


def _attributes(box: CocoRecord) -> CocoRecord:
    return attributes if isinstance(attributes := box.get("attributes"), dict) else {}


def _is_on(flag: Cell) -> bool:
    return flag is not None and str(flag).lower() in ("1", "1.0", "true")


def _is_flagged(box: CocoRecord) -> bool:
    return any(_is_on(each.get(key)) for each in (box, _attributes(box)) for key in _FLAGS)


def _load(path: Path) -> CocoRecord:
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


def _without_outlines(record: CocoRecord) -> CocoRecord:
    """A JSON object without its `segmentation`, which would take most of the memory."""
    record.pop("segmentation", None)
    return record


def _records(path: Path, content: CocoRecord, key: str) -> list[CocoRecord]:
    records = content.get(key) or []
    if not isinstance(records, list) or not all(isinstance(each, dict) for each in records):
        raise ConfigError(f"{path}: {key} is not a list of objects.\n{_SHAPE}")
    return records


def _value(path: Path, kind: str, records: list[CocoRecord], at: int, key: str) -> Cell:
    if (value := records[at].get(key)) in (None, ""):
        raise ConfigError(f"{path}: {kind}[{at}] has no {key}.\nAdd it, or remove that entry.")
    return value


def _places(path: Path, kind: str, records: list[CocoRecord]) -> dict[str, int]:
    """The position of each record, by its id."""
    places: dict[str, int] = {}
    for at in range(len(records)):
        id = _id(_value(path, kind, records, at, "id"))
        if (first := places.setdefault(id, at)) != at:
            raise ConfigError(
                f"{path}: {kind}[{first}] and {kind}[{at}] both have the id {id[:50]}.\n"
                "Give each its own, as is needed after joining two files."
            )
    return places


def _id(value: Cell) -> str:
    """An id as text, since tools write the same one as 7, 7.0 or a string."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def _side(value: Cell) -> int:
    try:
        return int(side) if 0 < (side := float(value)) < _LARGEST else 0
    except (TypeError, ValueError, OverflowError):
        return 0


def _corners(path: Path, boxes: list[CocoRecord], at: int) -> tuple[float, ...]:
    """A box's left, top, right and bottom. A rotated one gives the upright box around it."""
    box, mode = _value(path, "annotations", boxes, at, "bbox"), boxes[at].get("bbox_mode", _SIDES)
    has_angle = isinstance(box, list) and len(box) == 5
    if has_angle or boxes[at].get("rotation") or boxes[at].get("angle"):
        raise ConfigError(
            f"{path}: annotations[{at}] has a turned box, for which tools differ in the angle's "
            "unit and in the point that it turns about.\nGive the upright box as bbox, and its "
            "turn about its centre, in degrees, as attributes.rotation."
        )
    try:
        left, top, width, height = map(float, box if isinstance(box, list) else ())
        turn = math.radians(float(_attributes(boxes[at]).get("rotation") or 0))
    except (TypeError, ValueError, OverflowError):
        left = top = width = height = turn = math.nan
    if not abs(left) + abs(top) + abs(width) + abs(height) + abs(turn) < _LARGEST:
        raise ConfigError(
            f"{path}: annotations[{at}] has the bbox {reprlib.repr(box)}.\nGive four numbers: "
            "left, top, width and height, in pixels. Any attributes.rotation is a number too."
        )
    if mode == _CORNERS:
        width, height = width - left, height - top
    elif mode != _SIDES:
        raise ConfigError(
            f"{path}: annotations[{at}] has the bbox_mode {reprlib.repr(mode)}.\nRemove it, and "
            "give each bbox as left, top, width and height, in pixels."
        )
    if turn:
        cos, sin = abs(math.cos(turn)), abs(math.sin(turn))
        wide, tall = width * cos + height * sin, width * sin + height * cos
        left, top, width, height = left + (width - wide) / 2, top + (height - tall) / 2, wide, tall
    return left, top, left + width, top + height
