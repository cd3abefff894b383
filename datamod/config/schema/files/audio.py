"""The keys of audio clips."""

from dataclasses import dataclass
from typing import ClassVar

from datamod.config.schema.base import ComposedOptions, Count, FieldName, Location
from datamod.config.schema.files.images import MediaKeys
from datamod.config.schema.files.tables import Positive, SeveralLabelsOptions


@dataclass
class AudioKeys(MediaKeys):
    """A WAV, FLAC, OGG or MP3 clip, as float32 `[channels, time]`."""

    kind: ClassVar[str] = "audio"

    sample_rate: Count | None = None
    """Other rates are resampled to it. Unset, the commonest."""
    channels: Count | None = None
    """A clip with another number gets its mean in each. Unset, 1."""
    max_seconds: Positive | None = None
    """Read only so much of each clip's start."""
    start: FieldName | None = None
    """The column of each clip's start in its recording: in seconds, unless its name ends in `_ms`,
    `_sample` or `_frame`."""
    end: FieldName | None = None
    """The column of its end."""
    duration: FieldName | None = None
    """The column of its length."""


@dataclass
class AudioFolderOptions(ComposedOptions, SeveralLabelsOptions):
    """Audio clips in class folders, or listed in a manifest table.

    Unset, `start`, `end` and `duration` are found by name; `none` turns each off.
    """

    proposing = (
        *("sample_rate", "channels", "max_seconds", "start", "end", "duration"),
        "label_separator",
    )
    described_in = (AudioKeys,)

    sample_rate: Count | None = None
    channels: Count | None = None
    max_seconds: Positive | None = None
    audio: FieldName | None = None
    """A manifest's column of paths. Unset, it is found."""
    root: Location | None = None
    start: FieldName | None = None
    end: FieldName | None = None
    duration: FieldName | None = None
