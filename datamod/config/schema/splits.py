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
    """Validation's share, such as `0.1`, or count; 0 turns it off. Unset, a fifth, unless the data
    has its own."""
    test: SplitSize | None = None
    """The test's share or count. Unset, none but the data's own."""
    seed: int = 0
    """Decides the split; the root `seed` does not."""
    stratify: bool | None = None
    """Keep each class's share on every side. Unset, where possible; `true` insists."""
    blocks: bool | None = None
    """Of shards, hold out rows that lie together. Unset, true over 10 GB."""

    def faults(self, key: str) -> Iterator[str]:
        yield from _leaves_no_training_rows(self.val, self.test)
        if self.blocks and self.stratify:
            yield conflict(
                "split.stratify=true trades single rows, but split.blocks=true keeps them together",
                "Remove split.stratify; the classes still keep their shares",
            )


@dataclass
class GroupOptions(Options):
    """Whole groups, so that none is on two sides. It needs `by`."""

    described_in = (HoldoutOptions,)

    by: ColumnRef | None = None
    """The column of groups, or `similar` for near copies of images or texts."""
    val: SplitSize | None = None
    test: SplitSize | None = None
    seed: int = 0

    def faults(self, key: str) -> Iterator[str]:
        yield from _needs_a_column(self.name, self.by)
        yield from _leaves_no_training_rows(self.val, self.test)


@dataclass
class HashOptions(Options):
    """Rows by a hash of their key, so that added data moves none.

    `val` and `test` must be shares.
    """

    described_in = (HoldoutOptions,)

    by: ColumnRef | None = None
    """The column of keys. Only shards can do without, and then go by each row's file and place."""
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
    """The latest rows. Equal times stay on one side."""

    described_in = (HoldoutOptions,)

    by: ColumnRef | None = None
    """The column of numbers, dates or ISO text. A series has its own."""
    val: SplitSize | None = None
    test: SplitSize | None = None
    cutoff: Any = None
    """When validation starts, in place of `val`."""
    test_cutoff: Any = None
    """When the test starts, in place of `test`."""
    gap: Whole | Duration = 0
    """What is left out before each held-out part: a time such as `12h` or `7d`, or a number of
    distinct times."""

    def faults(self, key: str) -> Iterator[str]:
        yield from _needs_a_column(self.name, self.by)
        yield from both_choose_rows(self, key, "val", "cutoff")
        yield from both_choose_rows(self, key, "test", "test_cutoff")
        yield from _leaves_no_training_rows(self.val, self.test)


@dataclass
class KFoldOptions(Options):
    """One fold of a cross-validation."""

    described_in = (HoldoutOptions,)

    folds: Annotated[int, Rule(lambda n: n >= 2, "2 or more")] = 5
    """Their number, 2 or more."""
    fold: Whole = 0
    """The one to validate on, from 0."""
    test: SplitSize | None = None
    seed: int = 0
    stratify: bool | None = None
    by: ColumnRef | None = None
    """A column of groups to keep whole, or `similar` for near copies."""

    def faults(self, key: str) -> Iterator[str]:
        if self.fold >= self.folds:
            yield conflict(
                f"split.fold={self.fold} does not exist with split.folds={self.folds}",
                f"Choose a fold from 0 to {self.folds - 1}",
            )


@dataclass
class GivenOptions(Options):
    """Rows that you assign by their numbers, with `by` or with `path`; or else the dataset's own
    parts.
    """

    train: RowList | None = None
    """Row numbers, as a list or a .npy, JSON or text file. Unset, the rest."""
    val: RowList | None = None
    """The same for validation."""
    test: RowList | None = None
    """The same for the test."""
    by: ColumnRef | None = None
    """A column that says train, val or test."""
    path: Location | None = None
    """The `split.npz` of a run, or of `DataModule.save_split`."""

    def faults(self, key: str) -> Iterator[str]:
        for part in ("train", "val", "test"):
            yield from both_choose_rows(self, key, part, "by")
            yield from both_choose_rows(self, key, part, "path")
        yield from both_choose_rows(self, key, "by", "path")


def _needs_a_column(name: str, by: object) -> Iterator[str]:
    if by is None:
        yield f"split={name} needs a column.\nName the one with the {name}s in split.by."


def _leaves_no_training_rows(val: float | None, test: float | None) -> Iterator[str]:
    if sum(share for share in (val, test) if isinstance(share, float)) >= 1:
        yield conflict(
            f"split.val={val} and split.test={test} leave the training split empty",
            "Make them add up to less than 1",
        )
