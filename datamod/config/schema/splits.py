"""The keys of the split group."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any

from datamod.config.schema.base import (
    ColumnRef,
    Duration,
    Location,
    Options,
    Share,
    SplitSize,
    Whole,
    both_choose_rows,
)
from datamod.config.value_types import RowList, Rule
from datamod.errors import conflict

DEFAULT_VAL_SHARE = 0.2


@dataclass
class HoldoutOptions(Options):
    """Random rows, stratified where there are class labels."""

    val: SplitSize | None = None
    test: SplitSize | None = None
    seed: int = 0
    stratify: bool | None = None
    blocks: bool | None = None  # of shards, rows that lie together; by default if they are large

    def faults(self, key: str) -> Iterator[str]:
        yield from _leaves_no_training_rows(self.val, self.test)
        if self.blocks and self.stratify:
            yield conflict(
                "split.stratify=true trades single rows, but split.blocks=true keeps them together",
                "Remove split.stratify; the classes still keep their shares",
            )


@dataclass
class GroupOptions(Options):
    """Whole groups, so that none is on two sides."""

    by: ColumnRef | None = None
    val: SplitSize | None = None
    test: SplitSize | None = None
    seed: int = 0

    def faults(self, key: str) -> Iterator[str]:
        yield from _needs_a_column(self.name, self.by)
        yield from _leaves_no_training_rows(self.val, self.test)


@dataclass
class HashOptions(Options):
    """Rows by a hash of their key, so that they stay on their side when data is added."""

    by: ColumnRef | None = None
    val: Share | None = None
    test: Share | None = None
    seed: int = 0

    def faults(self, key: str) -> Iterator[str]:
        is_default = self.val is None and self.test is not None
        yield from _leaves_no_training_rows(
            DEFAULT_VAL_SHARE if is_default else self.val, self.test
        )


@dataclass
class TimeOptions(Options):
    """The latest rows by a column's values."""

    by: ColumnRef | None = None
    val: SplitSize | None = None
    test: SplitSize | None = None
    cutoff: Any = None
    test_cutoff: Any = None
    gap: Whole | Duration = 0  # what is left out before each held-out part

    def faults(self, key: str) -> Iterator[str]:
        yield from _needs_a_column(self.name, self.by)
        yield from both_choose_rows(self, key, "val", "cutoff")
        yield from both_choose_rows(self, key, "test", "test_cutoff")
        yield from _leaves_no_training_rows(self.val, self.test)


@dataclass
class KFoldOptions(Options):
    """One fold of a cross-validation."""

    folds: Annotated[int, Rule(lambda n: n >= 2, "2 or more")] = 5
    fold: Whole = 0
    test: SplitSize | None = None
    seed: int = 0
    stratify: bool | None = None
    by: ColumnRef | None = None

    def faults(self, key: str) -> Iterator[str]:
        if self.fold >= self.folds:
            yield conflict(
                f"split.fold={self.fold} does not exist with split.folds={self.folds}",
                f"Choose a fold from 0 to {self.folds - 1}",
            )


@dataclass
class GivenOptions(Options):
    """Rows that you have assigned, or the dataset's own parts."""

    train: RowList | None = None
    val: RowList | None = None
    test: RowList | None = None
    by: ColumnRef | None = None
    path: Location | None = None

    def faults(self, key: str) -> Iterator[str]:
        for part in ("train", "val", "test"):
            yield from both_choose_rows(self, key, part, "by")
            yield from both_choose_rows(self, key, part, "path")
        yield from both_choose_rows(self, key, "by", "path")


def _needs_a_column(name: str, by: Any) -> Iterator[str]:
    if by is None:
        yield f"split={name} needs a column.\nName the one with the {name}s in split.by."


def _leaves_no_training_rows(val: float | None, test: float | None) -> Iterator[str]:
    if sum(share for share in (val, test) if isinstance(share, float)) >= 1:
        yield conflict(
            f"split.val={val} and split.test={test} leave the training split empty",
            "Make them add up to less than 1",
        )
