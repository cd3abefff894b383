"""Finds a COCO dataset's annotation files, the split of each, and their images."""

import glob
import os
import re
from pathlib import Path

from datamod.config.schema.files.scenes import CocoOptions
from datamod.datasets.column_names import PART_NAMES
from datamod.datasets.images.formats import IMAGES
from datamod.datasets.images.names import relocated
from datamod.datasets.stored_paths import StoredNames, stored_path
from datamod.datasets.tables.io.origins import short_names
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, abbreviate
from datamod.indices import spread

_LOOKED_AT = 100  # images


def annotation_files(option: CocoOptions) -> dict[Path, str]:
    """The files of `dataset.path`, each with its split; which is empty for a single file."""
    path = stored_path(option.path)
    if path.is_file():
        return {path: ""}
    if path.is_dir():
        found = [*path.glob("*.json"), *path.glob("*/*.json")]
    else:
        found = list(map(Path, glob.glob(str(path))))
    files = sorted(file for file in found if file.is_file() and file.name[0] != ".")
    if not files:
        fault = "has no .json file" if path.is_dir() else "does not exist"
        raise ConfigError(
            f"dataset.path={option.path} {fault}.\n"
            "Point it at a file of annotations, such as instances.json."
        )
    if len(files) == 1:
        return {files[0]: ""}
    part_names = [_part_of(name) for name in short_names(files)]
    if "" in part_names or len(set(part_names)) < len(part_names):
        raise ConfigError(
            f"dataset.path={option.path} has {len(files)} files, which are not one each for train, "
            f"val and test: {abbreviate(short_names(files))}.\nName one, or give a glob such as "
            "'dataset.path=\"annotations/instances_*.json\"'."
        )
    return {files[part_names.index(part)]: part for part in PARTS if part in part_names}


def _part_of(name: str) -> str:
    words = re.findall("[a-z]+", name.lower())
    return next((PART_NAMES[word] for word in words if word in PART_NAMES), "")


def image_paths(names: dict[Path, list[str]], option: CocoOptions, notes: list[str]) -> list[str]:
    """The full path of each image, from the names that each file of annotations has."""
    paths: list[str] = []
    first: dict[str, Path] = {}  # the file that names each image
    for file in names:
        for path in _paths_of(file, names[file], option, notes):
            if first.setdefault(path, file) != file:
                raise ConfigError(
                    f"{first[path]} and {file} both lead to the image {path}.\nList each image "
                    "in one part, or restore the images that are missing."
                )
            paths.append(path)
    return paths


def _paths_of(file: Path, names: list[str], option: CocoOptions, notes: list[str]) -> list[str]:
    """The images' paths, in the first usual folder that has any, or else anywhere below."""
    tag = file.name.partition(".")[0].rpartition("_")[2]  # train2017, of instances_train2017.json
    home = Path(os.path.abspath(file)).parent
    bases = [home, home.parent] if option.root is None else [stored_path(option.root)]
    inner = [tag, f"images/{tag}", "", "images"]
    folders = [os.path.abspath(base / each) for base in bases for each in inner]
    names, stored = [name.replace("\\", "/") for name in names], StoredNames()
    tried = [names[row] for row in spread(len(names), _LOOKED_AT)]
    holding = (
        folder
        for folder in filter(os.path.isdir, folders)
        if any(os.path.isfile(os.path.join(folder, stored.path(folder, name))) for name in tried)
    )
    is_beside_images = option.root is None and home.name.lower() == "annotations"
    root = next(holding, None) or os.path.abspath(home.parent if is_beside_images else bases[0])
    if found := relocated([stored.path(root, name) for name in names], root, IMAGES, file, notes):
        return [os.path.normpath(os.path.join(root, name)) for name in found]
    raise ConfigError(
        f"{file} names {names[0]}, but there is no {os.path.join(bases[0], names[0])}.\n"
        "Set dataset.root to the folder that the file names start from."
    )
