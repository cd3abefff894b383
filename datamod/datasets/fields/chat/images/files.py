"""A row's image files as one run of bytes, which any kind of rows can keep beside its tokens."""

import struct
from collections.abc import Iterator
from typing import Any

import numpy as np

from datamod.datasets.images.decoding import BadImage, decode
from datamod.datasets.rows.base import Media, NamedBytes
from datamod.datasets.samples import Lazy
from datamod.transforms.edit import Size

_HEADER = struct.Struct("<4I")  # the height and width, and the bytes of the name and the content


def file_record(media: Media, size: Size) -> bytes:
    """A file on the disk has its path for a name, and no content."""
    name = str(media).encode(errors="surrogateescape")
    content = media.getvalue() if isinstance(media, NamedBytes) else b""
    return _HEADER.pack(*size, len(name), len(content)) + name + content


def _files(records: bytes) -> Iterator[tuple[Media, Size]]:
    at = 0
    while at < len(records):
        height, width, name_bytes, content_bytes = _HEADER.unpack_from(records, at)
        start = at + _HEADER.size + name_bytes
        name = records[at + _HEADER.size : start].decode(errors="surrogateescape")
        at = start + content_bytes
        yield NamedBytes(records[start:at], name) if content_bytes else name, (height, width)


class ImageLists(Lazy):
    """Each row's images, upright and as uint8 [3, H, W]. `records` is a column of their records."""

    def __init__(self, records: Any) -> None:
        self._records = records

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> list[np.ndarray]:
        images = []
        for media, (height, width) in _files(self._records[row].tobytes()):
            images.append(image := decode(media, 3, None))
            if image.shape[1:] != (height, width):
                raise BadImage(
                    f"The image {media} is {image.shape[2]}x{image.shape[1]}, but its tokens were "
                    f"counted for {width}x{height}.\nIf it has been replaced, run `datamod cache "
                    "clear` and start a new run."
                )
        return images
