"""The keys of the split group."""

from dataclasses import dataclass
from typing import Annotated, Any

from datamod.config.schema.base import ColumnRef, Location, Options, SplitSize, Whole
from datamod.config.value_types import RowList, Rule

DEFAULT_VAL_SHARE = 0.2


@dataclass
class HoldoutOptions(Options):
    """Random rows, stratified where there are class labels."""

    val: SplitSize | None = None
    test: SplitSize | None = None
    seed: int = 0
    stratify: bool | None = None


@dataclass
class GroupOptions(Options):
    """Whole groups, so that none is on two sides."""

    by: ColumnRef | None = None
    val: SplitSize | None = None
    test: SplitSize | None = None
    seed: int = 0


@dataclass
class TimeOptions(Options):
    """The latest rows by a column's values."""

    by: ColumnRef | None = None
    val: SplitSize | None = None
    test: SplitSize | None = None
    cutoff: Any = None
    test_cutoff: Any = None


@dataclass
class KFoldOptions(Options):
    """One fold of a cross-validation."""

    folds: Annotated[int, Rule(lambda n: n >= 2, "2 or more")] = 5
    fold: Whole = 0
    test: SplitSize | None = None
    seed: int = 0
    stratify: bool | None = None
    by: ColumnRef | None = None


@dataclass
class GivenOptions(Options):
    """Rows that you have assigned, or the dataset's own parts."""

    train: RowList | None = None
    val: RowList | None = None
    test: RowList | None = None
    by: ColumnRef | None = None
    path: Location | None = None
