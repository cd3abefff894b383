"""The dataset `coco`."""

import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.coco.annotations import Annotations, read_annotations
from datamod.datasets.coco.locating import annotation_files, image_paths
from datamod.datasets.column_names import is_part_column, names_parts, parts_of_rows, rows_of_parts
from datamod.datasets.images.caching import ArrayForm, Arrays
from datamod.datasets.images.decoding import BadImage, resized
from datamod.datasets.images.held_out import ready_parts
from datamod.datasets.images.listed import DecodedFiles, ImageForm, ListedImages
from datamod.datasets.images.listing import Listing, some
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, suggest
from datamod.sources import PackedList, Ragged

if TYPE_CHECKING:
    from datamod.config.schema.images import CocoOptions

_BACKGROUND = "__background__"
_SLACK = 2  # pixels by which tools' rounding takes a box over the edge


class CocoReader(ListedImages):
    guesses_classes = False
    settled = ("background",)

    def __init__(self, option: "CocoOptions", context: ReadContext) -> None:
        homes, notes = annotation_files(option), list[str]()
        read = {file: read_annotations(file) for file in homes}
        if not context.predicts:
            read = _only_annotated(read, notes)
        paths = image_paths({f: [i["file_name"] for i in read[f].images] for f in read}, option)
        root = os.path.commonpath(list({os.path.dirname(path) for path in paths}))
        names = PackedList(path[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in paths)
        counts = [len(each.images) for each in read.values()]
        self.columns = _columns([image for each in read.values() for image in each.images])
        parts = ready_parts([homes[file] for file in read], counts)
        by_key = None if parts or context.predicts else _parts_by_key(self.columns, context)
        listing = Listing(root, names, None, notes, parts or by_key, files=list(map(str, read)))
        listing.corrected = bool(by_key) or any(each.corrected for each in read.values())
        super().__init__(listing, option, context)
        self._sizes = np.concatenate([each.sizes for each in read.values()])
        self.target_classes = context.classes or _classes(read, option)
        self._per_box: dict[str, Ragged] = {}
        with context.reading_labels(notes):
            self._per_box = self._boxes(list(read.values()), option.crowd)

    def dataset(self, fitted: Fitted) -> Any:
        form = self._image_form(fitted)
        images = BoxedImages(self._paths, self._sizes, self._per_box, form)
        if self._option.cache:
            forms = {"image": ArrayForm(np.uint8, form.shape), "own": ArrayForm(np.int64, (2,))}
            self._cache(images, "coco", forms, form)
        return images

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        specs = {
            "boxes": FieldSpec("target", "boxes", (None, 4)),
            "labels": FieldSpec("target", "per_box", (None,), pad=-1),
            "iscrowd": FieldSpec("other", "per_box", (None,)),
        }
        return {"image": self._image_spec()} | {name: specs[name] for name in self._per_box}

    def _boxes(self, read: list[Annotations], with_crowds: bool) -> dict[str, Ragged]:
        starts = np.cumsum([0, *(len(each.images) for each in read)])
        owners = np.concatenate([each.owners + start for each, start in zip(read, starts)])
        corners = np.concatenate([each.corners for each in read])
        is_crowd = np.concatenate([each.is_crowd for each in read])
        labels = np.concatenate([_labels(each, self.target_classes or []) for each in read])
        sides = np.tile(self._sizes[owners, ::-1], 2)
        sides = np.where(sides > 0, sides, np.inf)
        inside = corners.clip(0, sides)
        has_area = (inside[:, 2:] > inside[:, :2]).all(1)
        kept = has_area & (with_crowds | ~is_crowd)
        for chosen, text in (
            (
                has_area & ~kept,
                "crowd or ignored boxes are left out (dataset.crowd=true keeps them)",
            ),
            (~has_area, "boxes have no area within their image, and are left out"),
            (
                kept & (np.abs(corners - inside) > _SLACK).any(1),
                "boxes are cut at their image's edge (a bbox is left, top, width, height)",
            ),
        ):
            if chosen.any():
                where = some(self._names[row] for row in np.unique(owners[chosen]))
                self.notes.append(f"{chosen.sum():,} {text}, in: {where}.")
        order = np.flatnonzero(kept)[np.argsort(owners[kept], kind="stable")]
        lengths = np.bincount(owners[order], minlength=self.size)
        columns = {"boxes": corners, "labels": labels}
        if with_crowds:
            columns["iscrowd"] = is_crowd.astype(np.int64)
        return {name: Ragged.from_flat(values[order], lengths) for name, values in columns.items()}


class BoxedImages(DecodedFiles):
    """Decodes each image when it is asked for. `sizes` are those that its boxes were drawn on."""

    def __init__(
        self, paths: PackedList, sizes: np.ndarray, per_box: dict[str, Ragged], form: ImageForm
    ) -> None:
        self._paths, self._sizes, self._per_box, self._form = paths, sizes, per_box, form

    def decode(self, row: int) -> Arrays:
        """The image, and its own size."""
        image = self._form.decode_whole(self._paths[row])
        own = image.shape[1:]
        return {"image": resized(image, self._form.size_for(own)), "own": np.array(own, np.int64)}

    def __getitem__(self, row: int) -> dict[str, Any]:
        arrays, stated = self._arrays(row), self._sizes[row].tolist()
        image, (height, width) = arrays["image"], arrays["own"].tolist()
        if all(stated) and stated != [height, width]:
            turned = ", once any EXIF orientation is applied" if stated == [width, height] else ""
            raise BadImage(
                f"The image {self._paths[row]} has the height {height} and the width {width}"
                f"{turned}, but its boxes are for {stated[0]} and {stated[1]}.\nUse the images "
                "that were annotated. In training, loader.on_error=skip leaves such files out."
            )
        values = {name: np.asarray(column[row]) for name, column in self._per_box.items()}
        if values:
            sides = np.array([width, height] * 2)
            wanted = np.tile(image.shape[:0:-1], 2)
            boxes = values["boxes"] = (values["boxes"].clip(0, sides) * wanted / sides).astype("f4")
            has_area = (boxes[:, 2:] > boxes[:, :2]).all(1)
            values = {name: each[has_area] for name, each in values.items()}
        return {"image": image, **values}


def _parts_by_key(columns: Mapping[str, np.ndarray], context: ReadContext) -> Parts | None:
    """By a key such as split that every image has, unless the split is made by it."""
    for key, values in columns.items():
        if is_part_column(key) and values.dtype == object and key not in context.reserved:
            words, codes = np.unique(values, return_inverse=True)
            if names_parts(words):
                where = "images[{}]".format
                return rows_of_parts(parts_of_rows(key, words.tolist(), codes, None, where))
    return None


def _only_annotated(read: dict[Any, Annotations], notes: list[str]) -> dict[Any, Annotations]:
    """A file without the list of annotations does not say that its images are empty."""
    annotated = {file: each for file, each in read.items() if each.is_annotated}
    if not annotated:
        raise ConfigError(
            f"{next(iter(read))} has no list of annotations.\nPoint dataset.path at one that has."
        )
    notes += [
        f"Left out {file}, as it has no annotations." for file in read if file not in annotated
    ]
    return annotated


def _classes(read: dict[Any, Annotations], option: "CocoOptions") -> list[Any]:
    """By name, as the parts' files may number them differently."""
    names = list(dict.fromkeys(name for each in read.values() for name in each.categories))
    if not names:
        raise ConfigError(f"{next(iter(read))} lists no categories.\nList each one's id and name.")
    classes = list(dict.fromkeys([_BACKGROUND, *names])) if option.background else names
    if option.num_classes not in (None, len(classes)):
        raise ConfigError(
            f"dataset.num_classes={option.num_classes}, but there are {len(classes)} classes: "
            f"{some(classes)}.\nRemove it."
        )
    return classes


def _labels(annotations: Annotations, classes: list[Any]) -> np.ndarray:
    numbers = {name: number for number, name in enumerate(classes)}
    labels = np.array([numbers.get(name, -1) for name in annotations.categories], np.int64)
    if len(unknown := annotations.classes[labels[annotations.classes] < 0]):
        name = annotations.categories[unknown[0]]
        raise ConfigError(
            f"The category {name!r} is none of the classes that the checkpoint was trained on.\n"
            f"{suggest(name, classes)}"
        )
    return labels[annotations.classes]


def _columns(images: list[dict[str, Any]]) -> dict[str, np.ndarray]:
    """Whatever every image has, such as a video's id to split by."""
    columns = {}
    for key in images[0]:
        values = [image.get(key) for image in images]
        if all(isinstance(value, str | int | float) for value in values):
            is_text = any(isinstance(value, str) for value in values)
            columns[key] = np.array([*map(str, values)], object) if is_text else np.array(values)
    return columns
