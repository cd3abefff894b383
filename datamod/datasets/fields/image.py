"""The field `image`: uint8 [C, H, W]."""

import math
from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from datamod.aliases import State
from datamod.config.schema.files.images import ImageKeys
from datamod.datasets.fields.decoded import Decoded, MediaField, attempt
from datamod.datasets.images import decoding
from datamod.datasets.images.decoding import MAX_PIXELS, BadImage
from datamod.datasets.images.depth import DEEP_SUFFIXES, ValueRange
from datamod.datasets.reader import FieldSpec
from datamod.datasets.rows.base import Media
from datamod.datasets.samples import SampleColumn
from datamod.errors import ConfigError, show
from datamod.indices import Indices
from datamod.state_codec import digest
from datamod.transforms.aspects import PROPORTIONS, RATIOS, aspect_group
from datamod.transforms.edit import Size, Unread

_PROBED = 128  # images that are sampled to guess the size, the channels and the bit depth
_COMMON_SIZE = (256, 256)  # the default if the images differ in size
_LEAST_CACHED_SIDE = 256  # so that small crops keep some detail


class ImageForm(NamedTuple):
    """What a field's images are decoded to."""

    channels: int
    size: Size | None
    stretch: bool = False  # resize the whole image to `size`, instead of taking a centre crop
    value_range: ValueRange | None = None
    shorter_side: int | None = None  # without a size: larger images are shrunk to it
    shapes: tuple[Size, ...] | None = None  # in place of a size: one for each aspect group

    @property
    def key(self) -> tuple[object, ...]:
        """The form as a cache key. An empty `shapes` is left out, so older cache keys match."""
        return self if self.shapes else self[:-1]

    def size_for(self, own: Size) -> Size:
        """The size that an image gets whose stored size is `own`."""
        if self.shapes:
            return self.shapes[int(aspect_group(*own))]
        if self.size or not self.shorter_side or min(own) <= self.shorter_side:
            return self.size or own
        return self.shorter_side * own[0] // min(own), self.shorter_side * own[1] // min(own)


class Images(Decoded):
    """A column of images, decoded to one `form`. `any_layout` is as in `decoding.decode`.

    `grey_key` is set if the images were guessed to be grey. A colour image then raises an error
    that names this key.
    """

    dtype = np.uint8

    def __init__(
        self, media: Sequence[Media], form: ImageForm, any_layout: bool, grey_key: str | None
    ) -> None:
        super().__init__(media)
        self.form, self._any_layout, self._grey_key = form, any_layout, grey_key
        self.shape = (form.channels, *(form.size or (None, None)))

    def __getitem__(self, row: int) -> np.ndarray:
        file, form = self._file(row), self.form
        varies = form.shorter_side or form.shapes
        size = form.size_for(decoding.read_size(file)) if varies else form.size
        if form.stretch and size:
            whole = decoding.decode_unless_large(file, form.channels, form.value_range)
            if isinstance(whole, Unread):
                return np.ascontiguousarray(whole.read((0, 0, *whole.shape[1:]), size))
            return decoding.resized(whole, size)
        return decoding.decode(file, form.channels, size, self._any_layout, form.value_range)

    def unread(self, row: int) -> np.ndarray | Unread:
        form = self.form
        if form.size or form.shorter_side or form.shapes:
            return self[row]
        return decoding.decode_unless_large(self._file(row), form.channels, form.value_range)

    def _file(self, row: int) -> Media:
        file = self.media[row]
        if self._grey_key and not decoding.is_grey(file):
            raise BadImage(
                f"The image {file} is in colour, unlike the others that were looked at.\n"
                f"Set {self._grey_key}=3, or {self._grey_key}=1 to make it grey."
            )
        return file


class ImageFacts(NamedTuple):
    """What a sample of one dataset's images shows, where the field's keys leave it open."""

    sizes: set[Size]
    is_grey: bool
    extremes: list[float]  # of the training images that have more than 8 bits
    declared_range: list[float] | None


