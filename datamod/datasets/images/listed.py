"""What the readers share whose rows are files, such as images."""

import math
import os
import posixpath
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import Dataset

from datamod.datasets.cache import arrays_of
from datamod.datasets.column_names import listed
from datamod.datasets.column_use import ColumnUse
from datamod.datasets.digests import spread
from datamod.datasets.identity import whole_checksums
from datamod.datasets.images.caching import ArrayForm, Arrays, CachedRows, cached_rows
from datamod.datasets.images.decoding import MAX_PIXELS, BadImage, decode, extremes, read_size
from datamod.datasets.images.depth import DEEP_SUFFIXES, ValueRange, fit_range
from datamod.datasets.images.folders import list_folder
from datamod.datasets.images.formats import Medium, suffix
from datamod.datasets.images.held_out import with_declared_parts
from datamod.datasets.images.listing import Listing, some
from datamod.datasets.images.manifest import list_manifest
from datamod.datasets.images.threads import read_each
from datamod.datasets.reader import DatasetReader, FieldSpec, Fitted, ReadContext
from datamod.datasets.stored_paths import stored_path
from datamod.datasets.tables import is_table
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.sources.ragged import row_number
from datamod.transforms.edit import Size

_PROBED = 128
_WEIGHED, _DECODED_BYTES_A_SECOND = 8, 100e6
_COMMON_SIZE = (256, 256)
_LEAST_CACHED_SIDE = 256  # so that small crops keep some detail
_OWN_COLUMNS = ("path", "folder")


class ImageForm(NamedTuple):
    """What a dataset's images are decoded to."""

    channels: int
    size: Size | None
    value_range: ValueRange | None = None
    shorter_side: int | None = None  # without a size: larger images are shrunk to it, whole

    @property
    def shape(self) -> tuple[int | None, ...]:
        return self.channels, *(self.size or (None, None))

    def decode_whole(self, path: str) -> np.ndarray:
        """At the image's own size, for `resized`."""
        return decode(path, self.channels, None, bool(self.size), self.value_range)

    def size_for(self, own: Size) -> Size:
        """Of an image whose `own` size is that."""
        if self.size or not self.shorter_side or min(own) <= self.shorter_side:
            return self.size or own
        return self.shorter_side * own[0] // min(own), self.shorter_side * own[1] // min(own)


class ListedFiles(DatasetReader):
    size: int
    learns_inputs = False
    uses_cache = True
    voc_task = "Main"  # the folder in ImageSets that has its lists of parts

    def __init__(self, listing: Listing, option: Any, context: ReadContext) -> None:
        if not context.predicts:
            listing = with_declared_parts(listing, self.voc_task)
        self._option, self._context, self.corrected = option, context, listing.corrected
        self._names, self._paths, self._sheet = listing.names, listing.paths(), listing.sheet
        self._styles = self._sheet.styles() if self._sheet is not None else {}
        self.size, self.labels, self.parts = len(listing.names), listing.labels, listing.parts
        self.notes: list[str] = listing.notes
        self._listing_files = listing.files
        self.files: PackedList = PackedList([*listing.files, *self._paths])
        files, masks = listing.path_columns or (None, None)
        self._inputs, self._targets = [files], listed(masks or listing.label_column)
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

    def column_use(self, fitted: Fitted) -> ColumnUse:
        """Of a manifest. A folder has no columns."""
        names = self._sheet.names if self._sheet is not None else ()
        return ColumnUse.of(names, self._inputs, self._targets)

    def row_files(self) -> Sequence[str]:
        return self._paths

    def readable(self, row: int) -> dict[str, str]:
        return {"path": self._names[row]}

    def places(self) -> dict[str, Sequence[Any]]:
        return {"path": self._names}

    def fingerprint(self) -> Iterator[bytes]:
        yield from super().fingerprint()
        if self._listing_files:
            yield from whole_checksums(self._listing_files, False)

    def _cache(
        self, dataset: "DecodedFiles", kind: str, forms: Mapping[str, ArrayForm], settings: Any
    ) -> CachedRows:
        """Gives the dataset a cache of what it decodes. The arguments are as in `cached_rows`."""
        label, files = str(self._option.path), dataset.files
        cache = cached_rows(kind, label, files, self.size, dataset.decode, forms, settings)
        if len(bad := np.setdiff1d(np.flatnonzero(cache.is_bad), self.dropped)):
            names = some(self._names[row] for row in bad)
            self.notes.append(f"{len(bad):,} files cannot be read, so the cache lacks: {names}.")
        dataset.cache = cache
        return cache


