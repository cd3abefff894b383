"""The keys of audio clips."""

from dataclasses import dataclass
from typing import ClassVar

from datamod.config.schema.base import ComposedOptions, Count, FieldName, Location
from datamod.config.schema.files.images import MediaKeys
from datamod.config.schema.files.tables import Positive, SeveralLabelsOptions


@dataclass
class AudioKeys(MediaKeys):
    """A waveform, from a file or a part of one."""

    kind: ClassVar[str] = "audio"

    sample_rate: Count | None = None  # the commonest, or what a checkpoint was trained on
    channels: Count | None = None  # 1, or what a checkpoint was trained on
    max_seconds: Positive | None = None  # of each clip's start
    start: FieldName | None = None  # the columns that choose a part of each recording
    end: FieldName | None = None
    duration: FieldName | None = None


@dataclass
class AudioFolderOptions(ComposedOptions, SeveralLabelsOptions):
    """Audio clips in class folders, or listed in a manifest table."""

    proposing = (
        *("sample_rate", "channels", "max_seconds", "start", "end", "duration"),
        "label_separator",
    )

    sample_rate: Count | None = None
    channels: Count | None = None
    max_seconds: Positive | None = None
    audio: FieldName | None = None  # a manifest's column of paths
    root: Location | None = None  # where those paths start, if not beside the manifest
    start: FieldName | None = None  # as the field's, or none
    end: FieldName | None = None
    duration: FieldName | None = None
