"""dataset=audio_folder: a clip and its label for each row, from folders or a manifest."""

import re
from typing import Any

from datamod.config.schema.files.audio import AudioFolderOptions, AudioKeys
from datamod.datasets.audio.times import Times
from datamod.datasets.column_names import folded, listed
from datamod.datasets.fields.audio import AudioField
from datamod.datasets.images.formats import CLIPS
from datamod.datasets.presets.listed import ListedPreset
from datamod.datasets.reader import ReadContext
from datamod.errors import ConfigError

_UNIT = r"(time)?[(\[]?(s|secs?|seconds|ms|samples?|frames?)?[)\]]?"
_USUAL_TIMES = {
    "start": re.compile(rf"(segment|clip)?(start|begin|onset|offset){_UNIT}|tmin"),
    "end": re.compile(rf"(segment|clip)?(end|stop){_UNIT}|tmax"),
    "duration": re.compile(rf"(segment|clip)?(duration|dur){_UNIT}"),
}
_SLACK = 1.0  # seconds by which a duration that only describes its clip may be rounded


class AudioFolderPreset(ListedPreset):
    medium = CLIPS
    _lone_duration: str | None = None  # a column that seems only to describe the files

    def __init__(self, option: AudioFolderOptions, context: ReadContext) -> None:
        super().__init__(option, context)
        if self._lone_duration and isinstance(field := self.opened["audio"], AudioField):
            self._require_whole_files(self._lone_duration, field)

    def propose_input(self) -> AudioKeys:
        option = self.option
        keys = {key: getattr(option, key) for key in ("sample_rate", "channels", "max_seconds")}
        return AudioKeys(self.rows.listing.path_column, **keys, **self._columns_of_times())

    def _columns_of_times(self) -> dict[str, Any]:
        """The manifest's columns for each clip's `start`, `end` and `duration` within its file."""
        option, names = self.option, self.rows.names
        if option.start == "none" or self.rows.listing.sheet is None:
            return {}
        free = [name for name in names.names if name not in map(names.get, listed(option.label))]
        found = {
            k: [n for n in free if form.fullmatch(folded(n))] for k, form in _USUAL_TIMES.items()
        }
        if any("onset" in folded(name) for name in found["start"]):  # then an offset is an end
            found["end"] += [name for name in found["start"] if "offset" in folded(name)]
            found["start"] = [name for name in found["start"] if name not in found["end"]]
        for key in found:
            if (wish := getattr(option, key)) is not None:
                found[key] = [] if wish == "none" else [names.find(f"dataset.{key}", wish)]
        if not (found["start"] or found["end"]) and option.duration is None:
            self._lone_duration = next(filter(self.rows.holds_numbers, found["duration"]), None)
            return {}
        for key, columns in found.items():
            if len(columns) > 1:
                raise ConfigError(
                    f"{' and '.join(columns)} could each give the clips' times.\n"
                    f"Choose with dataset.{key}."
                )
        return {key: columns[0] for key, columns in found.items() if columns}

    def _require_whole_files(self, name: str, field: AudioField) -> None:
        """Refuses durations shorter than their files, because the user may mean to cut the
        files."""
        durations = Times.of("dataset.duration", name, self.rows.column("dataset.duration", name))
        for row, (frames, rate, _) in field.headers.items():
            if 0 < durations.seconds(row, rate) < frames / rate - _SLACK:
                raise ConfigError(
                    f"{self.rows.where(row)} has {name}={durations.values[row]:g}, but its file "
                    f"lasts {frames / rate:g} s.\nSet dataset.duration={name} to cut the files to "
                    "it, or dataset.start=none to read them whole."
                )
