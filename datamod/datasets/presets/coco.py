"""dataset=coco: images with their boxes, from annotation files in COCO's format."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from datamod.aliases import Cell, Sample
from datamod.config.schema.files.images import ImageKeys
from datamod.config.schema.files.scenes import CocoOptions
from datamod.datasets.coco.annotations import Annotations, read_annotations
from datamod.datasets.coco.locating import annotation_files, image_paths
from datamod.datasets.column_names import is_part_column, names_parts, parts_of_rows, rows_of_parts
from datamod.datasets.images.decoding import BadImage, read_size
from datamod.datasets.images.held_out import ready_parts
from datamod.datasets.images.listing import FileListing
from datamod.datasets.images.walking import spelling
from datamod.datasets.presets import image_folder
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext
from datamod.datasets.rows.base import Media
from datamod.datasets.samples import SampleColumn, Samples
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, abbreviate, suggest
from datamod.sources import PackedList, Ragged

_BACKGROUND = "__background__"
_SLACK = 2  # pixels by which a box may cross the edge without a note, to allow for rounding


class CocoPreset(image_folder.ImageFolderPreset):
    """Declares the image as a field. No field kind exists for boxes, so this class adds them."""

    settled = ("background",)

    def __init__(self, option: CocoOptions, context: ReadContext) -> None:
        super().__init__(option, context)
        read = self._read
        self._sizes = np.concatenate([each.sizes for each in read.values()])
        self.target_classes = context.classes or _classes(read, option)
        self._per_box: dict[str, Ragged] = {}
        with context.reading_labels(self.own_notes):
            self._per_box = self._boxes(list(read.values()), option.crowd)
        del self._read  # the records take far more memory than the arrays

    def list_rows(self) -> FileListing:
        option, context = self.option, self.context
        part_names, notes = annotation_files(option), list[str]()
        read = {file: read_annotations(file) for file in part_names}
        if not context.predicts:
            read = _only_annotated(read, notes)
        paths = image_paths(
            {f: [i["file_name"] for i in read[f].images] for f in read}, option, notes
        )
        root = os.path.commonpath(list({os.path.dirname(path) for path in paths}))
        names = PackedList(path[len(root) :].lstrip(os.sep).replace(os.sep, "/") for path in paths)
        counts = [len(each.images) for each in read.values()]
        columns = _columns([image for each in read.values() for image in each.images])
        parts = ready_parts([part_names[file] for file in read], counts)
        by_key = None if parts or context.predicts else _parts_by_key(columns, context)
        corrected = bool(by_key) or any(each.corrected for each in read.values())
        self._read, files = read, list(map(str, read))
        return FileListing(
            root, names, notes, parts or by_key, columns=columns, files=files, corrected=corrected
        )

    def propose_input(self) -> ImageKeys:
        size = self.option.size
        return replace(super().propose_input(), size=size or "own", stretch=bool(size))

    def dataset(self, fitted: Fitted) -> "BoxedImages":
        paths = self.rows.media("path")
        return BoxedImages(super().dataset(fitted).columns, paths, self._sizes, self._per_box)

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        specs = {
            "boxes": FieldSpec("target", "boxes", (None, 4)),
            "labels": FieldSpec("target", "per_box", (None,), pad=-1),
            "iscrowd": FieldSpec("other", "per_box", (None,)),
        }
        return super().fields(fitted) | {name: specs[name] for name in self._per_box}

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
                where = abbreviate(self.rows.where(row) for row in np.unique(owners[chosen]))
                self.own_notes.append(f"{chosen.sum():,} {text}, in: {where}.")
        order = np.flatnonzero(kept)[np.argsort(owners[kept], kind="stable")]
        lengths = np.bincount(owners[order], minlength=self.size)
        columns = {"boxes": corners, "labels": labels}
        if with_crowds:
            columns["iscrowd"] = is_crowd.astype(np.int64)
        return {name: Ragged.from_flat(values[order], lengths) for name, values in columns.items()}


class BoxedImages(Samples):
    """Images with their boxes, scaled alike. `sizes` are those that the annotations state."""

    def __init__(
        self,
        columns: Mapping[str, SampleColumn],
        paths: Sequence[Media],
        sizes: np.ndarray,
        per_box: dict[str, Ragged],
    ) -> None:
        super().__init__(columns)
        self._paths, self._sizes, self._per_box = paths, sizes, per_box

    def __getitem__(self, row: int) -> dict[str, Sample]:
        sample, stated = super().__getitem__(row), self._sizes[row].tolist()
        image, (height, width) = sample["image"], read_size(self._paths[row])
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
        return {"image": image} | values | sample


def _parts_by_key(columns: Mapping[str, np.ndarray], context: ReadContext) -> Parts | None:
    """The parts that a key such as split gives the images, unless split.by names that key."""
    for key, values in columns.items():
        if is_part_column(key) and values.dtype == object and key not in context.reserved:
            words, codes = np.unique(values, return_inverse=True)
            if names_parts(words):
                where = "images[{}]".format
                return rows_of_parts(parts_of_rows(key, words.tolist(), codes, None, where))
    return None


def _only_annotated(read: dict[Path, Annotations], notes: list[str]) -> dict[Path, Annotations]:
    """Leaves out files with no list of annotations, whose images are not known to be empty."""
    annotated = {file: each for file, each in read.items() if each.is_annotated}
    if not annotated:
        raise ConfigError(
            f"{next(iter(read))} has no list of annotations.\nPoint dataset.path at one that has."
        )
    notes += [
        f"Left out {file}, as it has no annotations." for file in read if file not in annotated
    ]
    return annotated


def _classes(read: dict[Path, Annotations], option: CocoOptions) -> list[Cell]:
    """The names of all files' categories. Ids are not used, because they may differ by file."""
    names = list(dict.fromkeys(_tidy(name) for each in read.values() for name in each.categories))
    if not names:
        raise ConfigError(f"{next(iter(read))} lists no categories.\nList each one's id and name.")
    classes = list(dict.fromkeys([_BACKGROUND, *names])) if option.background else names
    if option.num_classes not in (None, len(classes)):
        raise ConfigError(
            f"dataset.num_classes={option.num_classes}, but there are {len(classes)} classes: "
            f"{abbreviate(classes)}.\nRemove it."
        )
    return classes


def _tidy(name: str) -> str:
    """A category's name without spaces around it, and with its accents composed."""
    return spelling(name.strip())


def _labels(annotations: Annotations, classes: list[Cell]) -> np.ndarray:
    exact = {name: number for number, name in enumerate(classes)}  # saved names may be untidy
    tidy = {_tidy(str(name)): number for name, number in exact.items()}
    numbers = [exact.get(name, tidy.get(_tidy(name), -1)) for name in annotations.categories]
    labels = np.array(numbers, np.int64)
    if len(unknown := annotations.classes[labels[annotations.classes] < 0]):
        name = annotations.categories[unknown[0]]
        raise ConfigError(
            f"The category {name!r} is none of the classes that the checkpoint was trained on.\n"
            f"{suggest(name, classes)}"
        )
    return labels[annotations.classes]


def _columns(images: list[dict[str, Cell]]) -> dict[str, np.ndarray]:
    """A column for each key that every image has, such as a video's id to split by."""
    columns = {}
    for key in images[0]:
        values = [image.get(key) for image in images]
        if all(isinstance(value, str | int | float) for value in values):
            is_text = any(isinstance(value, str) for value in values)
            columns[key] = np.array([*map(str, values)], object) if is_text else np.array(values)
    return columns
