"""Names the arrays of `dataset=arrays`, and sorts them into train, val and test ("parts")."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from datamod.config.schema.base import Location
from datamod.config.schema.files.arrays import ArraysOptions
from datamod.datasets.arrays.files import SUFFIXES, Openers, open_arrays
from datamod.datasets.arrays.hdf5 import HDF5_SUFFIXES, Chunked
from datamod.datasets.column_names import Names, part_named, split_part
from datamod.datasets.images.formats import OTHER_FORMATS
from datamod.datasets.reader import ReadContext
from datamod.datasets.sizes import require_memory
from datamod.datasets.stored_paths import stored_path
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError

NamedArrays = dict[str, Any]  # each a `StoredArray`


def read_parts(
    option: ArraysOptions, context: ReadContext, notes: list[str]
) -> tuple[dict[str, NamedArrays], list[str]]:
    """Each part's fields in the order of PARTS, and the names of the arrays that are not read.

    If the arrays are not divided into parts, the only key is the empty string.
    """
    openers = _openers(option)
    fields = {name: _split_name(name)[1] for name in openers}
    choices = Names(dict.fromkeys([*openers, *fields.values()]), "in the dataset")
    dropped = set(choices.find_all("dataset.drop", option.drop, context))
    arrays = {n: read() for n, read in openers.items() if not dropped & {n, fields[n]}}
    if scalars := [name for name, array in arrays.items() if not array.ndim]:
        notes.append(f"Left out, as they have no rows: {', '.join(scalars)}.")
    arrays = {name: array for name, array in arrays.items() if array.ndim}
    if not any(map(len, arrays.values())):
        raise ConfigError(
            f"dataset.path={option.path} holds no array with rows.\nGive a file that ends in "
            f"{', '.join(SUFFIXES)}, or a folder of them. {OTHER_FORMATS}"
        )
    for name, array in arrays.items():
        if isinstance(array, Chunked) and array.is_wasteful:
            notes.append(
                f"Each chunk of {name} has many rows, which are all unpacked to read one. "
                "dataset.cache=true unpacks them once."
            )
        if isinstance(array, np.ndarray) and array.dtype.kind == "V":
            raise ConfigError(
                f"{name} is an array of records, {array.dtype}.\nSave each field by itself: "
                "numpy.savez(path, **{name: array[name] for name in array.dtype.names})."
            )
    return _by_part(arrays), [name for name in openers if name not in arrays]


def array_files(path: Location | Mapping[str, Location] | None) -> list[Path]:
    """The files that `dataset.path` names."""
    return [file for file, _, _ in _files(path)]


def _files(path: Location | Mapping[str, Location] | None) -> Iterator[tuple[Path, str, bool]]:
    """Each file, its name, and whether that name prefixes the keys inside the file."""
    places = path.items() if isinstance(path, Mapping) else [("", path)]
    for name, given in places:
        if not (place := stored_path(given)).exists():
            key = f"dataset.path.{name}" if name else "dataset.path"
            raise ConfigError(f"{key}={given} does not exist.\nGive a file of arrays or a folder.")
        if not place.is_dir():
            yield place, str(name) or place.stem, bool(name)
            continue
        files = sorted(place.iterdir())
        # An HDF5 file beside other arrays is likely their source, or a model's weights.
        others = {*SUFFIXES} - {*HDF5_SUFFIXES}
        has_others = any(file.suffix.lower() in others and file.name[0] != "." for file in files)
        suffixes = others if has_others else HDF5_SUFFIXES
        for file in files:
            stem = file.stem.rpartition("=")[2] if part_named(file.stem) else file.stem
            is_part = bool(part_named(stem))
            own = f"{name}_{stem}" if name else stem
            if file.is_dir() and is_part and not name:
                yield from _files({own: file})
            elif file.suffix.lower() in suffixes and not file.name.startswith("."):
                yield file, own, is_part or bool(name)


def _openers(option: ArraysOptions) -> Openers:
    found: Openers = {}
    for file, name, is_prefix in _files(option.path):
        inside = open_arrays(file, option.cache)
        is_one_field = is_prefix and len(inside) == 1 and not part_named(name)
        for key, opener in inside.items():
            if not key or is_one_field:
                full = name
            elif is_prefix:
                full = f"{name}_{key}"
            else:
                full = key
            if full in found:
                raise ConfigError(
                    f"{file} holds {full}, and so does another file.\nName the files with a "
                    f"mapping, as in dataset.path='{{train: a.npz, test: b.npz}}'. {OTHER_FORMATS}"
                )
            found[full] = opener
    return found


def _split_name(name: str) -> tuple[str, str]:
    """The part and the field of x_train, train_x and the like."""
    part, field = split_part(name)
    return part, field or "x"


def _by_part(arrays: NamedArrays) -> dict[str, NamedArrays]:
    places = {name: _split_name(name) for name in arrays}
    parts = {part for part, _ in places.values()}
    if "" in parts or len(set(places.values())) < len(places):
        row_count(arrays)
        return {"": arrays}
    grouped: dict[str, NamedArrays] = {part: {} for part in PARTS if part in parts}
    for name, (part, field) in places.items():
        grouped[part][field] = arrays[name]
    # One part alone, such as x_test to predict on, is the whole dataset.
    return {"": grouped[parts.pop()]} if len(parts) == 1 else grouped


def row_count(fields: NamedArrays) -> int:
    """The number of rows, which must be the same in all arrays."""
    if len(counts := set(map(len, fields.values()))) > 1:
        found = ", ".join(f"{name} has {len(array):,}" for name, array in fields.items())
        raise ConfigError(
            f"The arrays differ in their number of rows: {found}.\nSave them with one row for "
            "each sample on the first axis, or leave some out with dataset.drop."
        )
    count = counts.pop()
    what = f"Numbering the {count:,} rows of {', '.join(fields)}"
    require_memory(8 * count, what, "Check that the samples are on the first axis.")
    return count
