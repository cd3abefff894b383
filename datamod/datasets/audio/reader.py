"""The dataset `audio_folder`."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod.datasets.audio import decoding
from datamod.datasets.audio.decoding import BadClip, CutClip, Header, Sound
from datamod.datasets.audio.spans import read_spans
from datamod.datasets.images.caching import ArrayForm, Arrays
from datamod.datasets.images.formats import CLIPS
from datamod.datasets.images.listed import DecodedFiles, ListedFiles, list_files
from datamod.datasets.images.listing import some
from datamod.datasets.reader import FieldSpec, Fitted, ReadContext, input_and_label
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.sources import PackedList
from datamod.state_codec import digest
from datamod.system.progress import progress_bar

if TYPE_CHECKING:
    from datamod.config.schema.tables import AudioFolderOptions


class AudioFolderReader(ListedFiles):
    """It reads every header, so the lengths are known and no sample is decoded for them."""

    def __init__(self, option: "AudioFolderOptions", context: ReadContext) -> None:
        decoding.require_libraries()
        listing = list_files(option, context, CLIPS)
        super().__init__(listing, option, context)
        self._label_column = listing.label_column or ("label" if listing.labels else None)
        self._faults: dict[int, str] = {}
        headers = self._read_headers()
        self._spans: np.ndarray | None = None
        if self._sheet is not None and (spans := read_spans(self._sheet, option, headers)):
            self._spans = spans.frames
            self.cuts_files = self.corrected = True
            self._inputs += spans.columns
            counts = spans.frames[:, 1].tolist()
            headers = {row: each._replace(frames=counts[row]) for row, each in headers.items()}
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
                + (
                    "rate that was fitted."
                    if fitted
                    else "commonest rate; see dataset.sample_rate."
                )
            )

    def _read_headers(self) -> dict[int, Header]:
        headers, read = {}, lru_cache(maxsize=1024)(decoding.read_header)  # rows may share a file
        with progress_bar("Reading the clips' headers", self.size) as advance:
            for row, path in enumerate(self._paths):
                with self._skipping(row):
                    headers[row] = read(path)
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
            if not self._context.skips:
                raise
            self.corrected |= isinstance(error, CutClip)
            self._faults[row] = str(error)

    def fit(self, train: Indices) -> Fitted:
        sound = {"sample_rate": self._sound.rate, "channels": self._sound.channels}
        return super().fit(train) | sound | {"label": self._label_column}

    def dataset(self, fitted: Fitted) -> "Clips":
        labels = {"label": self.labels.values} if self.labels else {}
        clips = Clips(self._paths, self._sound, self._spans, self._lengths, labels)
        if self._option.cache:
            forms = {"audio": ArrayForm(np.float32, (self._sound.channels, None))}
            spans = None if self._spans is None else digest(self._spans)
            self._cache(clips, "audio_folder", forms, [self._sound, spans])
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

    def __init__(
        self,
        paths: PackedList,
        sound: Sound,
        spans: np.ndarray | None,
        lengths: Indices,
        columns: Arrays,
    ) -> None:
        self._paths, self._sound, self._spans = paths, sound, spans
        self.lengths, self._columns = lengths, columns

    def decode(self, row: int) -> Arrays:
        if not self.lengths[row]:
            decoding.read_header(self._paths[row])  # raises, where the samples alone would not
        span = None if self._spans is None else self._spans[row].tolist()
        return {"audio": decoding.decode(self._paths[row], self._sound, span)}

    def __getitem__(self, row: int) -> dict[str, Any]:
        return self._arrays(row) | {
            key: values[row].copy() for key, values in self._columns.items()
        }
