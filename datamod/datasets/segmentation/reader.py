"""The dataset `segmentation`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.cache import arrays_of
from datamod.datasets.images.decoding import BadImage, decode, resized
from datamod.datasets.images.listed import DecodedFiles, ListedImages, some_bytes_of
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext
from datamod.datasets.sample_cache import cached_samples
from datamod.datasets.segmentation.coding import MaskCoding, choose_coding
from datamod.datasets.segmentation.masks import count_values
from datamod.datasets.segmentation.pairs import find_pairs
from datamod.indices import Indices
from datamod.sources import ArrayDataset, PackedList
from datamod.sources.mapped import Cast
from datamod.transforms.edit import Size
from datamod.transforms.overlays import under_centres

if TYPE_CHECKING:
    from datamod.config.schema.images import SegmentationOptions


class SegmentationReader(ListedImages):
    uses_cache = True
    guesses_classes = False
    settled = ("classes", "ignore")

    def __init__(self, option: "SegmentationOptions", context: ReadContext) -> None:
        listing, self._masks = find_pairs(option, context)
        super().__init__(listing, option, context)
        self._option = option
        self._settle_size(option, context, "resized")
        if context.fitted is not None:
            self._coding = MaskCoding(**context.fitted["masks"])
        else:
            self._coding = choose_coding(option, partial(self._counts, context.skips), self.notes)
        self.target_classes = self._coding.names
        self.files = PackedList([*self._paths, *(self._masks or ())])

    def fit(self, rows: Indices) -> Fitted:
        return super().fit(rows) | {"masks": self._coding._asdict()}

    def dataset(self, fitted: Fitted) -> Any:
        files = partial(
            MaskedImages, self._paths, self._masks, self._coding, self._channels, self._image_size
        )
        if not (self._option.cache and self._masks):
            return files(np.int64)
        # As int64, the masks would take most of the cache.
        stored: Any = cached_samples(self, self._option, fitted, files(self._coding.dtype), ())
        return ArrayDataset(
            image=stored.columns["image"], mask=Cast(stored.columns["mask"], np.int64)
        )

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        mask = FieldSpec("target", "mask", self._image_size, self._coding.ignore)
        return {"image": self._image_spec()} | ({"mask": mask} if self._masks else {})

    def fingerprint(self) -> Iterator[bytes]:
        yield from super().fingerprint()
        yield from some_bytes_of(self._masks or PackedList([]))

    def _counts(self, may_skip: bool) -> dict[int, int]:
        masks = self._masks or PackedList([])

        def read() -> tuple[dict[str, np.ndarray], dict[str, Any]]:
            return {}, {"counts": list(count_values(masks, may_skip).items())}

        option, settings = self._option, {"version": self.version, "skips": may_skip}
        entry = arrays_of(option.cache, "classes", str(option.path), masks, settings, read)
        return dict(entry.meta["counts"])


class MaskedImages(DecodedFiles):
    """Decodes each image and its mask when they are asked for."""

    def __init__(
        self,
        paths: PackedList,
        masks: PackedList | None,
        coding: MaskCoding,
        channels: int,
        size: Size | None,
        dtype: Any,
    ) -> None:
        self._paths, self._masks, self._coding = paths, masks, coding
        self._channels, self._size, self._dtype = channels, size, np.dtype(dtype).name

    def __getitem__(self, row: int) -> dict[str, Any]:
        image = decode(self._paths[row], self._channels, None, any_layout=bool(self._size))
        sample = {"image": resized(image, self._size)}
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
        for axis, side in enumerate(self._size or ()):
            if side != mask.shape[axis]:
                mask = mask.take(under_centres(mask.shape[axis], side), axis)
        return sample | {"mask": mask.astype(self._dtype, copy=False)}
