"""The dataset `image_folder`."""

import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
from torch.utils.data import Dataset

from datamod.datasets.digests import spread
from datamod.datasets.images.caching import cached_pixels
from datamod.datasets.images.decoding import MAX_PIXELS, BadImage, decode, read_size
from datamod.datasets.images.folders import list_folder
from datamod.datasets.images.formats import SUFFIXES, suffix
from datamod.datasets.images.listing import Listing, some
from datamod.datasets.images.manifest import list_manifest
from datamod.datasets.images.walking import spelling
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import is_table
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.sources import ArrayDataset, PackedList
from datamod.transforms.edit import Size

if TYPE_CHECKING:
    from datamod.config.schema.images import ImageFolderOptions

_PROBED = 128
_DIGESTED, _DIGESTED_BYTES = 32, 16 << 10
_WEIGHED, _DECODED_BYTES_A_SECOND = 8, 100e6
_COMMON_SIZE = (256, 256)
_OWN_COLUMNS = ("path", "folder")


class ImageFolderReader(DatasetReader):
    size: int
    uses_cache = True
    learns_inputs = False

    def __init__(self, option: "ImageFolderOptions", context: ReadContext) -> None:
        listing = _list(option, context)
        self._names, self._paths, self._sheet = listing.names, listing.paths(), listing.sheet
        self._label_column = listing.label_column or ("label" if listing.labels else None)
        self._styles = self._sheet.styles() if self._sheet is not None else {}
        self.size, self.labels, self.parts = len(listing.names), listing.labels, listing.parts
        self.label = "label" if self.labels else None
        self.notes: list[str] = listing.notes
        in_sheet = self._sheet.names if self._sheet is not None else ()
        self.column_names = list(dict.fromkeys([*in_sheet, *_OWN_COLUMNS]))

        self._channels = option.channels or (context.fitted or {}).get("channels", 3)
        self._image_size = self._choose_size(option, context)
        self._any_layout = context.resamples
        self._pixels: np.ndarray | None = None
        self._bad: Sequence[int] = ()  # rows that are black in the cache
        if option.cache and self._image_size:
            self._load_cache(str(option.path), self._image_size, context)

    def column(self, key: str, name: str) -> np.ndarray:
        own, sheet = str(name).strip().lower(), self._sheet
        if sheet is not None and (own not in _OWN_COLUMNS or sheet.get(own)):
            return sheet.column(key, name)
        if own not in _OWN_COLUMNS:
            return super().column(key, name)
        values = self._names if own == "path" else map(posixpath.dirname, self._names)
        return np.fromiter(values, object, self.size)

    def fit(self, rows: Indices) -> Fitted:
        size = list(self._image_size) if self._image_size else None
        return {
            "size": size,
            "channels": self._channels,
            "label": self._label_column,
            "styles": self._styles,
        }

    def dataset(self, fitted: Fitted) -> Any:
        labels = {"label": self.labels.values} if self.labels else {}
        if self._pixels is not None:
            return ArrayDataset(image=self._pixels, **labels)
        return ImageFiles(self._paths, self._channels, self._image_size, labels, self._any_layout)

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        shape = (self._channels, *(self._image_size or (None, None)))
        return input_and_label("image", FieldSpec("input", "image", shape), self.label)

    def row_files(self) -> Sequence[str]:
        return self._paths

    def readable(self, row: int) -> dict[str, str]:
        return {"path": self._names[row]}

    def places(self) -> dict[str, Sequence[Any]]:
        return {"path": self._names}

    def fingerprint(self) -> Iterator[bytes]:
        yield spelling("\n".join(self._names)).encode(errors="surrogatepass")
        for row in spread(self.size, _DIGESTED):
            with suppress(OSError, ValueError), open(self._paths[row], "rb") as file:
                yield file.read(_DIGESTED_BYTES)

    def require_every_row(self) -> None:
        if self._bad:
            decode(self._paths[self._bad[0]], self._channels, self._image_size)  # gives the cause
            raise BadImage(
                f"The image {self._paths[self._bad[0]]} could not be read when it was cached.\n"
                "Make a new DataModule."
            )

    def _choose_size(self, option: "ImageFolderOptions", context: ReadContext) -> Size | None:
        if option.size is not None:
            return _pair(option.size)
        if stored := (context.fitted or {}).get("size"):
            return _pair(stored)
        if context.resizes and not option.cache:
            return None
        sizes = set()
        for row in np.linspace(0, self.size - 1, min(self.size, _PROBED), dtype=int):
            with suppress(BadImage):  # it is reported when it is decoded
                sizes.add(read_size(self._paths[row]))
            if len(sizes) > 1:
                break
        height, width = next(iter(sizes)) if len(sizes) == 1 else _COMMON_SIZE
        if len(sizes) > 1:
            self.notes.append(
                f"The images differ in size, so each is resized and cropped to {height}x{width}. "
                "dataset.size changes that."
            )
        elif sizes and self.size > _PROBED:
            self.notes.append(
                f"A sample of the images is all {height}x{width}; any others are resized and "
                "cropped to that. dataset.size changes it."
            )
        return height, width

    def _load_cache(self, label: str, size: Size, context: ReadContext) -> None:
        pixels, bad = cached_pixels(label, self._paths, self._channels, size, context.skips)
        if not len(bad):
            self._pixels = pixels
            return
        names = some(self._names[row] for row in bad)
        self.notes.append(f"{len(bad):,} images cannot be read and count as unlabelled: {names}.")
        if self.labels and context.skips:  # otherwise the files are read, to raise or be skipped
            self.labels = replace(self.labels, missing=np.union1d(self.labels.missing, bad))
            self._pixels, self._bad = pixels, bad.tolist()


