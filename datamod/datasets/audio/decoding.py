"""Decodes audio clips to one sample rate and channel count, and reads their headers."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from datamod.datasets.audio.completeness import is_cut
from datamod.datasets.rows.base import Media
from datamod.errors import ConfigError, import_extra

if TYPE_CHECKING:
    from soundfile import SoundFile

MAX_VALUES = 1 << 28  # of one clip, before and after resampling: 1 GiB
_NO_LENGTH = 1 << 62  # for an unknown length, libsndfile reports its largest integer
_WISH = "Audio"  # the feature that the error for a missing extra names


class BadClip(ConfigError):
    """A file that gives no usable samples."""


class CutClip(BadClip):
    """A file that ends before its header says."""


def _bad(path: Media, cause: str, kind: type[BadClip] = BadClip) -> BadClip:
    return kind(
        f"Cannot read the clip {path}: {cause}.\nReplace or remove it, or in training leave such "
        "clips out with loader.on_error=skip."
    )


class Header(NamedTuple):
    frames: int
    rate: int
    channels: int


class Sound(NamedTuple):
    """The sample rate, channel count and longest duration that every clip is converted to."""

    rate: int
    channels: int
    max_seconds: float | None

    def measure(self, path: Media, header: Header) -> tuple[int, int]:
        """The number of frames to read from a file, and their number after resampling."""
        frames = header.frames
        if self.max_seconds is not None:
            frames = min(frames, max(round(self.max_seconds * header.rate), 1))
        length = max((2 * frames * self.rate + header.rate) // (2 * header.rate), 1)
        if max(frames * header.channels, length * self.channels) > MAX_VALUES:
            raise BadClip(
                f"The clip {path} lasts {frames / header.rate:,.0f} s, which takes more than the "
                f"limit of {MAX_VALUES:,} values.\nCut it into pieces, or set max_seconds."
            )
        return frames, length


def require_libraries() -> None:
    """Names the extra to install if soundfile or soxr is missing."""
    import_extra("soundfile", _WISH)
    import_extra("soxr", _WISH)


def read_header(path: Media) -> Header:
    with _opened(path) as (_, header):
        return header


def decode(path: Media, sound: Sound, span: Sequence[int] | None = None) -> np.ndarray:
    """A clip as float32 [channels, time], never longer than `sound.measure` says.

    `span` is the first frame to read, and the number of frames.
    """
    with _opened(path) as (file, header):
        if span is not None:
            file.seek(span[0])
            header = header._replace(frames=span[1])
        wanted, length = sound.measure(path, header)
        frames = file.read(wanted, "float32", always_2d=True)
        # An MP3 need not state its length, which is then an estimate.
        if len(frames) < (1 if file.format == "MP3" else wanted):
            raise _bad(path, f"it ends after {len(frames):,} of {header.frames:,} frames")
    if not np.isfinite(frames).all():
        raise _bad(path, "it holds NaN or infinity")
    if header.channels not in (1, sound.channels):  # mean(1) is ten times as slow
        frames = frames @ np.full((header.channels, 1), 1 / header.channels, np.float32)
    if header.rate != sound.rate:
        import soxr

        resampled = soxr.resample(frames, header.rate, sound.rate)
        frames = resampled if len(resampled) else frames[:1]
    planes = frames[:length].T
    return np.ascontiguousarray(
        planes if len(planes) == sound.channels else planes.repeat(sound.channels, 0)
    )


@contextmanager
def _opened(path: Media) -> Iterator[tuple["SoundFile", Header]]:
    import soundfile

    if isinstance(path, str) and not os.path.isfile(path):
        raise _bad(path, "there is no such file")
    size = os.path.getsize(path) if isinstance(path, str) else len(path.getvalue())
    if not size:
        raise _bad(path, "it is empty")
    try:
        with soundfile.SoundFile(_source(path)) as file:
            if not 0 < file.frames < _NO_LENGTH:
                raise _bad(path, "its header gives no length" if file.frames else "it is empty")
            if is_cut(path, size, file):
                raise _bad(path, f"it is cut short, at {size:,} bytes", CutClip)
            yield file, Header(file.frames, file.samplerate, file.channels)
    except soundfile.LibsndfileError as error:
        raise _bad(path, error.error_string.rstrip(".")) from None
    except TypeError:  # what soundfile raises for a .raw file
        raise _bad(path, "it has no header") from None


def _source(path: Media) -> str | bytes | io.BytesIO:
    if not isinstance(path, str):
        return io.BytesIO(path.getvalue())  # a copy, with its own file position
    # As bytes, a name need not be valid UTF-8. Windows takes only text.
    return path if os.name == "nt" else os.fsencode(path)
