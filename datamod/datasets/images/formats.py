"""The file extensions by which folders and manifests are searched for images or audio."""

import os
from functools import cache
from typing import NamedTuple

from PIL import Image

# The only formats that Pillow may open. It would run Ghostscript on a file that is really EPS.
_RASTER = "JPEG PNG WEBP BMP GIF TIFF PPM JPEG2000 AVIF QOI TGA"
_SUFFIXES = (
    ".jpg .jpeg .jpe .jfif .mpo .png .apng .webp .bmp .gif .tif .tiff .pbm .pgm .ppm .pnm .pfm "
    ".jp2 .j2k .avif .qoi .tga"
)
SUFFIXES = frozenset(_SUFFIXES.split())
# Images that cannot be decoded. They are known so that a message can name them.
UNREADABLE = frozenset(
    ".heic .heif .hif .jxl .svg .eps .ps .pdf .psd .exr .hdr .dcm .nii .dng .cr2 .cr3 .nef .arw "
    ".raf .orf .rw2".split()
)
# The advice that ends a message about a file of an unsupported format.
OTHER_FORMATS = (
    "For a .npy, HDF5 or NIfTI file for each row, list the files in a table, and declare a field "
    "of the kind array. For other formats, such as video or DICOM, use dataset=custom."
)


class Medium(NamedTuple):
    """A kind of media file, such as images, with the words that messages use for it."""

    plural: str  # such as "images"
    key: str  # `dataset.<key>` names a manifest's column of paths
    suffixes: frozenset[str]
    unreadable: frozenset[str]  # suffixes of this kind that cannot be decoded
    why_unreadable: str  # completes "3 images that ..."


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
_ARRAYS = frozenset(".npy .npz .h5 .hdf5 .hdf .nii .gz".split())  # .gz is for .nii.gz
# For a table's column of paths, whatever kind of field reads it.
ANY_MEDIUM = Medium("files", "column", SUFFIXES | CLIPS.suffixes | _ARRAYS, frozenset(), "")


@cache
def readable_formats() -> tuple[str, ...]:
    """The names of the raster formats that this Pillow can open."""
    Image.init()
    return tuple(name for name in _RASTER.split() if name in Image.OPEN)


def suffix(name: str) -> str:
    return os.path.splitext(name)[1].lower()
