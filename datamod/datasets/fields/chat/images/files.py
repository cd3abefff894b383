"""Storing a row's image files as one string of bytes, which can be kept beside its tokens."""

import struct
from collections.abc import Iterable, Iterator

import numpy as np

from datamod.datasets.images.decoding import BadImage, decode
from datamod.datasets.rows.base import Media, NamedBytes
from datamod.datasets.samples import Lazy, SampleColumn
from datamod.indices import Indices
from datamod.transforms.edit import Size

_RECOUNT = "If it has been replaced, run `datamod cache clear` and start a new run."
_TOKENS = struct.Struct("<I")
_HEADER = struct.Struct("<4I")  # the height and width, and the bytes of the name and the content


def file_record(media: Media, size: Size) -> bytes:
    """The bytes that stand for one image. A file on the disk has its path, and no content."""
    name = str(media).encode(errors="surrogateescape")
    content = media.getvalue() if isinstance(media, NamedBytes) else b""
    return _HEADER.pack(*size, len(name), len(content)) + name + content


def row_record(tokens: int, files: Iterable[bytes]) -> bytes:
    return _TOKENS.pack(tokens) + b"".join(files)


def _files(records: bytes) -> Iterator[tuple[Media, Size]]:
    at = _TOKENS.size
    while at < len(records):
        height, width, name_bytes, content_bytes = _HEADER.unpack_from(records, at)
        start = at + _HEADER.size + name_bytes
        name = records[at + _HEADER.size : start].decode(errors="surrogateescape")
        at = start + content_bytes
        yield NamedBytes(records[start:at], name) if content_bytes else name, (height, width)


class ImageLists(Lazy):
    """Each row's images, upright and as uint8 [3, H, W].

    `records` has each `row_record`. Shards rebuild the records on each read, so each record is
    checked against `tokens`, the rows' lengths when they were first counted.
    """

    def __init__(self, records: SampleColumn, tokens: Indices) -> None:
        self._records, self._tokens = records, tokens

    def __len__(self) -> int:
        return len(self._records)

    def __getitem__(self, row: int) -> list[np.ndarray]:
        images, record = [], self._records[row].tobytes()
        if _TOKENS.unpack_from(record)[0] != self._tokens[row]:
            raise BadImage(f"An image of row {row:,} has changed since it was counted.\n{_RECOUNT}")
        for media, (height, width) in _files(record):
            images.append(image := decode(media, 3, None))
            if image.shape[1:] != (height, width):
                raise BadImage(
                    f"The image {media} is {image.shape[2]}x{image.shape[1]}, but its tokens were "
                    f"counted for {width}x{height}.\n{_RECOUNT}"
                )
        return images
