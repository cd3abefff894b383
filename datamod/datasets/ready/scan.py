"""`FieldScanner`, which finds out what the samples of any dataset hold, for the pipeline."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np
import torch
from torch.utils import data

from datamod.aliases import Batch, Sample
from datamod.collate.axes import Axes, axis_of, length_along
from datamod.config.schema.base import ColumnRef
from datamod.datasets.ready import offered
from datamod.engine.loader import DataLoader
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices
from datamod.nested import Path, dotted, keys_of, part_of, require_fields
from datamod.randomness.permutations import permutation
from datamod.sources.columns import Column, NotArrays, columns_of, flat_columns
from datamod.sources.views import Transformed
from datamod.system.progress import progress_bar

LABEL_NAMES = ("label", "labels", "target", "targets", "y")  # in order of preference
_COMPARED = 64  # samples that are compared to find varying fields without a full pass
Measure = TypeVar("Measure")


class FieldScanner:
    """Gives a field's value or length in every row: from arrays if it can, else by one pass.

    `ragged` are the fields that are declared to vary in length. `reading` are the loader's
    arguments for a pass.
    """

    def __init__(self, dataset: Any, ragged: Sequence[str] = (), **reading: Any) -> None:
        self.dataset, self._declared_ragged, self._reading = dataset, ragged, reading
        self._scans: dict[tuple[object, ...], np.ndarray] = {}

    def __getstate__(self) -> dict[str, object]:
        return {name: value for name, value in vars(self).items() if name != "_columns"}  # closures

    def first_of(self, dataset: Any) -> Sample:
        for sample in self._read(dataset, 1):
            return sample
        raise ConfigError("The dataset has no usable samples.\nCheck its path and its arguments.")

    def _read(self, dataset: Any, count: int, rows: list[int] | None = None) -> list[Sample]:
        """A few samples, read without advancing any of the user's random generators."""
        on_error = self._reading.get("on_error", "raise")
        loader = DataLoader[Batch](
            dataset,
            None,
            sampler=rows,
            collate_fn=unchanged,
            seed=0,
            on_error=on_error,
            training=False,
        )
        return list(islice(loader, count))

    @cached_property
    def _first(self) -> Sample:
        return self.first_of(self.dataset)

    @property
    def sample(self) -> dict[str, Sample]:
        """The first sample's values by dotted name."""
        return named_values(self._first)

    @cached_property
    def ragged(self) -> list[str]:
        return sorted({*self._declared_ragged, *offered.ragged_fields(self.dataset)})

    @property
    def sequences(self) -> list[str]:
        values = self.sample.items()
        return [name for name, v in values if isinstance(v, list) or getattr(v, "shape", None)]

    def varying(self, key: str, scans: bool, axes: Axes = 0) -> list[str]:
        """The fields whose length varies. Unless `scans`, only a few samples are compared."""
        if self.ragged or not self.sequences or self._columns:
            return self.ragged
        if scans:
            table = self._sequence_lengths(key, axes)
            return [name for name, lengths in table.items() if lengths.min() < lengths.max()]
        rows = None
        if not isinstance(self.dataset, data.IterableDataset):
            rows = permutation(len(self.dataset), 0)[:_COMPARED].tolist()
        samples = list(map(named_values, self._read(self.dataset, _COMPARED, rows)))

        def lengths(name: str) -> set[int]:
            return {length_along(axis_of(axes, name), s[name]) if name in s else 0 for s in samples}

        return [name for name in self.sequences if len(lengths(name)) > 1]

    @cached_property
    def label(self) -> str | None:
        return label_field(self._first)

    def values_at(self, field: str, rows: list[int]) -> list[Sample]:
        """The field's value in these rows, leaving out samples that are skipped."""
        return [
            _scalar(named_values(each)[field]) for each in self._read(self.dataset, len(rows), rows)
        ]

    def offered_labels(self) -> np.ndarray | None:
        return offered.labels(self.dataset)

    def at_hand(self, field: str) -> np.ndarray | None:
        """The field's value in every row, if it is held in an array."""
        return offered.column(self.dataset, field)

    def column(self, key: str, field: ColumnRef) -> np.ndarray:
        """Every row's value. `field` names a field or an attribute, or is itself the values."""
        if not isinstance(field, str | int):
            return given_column(key, field, len(self.dataset))
        found = self.at_hand(name := str(field))
        if found is None and not self.has(name):
            found = offered.attribute(self.dataset, name)
        return self._scan(key, (name,)) if found is None else found

    def longest(self, key: str, names: Sequence[str], axes: Axes = 0) -> Indices:
        """For each row, the greatest length among these fields."""
        if not names:
            raise ConfigError(
                "The samples have no list, array or tensor field to take a length from.\n"
                f"Give the lengths with {key}."
            )
        measures = [self._columns[name].lengths for name in names if name in self._columns]
        if len(measures) == len(names) and all(measures):
            return np.max([measure() for measure in measures if measure], axis=0)
        require_fields(names, [(name,) for name in self.sequences])
        table = self._sequence_lengths(key, axes)
        return np.max([table[name] for name in names], axis=0)

    @cached_property
    def _columns(self) -> dict[str, Column]:
        with suppress(NotArrays):
            return {dotted(path): each for path, each in flat_columns(columns_of(self.dataset))}
        return {}

    def _sequence_lengths(self, key: str, axes: Axes) -> dict[str, Indices]:
        names = tuple(self.sequences)
        found = self._scan(key, names, tuple(axis_of(axes, name) for name in names))
        return dict(zip(names, found.reshape(len(self.dataset), -1).T))

    def has(self, field: str) -> bool:
        return field in self.sample

    def measured(
        self, measure: Callable[[Sample], Measure], title: str, rows: list[int] | None = None
    ) -> dict[int, Measure]:
        """The result of `measure` on each sample, by row number. Skipped samples are missing."""
        probe, found = Numbered(self.dataset, measure), {}
        reading: dict[str, Any] = self._reading | {"sampler": rows, "collate_fn": unchanged}
        with (
            DataLoader[Batch](probe, 64, seed=0, training=False, **reading) as loader,
            progress_bar(title, len(rows or probe)) as advance,
        ):
            for batch in loader:
                found.update(batch)
                advance(len(batch))
        return found

    def _scan(self, key: str, names: tuple[str, ...], axes: tuple[int, ...] = ()) -> np.ndarray:
        """The fields' values, or their lengths along `axes`."""
        for name in names:
            if not self.has(name):
                raise ConfigError(
                    f"{key}={name} is not a field of the dataset.\n{suggest(name, self.sample)}"
                )
        if (names, axes) not in self._scans:
            measure = partial(_measure_fields, names, axes)
            found = self.measured(measure, f"Reading every sample for {key}")
            # Rows that were skipped will be skipped in training too, so any value will do.
            filler = next(iter(found.values()))
            rows = [found.get(row, filler) for row in range(len(self.dataset))]
            try:
                self._scans[names, axes] = offered.to_array(rows)
            except ValueError:  # of unequal lengths, so there is not one value for each row
                self._scans[names, axes] = np.empty((len(rows), 0))
        return self._scans[names, axes]


