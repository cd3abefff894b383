"""Finding each image's mask, by the files' names or from a manifest."""

import os
import posixpath

import numpy as np

from datamod.config.schema.files.scenes import SegmentationOptions
from datamod.datasets.images.held_out import are_corrected, folder_parts, ready_parts
from datamod.datasets.images.listing import FileListing
from datamod.datasets.images.manifest import holds_paths, manifest_listing, paths_in
from datamod.datasets.images.walking import entries_of, spelling, walk
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables import Sheet, read_sheet
from datamod.errors import ConfigError, abbreviate
from datamod.sources import PackedList

# The usual names of folders and columns, the likeliest first.
_USUAL = {
    "image": "images image imgs img jpegimages".split(),
    "mask": "masks mask segmentationclass annotations annotation labels label".split(),
}
_MASK_ENDINGS = ("_mask", "-mask", ".mask", "_seg", "_segmentation", "_label", "_gt")


def pairs_by_name(root: str, option: SegmentationOptions, context: ReadContext) -> FileListing:
    """The images below `root`, each with the mask of its name.

    In prediction, the listing has no masks at all if any image lacks one.
    """
    notes: list[str] = []
    places = [""]
    if not _subfolder(root, "", "image", option):  # as in train/images and val/images
        places = [name for name in _folders(root) if _subfolder(root, name, "image", option)]
    if not places and not context.predicts:
        raise _no_folder(root, "image", option)
    images: dict[str, str] = {}
    masks: dict[str, str] = {}
    for place in places or [""]:
        folder = _subfolder(root, place, "image", option) or ""
        images |= _by_key(root, place, folder, option.image_suffix, notes)
        if folder := _subfolder(root, place, "mask", option) or "":
            masks |= _by_key(root, place, folder, option.mask_suffix, notes)
    if not images:
        raise ConfigError(f"dataset.path={option.path} has no images.\n" + " ".join(notes))
    found = {key: _mask_of(key, name, masks) for key, name in images.items()}
    paired = {key: mask for key, mask in found.items() if mask}
    if context.predicts and len(paired) < len(images):
        return FileListing(root, PackedList(images.values()), notes)
    if not masks and option.mask_suffix is None:
        raise _no_folder(root, "mask", option)
    if not paired:
        raise ConfigError(
            f"No image has a mask of its name. The first are {next(iter(images.values()))} and "
            f"{next(iter(masks.values()), 'no mask')}.\nGive the endings in which the names differ "
            "as dataset.image_suffix and dataset.mask_suffix, or list the pairs in a manifest."
        )
    taken = set(paired.values())
    for what, names in (
        ("images that have no mask", [name for key, name in images.items() if key not in paired]),
        ("masks that have no image", [name for name in masks.values() if name not in taken]),
    ):
        if names:
            notes.append(f"Left out {len(names):,} {what}: {abbreviate(names)}.")
    tops = [posixpath.dirname(key).split("/")[0] for key in paired]
    part_of = folder_parts(set(tops))
    part_names = [part_of.get(top, "") for top in tops]
    if any(part_names) and (
        outside := [images[key] for key, part in zip(paired, part_names) if not part]
    ):
        notes.append(
            f"{len(outside):,} images are in no part, and not used: {abbreviate(outside)}."
        )
    return FileListing(
        root,
        PackedList(images[key] for key in paired),
        notes,
        ready_parts(part_names),
        masks=PackedList(paired.values()),
        columns={"mask": np.fromiter(paired.values(), object)},
        corrected=are_corrected(part_of),
    )


def _folders(path: str) -> list[str]:
    return sorted(entry.name for entry in entries_of(path) if entry.is_dir())


def _subfolder(root: str, place: str, key: str, option: SegmentationOptions) -> str | None:
    """The folder of images or of masks in `place`, as a path from `root`."""
    if (given := getattr(option, key)) is not None:
        path = posixpath.join(place, str(given))
        return path if os.path.isdir(os.path.join(root, path)) else None
    there = {name.lower(): name for name in _folders(os.path.join(root, place))}
    return next((posixpath.join(place, there[name]) for name in _USUAL[key] if name in there), None)


def _no_folder(root: str, key: str, option: SegmentationOptions) -> ConfigError:
    return ConfigError(
        f"dataset.path={option.path} has no folder {getattr(option, key) or key + 's'} with {key}s "
        f"in it. Its folders are: {abbreviate(_folders(root)) or 'none'}.\nPoint it at the "
        "folder that holds images/ and masks/, or name those two with dataset.image and "
        "dataset.mask."
    )


def _by_key(
    root: str, place: str, folder: str, ending: str | None, notes: list[str]
) -> dict[str, str]:
    """The files' paths from `root`, keyed by the part that an image's and its mask's path share."""
    found, left_out = walk(os.path.join(root, folder))
    notes += [note for note in left_out if note not in notes]
    files: dict[str, str] = {}
    for inner, names in found.items():
        for name in names:
            if not (stem := os.path.splitext(name)[0]).endswith(ending or ""):
                continue
            key = spelling(posixpath.join(place, *inner, stem.removesuffix(ending or "")))
            path = posixpath.join(folder, *inner, name)
            if files.setdefault(key, path) != path:
                raise ConfigError(
                    f"{files[key]} and {path} differ only in their extension, so they cannot be "
                    "matched by name.\nRemove one of them, or list the pairs in a manifest."
                )
    return files


def _mask_of(key: str, image: str, masks: dict[str, str]) -> str | None:
    endings = ("", os.path.splitext(image)[1], *_MASK_ENDINGS)
    found = (masks.get(key + ending) for ending in endings)
    return next((mask for mask in found if mask not in (None, image)), None)


def pairs_in_manifest(path: str, option: SegmentationOptions, context: ReadContext) -> FileListing:
    """The images and masks that two columns of a manifest name."""
    sheet = read_sheet(path, option, context)
    fitting = [name for name in sheet.names if holds_paths(sheet, name)]
    image, mask = (_column(sheet, key, fitting, option, context) for key in ("image", "mask"))
    if image is None and len(others := [name for name in fitting if name != mask]) == 1:
        image = others[0]
    if image is None or image == mask or (mask is None and not context.predicts):
        raise ConfigError(
            f"dataset.path={option.path} needs a column of images and one of masks.\nName them "
            f"with dataset.image and dataset.mask, out of: {abbreviate(sheet.names)}."
        )
    listing = manifest_listing(path, sheet, image, option)
    names = listing.names
    with context.reading_labels(listing.notes):
        if mask is not None:
            found = paths_in(sheet, mask, listing.root)
            if same := [row for row, name in enumerate(names) if name == found[row]]:
                raise ConfigError(
                    f"{sheet.where(same[0])}: the image and the mask are both found at "
                    f"{names[same[0]]}.\nRestore the missing one, or mend the paths."
                )
            listing.masks, listing.mask_column = PackedList(found), mask
    return listing


def _column(
    sheet: Sheet, key: str, fitting: list[str], option: SegmentationOptions, context: ReadContext
) -> str | None:
    if (given := getattr(option, key)) is not None:
        return sheet.get(given) if context.predicts else sheet.find(f"dataset.{key}", given)
    if key == "image":  # "image_mask" is no image, so only the usual names count
        return next((name for name in map(sheet.get, _USUAL[key]) if name in fitting), None)
    named = [
        name for name in fitting if any(word in name.lower() for word in (*_USUAL[key], "seg"))
    ]
    return named[0] if len(named) == 1 else None
