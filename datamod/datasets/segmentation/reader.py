"""The dataset `segmentation`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.cache import arrays_of
from datamod.datasets.images.caching import ArrayForm, Arrays
from datamod.datasets.images.decoding import BadImage, resized
from datamod.datasets.images.listed import DecodedFiles, ImageForm, ListedImages
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext
from datamod.datasets.segmentation.coding import MaskCoding, choose_coding
from datamod.datasets.segmentation.label_maps import find_label_map
from datamod.datasets.segmentation.masks import count_values
from datamod.datasets.segmentation.pairs import find_pairs
from datamod.indices import Indices
from datamod.sources import ArrayDataset, PackedList
from datamod.sources.mapped import Cast
from datamod.transforms.overlays import under_centres

if TYPE_CHECKING:
    from datamod.config.schema.images import SegmentationOptions


class SegmentationReader(ListedImages):
    voc_task = "Segmentation"
    guesses_classes = False
    settled = ("classes", "ignore")

    def __init__(self, option: "SegmentationOptions", context: ReadContext) -> None:
        listing, self._masks = find_pairs(option, context)
        super().__init__(listing, option, context)
        self._settle_size("resized")
        masks, label_map = self._masks or PackedList([]), find_label_map(listing.root)
        if context.fitted is not None:
            self._coding = MaskCoding(**context.fitted["masks"])
        else:
            counts = partial(self._counts, masks, context.skips)
            self._coding = choose_coding(option, masks, label_map, counts, self.notes)
        self.target_classes = self._coding.names
        self.files = PackedList([*self.files, *masks, *filter(None, [label_map])])

    def fit(self, rows: Indices) -> Fitted:
        return super().fit(rows) | {"masks": self._coding.stored()}

    def dataset(self, fitted: Fitted) -> Any:
        form, coding = self._image_form(fitted), self._coding
        pairs = MaskedImages(self._paths, self._masks, coding, form)
        if not (self._option.cache and self._masks):
            return pairs
        forms = {
            "image": ArrayForm(np.uint8, form.shape),
            "mask": ArrayForm(coding.dtype, form.shape[1:]),  # int64 would take most of the cache
        }
        if stacked := self._cache(pairs, "segmentation", forms, [form, coding]).stacked():
            return ArrayDataset(image=stacked["image"], mask=Cast(stacked["mask"], np.int64))
        return pairs

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        mask = FieldSpec("target", "mask", self._image_size, self._coding.ignore)
        return {"image": self._image_spec()} | ({"mask": mask} if self._masks else {})

    def _counts(self, masks: PackedList, may_skip: bool) -> dict[int, int]:
        def read() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
            return {}, {"counts": list(count_values(masks, may_skip).items())}

        option, settings = self._option, {"version": self.version, "skips": may_skip}
        entry = arrays_of(option.cache, "classes", str(option.path), masks, settings, read)
        return dict(entry.meta["counts"])


class MaskedImages(DecodedFiles):
    """Decodes each image and its mask when they are asked for."""

    def __init__(
        self, paths: PackedList, masks: PackedList | None, coding: MaskCoding, form: ImageForm
    ) -> None:
        self._paths, self._masks, self._coding, self._form = paths, masks, coding, form

    @property
    def files(self) -> Sequence[str]:
        return PackedList([*self._paths, *(self._masks or ())])

    def __getitem__(self, row: int) -> dict[str, Any]:
        sample = self._arrays(row)
        return sample | {"mask": sample["mask"].astype(np.int64)} if self._masks else sample

    def decode(self, row: int) -> Arrays:
        image = self._form.decode_whole(self._paths[row])
        size = self._form.size_for(image.shape[1:])
        sample = {"image": resized(image, size)}
        if self._masks is None:
            return sample
        mask = self._coding.read(self._masks[row])
        if mask.shape != image.shape[1:]:
            turned = mask.shape == image.shape[:0:-1]
            raise BadImage(
                f"The mask {self._masks[row]} is {mask.shape[0]}x{mask.shape[1]} pixels, but its "
                f"image {self._paths[row]} is {image.shape[1]}x{image.shape[2]}"
                f"{', once any EXIF orientation is applied' if turned else ''}.\nMake them match. "
                "In training, loader.on_error=skip leaves such pairs out."
            )
        for axis, side in enumerate(size):
            if side != mask.shape[axis]:
                mask = mask.take(under_centres(mask.shape[axis], side), axis)
        return sample | {"mask": mask}
