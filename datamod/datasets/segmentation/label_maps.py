"""Reads a labelling tool's label map: the classes, each with its colour or number in the masks."""

import json
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from datamod.config.schema.base import FieldName
from datamod.config.schema.files.scenes import MaskClasses
from datamod.datasets.images.decoding import BadImage
from datamod.datasets.images.walking import spelling
from datamod.datasets.rows.base import Media
from datamod.datasets.segmentation.masks import is_colour, read_mask, stored_value
from datamod.errors import ConfigError
from datamod.indices import spread

_NAMES = ("labelmap.txt", "label_colors.txt", "class_dict.csv", "_classes.csv")
_COLOUR = r"(?P<value>\d+[,;\s]+\d+[,;\s]+\d+)"
_LINES = (
    re.compile(rf"(?P<name>[^:]+):\s*{_COLOUR}(:.*)?"),  # CVAT: road:128,64,128::
    re.compile(rf"{_COLOUR}\s+(?P<name>.+)"),  # CamVid: 128 64 128 road
    re.compile(rf"(?P<name>[^,]+)[,;\t]\s*{_COLOUR}"),  # road,128,64,128
    re.compile(r"(?P<value>\d+)[,;\t](?P<name>[^,]+)"),  # Roboflow: 1, road
)
_PROBED, _IGNORED = 32, 255  # the masks that are sampled, and the value of unlabelled pixels
LabelMap = dict[FieldName, int | list[int]]


def find_label_map(root: str) -> str | None:
    """The path of a label map in the dataset's folder or in its train/, if there is one."""
    paths = (os.path.join(root, folder, name) for folder in ("", "train") for name in _NAMES)
    return next(filter(os.path.isfile, paths), None)


def classes_in(path: str, masks: Sequence[Media]) -> MaskClasses:
    """A value for `dataset.classes` from a label map, or None if the masks do not fit it.

    That is the map itself, or only its names if the masks number the classes in its order.
    """

    def values_seen(by_colour: bool) -> set[int]:
        values: set[int] = set()
        for row in spread(len(masks), _PROBED):
            with suppress(BadImage):  # it is reported when it is decoded
                values.update(np.unique(read_mask(masks[row], by_colour)).tolist())
        return values - {_IGNORED}

    if len(label_map := _read_label_map(path)) < 2:
        return None
    seen = values_seen(any(isinstance(value, list) for value in label_map.values()))
    if seen <= set(map(stored_value, label_map.values())):
        return label_map
    if max(seen) < len(label_map):
        return list(label_map)
    # Palette indices need no map. Colours do, and reading a mask then reports the unknown colour.
    return label_map if any(map(is_colour, values_seen(False))) else None


def _read_label_map(path: str) -> LabelMap:
    """The classes in a file, as `dataset.classes` would give them; none if no line is known."""
    classes: LabelMap = {}
    content = Path(path).read_bytes()
    text = spelling(content.decode(json.detect_encoding(content), "replace"))
    for line in map(str.strip, text.replace('"', "").splitlines()):
        match = next(filter(None, (form.fullmatch(line) for form in _LINES)), None)
        if line.startswith("#") or not line.strip(",;") or (match is None and not classes):
            continue  # a comment, an empty line or a header
        if match is None:  # skipping a class would give the later ones other numbers
            raise ConfigError(
                f"{path} has the line {line!r}, which is no class with its colour or number.\n"
                "Write it like the lines above it, or list the classes in dataset.classes."
            )
        numbers = list(map(int, re.findall(r"\d+", match["value"])))
        name, value = match["name"].strip(), numbers if len(numbers) == 3 else numbers[0]
        if name in classes or stored_value(value) in map(stored_value, classes.values()):
            raise ConfigError(
                f"{path} repeats a class or a value in the line {line!r}.\nGive each class its "
                "own, there or in dataset.classes."
            )
        classes[name] = value
    return classes
