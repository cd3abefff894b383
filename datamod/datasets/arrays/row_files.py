"""Loads an array that is stored as one file for each sample: .npy, .npz, HDF5 or NIfTI.

The format is told by the content, because bytes in a table's cell have no file name.
"""

import gzip
import io
import zipfile
import zlib
from collections.abc import Sequence
from typing import BinaryIO

import numpy as np

from datamod.datasets.arrays.hdf5 import array_at, array_keys, open_hdf5
from datamod.errors import import_extra

_UNREADABLE = (
    *(OSError, EOFError, KeyError, RuntimeError, OverflowError, MemoryError),
    *(zipfile.BadZipFile, zlib.error),
)
_HDF5 = b"\x89HDF\r\n\x1a\n"
_HDF5_STARTS = (0, 512, 1024, 2048)  # an HDF5 user block may come first, as in MATLAB files
_NIFTI = {"Nifti1Image": (b"n+1\0", 344), "Nifti2Image": (b"n+2\0", 4)}  # magic, offset
_NO_READER = (
    "it is no .npy, .npz, HDF5 or NIfTI file. For other formats, such as video or DICOM, write a "
    "Dataset that reads them, and use dataset=custom"
)


def load(file: str | io.BytesIO, key: str | None, dtype: str | None) -> np.ndarray:
    """The array with this key, or the file's only array. Raises ValueError for a bad file.

    `dtype` is the one that the caller will convert it to, if any.
    """
    try:
        with open(file, "rb") if isinstance(file, str) else file as opened:
            return _read(opened, key, dtype)
    except IsADirectoryError:
        raise ValueError(_NO_READER) from None
    except _UNREADABLE as error:
        raise ValueError(str(error) or "it is too large for this machine") from None


def _read(file: BinaryIO, key: str | None, dtype: str | None) -> np.ndarray:
    is_packed = file.read(2) == b"\x1f\x8b"
    file.seek(0)
    if is_packed:  # decompress all of it, so that gzip verifies the checksum
        file = io.BytesIO(gzip.decompress(file.read()))
    head = file.read(_HDF5_STARTS[-1] + len(_HDF5))
    file.seek(0)
    if head.startswith(np.lib.format.MAGIC_PREFIX):
        _refuse_key(key)
        return np.lib.format.read_array(file, allow_pickle=False)
    if head.startswith(b"PK"):
        with np.load(file, allow_pickle=False) as archive:
            return np.asarray(archive[_chosen(key, archive.files)])
    if any(head.startswith(_HDF5, start) for start in _HDF5_STARTS):
        with open_hdf5(getattr(file, "name", file)) as content:
            if key is None or key not in content:
                key = _chosen(key, array_keys(content))
            return np.asarray(array_at(content, key)[()])
    for kind, mark in _NIFTI.items():
        if head.startswith(*mark):
            _refuse_key(key)
            return _volume(file, kind, dtype)
    raise ValueError(_NO_READER if head else "it is empty")


def _volume(file: BinaryIO, kind: str, dtype: str | None) -> np.ndarray:
    """A NIfTI volume, scaled as its header says, with its axes as they are stored.

    It is float32 by default, since one collection's files differ in their dtype and scaling.
    """
    nibabel = import_extra("nibabel", "Reading NIfTI")
    image_class = getattr(nibabel, kind)
    try:
        image = image_class.from_file_map(image_class.make_file_map({"image": file}), mmap=False)
        values = np.asarray(image.dataobj)
    except (nibabel.spatialimages.HeaderDataError, nibabel.wrapstruct.WrapStructError) as error:
        raise ValueError(f"its header is damaged: {error}") from None
    is_default = dtype is None and values.dtype.kind in "iuf"
    return np.ascontiguousarray(values, np.float32 if is_default else None)


def _chosen(key: str | None, keys: Sequence[str]) -> str:
    if key in keys or (key is None and len(keys) == 1):
        return keys[0] if key is None else key
    raise ValueError(f"set the field's key to one of {', '.join(keys)}" if keys else "it is empty")


def _refuse_key(key: str | None) -> None:
    if key is not None:
        raise ValueError(f"it is no .npz or HDF5 file, so it has no key {key}")
