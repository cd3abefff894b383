"""The dataset `audio_folder`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.audio import decoding
from datamod.datasets.audio.decoding import BadClip, Header, Sound
from datamod.datasets.images.listed import DecodedFiles, ListedFiles, list_files
from datamod.datasets.images.listing import some
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.datasets.sample_cache import cached_samples
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.system.progress import progress_bar

if TYPE_CHECKING:
    from datamod.config.schema.tables import AudioFolderOptions


class AudioFolderReader(ListedFiles):
    """It reads every header, so the lengths are known and no sample is decoded for them."""

    uses_cache = True

    def __init__(self, option: "AudioFolderOptions", context: ReadContext) -> None:
        decoding.require_libraries()
        listing = list_files(option, context, decoding.CLIPS)
        super().__init__(listing)
        self._option, self._skips, self.files = option, context.skips, self._paths
        self._label_column = listing.label_column or ("label" if listing.labels else None)
        self._faults: dict[int, str] = {}
        headers = self._read_headers()
        rates, fitted = Counter(each.rate for each in headers.values()), context.fitted or {}
        commonest = max(rates, key=lambda rate: (rates[rate], rate))
        rate = _settled("sample_rate", option, fitted) or commonest
        channels = _settled("channels", option, fitted) or 1
        self._sound = sound = Sound(rate, channels, option.max_seconds)
        self._lengths = np.zeros(self.size, np.int64)
        for row, header in headers.items():
            with self._skipping(row):
                self._lengths[row] = sound.measure(self._paths[row], header)[1]
        self.dropped = sorted(self._faults)
        if self.dropped:
            names = some(self._names[row] for row in self.dropped)
            self.notes.append(f"Left out {len(self.dropped):,} clips that cannot be read: {names}.")
        if option.sample_rate is None and (others := len(headers) - rates[sound.rate]):
            self.notes.append(
                f"{others:,} of {len(headers):,} clips are resampled to {sound.rate:,} Hz, the "
                + ("checkpoint's rate." if fitted else "commonest rate; see dataset.sample_rate.")
            )

    def _read_headers(self) -> dict[int, Header]:
        headers = {}
        with progress_bar("Reading the clips' headers", self.size) as advance:
            for row, path in enumerate(self._paths):
                with self._skipping(row):
                    headers[row] = decoding.read_header(path)
                advance(1)
        if not headers:
            cause = self._faults[0].partition("\n")[0]
            raise ConfigError(f"None of the {self.size:,} clips is readable.\n{cause}")
        return headers

    @contextmanager
    def _skipping(self, row: int) -> Iterator[None]:
        try:
            yield
        except BadClip as error:
            if not self._skips:
                raise
            self._faults[row] = str(error)

    def fit(self, train: Indices) -> Fitted:
        sound = {"sample_rate": self._sound.rate, "channels": self._sound.channels}
        return super().fit(train) | sound | {"label": self._label_column}

    def dataset(self, fitted: Fitted) -> "Clips":
        labels = {"label": self.labels.values} if self.labels else {}
        clips = Clips(self._paths, self._sound, self._lengths, labels)
        if self._option.cache:
            clips.cached = cached_samples(self, self._option, fitted, _Flattened(clips), ["audio"])
        return clips

    def fields(self, fitted: Fitted) -> dict[str, FieldSpec]:
        spec = FieldSpec("input", "audio", (self._sound.channels, None))
        return input_and_label("audio", spec, "label" if self.labels else None)

    def require_every_row(self) -> None:
        for fault in self._faults.values():
            raise BadClip(fault.partition("\n")[0] + "\nPrediction needs every clip; remove it.")


def _settled(key: str, option: "AudioFolderOptions", fitted: Fitted) -> int | None:
    given, trained = getattr(option, key), fitted.get(key)
    if trained and given not in (None, trained):
        clash = f"dataset.{key}={given}, but the checkpoint was trained with {trained}"
        raise ConfigError(conflict(clash, f"Remove dataset.{key}; the clips are converted"))
    return trained or given


class Clips(DecodedFiles):
    """Decodes each clip when it is asked for. `lengths` is 0 for those that cannot be read."""

    cached: Any = None

    def __init__(
        self, paths: PackedList, sound: Sound, lengths: Indices, columns: dict[str, np.ndarray]
    ) -> None:
        self._paths, self._sound, self.lengths, self._columns = paths, sound, lengths, columns

    @property
    def least_seconds(self) -> float:
        return super().least_seconds if self.cached is None else 0

    def __getitem__(self, row: int) -> dict[str, Any]:
        if self.cached is not None and self.lengths[row]:
            audio = self.cached[row]["audio"].reshape(self._sound.channels, -1)
        else:
            audio = decoding.decode(self._paths[row], self._sound)
        return {"audio": audio} | {key: values[row].copy() for key, values in self._columns.items()}


class _Flattened:
    """The cache takes fields whose first axis varies."""

    def __init__(self, clips: Clips) -> None:
        self._clips = clips

    def __len__(self) -> int:
        return len(self._clips)

    def __getitem__(self, row: int) -> dict[str, np.ndarray]:
        is_readable = self._clips.lengths[row] > 0
        return {"audio": self._clips[row]["audio"].ravel() if is_readable else np.empty(0, "f4")}
