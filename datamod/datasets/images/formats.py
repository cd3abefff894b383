"""Which files count as images, and which as clips."""

import os
from functools import cache
from typing import NamedTuple

from PIL import Image

# Pillow is only ever offered these. Of its other formats, EPS starts Ghostscript.
_RASTER = "JPEG PNG WEBP BMP GIF TIFF PPM JPEG2000 AVIF QOI TGA"
_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .bmp .gif .tif .tiff .pbm .pgm .ppm .pnm .pfm "
    ".jp2 .j2k .avif .qoi .tga"
)
SUFFIXES = frozenset(_SUFFIXES.split())
UNREADABLE = frozenset(
    ".heic .heif .hif .jxl .svg .eps .ps .pdf .psd .exr .hdr .dcm .nii .dng .cr2 .cr3 .nef .arw "
    ".raf .orf .rw2".split()
)
OTHER_FORMATS = (
    "For a .npy, HDF5 or NIfTI file for each row, list the files in a table, and declare a field "
    "of the kind array. For other formats, such as video or DICOM, use dataset=custom."
)


class Medium(NamedTuple):
    """A kind of file that class folders or a manifest list."""

    plural: str  # what messages call them
    key: str  # of the dataset group, for a manifest's column of them
    suffixes: frozenset[str]
    unreadable: frozenset[str]
    why_unreadable: str


IMAGES = Medium(
    "images", "image", SUFFIXES, UNREADABLE, "Pillow cannot read here (convert them to JPEG or PNG)"
)
CLIPS = Medium(
    "clips",
    "audio",
    frozenset(".wav .wave .flac .ogg .oga .opus .mp3 .aif .aiff .aifc .au .caf .w64 .sph".split()),
    frozenset(".m4a .aac .mp4 .wma .webm .mka .amr .ac3 .ape .wv .3gp".split()),
    "soundfile cannot read (convert them to FLAC or WAV)",
)
_ARRAYS = frozenset(".npy .npz .h5 .hdf5 .hdf .nii .gz".split())
ANY_MEDIUM = Medium("files", "column", SUFFIXES | CLIPS.suffixes | _ARRAYS, frozenset(), "")


@cache
def readable_formats() -> tuple[str, ...]:
    """The names of the raster formats that this Pillow can open."""
    Image.init()
    return tuple(name for name in _RASTER.split() if name in Image.OPEN)


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
