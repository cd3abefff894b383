"""The dataset `image_folder`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.images.caching import cached_pixels
from datamod.datasets.images.decoding import BadImage, decode
from datamod.datasets.images.formats import IMAGES
from datamod.datasets.images.listed import DecodedFiles, ListedImages, list_files
from datamod.datasets.images.listing import some
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.indices import Indices
from datamod.sources import ArrayDataset, PackedList
from datamod.transforms.edit import Size

if TYPE_CHECKING:
    from datamod.config.schema.images import ImageFolderOptions


class ImageFolderReader(ListedImages):
    uses_cache = True

    def __init__(self, option: "ImageFolderOptions", context: ReadContext) -> None:
        listing = list_files(option, context, IMAGES)
        super().__init__(listing, option, context)
        self._label_column = listing.label_column or ("label" if listing.labels else None)
        self.label = "label" if self.labels else None
        self._settle_size(option, context, "resized and cropped")
        self._any_layout = context.resamples
        self._pixels: np.ndarray | None = None
        self._bad: Sequence[int] = ()  # rows that are black in the cache
        if option.cache and self._image_size:
            self._load_cache(str(option.path), self._image_size, context)

    def fit(self, rows: Indices) -> Fitted:
        return super().fit(rows) | {"label": self._label_column}

    def dataset(self, fitted: Fitted) -> Any:
        labels = {"label": self.labels.values} if self.labels else {}
        if self._pixels is not None:
            return ArrayDataset(image=self._pixels, **labels)
        return ImageFiles(self._paths, self._channels, self._image_size, labels, self._any_layout)

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return input_and_label("image", self._image_spec(), self.label)

    def require_every_row(self) -> None:
        if self._bad:
            decode(self._paths[self._bad[0]], self._channels, self._image_size)  # gives the cause
            raise BadImage(
                f"The image {self._paths[self._bad[0]]} could not be read when it was cached.\n"
                "Make a new DataModule."
            )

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


class ImageFiles(DecodedFiles):
    """Decodes each image when it is asked for."""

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

    def __getitem__(self, row: int) -> dict[str, Any]:
        image = decode(self._paths[row], self._channels, self._size, self._any_layout)
        return {"image": image} | {key: values[row].copy() for key, values in self._columns.items()}
