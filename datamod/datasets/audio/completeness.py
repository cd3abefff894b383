"""Detects truncated audio files, which libsndfile would read without an error."""

import re
import struct
from typing import TYPE_CHECKING

from datamod.datasets.images.decoding import as_file
from datamod.datasets.rows.base import Media

if TYPE_CHECKING:
    from soundfile import SoundFile

# What libsndfile logs for a chunk of samples that is larger or smaller than its header says.
_SIZES = re.compile(
    r"^\s*(?:data|SSND|Data Size|riff|Riff size)\s*: (\d+) \(should be (\d+)\)", re.M
)
# A program that writes to a pipe cannot know the size, and states one just below 2 or 4 GiB.
_UNKNOWN_SIZES = (range(0x7F00_0000, 0x8000_0100), range(0xFFFF_FF00, 1 << 64))
_NO_LAST_PAGE = "Last page lacks an end-of-stream bit"
_HAS_FRAMES, _HAS_BYTES = 1, 2  # flags of an MP3's Xing header


def is_cut(path: Media, size: int, sound: "SoundFile") -> bool:
    """Whether a file of `size` bytes is cut short. For FLAC, the decoder notices by itself."""
    kind, log = sound.format, sound.extra_info
    if kind == "OGG":
        return _NO_LAST_PAGE in log
    if kind == "MP3":
        return _stated_mp3_bytes(path) > size
    if kind == "NIST":
        with as_file(path) as file:
            count = re.search(rb"sample_count -i (\d+)", file.read(1024))
        return count is not None and int(count[1]) > sound.frames
    return any(
        stated > real + 1 and not any(stated in sizes for sizes in _UNKNOWN_SIZES)  # 1 pad byte
        for stated, real in (map(int, pair) for pair in _SIZES.findall(log))
    )


def _stated_mp3_bytes(path: Media) -> int:
    """The size that the Xing header in an MP3's first frame states; 0 if it has none."""
    with as_file(path) as file:
        tag = file.read(10)
        # An ID3 tag states its size in four bytes of seven bits.
        size = sum(byte << 7 * place for place, byte in enumerate(reversed(tag[6:])))
        file.seek(10 + size if tag.startswith(b"ID3") else 0)
        header = re.search(rb"(?:Xing|Info)(.{12})", file.read(64), re.DOTALL)
    flags, first, second = struct.unpack(">3I", header[1]) if header else (0, 0, 0)
    return int(second if flags & _HAS_FRAMES else first) if flags & _HAS_BYTES else 0
