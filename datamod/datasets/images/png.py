"""Strips large metadata from a PNG, because Pillow refuses a profile or text of over 1 MiB."""

import io
import struct
import zlib
from collections.abc import Iterator
from typing import BinaryIO

from PIL import PngImagePlugin

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_METADATA = (b"iCCP", b"tEXt", b"zTXt", b"iTXt")
# Keywords of text chunks that may hold an orientation.
_MAY_TURN = (b"exif", b"Raw profile type exif", b"XML:com.adobe.xmp")
_SMALL = 1000  # bytes, which cannot unpack to 1 MiB


def without_large_metadata(file: BinaryIO) -> BinaryIO:
    """The file; or for a PNG with large metadata, a copy in memory without the metadata."""
    file.seek(0)
    if file.read(len(_SIGNATURE)) != _SIGNATURE:
        return file
    needless = list(_needless_chunks(file))
    if not needless:
        return file
    lean = io.BytesIO()
    file.seek(0)
    for start, end in needless:
        lean.write(file.read(start - file.tell()))
        file.seek(end)
    lean.write(file.read())
    return lean


def _needless_chunks(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """The start and end of each large chunk of metadata."""
    start = file.tell()
    while len(head := file.read(8)) == 8:
        length, kind = struct.unpack(">I4s", head)
        if kind == b"IEND" or not kind.isalpha():
            return
        end = start + len(head) + length + 4  # a checksum follows
        if kind in _METADATA and length > _SMALL and not _may_turn(kind, length, file):
            yield start, end
        start = file.seek(end)


def _may_turn(kind: bytes, length: int, file: BinaryIO) -> bool:
    """Whether Pillow would take the picture's orientation from this chunk."""
    keyword, _, rest = file.read(min(length, 2 * PngImagePlugin.MAX_TEXT_CHUNK)).partition(b"\0")
    if kind == b"iCCP" or keyword not in _MAY_TURN:
        return False
    if kind == b"zTXt":
        packed = rest[1:]
    elif kind == b"iTXt" and rest.startswith(b"\1"):
        packed = rest[2:].split(b"\0", 2)[-1]  # after its language and its translated keyword
    else:
        return length <= PngImagePlugin.MAX_TEXT_MEMORY // 2
    unpacker = zlib.decompressobj()
    try:
        unpacker.decompress(packed, PngImagePlugin.MAX_TEXT_CHUNK)
    except zlib.error:
        return False
    return unpacker.eof
