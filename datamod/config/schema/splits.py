"""The keys of the split group."""

from dataclasses import dataclass
from typing import Annotated, Any

from datamod.config.schema.base import Column, Location, Option, Size, Whole
from datamod.config.value_types import Rows, Rule

DEFAULT_VAL_SHARE = 0.2


@dataclass
class Holdout(Option):
    """Random rows, stratified where there are class labels."""

    val: Size | None = None
    test: Size | None = None
    seed: int = 0
    stratify: bool | None = None


@dataclass
class Group(Option):
    """Whole groups, so that none is on two sides."""

    by: Column | None = None
    val: Size | None = None
    test: Size | None = None
    seed: int = 0


@dataclass
class Time(Option):
    """The latest rows by a column's values."""

    by: Column | None = None
    val: Size | None = None
    test: Size | None = None
    cutoff: Any = None
    test_cutoff: Any = None


@dataclass
class KFold(Option):
    """One fold of a cross-validation."""

    folds: Annotated[int, Rule(lambda n: n >= 2, "2 or more")] = 5
    fold: Whole = 0
    test: Size | None = None
    seed: int = 0
    stratify: bool | None = None
    by: Column | None = None


@dataclass
class Given(Option):
    """Rows that you have assigned, or the dataset's own parts."""

    train: Rows | None = None
    val: Rows | None = None
    test: Rows | None = None
    by: Column | None = None
    path: Location | None = None
