"""The arrays in .npy, .npz, HDF5, safetensors and .pt files, memory-mapped wherever they can be."""

import json
import math
import pickle
import re
import struct
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from tokenize import TokenError
from typing import IO

import numpy as np
import torch

from datamod.aliases import Cell
from datamod.datasets.arrays.hdf5 import HDF5_SUFFIXES, Chunked, array_keys, open_column, open_hdf5
from datamod.datasets.cache import arrays_of
from datamod.datasets.images.formats import OTHER_FORMATS
from datamod.datasets.sizes import require_memory
from datamod.errors import ConfigError
from datamod.sources.mapped import WatchedFile, map_file, watched

SUFFIXES = (".npy", ".npz", ".safetensors", ".pt", ".pth", *HDF5_SUFFIXES)
MAX_ARRAYS = 1000  # in one file
StoredArray = np.ndarray | Chunked | torch.Tensor  # a tensor only if NumPy lacks its dtype
# Arrays are opened lazily, so that an array in dataset.drop cannot raise an error.
Openers = dict[str, Callable[[], StoredArray]]
_UNREADABLE = (OSError, ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error)
_SAVE_AGAIN = "Check that it is whole and of the format that its name says, or save it again."
_SAFETENSORS = {"BOOL": "?", "F16": "<f2", "F32": "<f4", "F64": "<f8"} | {
    f"{kind}{8 * size}": f"<{kind.lower()}{size}" for kind in "IU" for size in (1, 2, 4, 8)
}


