"""The field `audio`: float32 [channels, time]."""

from collections import Counter
from collections.abc import Sequence
from functools import lru_cache

import numpy as np

from datamod.aliases import State
from datamod.config.schema.base import FieldName
from datamod.config.schema.files.audio import AudioKeys
from datamod.datasets.audio import decoding
from datamod.datasets.audio.decoding import BadClip, CutClip, Header, Sound
from datamod.datasets.audio.times import ClipTimes, Times
from datamod.datasets.fields.base import FieldContext
from datamod.datasets.fields.decoded import Decoded, MediaField
from datamod.datasets.reader import FieldSpec
from datamod.datasets.rows.base import Media, Unusable
from datamod.datasets.samples import SampleColumn
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.system.progress import progress_bar

_PROBED = 64  # clips whose sample rate is looked at, if the files are stored in cells
_TIMES = ("start", "end", "duration")


class Clips(Decoded):
    dtype = np.float32

    def __init__(self, media: Sequence[Media], sound: Sound, times: ClipTimes | None) -> None:
        super().__init__(media)
        self._sound, self._times, self.shape = sound, times, (sound.channels, None)

    def __getitem__(self, row: int) -> np.ndarray:
        file = self.media[row]
        span = self._times.span(row, decoding.read_header(file), file) if self._times else None
        return decoding.decode(file, self._sound, span)


class AudioField(MediaField[AudioKeys]):
    """Decodes a clip for each row. Its state has the `sample_rate` and the `channels`.

    It reads the header of every file on the disk, so that lengths are known without decoding.
    """

    def __init__(self, options: AudioKeys, context: FieldContext) -> None:
        decoding.require_libraries()
        super().__init__(options, context)
        self._require_as_trained()
        self._times = self._read_times()
        self.headers: dict[int, Header] = {}  # by row; `frames` counts only the row's own segment
        self._faults: dict[int, BadClip] = {}
        if self.paths is None:
            self._rates = Counter(each.rate for each in self.sampled(decoding.read_header, _PROBED))
            return
        self._read_headers(self.paths)
        self._rates = Counter(each.rate for each in self.headers.values())
        self._lengths(self._sound(context.saved or self.fit([self.observe(np.arange(0))])))
        if self._faults:
            rows, first = np.array(sorted(self._faults)), self._faults[min(self._faults)]
            self.unusable = [Unusable(rows, "have clips that cannot be read", str(first))]

    def wanted(self) -> list[FieldName]:
        times = (getattr(self.options, key) for key in _TIMES)
        return [*super().wanted(), *(name for name in times if name is not None)]

    def observe(self, train: Indices) -> tuple[int | None, Counter[int]]:
        """The declared sample rate, and the number of clips at each rate."""
        return self.options.sample_rate, self._rates

    def fit(self, observed: Sequence[tuple[int | None, Counter[int]]]) -> State:
        declared = {rate for rate, _ in observed if rate}
        rates = sum((counts for _, counts in observed), Counter[int]())
        if len(declared) > 1:
            key = self.context.key("sample_rate")
            raise ConfigError(f"The parts differ in {key}: {sorted(declared)}.\nGive them one.")
        if not (declared or rates):
            raise ConfigError(
                f"None of the clips in {self.columns[0]} that were looked at is readable.\n"
                f"Check the column, or set {self.context.key('sample_rate')}."
            )
        rate = max(declared or rates, key=lambda rate: (rates[rate], rate))
        return {"sample_rate": rate, "channels": self.options.channels or 1}

    def specs(self, state: State) -> dict[str, FieldSpec]:
        return {self.name: FieldSpec("input", "audio", (self._sound(state).channels, None))}

    def values(self, state: State) -> dict[str, SampleColumn]:
        sound, total = self._sound(state), self._rates.total()
        if self.options.sample_rate is None and (others := total - self._rates[sound.rate]):
            why = f"commonest rate; see {self.context.key('sample_rate')}"
            self.notes.append(
                f"{others:,} of {total:,} clips are resampled to {sound.rate:,} Hz, the "
                f"{'rate that was fitted' if self.context.saved else why}."
            )
        clips = Clips(self.media, sound, self._times)
        if self.paths is not None:
            clips.lengths = self._lengths(sound)
        settings = [sound, self._times and self._times.identity()]
        return {self.name: self.cached(clips, settings) or clips}

    def _sound(self, state: State) -> Sound:
        channels = self.options.channels or state["channels"]
        return Sound(state["sample_rate"], channels, self.options.max_seconds)

    def _require_as_trained(self) -> None:
        for name, trained in (self.context.saved or {}).items():
            if (given := getattr(self.options, name)) not in (None, trained):
                key = self.context.key(name)
                clash = f"{key}={given}, but the checkpoint was trained with {trained}"
                raise ConfigError(conflict(clash, f"Remove {key}; the clips are converted"))

    def _read_times(self) -> ClipTimes | None:
        columns = {}
        for name in (name for name in _TIMES if getattr(self.options, name) is not None):
            key = self.context.key(name)
            column = self.rows.names.find(key, getattr(self.options, name))
            columns[name] = Times.of(key, column, self.rows.column(key, column))
        if not columns:
            return None
        self.cuts_files = True
        way_out = "set dataset.start=none" if self.context.is_preset else "remove those keys"
        return ClipTimes(way_out, **columns)

    def _read_headers(self, paths: Sequence[str]) -> None:
        read = lru_cache(maxsize=1024)(decoding.read_header)  # rows may share a file
        with progress_bar("Reading the clips' headers", len(paths)) as advance:
            for row, path in enumerate(paths):
                try:
                    header = read(path)
                except BadClip as error:
                    self._skip(row, error)
                else:
                    span = self._times and self._times.span(row, header, self.rows.where(row))
                    self.corrected |= span is not None
                    self.headers[row] = header._replace(frames=span[1]) if span else header
                advance(1)
        if not self.headers:
            cause = str(self._faults[0]).partition("\n")[0]
            raise ConfigError(f"None of the {len(paths):,} clips is readable.\n{cause}")

    def _lengths(self, sound: Sound) -> Indices:
        """Each clip's length once resampled. It is 0 for one that is unreadable or too long."""
        lengths = np.zeros(self.rows.size, np.int64)
        for row, header in self.headers.items():
            try:
                lengths[row] = sound.measure(self.media[row], header)[1]
            except BadClip as error:
                self._skip(row, error)
        return lengths

    def _skip(self, row: int, error: BadClip) -> None:
        if not self.context.run.skips:
            raise error
        self._faults[row] = error.with_traceback(None)
        self.corrected |= isinstance(error, CutClip)