class ImageFiles(Dataset[dict[str, Any]]):
    """Decodes each image when it is asked for."""

    gives_copies = True  # so a transform need not be given another

    def __init__(
        self,
        paths: PackedList,
        channels: int,
        size: Size | None,
        columns: dict[str, np.ndarray],
        any_layout: bool = False,
    ) -> None:
        self._any_layout = any_layout
        self._paths, self._channels, self._size, self._columns = paths, channels, size, columns

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def least_seconds(self) -> float:
        """For a sample, so that num_workers=auto need not time it."""
        with suppress(OSError):
            sizes = [os.path.getsize(self._paths[row]) for row in spread(len(self), _WEIGHED)]
            return sum(sizes) / len(sizes) / _DECODED_BYTES_A_SECOND
        return 0

    def __getitem__(self, row: int) -> dict[str, Any]:
        image = decode(self._paths[row], self._channels, self._size, self._any_layout)
        return {"image": image} | {key: values[row].copy() for key, values in self._columns.items()}


def _list(option: "ImageFolderOptions", context: ReadContext) -> Listing:
    path = str(stored_path(option.path))
    if os.path.isdir(path):
        return list_folder(os.path.abspath(path), option, context)
    if is_table(path):
        return list_manifest(path, option, context)
    if context.fitted is not None and suffix(path) in SUFFIXES and os.path.isfile(path):
        root, name = os.path.split(os.path.abspath(path))
        return Listing(root, PackedList([name]), None)
    fault = "is neither a folder nor a table" if os.path.exists(path) else "does not exist"
    raise ConfigError(
        f"dataset.path={option.path} {fault}.\nPoint it at an unpacked folder of images, or at a "
        "manifest such as a .csv file."
    )


def _pair(size: Any) -> Size:
    sides = [size] * 2 if isinstance(size, int) else list(size)
    if len(sides) != 2 or math.prod(sides) > MAX_PIXELS:
        raise ConfigError(
            f"dataset.size={show(size)} is not a size of at most {MAX_PIXELS:,} pixels.\n"
            "Give one number for a square, or [height,width]."
        )
    return sides[0], sides[1]
