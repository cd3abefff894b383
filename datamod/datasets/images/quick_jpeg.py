"""A fast path for ordinary JPEGs: simplejpeg (the extra `jpeg`) gives Pillow's pixels sooner."""

import io
import os
from contextlib import suppress

import numpy as np

try:
    import simplejpeg
except ImportError:
    simplejpeg = None

_START = b"\xff\xd8\xff"
_MAX_BYTES = 64 << 20  # simplejpeg needs the whole file in memory


def read(path: str | io.BytesIO, max_pixels: float) -> bytes | None:
    """The file's bytes if it is a JPEG that `decode` can take, or else None."""
    if simplejpeg is None:
        return None
    with suppress(OSError, ValueError, KeyError):
        raw = path.getvalue() if isinstance(path, io.BytesIO) else _content(path)
        if raw.startswith(_START):
            height, width, colours, _ = simplejpeg.decode_jpeg_header(raw)
            # The two libraries convert CMYK differently.
            if height * width <= max_pixels and colours in ("YCbCr", "RGB", "Gray"):
                return raw
    return None


def _content(path: str) -> bytes:
    with open(path, "rb", buffering=0) as file:
        if os.fstat(file.fileno()).st_size > _MAX_BYTES or file.read(3) != _START:
            return b""
        file.seek(0)
        return file.readall()


def may_be_turned(raw: bytes) -> bool:
    """Whether the JPEG has metadata that could give an orientation."""
    return b"Exif\0\0" in raw or b"tiff:Orientation" in raw


def decode(raw: bytes) -> np.ndarray | None:
    """[3, H, W] as a view of four bytes for each pixel, or None at the slightest damage."""
    try:
        pixels: np.ndarray = simplejpeg.decode_jpeg(raw, "RGBX", strict=True)
    except ValueError:
        return None
    return pixels.transpose(2, 0, 1)[:3]