class ImageField(MediaField[ImageKeys]):
    """Decodes an image for each row. Its state has the `size`, `channels` and any `range`."""

    form: ImageForm  # set by `specs` or `values`; a mask field is resized to match it

    def observe(self, train: Indices) -> ImageFacts:
        options = self.options
        return ImageFacts(
            self.sampled_sizes() if self._needs_a_size else set(),
            options.channels == "auto" and set(self.sampled(decoding.is_grey, _PROBED)) == {True},
            [] if options.range else self._extremes(train),
            options.range and list(options.range),
        )

    def fit(self, observed: Sequence[ImageFacts]) -> State:
        size, channels = self._declared_size(), self.options.channels
        if self._needs_a_size:
            size = self._one_size(set().union(*(each.sizes for each in observed)))
        if not isinstance(channels, int):
            channels = 1 if all(each.is_grey for each in observed) else 3
        return {"size": size and list(size), "channels": channels} | self._fit_range(observed)

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {self.name: FieldSpec("input", "image", self._images(state).shape)}

    def values(self, state: State) -> dict[str, SampleColumn]:
        images = self._images(state)
        self.learns_inputs = "range" in state and not state.get("range_declared")
        # "shrunk" avoids older cache entries, which were decoded at full size and differ slightly.
        key = (*self.form.key, "shrunk") if self.form.stretch else self.form.key
        if (stored := self.cached(images, key)) is None:
            return {self.name: images}
        # Release 0.1 dropped bad files before the split.
        self.corrected = self.context.run.skips and bool(stored.is_bad.any())
        # Shrunk photos are cropped where they lie. As one array, each batch would copy them whole.
        stacked = None if self.form.shorter_side else stored.stacked()
        return {self.name: stored if stacked is None else stacked}

    def sampled_sizes(self) -> set[Size]:
        """The sizes of some of the images. It stops at the second distinct size."""
        sizes = set()
        for size in self.sampled(decoding.read_size, _PROBED):
            sizes.add(size)
            if len(sizes) > 1:
                break
        return sizes

    @cached_property
    def own_sizes(self) -> np.ndarray:
        """Each image's height and width, from its header. They are 0 for a bad file."""

        def of_row(row: int) -> Size:
            return attempt(lambda row: decoding.read_size(self.media[row]), row) or (0, 0)

        def find() -> np.ndarray:
            sizes = self.read_all(of_row, range(self.rows.size), "Reading the images' sizes")
            return np.fromiter(sizes, np.dtype((np.int32, 2)))

        return self.remember_array("sizes", find)

    def aspect_groups(self) -> np.ndarray:
        """The name of each row's group, such as "4:3". A bad file counts as a square."""
        names = [f"{width}:{height}" for width, height in PROPORTIONS]
        # Shapes may differ between the parts of a mixture, which then cannot share a batch.
        for group, (height, width) in enumerate(self.form.shapes or ()):
            names[group] += f" (read as {height}x{width})"
        return np.array(names, object)[aspect_group(*np.maximum(self.own_sizes, 1).T)]

    @property
    def _needs_a_size(self) -> bool:
        """Whether a size must be chosen, since neither a key nor the transform gives one."""
        return self.options.size is None and not self.context.run.resizes

    def _images(self, state: State) -> Images:
        options, run = self.options, self.context.run
        channels = options.channels if isinstance(options.channels, int) else state["channels"]
        size = self._declared_size() or (state["size"] and tuple(state["size"]))
        if size is None and self._needs_a_size:  # the checkpoint's run had another transform
            size = self._one_size(self.sampled_sizes())
        form = ImageForm(channels, size, options.stretch, ValueRange.of(options.range, state))
        # The cache shrinks images where the transform would resize them anyway.
        may_shrink = self.context.caches and self.paths is not None and run.resized_side
        sizes = self.sampled_sizes() if may_shrink and size is None else set()
        side = max(run.resized_side, _LEAST_CACHED_SIDE)
        if len(sizes) == 1:  # images of one size keep all the detail that a crop can show
            shorter, longer = sorted(*sizes)
            side = max(side, math.ceil(math.sqrt(run.detail_pixels * shorter / longer)))
        if len(sizes) > 1 or any(min(own) >= 2 * side for own in sizes):
            form = form._replace(shorter_side=side)
            if run.aspects:  # rounding its own proportions could take an image to another group
                shapes = ((round(side / min(r, 1)), round(side * max(r, 1))) for r in RATIOS)
                form = form._replace(shapes=tuple(shapes))
        if run.aspects and size:
            form = form._replace(size=None, shapes=run.aspects.shapes(size))
        self.form = form
        is_guessed_grey = options.channels == "auto" and channels == 1
        grey_key = self.context.key("channels") if is_guessed_grey else None
        images = Images(self.media, form, run.resamples, grey_key)
        images.channels_last = run.resamples and bool(form.shorter_side) and channels == 3
        return images

    def _declared_size(self) -> Size | None:
        size: Any = self.options.size
        if size in (None, "own"):
            return None
        sides = [size] * 2 if isinstance(size, int) else list(size)
        if len(sides) != 2 or math.prod(sides) > MAX_PIXELS:
            raise ConfigError(
                f"{self.context.key('size')}={show(size)} is not a size of at most {MAX_PIXELS:,} "
                "pixels.\nGive one number for a square, or [height,width]."
            )
        return sides[0], sides[1]

    def _one_size(self, sizes: set[Size]) -> Size:
        """The size that the images share, or else a default one. It notes the choice."""
        height, width = next(iter(sizes)) if len(sizes) == 1 else _COMMON_SIZE
        how = "resized" if self.options.stretch else "resized and cropped"
        key = self.context.key("size")
        if self.context.run.aspects:
            self.notes.append(
                f"Each image is {how} to its group's shape, of about the area of {height}x{width}. "
                f"{key} changes that."
            )
        elif len(sizes) > 1:
            self.notes.append(
                f"The images differ in size, so each is {how} to {height}x{width}. {key} changes "
                "that."
            )
        elif sizes and (self.rows.size > _PROBED or self.paths is None):
            self.notes.append(
                f"A sample of the images is all {height}x{width}; any others are {how} to that. "
                f"{key} changes it."
            )
        return height, width

    def _extremes(self, train: Indices) -> list[float]:
        """The least and the greatest value in all these rows, if a sample has over 8 bits."""
        if (paths := self.paths) is not None:
            train = np.asarray(train)
            train = train[[paths[row].lower().endswith(DEEP_SUFFIXES) for row in train.tolist()]]
        if not any(self.sampled(decoding.extremes, _PROBED, train)):
            return []
        rows = self.rows.probes(train, len(train))

        def of_row(row: int) -> list[float]:
            return attempt(lambda row: decoding.extremes(self.media[row]), row) or []

        def find() -> list[float]:
            ends = list(chain(*self.read_all(of_row, rows, "Reading the images for their range")))
            return [min(ends), max(ends)] if ends else []

        return list(self.remember("range", {"rows": digest(np.array(rows))}, find))

    def _fit_range(self, observed: Sequence[ImageFacts]) -> State:
        if declared := next(filter(None, (each.declared_range for each in observed)), None):
            return {"range": declared, "range_declared": True}
        if (found := ValueRange.covering(each.extremes for each in observed)) is None:
            return {}
        self.notes.append(
            f"Images of more than 8 bits are scaled so that {found.black:g} is black and "
            f"{found.white:g} is white. {self.context.key('range')} changes that."
        )
        return {"range": [found.black, found.white]}
