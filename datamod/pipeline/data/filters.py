"""Applies the row filters dataset.where, train_where and exclude, after the split is made."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from typing import Protocol, runtime_checkable

import numpy as np

from datamod.aliases import Cell
from datamod.config.schema.base import FilterOptions, Options
from datamod.datasets.column_names import bare_number, listed
from datamod.datasets.composed import ComposedReader
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, show, suggest
from datamod.indices import Indices, rows_where
from datamod.pipeline.data.checkpoint_record import CheckpointRecord
from datamod.pipeline.data.exclusions import excluded_rows
from datamod.pipeline.data.source import Source
from datamod.pipeline.split import as_times

Stretch = Callable[[int, int], np.ndarray]  # (start, stop) -> a value for each of those rows
_AT_ONCE = 1 << 16  # rows tested at a time


@runtime_checkable
class ReadsStretches(Protocol):
    """A row store that reads a column by ranges of rows, because the whole column is too large."""

    def stretches(self, key: str, name: str) -> Stretch: ...


def filtered_columns(option: Options) -> list[str]:
    if not isinstance(option, FilterOptions):
        return []
    return [*(option.where or ()), *(option.train_where or ())]


def filtered(parts: Parts, source: Source, record: CheckpointRecord | None) -> Parts:
    """The splits without the rows that the filters leave out. No row changes its split.

    dataset.exclude is ignored if the data is not what the checkpoint was trained on.
    """
    option = source.option
    if not isinstance(option, FilterOptions):
        return parts
    if source.is_stream and (option.where or option.train_where or option.exclude):
        raise ConfigError(
            "dataset.where, train_where and exclude choose rows by their numbers, and a stream has "
            "none.\nFilter inside the stream."
        )
    is_own = is_own_data(record)
    parts = _matching(parts, source, "dataset.where", option.where, is_own)
    if option.train_where:
        key, train = "dataset.train_where", {"train": parts["train"]}
        parts = parts | _matching(train, source, key, option.train_where, is_own)
    excluded = np.arange(0)
    if option.exclude is not None and is_own:
        parts = without(parts, excluded := excluded_rows(option.exclude, [source]))
    _require_faults_left_out(source, excluded)
    return parts


def excuse_gaps(source: Source, columns: Iterable[str | int]) -> None:
    """Allows missing values in these columns, in the rows that dataset.where leaves out."""
    where = source.option.where if isinstance(source.option, FilterOptions) else None
    for name in {*columns}.intersection(() if source.is_stream else where or ()):
        is_gap = _condition(source, "dataset.where", str(name), None)
        gaps = np.concatenate([a + np.flatnonzero(is_gap(a, b)) for a, b in _spans(source.size)])
        source.excused[name] = rows = np.setdiff1d(gaps, _still_in(source, gaps))
        if hasattr(source.store, "unused"):
            source.store.unused = np.union1d(source.store.unused, rows)


def matching(parts: Parts, source: Source) -> Parts:
    """The rows that dataset.where keeps, without the check that its values occur."""
    conditions = source.option.where if isinstance(source.option, FilterOptions) else None
    return _matching(parts, source, "dataset.where", conditions, is_own=False)


def is_own_data(record: CheckpointRecord | None) -> bool:
    """Whether this is the data that the run trains on, or that its checkpoint was trained on."""
    return record is None or record.saved is None or record.is_training_data


def without(parts: Parts, rows: Indices) -> Parts:
    """The parts without the ascending `rows` that dataset.exclude lists."""

    def keeps(start: int, stop: int) -> np.ndarray:
        is_kept = np.ones(stop - start, bool)
        is_kept[rows[slice(*rows.searchsorted([start, stop]))] - start] = False
        return is_kept

    return _kept(parts, keeps, "dataset.exclude")


def _matching(
    parts: Parts, source: Source, key: str, conditions: Mapping[str, object] | None, is_own: bool
) -> Parts:
    for name, condition in (conditions or {}).items():
        test = _condition(source, key, name, condition)
        if is_own:
            test.require_known_values(source.size)
        parts = _kept(parts, test, f"{key}.{name}={show(condition)}")
    return parts


def _condition(source: Source, key: str, name: str, condition: object) -> "_Condition":
    # The name "label" also stands for the label's column, whatever that is called.
    is_label = name == "label" and name not in source.reader.column_names
    if isinstance(source.store, ReadsStretches) and not is_label:
        return _Condition(f"{key}.{name}", condition, source.store.stretches(key, name))
    column = source.column_with_gaps(key, name)
    return _Condition(f"{key}.{name}", condition, lambda start, stop: column[start:stop])


def _require_faults_left_out(source: Source, excluded: Indices) -> None:
    """Raises for a row that the reader cannot use, unless a filter leaves it out."""
    if not isinstance(reader := source.reader, ComposedReader):
        return
    for unusable in reader.faulty:
        if len(rows := _still_in(source, np.setdiff1d(unusable.rows, excluded))):
            raise reader.error_of(unusable, int(rows[0]))


def _still_in(source: Source, rows: Indices) -> Indices:
    """The rows among the ascending `rows` that dataset.where keeps."""
    for name, condition in (source.option.where or {}).items():
        if len(rows):
            rows = rows_where(rows, _condition(source, "dataset.where", name, condition))
    return rows


def _spans(size: int) -> list[tuple[int, int]]:
    return [(start, min(start + _AT_ONCE, size)) for start in range(0, size, _AT_ONCE)]


def _kept(parts: Parts, keeps: Stretch, wish: str) -> Parts:
    kept = {part: rows_where(rows, keeps) for part, rows in parts.items()}
    for part, rows in parts.items():
        if len(rows) and not len(kept[part]):
            raise ConfigError(
                f"{wish} leaves none of the {len(rows):,} {part} rows.\nKeep more, or change the "
                "split."
            )
    return kept


class _Condition:
    """One column's condition. Called with a range of rows, it says which of them meet it."""

    def __init__(self, key: str, condition: object, stretch: Stretch) -> None:
        self._key, self._stretch = key, stretch
        self._tests = dict(condition) if isinstance(condition, Mapping) else {"is": condition}

    def __call__(self, start: int, stop: int) -> np.ndarray:
        column, holds = self._stretch(start, stop), np.ones(stop - start, bool)
        if column.ndim != 1:
            raise ConfigError(f"{self._key} has several values in a row.\nChoose another column.")
        for test, given in self._tests.items():
            if test in ("min", "max"):
                values, bound = self._ordered(column, given)
                holds &= values >= bound if test == "min" else values <= bound
            else:
                equal = [self._equals(column, value) for value in listed(given) or [None]]
                holds &= np.any(equal, axis=0) == (test == "is")
        return holds

    def require_known_values(self, size: int) -> None:
        """Refuses a value that no row has, as it is most likely misspelt."""
        named = [*listed(self._tests.get("is")), *listed(self._tests.get("not"))]
        unseen = [value for value in named if value is not None]
        for span in _spans(size):
            if not unseen:
                return
            column = self._stretch(*span)
            unseen = [value for value in unseen if not self._equals(column, value).any()]
        if unseen:
            hint = suggest(unseen[0], sorted({*map(str, column.tolist())}))
            raise ConfigError(f"{self._key} names {show(unseen[0])}, which no row has.\n{hint}")

    def _equals(self, column: np.ndarray, value: Cell) -> np.ndarray:
        """Which cells equal the value. None matches the missing ones."""
        if value is None:
            return (column != column) | (column == None)  # noqa: E711
        if column.dtype.kind not in "OUS":
            values, wanted = self._ordered(column, value)
            return values == wanted
        if isinstance(value, str):
            return column == value
        # YAML has parsed as a number or a boolean what the file holds as text, such as 007 or True.
        spelled = bare_number(str(value).lower())
        words = {word for word in set(column.tolist()) if bare_number(str(word).lower()) == spelled}
        return np.fromiter(map(words.__contains__, column.tolist()), bool, len(column))

    def _ordered(self, column: np.ndarray, value: Cell) -> tuple[np.ndarray, Cell]:
        """The column and the value in comparable types: both numbers, or both times."""
        if column.dtype.kind in "OUS":
            raise ConfigError(
                f"{self._key} is text, which has no min or max.\nList its values, or write all its "
                "cells as numbers or as ISO dates."
            )
        if column.dtype.kind == "M" and isinstance(value, str):
            return column, as_times(self._key, np.array([value]))[0]
        number = _as_number(value) if isinstance(value, str) else value
        if column.dtype.kind != "M" and isinstance(number, int | float):
            if number % 1:  # so that 0.1 matches a cell that was stored as float32
                column = np.where(column == np.float32(number), number, column.astype(float))
            return column, number
        kind = "a date such as 2024-01-31" if column.dtype.kind == "M" else "a number"
        raise ConfigError(f"{self._key} cannot be compared with {show(value)}.\nGive {kind}.")


def _as_number(text: str) -> float | None:
    """The number or boolean that a cell with this text, such as "yes", would be; or None."""
    import pyarrow as pa

    from datamod.datasets.tables.io.sheet import Sheet

    sheet = Sheet.of(pa.table({"cell": [text]}))
    for kind in ("numeric", "boolean"):
        with suppress(ConfigError):
            return sheet.values("cell", kind)[0].as_py()
    return None