def given_column(key: str, values: object, rows: int) -> np.ndarray:
    """Values that the user gave for the setting `key`, as an array with one for each row."""
    column = offered.to_array(values)
    if len(column) != rows:
        raise ConfigError(
            f"{key} has {len(column)} values, but the dataset has {rows} rows.\n"
            "Give one for each row, or name a field."
        )
    return column


class Numbered(Transformed):
    """Pairs each value with its row number, because a batch does not show the skipped rows."""

    __getitems__ = None

    def __getitem__(self, index: int) -> Sample:
        value = super().__getitem__(index)
        return None if value is None else (index, value)


def _measure_fields(names: Sequence[str], axes: Sequence[int], sample: Sample) -> list[Sample]:
    values = map(named_values(sample).__getitem__, names)
    return list(map(length_along, axes, values) if axes else map(_scalar, values))


def label_field(sample: Sample) -> str | None:
    """The field that is the label unless the user names another."""
    names = [str(key) for key in keys_of(sample) or ()] if "" not in named_values(sample) else []
    lowered = {name.lower(): name for name in names}
    by_name = next((lowered[name] for name in LABEL_NAMES if name in lowered), None)
    return by_name or (names[1] if isinstance(sample, tuple | list) and len(names) > 1 else None)


def named_values(sample: Sample) -> dict[str, Sample]:
    """A sample's values by dotted name, such as "0" or "features.numeric"."""
    return {dotted(path): value for path, value in _leaves(sample, ())}


def _leaves(value: Sample, path: Path) -> Iterator[tuple[Path, Sample]]:
    keys = keys_of(value)
    if keys is None or (isinstance(value, list) and (path or all(map(np.isscalar, value)))):
        yield path, value
    else:
        for key in keys:
            yield from _leaves(part_of(value, key), (*path, key))


def _scalar(value: Sample) -> Sample:
    if isinstance(value, torch.Tensor | np.ndarray):
        return value.item() if np.prod(value.shape) == 1 else value.tolist()
    return value


def unchanged(value: Sample) -> Sample:
    return value