def open_arrays(path: Path, cache: bool) -> Openers:
    """A function that opens each array of a file, by its key. A bare array's key is empty."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise ConfigError(
            f"{path} is not a file of arrays.\nUse {', '.join(SUFFIXES)}; for CSV or Parquet, "
            f"use dataset=table. {OTHER_FORMATS}"
        )
    with _reading(path):
        if suffix == ".npy":
            return {"": partial(open_npy, path)}
        if suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                members = [each for each in archive.infolist() if each.filename.endswith(".npy")]
            return {m.filename[:-4]: partial(_open_member, path, m, cache) for m in members}
        if suffix in HDF5_SUFFIXES:
            return _hdf5_file(path, cache)
        return _safetensors(path) if suffix == ".safetensors" else _torch_file(path)


@contextmanager
def _reading(what: object, way_out: str = _SAVE_AGAIN) -> Iterator[None]:
    try:
        yield
    except ConfigError:
        raise
    except _UNREADABLE as error:
        cause = str(error).partition("\n")[0] or "it ends too soon"
        raise ConfigError(f"Cannot read {what}: {cause}\n{way_out}") from None


def open_npy(path: Path) -> np.ndarray:
    """The array of a .npy file, memory-mapped. Pickled objects and a wrong size are refused."""
    with _reading(path), path.open("rb") as file:
        dtype, shape, order = _npy_header(file, path.stat().st_size, path)
        return map_file(path, dtype, shape, file.tell(), order)


def _npy_header(file: IO[bytes], size: int, what: object) -> tuple[np.dtype, tuple[int, ...], str]:
    npy = np.lib.format
    is_first_version = npy.read_magic(file) == (1, 0)
    read = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    try:
        shape, is_fortran, dtype = read(file)
    except (TokenError, SyntaxError, TypeError):
        raise ValueError("its header is damaged.") from None
    if dtype.hasobject:
        raise ConfigError(
            f"{what} holds pickled Python objects, which could run code when they are read.\n"
            "Save it as numbers or text, as with array.astype('float32') or array.astype(str), or "
            "leave it out with dataset.drop. For rows that differ in length, use dataset=text."
        )
    if (needed := file.tell() + math.prod(shape) * dtype.itemsize) != size:
        fault = "it is cut short" if size < needed else "something follows its first array"
        raise ValueError(f"{fault}: shape {shape} takes {needed:,} bytes, and it has {size:,}.")
    return dtype, shape, "F" if is_fortran else "C"


def _open_member(path: Path, member: zipfile.ZipInfo, cache: bool) -> np.ndarray:
    """An array of a .npz file: mapped in place, or unpacked (into the cache) if compressed."""
    what = f"{member.filename[:-4]} in {path}"

    def unpack() -> tuple[dict[str, np.ndarray], dict[str, object]]:
        require_memory(member.file_size, what, "Unzip the file: a .npy is read in place.")
        with zipfile.ZipFile(path) as archive, archive.open(member.filename) as file:
            return {"array": np.lib.format.read_array(file, allow_pickle=False)}, {}

    with _reading(what):
        with zipfile.ZipFile(path) as archive, archive.open(member) as file:
            dtype, shape, order = _npy_header(file, member.file_size, what)
            header_size = file.tell()
        if member.compress_type != zipfile.ZIP_STORED:
            settings = {"layout": 1, "member": member.filename}
            wanted = cache and dtype.kind != "V"
            entry = arrays_of(wanted, "arrays", path, [path], settings, unpack, member.file_size)
            return entry.arrays["array"]
        with path.open("rb") as raw:
            raw.seek(member.header_offset + 26)  # the zip header's name and extra-field lengths
            start = sum(struct.unpack("<HH", raw.read(4))) + raw.tell()
        return map_file(path, dtype, shape, start + header_size, order)


def _hdf5_file(path: Path, cache: bool) -> Openers:
    """The openers of an HDF5 file, in which the array train/x is named train_x."""

    def open_array(key: str) -> StoredArray:
        with _reading(f"{key} in {path}", "Save it again, or leave it out with dataset.drop."):
            return open_column(path, key, cache)

    with open_hdf5(path) as file:
        keys = array_keys(file)
    found: Openers = {key.replace("/", "_"): partial(open_array, key) for key in keys}
    if len(keys) > min(len(found), MAX_ARRAYS):
        fault = f"over {MAX_ARRAYS} arrays" if len(keys) > MAX_ARRAYS else "two arrays of one name"
        raise ConfigError(
            f"{path} holds {fault}.\nSave one array for each field, with a row for each sample, "
            "or read the file with dataset=custom."
        )
    return found


def _safetensors(path: Path) -> Openers:
    from safetensors import SafetensorError, safe_open

    try:
        checked = safe_open(path, "pt")
    except SafetensorError as error:
        raise ValueError(str(error)) from None
    with path.open("rb") as file:  # the library does not tell where the tensors lie
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)

    def open_tensor(key: str) -> StoredArray:
        if (dtype := _SAFETENSORS.get(header[key]["dtype"])) is None:  # such as bfloat16
            return watched(checked.get_tensor(key), WatchedFile(path))
        offset = start + header[key]["data_offsets"][0]
        return map_file(path, dtype, tuple(header[key]["shape"]), offset)

    return {key: partial(open_tensor, key) for key in sorted(header)}


def _torch_file(path: Path) -> Openers:
    file = WatchedFile(path) if _can_be_mapped(path) else None
    try:
        content = torch.load(path, "cpu", weights_only=True, mmap=file is not None)
    except pickle.UnpicklingError as error:
        if "zipfile format" in str(error) and _has_old_format(path):
            raise ConfigError(
                f"Cannot read {path}: it has the format from before torch 1.6, which torch "
                f"{torch.__version__} reads only in a way that could run code.\nIf you trust the "
                "file, convert it: torch.save(torch.load(old, weights_only=False), new)."
            ) from None
        if not (culprit := re.search(r"GLOBAL (\S+)", str(error))):
            raise ValueError("it is not a file that torch.save wrote with its defaults.") from None
        raise ConfigError(
            f"{path} holds a pickled {culprit[1]}, which could run code when it is read.\n"
            "Save tensors alone, as with torch.save({'x': x, 'y': y}, path)."
        ) from None
    except (LookupError, AssertionError, AttributeError, TypeError, struct.error):
        raise ValueError("it is not a file that torch.save wrote.") from None
    found: Openers = {}
    for key, value in _leaves(content, ""):
        if key in found or len(found) == MAX_ARRAYS:
            fault = f"two arrays named {key}" if key in found else f"over {MAX_ARRAYS} arrays"
            raise ConfigError(
                f"{path} holds {fault}.\nSave one tensor for each field, with a row for each "
                "sample, as torch.stack makes it."
            )
        found[key] = partial(_as_array, value, f"{key or 'The content'} of {path}", file)
    return found


def _has_old_format(path: Path) -> bool:
    with path.open("rb") as file:
        return torch.serialization.MAGIC_NUMBER.to_bytes(10, "little") in file.read(32)


def _can_be_mapped(path: Path) -> bool:
    """Whether a .pt file is an uncompressed zip. torch would map compressed bytes as they are."""
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        packed = [each for each in archive.infolist() if each.compress_type != zipfile.ZIP_STORED]
    require_memory(sum(each.file_size for each in packed), path, "Save it again with torch.save.")
    return not packed


def _leaves(value: Cell, name: str) -> Iterator[tuple[str, Cell]]:
    """The values in nested dicts and tuples, named by their keys joined with _."""
    is_group = isinstance(value, list | tuple) and any(
        isinstance(item, torch.Tensor | Mapping | tuple) for item in value[:1]
    )
    if is_group and isinstance(value, list) and (name or len(value) > 3):
        yield name, value  # the items are samples, not fields
    elif is_group or isinstance(value, Mapping):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _leaves(item, f"{name}_{key}" if name else str(key))
    else:
        yield name, value


def _as_array(value: Cell, what: str, file: WatchedFile | None) -> StoredArray:
    if isinstance(value, torch.Tensor):
        if value.layout == torch.strided and not (value.is_nested or value.is_quantized):
            with suppress(TypeError):  # NumPy has no bfloat16
                array = value.numpy(force=True)
                return watched(array, file) if file else array
            return watched(value, file) if file else value.detach()
    elif not isinstance(value, list | tuple):
        return np.array(0)  # a setting or the like, which has no rows
    elif not any(isinstance(item, torch.Tensor | tuple) for item in value[:1]):
        with suppress(ValueError):
            if not (array := np.array(value)).dtype.hasobject:
                return array
    raise ConfigError(
        f"{what} is neither a dense tensor nor a list of numbers or texts.\nSave one tensor for "
        "each field, as torch.stack or to_dense() makes it, or leave it out with dataset.drop."
    )
