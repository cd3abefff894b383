"""What the readers share whose rows are files, such as images."""

import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from torch.utils.data import Dataset

from datamod.datasets.digests import spread
from datamod.datasets.images.decoding import MAX_PIXELS, BadImage, read_size
from datamod.datasets.images.folders import list_folder
from datamod.datasets.images.formats import Medium, suffix
from datamod.datasets.images.listing import Listing
from datamod.datasets.images.manifest import list_manifest
from datamod.datasets.images.walking import spelling
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import is_table
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.transforms.edit import Size

_PROBED = 128
_DIGESTED, _DIGESTED_BYTES = 32, 16 << 10
_WEIGHED, _DECODED_BYTES_A_SECOND = 8, 100e6
_COMMON_SIZE = (256, 256)
_OWN_COLUMNS = ("path", "folder")


class ListedFiles(DatasetReader):
    size: int
    learns_inputs = False

    def __init__(self, listing: Listing) -> None:
        self._names, self._paths, self._sheet = listing.names, listing.paths(), listing.sheet
        self._styles = self._sheet.styles() if self._sheet is not None else {}
        self.size, self.labels, self.parts = len(listing.names), listing.labels, listing.parts
        self.notes: list[str] = listing.notes
        in_sheet = self._sheet.names if self._sheet is not None else ()
        self.column_names = list(dict.fromkeys([*in_sheet, *_OWN_COLUMNS]))

    def column(self, key: str, name: str) -> np.ndarray:
        own, sheet = str(name).strip().lower(), self._sheet
        if sheet is not None and (own not in _OWN_COLUMNS or sheet.get(own)):
            return sheet.column(key, name)
        if own not in _OWN_COLUMNS:
            return super().column(key, name)
        values = self._names if own == "path" else map(posixpath.dirname, self._names)
        return np.fromiter(values, object, self.size)

    def fit(self, rows: Indices) -> Fitted:
        return {"styles": self._styles}

    def row_files(self) -> Sequence[str]:
        return self._paths

    def readable(self, row: int) -> dict[str, str]:
        return {"path": self._names[row]}

    def places(self) -> dict[str, Sequence[Any]]:
        return {"path": self._names}

    def fingerprint(self) -> Iterator[bytes]:
        yield spelling("\n".join(self._names)).encode(errors="surrogatepass")
        yield from some_bytes_of(self._paths)


class ListedImages(ListedFiles):
    def __init__(self, listing: Listing, option: Any, context: ReadContext) -> None:
        super().__init__(listing)
        self._channels = option.channels or (context.fitted or {}).get("channels", 3)
        size = (context.fitted or {}).get("size") if option.size is None else option.size
        self._image_size = None if size is None else size_pair(size)

    def fit(self, rows: Indices) -> Fitted:
        size = list(self._image_size) if self._image_size else None
        return {"size": size, "channels": self._channels} | super().fit(rows)

    def _image_spec(self) -> FieldSpec:
        return FieldSpec("input", "image", (self._channels, *(self._image_size or (None, None))))

    def _settle_size(self, option: Any, context: ReadContext, how: str) -> None:
        """One size for all, unless the transform sees to that. `how` an image is brought to it."""
        if self._image_size or (context.resizes and not option.cache):
            return
        sizes = set()
        for row in np.linspace(0, self.size - 1, min(self.size, _PROBED), dtype=int):
            with suppress(BadImage):  # it is reported when it is decoded
                sizes.add(read_size(self._paths[row]))
            if len(sizes) > 1:
                break
        height, width = self._image_size = next(iter(sizes)) if len(sizes) == 1 else _COMMON_SIZE
        if len(sizes) > 1:
            self.notes.append(
                f"The images differ in size, so each is {how} to {height}x{width}. "
                "dataset.size changes that."
            )
        elif sizes and self.size > _PROBED:
            self.notes.append(
                f"A sample of the images is all {height}x{width}; any others are {how} to that. "
                "dataset.size changes it."
            )


class DecodedFiles(Dataset[dict[str, Any]]):
    """The base of datasets that decode a file for each sample."""

    gives_copies = True  # so a transform need not be given another
    _paths: PackedList

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def least_seconds(self) -> float:
        """For a sample, so that num_workers=auto need not time it."""
        with suppress(OSError):
            sizes = [os.path.getsize(self._paths[row]) for row in spread(len(self), _WEIGHED)]
            return sum(sizes) / len(sizes) / _DECODED_BYTES_A_SECOND
        return 0


def list_files(option: Any, context: ReadContext, medium: Medium) -> Listing:
    path = str(stored_path(option.path))
    if os.path.isdir(path):
        return list_folder(os.path.abspath(path), option, context, medium)
    if is_table(path):
        return list_manifest(path, option, context, medium)
    if context.fitted is not None and suffix(path) in medium.suffixes and os.path.isfile(path):
        root, name = os.path.split(os.path.abspath(path))
        return Listing(root, PackedList([name]), None)
    fault = "is neither a folder nor a table" if os.path.exists(path) else "does not exist"
    raise ConfigError(
        f"dataset.path={option.path} {fault}.\nPoint it at an unpacked folder of "
        f"{medium.plural}, or at a manifest such as a .csv file."
    )


def some_bytes_of(paths: PackedList) -> Iterator[bytes]:
    for row in spread(len(paths), _DIGESTED):
        with suppress(OSError, ValueError), open(paths[row], "rb") as file:
            yield file.read(_DIGESTED_BYTES)


def size_pair(size: Any) -> Size:
    sides = [size] * 2 if isinstance(size, int) else list(size)
    if len(sides) != 2 or math.prod(sides) > MAX_PIXELS:
        raise ConfigError(
            f"dataset.size={show(size)} is not a size of at most {MAX_PIXELS:,} pixels.\n"
            "Give one number for a square, or [height,width]."
        )
    return sides[0], sides[1]
