"""The dataset `image_folder`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.images.caching import ArrayForm, Arrays
from datamod.datasets.images.decoding import decode, read_size
from datamod.datasets.images.formats import IMAGES
from datamod.datasets.images.listed import DecodedFiles, ImageForm, ListedImages, list_files
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.indices import Indices
from datamod.sources import ArrayDataset, PackedList

if TYPE_CHECKING:
    from datamod.config.schema.images import ImageFolderOptions


class ImageFolderReader(ListedImages):
    def __init__(self, option: "ImageFolderOptions", context: ReadContext) -> None:
        listing = list_files(option, context, IMAGES)
        super().__init__(listing, option, context)
        self._label_column = listing.label_column or ("label" if listing.labels else None)
        self.label = "label" if self.labels else None
        self._settle_size("resized and cropped")

    def fit(self, rows: Indices) -> Fitted:
        return super().fit(rows) | {"label": self._label_column}

    def dataset(self, fitted: Fitted) -> Any:
        labels = {"label": self.labels.values} if self.labels else {}
        form = self._image_form(fitted)
        images = ImageFiles(self._paths, form, labels, self._context.resamples)
        if not self._option.cache:
            return images
        cache = self._cache(images, "images", {"pixels": ArrayForm(np.uint8, form.shape)}, form)
        # Release 0.1 dropped bad files before the split.
        self.corrected |= bool(self.labels and self._context.skips and cache.is_bad.any())
        stacked = cache.stacked()
        return ArrayDataset(image=stacked["pixels"], **labels) if stacked else images

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        return input_and_label("image", self._image_spec(), self.label)


class ImageFiles(DecodedFiles):
    """Decodes each image when it is asked for. `any_layout` is as in `decode`."""

    def __init__(
        self, paths: PackedList, form: ImageForm, columns: Arrays, any_layout: bool = False
    ) -> None:
        self._paths, self._form, self._columns = paths, form, columns
        self._any_layout = any_layout

    def decode(self, row: int) -> Arrays:
        path, form = self._paths[row], self._form
        size = form.size_for(read_size(path)) if form.shorter_side else form.size
        return {"pixels": decode(path, form.channels, size, self._any_layout, form.value_range)}

    def __getitem__(self, row: int) -> dict[str, Any]:
        image = self._arrays(row)["pixels"]
        return {"image": image} | {key: values[row].copy() for key, values in self._columns.items()}
