"""dataset.cache=true for a reader without a cache of its own: storing its samples as arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict

import numpy as np

from datamod.aliases import Batch, Sample
from datamod.config.schema.base import DatasetOptions
from datamod.datasets.cache import Draft, cached
from datamod.datasets.reader import DatasetReader, Fitted
from datamod.datasets.samples import MapDataset
from datamod.engine.loader import DataLoader
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, Ragged
from datamod.state_codec import digest
from datamod.system.progress import progress_bar

_ROWS_AT_ONCE = 64
_NO_EFFECT = ("path", "cache", "fitted")  # dataset keys that are left out of the cache key


def cached_samples(
    reader: DatasetReader,
    options: DatasetOptions,
    fitted: Fitted,
    dataset: MapDataset,
    ragged: Sequence[str],
) -> MapDataset:
    """The same samples, from the cache. `ragged` are the fields whose first axis varies."""
    refusal = f"dataset={options.name} cannot be cached"
    if reader.size is None or not reader.files:
        cause = "it is a stream" if reader.size is None else "its reader lists no files"
        raise ConfigError(f"{refusal}: {cause}.\nUse dataset.cache=false.")

    def build(draft: Draft) -> dict[str, object]:
        names: list[str] = []
        attempts = _Attempts(dataset)
        loader = DataLoader[Batch](attempts, _ROWS_AT_ONCE, collate_fn=list, seed=0, training=False)
        with progress_bar(f"Caching {options.path}", len(dataset)) as advance:
            for number, samples in enumerate(loader):
                draft.append("is_read", np.array([each is not None for each in samples]))
                try:
                    if read := [each for each in samples if each is not None]:
                        names = names or _names_in(read[0])
                        _append(draft, read, names, ragged)
                except (TypeError, ValueError) as error:
                    first = number * _ROWS_AT_ONCE
                    raise ConfigError(
                        f"{refusal}, at rows {first} to {first + len(samples) - 1}: {error}.\n"
                        "Samples must be dicts of numbers or arrays that keep their shape, unless "
                        "fields() gives None for the first axis. Or use dataset.cache=false."
                    ) from None
                advance(len(samples))
        return {"names": names}

    settings = {
        "reader": [type(reader).__module__, type(reader).__qualname__, reader.version],
        "keys": {key: repr(v) for key, v in asdict(options).items() if key not in _NO_EFFECT},
        "fitted": fitted,
        "rows": len(dataset),  # a reader may leave out rows under on_error=skip
        "labels": reader.labels and digest(reader.labels.values),
    }
    entry = cached(options.name, str(options.path), reader.files, settings, build)
    columns: dict[str, np.ndarray | Ragged] = {
        name: entry.arrays[f"values/{name}"] for name in entry.meta["names"]
    }
    if not columns:
        return dataset
    for name in ragged:
        columns[name] = Ragged.from_flat(
            entry.arrays[f"values/{name}"], entry.arrays[f"lengths/{name}"]
        )
    stored = ArrayDataset(**columns)
    is_read = entry.arrays["is_read"]
    return stored if is_read.all() else _PartlyCached(stored, dataset, np.flatnonzero(~is_read))


class _Attempts:
    """Wraps a dataset, and returns None for a sample that cannot be read."""

    def __init__(self, dataset: MapDataset) -> None:
        self._dataset = dataset

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Sample:
        try:
            return self._dataset[row]
        except Exception:
            return None


class _PartlyCached:
    """The cached samples. Rows that failed are read from the dataset again, to raise there."""

    def __init__(self, stored: ArrayDataset, dataset: MapDataset, failed: np.ndarray) -> None:
        self._stored, self._dataset, self._failed = stored, dataset, failed

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, row: int) -> Sample:
        earlier = int(np.searchsorted(self._failed, row))
        has_failed = row in self._failed[earlier : earlier + 1]
        return self._dataset[row] if has_failed else self._stored[row - earlier]


def _names_in(sample: Sample) -> list[str]:
    if not isinstance(sample, Mapping):
        raise TypeError(f"a sample is a {type(sample).__name__}")
    return list(sample)


def _append(draft: Draft, samples: list[Sample], names: list[str], ragged: Sequence[str]) -> None:
    if any(set(_names_in(sample)) != set(names) for sample in samples):
        raise ValueError("the samples differ in their keys")
    for name in names:
        values = [np.asarray(sample[name]) for sample in samples]
        if values[0].dtype.kind not in "biufc":
            raise TypeError(f"{name!r} holds {type(samples[0][name]).__name__}")
        if name in ragged:
            draft.append(f"lengths/{name}", np.array([len(each) for each in values], np.int64))
        draft.append(
            f"values/{name}", np.concatenate(values) if name in ragged else np.stack(values)
        )
