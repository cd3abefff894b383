"""The field `mask`: int64 [H, W], with a class for each pixel of an image."""

from collections.abc import Mapping, Sequence

import numpy as np

from datamod.aliases import State
from datamod.config.schema.files.scenes import MaskKeys
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.decoded import Decoded, MediaField
from datamod.datasets.fields.image import ImageField, ImageForm
from datamod.datasets.images.decoding import BadImage, middle, read_size
from datamod.datasets.reader import FieldSpec
from datamod.datasets.rows.base import Media
from datamod.datasets.samples import SampleColumn
from datamod.datasets.segmentation import masks
from datamod.datasets.segmentation.coding import MaskCoding, choose_coding
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.mapped import Cast
from datamod.transforms.overlays import nearest_source

_PROBED = 32  # masks that are sampled to choose the coding


class DecodedMasks(Decoded):
    """A column of masks. Each is cropped and resized as its image is, by nearest neighbour."""

    def __init__(
        self, media: Sequence[Media], coding: MaskCoding, images: Sequence[Media], form: ImageForm
    ) -> None:
        super().__init__(media)
        self._coding, self._images, self._form = coding, images, form
        self.dtype = coding.dtype  # int64 would take most of the cache
        self.shape = form.size or (None, None)

    def __getitem__(self, row: int) -> np.ndarray:
        file, image = self.media[row], self._images[row]
        mask, own = self._coding.read(file), read_size(image)
        if mask.shape != own:
            turned = ", once any EXIF orientation is applied" if mask.shape == own[::-1] else ""
            raise BadImage(
                f"The mask {file} is {mask.shape[0]}x{mask.shape[1]} pixels, but its image {image} "
                f"is {own[0]}x{own[1]}{turned}.\nMake them match. In training, "
                "loader.on_error=skip leaves such pairs out."
            )
        size = self._form.size_for(own)
        if not self._form.stretch:
            mask = middle(mask[None], size)[0]
        for axis, side in enumerate(size):
            if side != mask.shape[axis]:
                mask = mask.take(nearest_source(mask.shape[axis], side), axis)
        return mask.astype(np.int64)


class MaskField(MediaField[MaskKeys]):
    """Decodes a mask for each row. Its state is the `MaskCoding` of its pixel values.

    In a mixture, the state also has the codings of the `others`, and the `classes` of all parts.
    """

    def __init__(self, options: MaskKeys, context: FieldContext) -> None:
        super().__init__(options, context)
        self.targets = self.columns
        self._image = self._find_image()
        # A mapping in `classes` fixes the coding, and each part of a mixture may have its own.
        if context.saved is None or isinstance(options.classes, Mapping):
            sample = self.sampled(masks.read_mask, _PROBED)
            self._own = choose_coding(options, self._counts, sample, self.notes, context.key)
        else:
            first = {
                key: value for key, value in context.saved.items() if key in MaskCoding._fields
            }
            saved = [MaskCoding(**each) for each in (first, *context.saved.get("others", ()))]
            self._own = _coding_for(options, saved)
        classes = context.run.classes if context.saved is None else context.saved.get("classes")
        is_among = set(self._own.names) <= set(classes or ())
        self._coding = self._own.renumbered(classes) if classes and is_among else self._own
        self.target_classes = self._coding.names

    def observe(self, train: Indices) -> tuple[MaskKeys, MaskCoding]:
        return self.options, self._own

    def fit(self, observed: Sequence[tuple[MaskKeys, MaskCoding]]) -> State:
        found = [each for each in observed if not isinstance(each[0].classes, Mapping)]
        codings = [coding for _, coding in found] or [self._own]
        for options, own in found:
            later = _coding_for(options, codings)  # the coding a checkpoint would use for that part
            count = len(own.names)
            if later._replace(names=later.names[:count], values=later.values[:count]) != own:
                raise ConfigError(
                    f"The parts' masks in {self.name} store their classes in other ways.\nGive "
                    f"each class its value, as in '{self.context.key('classes')}={{road:0,car:1}}'."
                )
        state = codings[0].stored()
        if any(coding != observed[0][1] for _, coding in observed):
            others = [each.stored() for each in codings[1:]]
            return state | {"others": others, "classes": self.target_classes}
        return state

    def specs(self, state: State) -> dict[str, FieldSpec]:
        size, ignore = self._image.form.size, self._coding.ignore
        return {self.name: FieldSpec("target", "mask", size, ignore, over=self._image.name)}

    def values(self, state: State) -> dict[str, SampleColumn]:
        image = self._image
        column = DecodedMasks(self.media, self._coding, image.media, image.form)
        stored = None
        if image.paths is not None:
            stored = self.cached(column, [self._coding, image.form.key], np.int64, image.paths)
        stacked = None if stored is None else stored.stacked()
        return {self.name: (stored or column) if stacked is None else Cast(stacked, np.int64)}

    def _find_image(self) -> ImageField:
        images = {n: f for n, f in self.context.earlier.items() if isinstance(f, ImageField)}
        name = self.options.of or (next(iter(images)) if len(images) == 1 else None)
        if name not in images:
            raise ConfigError(
                f"The mask {self.name} needs an image among the fields before it, which are: "
                f"{', '.join(images) or 'none'}.\nDeclare the image first, and if there are "
                f"several, name it with {self.context.key('of')}."
            )
        return images[name]

    def _counts(self) -> dict[int, int]:
        """How many pixels hold each value, in all the masks."""
        skips, key = self.context.run.skips, self.context.key("classes")

        def count(row: int) -> masks.MaskCounts | None:
            try:
                return masks.tally(self.media[row], key)
            except BadImage:
                if not skips:
                    raise
                return None

        def find() -> list[tuple[int, int]]:
            rows = range(self.rows.size)
            tallies = self.read_all(count, rows, "Reading the masks for their classes")
            return list(masks.total(filter(None, tallies), key).items())

        return dict(self.remember("classes", {"skips": skips}, find))


def _coding_for(options: MaskKeys, codings: Sequence[MaskCoding]) -> MaskCoding:
    """The coding whose classes the keys name, or else the one with the most classes."""
    names = list(map(str, options.classes or ()))
    return max(codings, key=lambda coding: (coding.names == names, len(coding.names)))
