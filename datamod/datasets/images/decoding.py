"""Decodes an image to upright uint8 [C, H, W], or raises a `BadImage` that names the file."""

import errno
import math
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import partial
from typing import BinaryIO

import numpy as np
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from datamod.datasets.images import depth, quick_jpeg
from datamod.datasets.images.depth import ValueRange
from datamod.datasets.images.formats import OTHER_FORMATS, SUFFIXES, readable_formats, suffix
from datamod.datasets.images.png import without_large_metadata
from datamod.datasets.rows.base import Media
from datamod.errors import ConfigError, annotate
from datamod.transforms.edit import Size, Unread
from datamod.transforms.per_image import cut_out
from datamod.transforms.resampling import resize_image

MAX_PIXELS = 150_000_000
_LARGE_PIXELS = 500_000  # a smaller JPEG gains nothing from a decoder that shrinks it
_JPEGS = ("JPEG", "MPO")

_UPRIGHT = {  # the transpose that undoes each EXIF orientation
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = (5, 6, 7, 8)
_MIRRORED_ACROSS, _MIRRORED_DOWN = (2, 3, 6, 7), (3, 4, 7, 8)  # after any swap of the axes
# Transient errors. They say nothing about the file, so it must not be cached as damaged.
_PASSING = (errno.EIO, errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ESTALE, errno.ETIMEDOUT)


class BadImage(ConfigError):
    """A file that is missing, damaged, too large or no image."""


def decode(
    path: Media,
    channels: int,
    size: Size | None,
    any_layout: bool = False,
    value_range: ValueRange | None = None,
) -> np.ndarray:
    """The image with 1 or 3 `channels`. With a `size`, it is centre-cropped and resized to that.

    `any_layout` is for a caller that resizes the image next, and so needs no contiguous array.
    `value_range` is the dataset's scale for images of more than 8 bits.
    """
    may_be_view = any_layout and not size
    if may_be_view and channels == 3 and (planes := _by_quick_jpeg(path)) is not None:
        return planes
    with _opened(path) as stored:
        if size and stored.format in _JPEGS:
            # The decoder can shrink by 2, 4 or 8 for less than the cost of a full decode.
            share = max(wanted / has for wanted, has in zip(size, _upright_size(stored)))
            stored.draft(None, (math.ceil(stored.width * share), math.ceil(stored.height * share)))
        image = _upright(_loaded(path, stored, channels, value_range), stored)
        if size and (image.height, image.width) != size:
            return np.ascontiguousarray(resize_image(middle(_in_place(image), size), size))
        return _in_place(image) if may_be_view else _planes(image)


def decode_unless_large(
    path: Media, channels: int, value_range: ValueRange | None
) -> np.ndarray | Unread:
    """As `decode` with `any_layout`, but a large JPEG is decoded later, once its crop is known."""
    if channels == 3 and (planes := _by_quick_jpeg(path, _LARGE_PIXELS)) is not None:
        return planes
    with _opened(path) as stored:
        if stored.format in _JPEGS and stored.width * stored.height > _LARGE_PIXELS:
            return Unread((channels, *_upright_size(stored)), partial(_decode_box, path, channels))
        return _in_place(_upright(_loaded(path, stored, channels, value_range), stored))


def _decode_box(path: Media, channels: int, box: Sequence[int], size: Size) -> np.ndarray:
    """A crop of the upright JPEG at `size`, decoded at the lowest scale that has enough pixels.

    The decoder is fast only at 1/2, 1/4 and 1/8: 5/8 takes longer than full size. At those scales
    simplejpeg is hardly faster than Pillow.
    """
    top, left, height, width = box
    factor = next((n for n in (8, 4, 2) if n * size[0] <= height and n * size[1] <= width), None)
    if factor is None:
        return cut_out(decode(path, channels, None, any_layout=True), box, size)
    with _opened(path) as stored:
        orientation, whole = _orientation(stored), _upright_size(stored)
        if orientation in _MIRRORED_DOWN:
            top = whole[0] - top - height
        if orientation in _MIRRORED_ACROSS:
            left = whole[1] - left - width
        if orientation in _SIDEWAYS:
            top, left, height, width, size = left, top, width, height, (size[1], size[0])
        full_width = stored.width
        drafted = stored.draft(None, (stored.width // factor, stored.height // factor))
        share = drafted[1][2] / full_width if drafted else 1
        # The box's edges stay fractional, because rounding would misalign the image and its mask.
        edges = left * share, top * share, (left + width) * share, (top + height) * share
        image = _loaded(path, stored, channels, None)
        image = image.resize((size[1], size[0]), Image.Resampling.BILINEAR, edges)
        return _planes(_upright(image, stored))


def _loaded(
    path: Media, stored: ImageFile.ImageFile, channels: int, scale: ValueRange | None
) -> Image.Image:
    return _in_mode(_in_8_bits(path, stored, scale), "L" if channels == 1 else "RGB")


def grey_square(path: Media, side: int) -> Image.Image:
    """The upright image as a grey square. Over 8 bits, it is scaled by its own min and max."""
    with _opened(path) as stored:
        drafted = stored.draft(None, (2 * side, 2 * side))
        is_deep = depth.is_deep_grey(stored) or depth.is_deep_colour(stored)
        scale = ValueRange.covering([extremes(path)]) if is_deep else None
        image = _loaded(path, stored, 1, scale)
        image = image.resize((side, side), Image.Resampling.BILINEAR, drafted and drafted[1])
        return _upright(image, stored)


def resized(planes: np.ndarray, size: Size | None) -> np.ndarray:
    """The whole image at `size`, whatever its proportions, and contiguous."""
    if size is not None and planes.shape[1:] != size:
        planes = resize_image(planes, size)
    return np.ascontiguousarray(planes)


def extremes(path: Media) -> list[float]:
    """An image's minimum and maximum. Empty for an image of 8 bits, or a damaged one."""
    with suppress(BadImage), _opened(path) as image:  # damage is reported when it is decoded
        if depth.is_deep_grey(image) or depth.is_deep_colour(image):
            values = _deep_values(path, image)
            ends = [float(values.min()), float(values.max())]
            return ends if all(map(math.isfinite, ends)) else []
    return []


def _deep_values(path: Media, unloaded: ImageFile.ImageFile) -> np.ndarray:
    """The values of an image of over 8 bits: [H, W] for grey, or [H, W, 3] for colour."""
    values = np.asarray(unloaded)
    if values.ndim == 2:
        return values
    with as_file(path) as file, open_image(file) as again:
        return (values.astype(np.uint16) << 8 | depth.low_bytes(again))[..., :3]


def _in_8_bits(path: Media, stored: ImageFile.ImageFile, scale: ValueRange | None) -> Image.Image:
    """Loads the image. Pillow's own conversion would clip 16-bit or float grey at 255."""
    needs_low_bytes = depth.is_deep_colour(stored) and scale and scale[:2] != (0, 65535)
    if not (needs_low_bytes or depth.is_deep_grey(stored)):
        stored.load()
        return stored
    image = Image.fromarray(depth.to_8_bits(_deep_values(path, stored), scale))
    if stored.mode == "RGBA":
        image.putalpha(stored.getchannel("A"))
    return image


def load_upright(path: Media) -> tuple[Image.Image, str | None]:
    """The image in its own mode, and its format."""
    with _opened(path) as image:
        image.load()
        return _upright(image.copy(), image), image.format


def _upright(image: Image.Image, loaded: Image.Image) -> Image.Image:
    """`image`, rotated by the EXIF orientation of `loaded`. Pillow rotates a TIFF on loading."""
    turn = None if loaded.format == "TIFF" else _UPRIGHT.get(_orientation(loaded))
    return image if turn is None else image.transpose(turn)


def read_size(path: Media) -> Size:
    """The height and width of the upright image, from its header."""
    with _opened(path) as image:
        return _upright_size(image)


def is_grey(path: Media) -> bool:
    with _opened(path) as image:
        return image.mode in ("1", "L", "LA") or depth.is_deep_grey(image)


def _by_quick_jpeg(path: Media, max_pixels: int = MAX_PIXELS) -> np.ndarray | None:
    """The pixels of an ordinary JPEG; or None, which leaves it to Pillow."""
    raw = quick_jpeg.read(path, min(max_pixels, MAX_PIXELS, Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
    if raw is not None and quick_jpeg.may_be_turned(raw):
        with _opened(path) as image:
            if _orientation(image) in _UPRIGHT:
                return None
    return None if raw is None else quick_jpeg.decode(raw)


def open_image(file: BinaryIO) -> ImageFile.ImageFile:
    """Opens with Pillow. Given a path instead, Pillow would scramble a rotated TIFF."""
    return Image.open(without_large_metadata(file), formats=readable_formats())


@contextmanager
def _opened(path: Media) -> Iterator[ImageFile.ImageFile]:
    try:
        with as_file(path) as file, open_image(file) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
    except Exception as error:  # decoders raise all kinds
        if isinstance(error, MemoryError) or getattr(error, "errno", None) in _PASSING:
            annotate(error, f"Raised while reading {path}.")
            raise
        way_out = (
            "Give the values of black and white, as in 'dataset.range=[0,4095]', or as the "
            "field's range."
            if isinstance(error, depth.OutOfRange)
            else "Replace or remove it. In training, but not in prediction, loader.on_error=skip "
            "leaves such files out."
        )
        fault = f"Cannot read the image {path}: {_cause(path, error)}."
        raise BadImage(f"{fault}\n{way_out}") from None


def as_file(path: Media) -> AbstractContextManager[BinaryIO]:
    """A path or a cell's bytes as a binary file, open at its start."""
    if isinstance(path, str | os.PathLike):
        return open(path, "rb")
    path.seek(0)
    return nullcontext(path)


def _cause(path: Media, error: Exception) -> str:
    if isinstance(error, Image.DecompressionBombError):
        limit = min(MAX_PIXELS, 2 * (Image.MAX_IMAGE_PIXELS or MAX_PIXELS))
        return f"it is past the limit of {limit:,} pixels"
    if not isinstance(error, UnidentifiedImageError):
        return str(getattr(error, "strerror", None) or error).rstrip(".") or type(error).__name__
    with as_file(path) as file:
        start = file.read(32)
    if not start:
        return "the file is empty"
    if start[4:11] in (b"ftyphei", b"ftyphev", b"ftypmif"):
        return "it is HEIC, which Pillow cannot read"
    if start.startswith(b"version https://git-lfs"):
        return "it is a Git LFS pointer, which `git lfs pull` replaces with the image"
    cause = f"it is damaged, or none of {', '.join(readable_formats())}"
    is_other = isinstance(path, str) and suffix(path) not in SUFFIXES
    return f"{cause}. {OTHER_FORMATS[:-1]}" if is_other else cause


def _orientation(image: Image.Image) -> int:
    try:
        return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except Exception:  # viewers, too, show a picture whose metadata is broken as it is stored
        return 1


def _upright_size(image: Image.Image) -> Size:
    width, height = image.size
    if isinstance(image, TiffImageFile) and ExifTags.Base.Orientation in image.tag_v2:
        return height, width  # Pillow has allowed for that tag, though not for one in XMP
    return (width, height) if _orientation(image) in _SIDEWAYS else (height, width)


def _in_mode(image: Image.Image, mode: str) -> Image.Image:
    if image.has_transparency_data:  # what lies under transparent pixels is arbitrary
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _planes(image: Image.Image) -> np.ndarray:
    """Contiguous [C, H, W], copied band by band, which is faster than moving the channels."""
    bands = bytearray().join(image.tobytes("raw", band) for band in image.getbands())
    return np.frombuffer(bands, np.uint8).reshape(-1, image.height, image.width)


def _in_place(image: Image.Image) -> np.ndarray:
    """[C, H, W] as a view of RGBX pixels, which is the layout that resizing takes."""
    if image.mode != "RGB":
        return _planes(image)
    pixels = np.frombuffer(bytearray(image.tobytes("raw", "RGBX")), np.uint8)
    return pixels.reshape(image.height, image.width, 4).transpose(2, 0, 1)[:3]


def middle(planes: np.ndarray, shape: Size) -> np.ndarray:
    """The largest centre crop of [C, H, W] that has the aspect ratio of `shape`."""
    height, width = planes.shape[1:]
    step = min(height / shape[0], width / shape[1])
    tall, wide = (max(1, round(side * step)) for side in shape)
    top, left = round((height - tall) / 2), round((width - wide) / 2)
    return planes[:, top : top + tall, left : left + wide]