class ListedImages(ListedFiles):
    def __init__(self, listing: Listing, option: Any, context: ReadContext) -> None:
        super().__init__(listing, option, context)
        self._channels = option.channels or (context.fitted or {}).get("channels", 3)
        size = (context.fitted or {}).get("size") if option.size is None else option.size
        self._image_size = None if size is None else size_pair(size)

    def fit(self, rows: Indices) -> Fitted:
        size = list(self._image_size) if self._image_size else None
        scale = fit_range(self._option.range, self._extremes(rows), self.notes)
        self.learns_inputs = bool(scale) and self._option.range is None
        return {"size": size, "channels": self._channels} | scale | super().fit(rows)

    def _extremes(self, rows: Indices) -> Iterator[Sequence[float]]:
        """Of all these images, if a sample has any of more than 8 bits."""
        every = (self._paths[row] for row in np.asarray(rows).tolist())
        paths = PackedList(path for path in every if path.lower().endswith(DEEP_SUFFIXES))
        if not any(extremes(paths[at]) for at in spread(len(paths), _PROBED)):
            return

        def read() -> tuple[Arrays, dict[str, Any]]:
            found = read_each(extremes, paths, "Reading the images for their range")
            ends = [value for pair in found for value in pair]
            return {}, {"extremes": [min(ends), max(ends)]}

        option = self._option
        yield arrays_of(option.cache, "range", str(option.path), paths, {}, read).meta["extremes"]

    def _image_spec(self) -> FieldSpec:
        return FieldSpec("input", "image", ImageForm(self._channels, self._image_size).shape)

    def _image_form(self, fitted: Fitted) -> ImageForm:
        """The cache shrinks images of mixed sizes, where the transform would resize them anyway."""
        scale, side = ValueRange.of(self._option.range, fitted), self._context.resized_side
        form = ImageForm(self._channels, self._image_size, scale)
        if self._option.cache and side and not form.size and len(self._sampled_sizes()) > 1:
            return form._replace(shorter_side=max(side, _LEAST_CACHED_SIDE))
        return form

    def _sampled_sizes(self) -> set[Size]:
        """It stops at the second."""
        sizes = set()
        for row in np.linspace(0, self.size - 1, min(self.size, _PROBED), dtype=int):
            with suppress(BadImage):  # it is reported when it is decoded
                sizes.add(read_size(self._paths[row]))
            if len(sizes) > 1:
                break
        return sizes

    def _settle_size(self, how: str) -> None:
        """One size for all, unless the transform sees to that. `how` an image is brought to it."""
        if self._image_size or self._context.resizes:
            return
        sizes = self._sampled_sizes()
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
    """The base of datasets that decode a file for each sample, unless the cache has its arrays."""

    gives_copies = True  # so a transform need not be given another
    cache: CachedRows | None = None
    _paths: PackedList

    def __len__(self) -> int:
        return len(self._paths)

    @property
    def files(self) -> Sequence[str]:
        """All that it decodes."""
        return self._paths

    def decode(self, row: int) -> Arrays:
        raise NotImplementedError

    def _arrays(self, row: int) -> Arrays:
        """A bad file raises here with or without the cache, so both skip the same rows."""
        row = row_number(row, len(self))
        if self.cache is None or self.cache.is_bad[row]:
            return self.decode(row)
        return self.cache[row]

    @property
    def least_seconds(self) -> float:
        """For a sample, so that num_workers=auto need not time it."""
        if self.cache is not None:
            return 0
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


def size_pair(size: Any) -> Size:
    sides = [size] * 2 if isinstance(size, int) else list(size)
    if len(sides) != 2 or math.prod(sides) > MAX_PIXELS:
        raise ConfigError(
            f"dataset.size={show(size)} is not a size of at most {MAX_PIXELS:,} pixels.\n"
            "Give one number for a square, or [height,width]."
        )
    return sides[0], sides[1]
