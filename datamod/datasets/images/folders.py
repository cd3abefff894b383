"""Lists a folder of images or clips, with classes and splits ("parts") from the folders' names."""

import os
from collections.abc import Collection

import numpy as np

from datamod.config.schema.files.images import ImageFolderOptions
from datamod.datasets.images.formats import IMAGES, OTHER_FORMATS, Medium
from datamod.datasets.images.held_out import are_corrected, folder_parts, ready_parts
from datamod.datasets.images.listing import FileListing, FolderClasses
from datamod.datasets.images.walking import Folder, spelling, walk
from datamod.datasets.reader import ReadContext
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, abbreviate, conflict, show
from datamod.sources import PackedList


def list_folder(
    root: str, option: ImageFolderOptions, context: ReadContext, medium: Medium
) -> FileListing:
    """The files below `root`, with their classes and splits from their folders' names."""
    if context.fitted is None:  # a run on a manifest may go on to predict a folder
        _refuse_manifest_keys(option, medium)
    found, notes = walk(root, medium)
    if not found:
        way_out = f"Point it at a folder of class folders, or at a manifest table. {OTHER_FORMATS}"
        raise ConfigError(
            f"dataset.path={option.path} has no {medium.plural}.\n" + " ".join([*notes, way_out])
        )
    if context.fitted is None and medium is IMAGES:
        _refuse_masks(found, option)
    part_of = _part_folders(root, found, notes)
    if part_of and (outside := [each for each in found if not each or each[0] not in part_of]):
        count = sum(len(found[folder]) for folder in outside)
        found = {path: files for path, files in found.items() if path and path[0] in part_of}
        places = abbreviate(dict.fromkeys(folder[0] if folder else "." for folder in outside))
        notes.append(
            f"Left out {count:,} {medium.plural} outside {abbreviate(part_of)}, in: {places}."
        )
    depth = 1 if part_of else 0
    classes = [spelling(folder[depth]) if len(folder) > depth else "" for folder in found]
    counts = [len(files) for files in found.values()]
    parts = None
    if part_of:
        part_names = [part_of[folder[0]] for folder in found]
        classes = _across_parts(classes, part_names, notes)
        parts = ready_parts(part_names, counts)
    names = PackedList("/".join((*folder, file)) for folder in found for file in found[folder])
    labels = None
    with context.reading_labels(notes):
        labels = _labels(classes, counts, option, context, medium, notes)
    if labels and context.fitted is None and len(set(classes) - {""}) == 1:
        inner = [folder for folder, name in zip(found, classes) if name]
        if len({folder[depth + 1] for folder in inner if len(folder) > depth + 1}) > 1:
            raise ConfigError(
                f"dataset.path={option.path} has only one class folder, {inner[0][depth]}, with "
                f"more folders in it.\nIf those are the classes, use "
                f"dataset.path={os.path.join(root, *inner[0][: depth + 1])}"
            )
        notes.append(f"There is only one class folder, {inner[0][depth]}.")
    return FileListing(root, names, notes, parts, labels, corrected=are_corrected(part_of))


def _refuse_manifest_keys(option: ImageFolderOptions, medium: Medium) -> None:
    for key in (medium.key, "root", "label", "start", "end", "duration"):
        value = getattr(option, key, None)
        if value is not None and not (key == "label" and value in ("label", "folder")):
            raise ConfigError(
                conflict(
                    f"dataset.{key}={show(value)} is for a manifest table, but "
                    f"dataset.path={option.path} is a folder",
                    f"Remove dataset.{key}, or point dataset.path at the table",
                )
            )


def _refuse_masks(found: Collection[Folder], option: ImageFolderOptions) -> None:
    """Refuses the folders images and masks, which would else be read as two classes."""
    places = {"/".join(folder[:depth]).lower() for folder in found for depth in (1, 2)}
    for place in places:
        above, slash, name = place.rpartition("/")
        if name == "images" and f"{above}{slash}masks" in places:
            raise ConfigError(
                f"dataset.path={option.path} has the folders images and masks, which are not "
                "classes.\nUse dataset=segmentation. If they are classes, rename one of them."
            )


def _part_folders(root: str, found: Collection[Folder], notes: list[str]) -> dict[str, str]:
    """The split that each top folder holds. Empty if "train" is a class, like "bus"."""
    tops = dict.fromkeys(folder[0] for folder in found if folder)
    part_of = folder_parts(tops)
    nested = [folder[0] for folder in found if len(folder) > 1 and folder[0] in part_of]
    if len(part_of) < len(tops) and not (nested and len(part_of) > 1):
        if nested:
            notes.append(
                f"{nested[0]} is read as a class, like the folders beside it. If it holds the "
                f"classes, use dataset.path={os.path.join(root, nested[0])}"
            )
        return {}
    for part in PARTS:
        if len(names := [name for name in part_of if part_of[name] == part]) > 1:
            raise ConfigError(
                f"The folders {' and '.join(names)} in {root} both name the {part} part.\n"
                "Merge them, or move one away."
            )
    return part_of


def _across_parts(classes: list[str], part_names: list[str], notes: list[str]) -> list[str]:
    """Each folder's class, after checking val and test against train. Empty if unlabelled."""
    held = {part: {c for c, own in zip(classes, part_names) if c and own == part} for part in PARTS}
    trained = {name.casefold(): name for name in held["train"]}
    for part in ("val", "test") if trained else ():
        new = sorted(held[part] - held["train"])
        if twin := next((name for name in new if name.casefold() in trained), None):
            raise ConfigError(
                f"The class folder {twin} of the {part} part is spelled {trained[twin.casefold()]} "
                "in the train part.\nRename one of them."
            )
        if len(new) == len(held[part]) == 1:  # such as test/unknown or test/images
            notes.append(f"The {part} part is read as unlabelled: {new[0]} is no class in train.")
            classes = ["" if own == part else name for name, own in zip(classes, part_names)]
        elif new:
            notes.append(
                f"The {part} part has classes that the train part lacks: {abbreviate(new)}."
            )
    return classes


def _labels(
    classes: list[str],
    counts: list[int],
    option: ImageFolderOptions,
    context: ReadContext,
    medium: Medium,
    notes: list[str],
) -> FolderClasses | None:
    """Each file's class, or None. `classes` (empty for none) and `counts` go by folder."""
    distinct = sorted(set(classes) - {""})
    if not distinct:
        if context.fitted is None and option.fields is None:
            notes.append(
                f"The {medium.plural} have no labels, as there are no class folders. To train on "
                "them, sort them into such folders or list them in a manifest table."
            )
        return None
    known = context.classes
    spelled = [str(name) for name in known or ()]  # a manifest's classes may be numbers
    if context.fitted is not None and set(spelled).isdisjoint(distinct):
        notes.append(
            f"The folders are not read as labels; none is a class: {abbreviate(distinct)}."
        )
        return None
    if option.num_classes not in (None, len(known or distinct)):
        raise ConfigError(
            f"dataset.num_classes={option.num_classes}, but there are {len(known or distinct)} "
            f"classes: {abbreviate(spelled or distinct)}.\nRemove it. For quantities, use a "
            "manifest."
        )
    numbers = {name: number for number, name in enumerate(distinct)}
    return FolderClasses(distinct, np.repeat([numbers.get(name, -1) for name in classes], counts))
