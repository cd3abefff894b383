"""The labels of a dataset of files: classes or quantities (regression targets), and missing
labels."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from datamod.aliases import Cell
from datamod.epoch.splits import Parts
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices

_MANY_CLASSES = 20  # above this, values must repeat to be guessed to be classes
_MAX_CLASSES = 1_000_000


class MultiLabelInfo(NamedTuple):
    """Describes a label that has several values in each row: tags, or quantities."""

    names: list[str]
    multilabel: bool  # each value is 0 or 1, and not a quantity
    separator: str | None = None  # between the tags, if they share a cell


@dataclass(frozen=True)
class Labels:
    """Every row's label, and which rows have none."""

    values: np.ndarray  # for each row its class's number, or else its quantity; 0 if it has none
    classes: list[Cell] | None  # the class names; None for quantities and for several values
    missing: Indices = field(default_factory=lambda: np.empty(0, np.int64))
    several: MultiLabelInfo | None = None

    @property
    def is_multilabel(self) -> bool:
        return self.several is not None and self.several.multilabel

    @property
    def names(self) -> list[Cell] | None:
        """The names of its classes, also for a multi-label. None for quantities."""
        return self.several.names if self.several and self.is_multilabel else self.classes

    def renumbered(self, names: list[Cell]) -> "Labels":
        """The same labels, numbered by `names`, which must include all of their classes."""
        places = {str(name): place for place, name in enumerate(names)}
        codes = np.array([places[str(name)] for name in self.names or ()])
        if self.several is None:
            values = codes[self.values]
            values[self.missing] = 0
            return Labels(values, names, self.missing)
        values = np.zeros((len(self.values), len(names)), np.float32)
        values[:, codes] = self.values
        return Labels(values, None, self.missing, self.several._replace(names=names))

    def rarest(self, rows: Indices) -> Indices:
        """For a multi-label, the class of each row that is rarest among `rows`.

        A row with no class gets the number of classes. Splits and samplers stratify by the result,
        which protects the rarest classes.
        """
        count = self.values.shape[1]
        codes = np.full(len(self.values), count)
        is_counted = np.isin(np.arange(len(codes)), rows)[:, None]
        for code in np.argsort(-self.values.sum(0, where=is_counted), kind="stable"):
            codes[self.values[:, code] > 0] = code
        return codes

    @classmethod
    def of(
        cls,
        column: np.ndarray,
        count: int | None = None,
        known: list[Cell] | None = None,
        absent: np.ndarray | None = None,
        parts: Parts | None = None,
    ) -> "Labels":
        """A column's labels. Its values decide if they are classes, unless `count` or `known` does.

        `count` is dataset.num_classes, and `known` are a checkpoint's classes. `absent` marks the
        rows that have no label; NaN does so too, and so does -1 where training lacks it.
        """
        absent = np.zeros(len(column), bool) if absent is None else absent
        if column.dtype.kind == "f":
            absent = absent | np.isnan(column).reshape(len(column), -1).any(axis=1)
        hidden = _hidden(column, known, parts) & ~absent
        classes = _classes(column[~absent & ~hidden], count) if known is None else known
        if classes is None:
            _require_float32(column, absent)
            for rows in (parts or {}).values():  # a quantity may be -1, but not in a whole part
                hidden[rows] &= (hidden | absent)[rows].all()
        absent = absent | hidden
        present, missing = column[~absent], np.flatnonzero(absent)
        values = np.zeros(column.shape, np.float32 if classes is None else np.int64)
        values[~absent] = present if classes is None else _codes(present, classes)
        return cls(values, classes, missing)


def _hidden(column: np.ndarray, known: list[Cell] | None, parts: Parts | None) -> np.ndarray:
    """Marks the labels that are withheld as -1 or "", unless training has that value too."""
    trained = known or (column[parts["train"]] if parts and "train" in parts else column)
    hidden = np.zeros(len(column), bool)
    if column.dtype.kind in "ifOU" and column.ndim == 1:
        for mark in ("-1", "") if column.dtype.kind in "OU" else (-1,):
            if mark not in trained:
                hidden |= column == mark
    return hidden


def _require_float32(column: np.ndarray, absent: np.ndarray) -> None:
    if column.dtype.kind != "f":
        return
    overflows = np.isfinite(column) & (np.abs(column) > np.finfo(np.float32).max)
    if len(rows := np.flatnonzero(overflows.reshape(len(column), -1).any(axis=1) & ~absent)):
        raise ConfigError(
            f"Row {rows[0]} has the label {column[rows[0]]}, which is too large for float32.\n"
            "Mend it, or make it NaN to leave the row out."
        )


def _classes(labels: np.ndarray, count: int | None) -> list[Cell] | None:
    """The sorted classes, or None if the labels are quantities. `count` is dataset.num_classes."""
    is_text = labels.dtype.kind in "OUST"
    if is_text and count == 0:
        raise ConfigError(
            f"dataset.num_classes=0 asks for regression, but the label holds text such as "
            f"{str(labels[0])!r}.\nRemove it, or choose a column of numbers with dataset.label."
        )
    if count == 0 or labels.ndim != 1:
        return None
    distinct = sorted(set(labels.tolist())) if is_text else np.unique(labels).tolist()
    is_whole = not is_text and bool(np.all(np.isfinite(labels) & (labels == np.round(labels + 0))))
    if is_whole and labels.dtype.kind == "f":
        distinct = [int(value) for value in distinct]
    if count is None and not is_text and not (is_whole and _look_like_classes(distinct, labels)):
        return None
    if count is not None and count != len(distinct):
        if is_whole and all(0 <= value < count <= _MAX_CLASSES for value in distinct):
            return list(range(count))
        raise ConfigError(
            f"dataset.num_classes={count}, but the label has {len(distinct)} values, from "
            f"{distinct[0]!r} to {distinct[-1]!r}.\nSet it to {len(distinct)}, or remove it."
        )
    if count is None and len(distinct) > min(max(_MANY_CLASSES, len(labels) // 2), _MAX_CLASSES):
        raise ConfigError(
            f"The label has {len(distinct):,} different texts in {len(labels):,} rows, such as "
            f"{distinct[0]!r}, which is too many for classes.\nChoose another dataset.label, or "
            f"confirm it with dataset.num_classes={len(distinct)}."
        )
    return distinct


def _look_like_classes(distinct: list[int], labels: np.ndarray) -> bool:
    """Whether integers look like class ids: few distinct values, or consecutive from 0 or 1."""
    repeats = len(distinct) <= max(2, len(labels) // 2)
    is_numbering = bool(distinct) and (
        distinct[0] in (0, 1) and distinct[-1] - distinct[0] + 1 == len(distinct)
    )
    return (is_numbering and len(distinct) <= _MANY_CLASSES) or (
        repeats and (is_numbering or len(distinct) <= _MANY_CLASSES)
    )


def _codes(labels: np.ndarray, classes: list[Cell]) -> Indices:
    places = {value: place for place, value in enumerate(classes)}
    try:
        return np.fromiter(map(places.__getitem__, labels.tolist()), np.int64, len(labels))
    except KeyError as error:
        raise ConfigError(
            f"The label {error.args[0]!r} is none of the classes that the checkpoint was trained "
            f"on.\n{suggest(error.args[0], classes)}"
        ) from None
