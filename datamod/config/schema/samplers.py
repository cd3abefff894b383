"""The keys of the sampler and batch_sampler groups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from datamod.config.schema.base import (
    ColumnRef,
    Count,
    CustomOptions,
    NonNegative,
    Options,
    both_choose_rows,
)
from datamod.config.value_types import RowList, Rule, fits

DEFAULT_BATCH_SIZE = 32
Shares = list[NonNegative] | dict[str, NonNegative]


def _is_schedule(value: Any) -> bool:
    return isinstance(value, list | tuple) and all(
        isinstance(entry, Mapping)
        and set(entry) == {"after", "shares"}
        and fits(entry["after"], Count)
        and fits(entry["shares"], Shares)
        for entry in value
    )


Schedule = Annotated[Any, Rule(_is_schedule, "a list such as [{after:50000,shares:{a:1,b:3}}]")]


@dataclass
class AutoSamplerOptions(Options):
    """Shuffled, unless loader.shuffle is false."""


@dataclass
class SequentialOptions(Options):
    """Every training row once, in order."""


@dataclass
class RandomOptions(Options):
    """A new shuffle each epoch, or independent draws."""

    replacement: bool = False
    num_samples: Count | None = None


@dataclass
class WeightedOptions(Options):
    """Draws by weight; balances the classes unless weights are given."""

    weights: ColumnRef | dict[Any, float] | None = None
    by: ColumnRef | None = None
    power: NonNegative = 1.0
    replacement: bool = True
    num_samples: Count | None = None


@dataclass
class BlocksOptions(Options):
    """A shuffle that keeps to a few blocks of shards at a time."""

    lanes: Annotated[int, Rule(lambda n: 1 <= n <= 1 << 16, "from 1 to 65,536")] | None = None
    window: Annotated[int, Rule(lambda n: 1 <= n <= 1 << 20, "from 1 to 1,048,576")] | None = None
    weights: ColumnRef | dict[Any, float] | None = None
    by: ColumnRef | None = None
    power: NonNegative | None = None
    num_samples: Count | None = None


@dataclass
class SubsetOptions(Options):
    """Some of the training rows, shuffled."""

    indices: RowList | Annotated[float, Rule(lambda n: 0 < n <= 1, "a share up to 1")] | None = None
    share: Annotated[float, Rule(lambda n: 0 < n <= 1, "above 0 and at most 1")] | None = None

    def faults(self, key: str) -> Iterator[str]:
        if self.indices is None and self.share is None:
            yield f"{key}=subset needs rows.\nAdd {key}.indices=[0,1,2] or {key}.share=0.1."
        yield from both_choose_rows(self, key, "indices", "share")


@dataclass
class MixtureOptions(Options):
    """Gives each part of a mixture, or dataset of a ConcatDataset, its share."""

    shares: Shares | None = None
    num_samples: Count | None = None
    schedule: Schedule | None = None
    unit: Literal["tokens", "rows"] | None = None

    def faults(self, key: str) -> Iterator[str]:
        starts = [entry["after"] for entry in self.schedule or ()]
        if starts != sorted(set(starts)):
            yield f"{key}.schedule changes after {starts} draws.\nMake those numbers rise."


@dataclass
class CustomSamplerOptions(CustomOptions):
    """Your own."""


@dataclass
class NoBatchSamplerOptions(Options):
    """Batches follow from sampler and loader.batch_size."""


@dataclass
class BatchingOptions(Options):
    """The keys that every batch sampler has."""

    sampler: Any = None  # an option of the sampler group
    drop_last: bool = False


@dataclass
class FixedOptions(BatchingOptions):
    """Batches of one size."""

    batch_size: Count = DEFAULT_BATCH_SIZE


@dataclass
class BucketOptions(FixedOptions):
    """Batches of one size whose rows are of similar length."""

    by: ColumnRef | None = None


@dataclass
class TokenBudgetOptions(BatchingOptions):
    """Batches whose padded size stays within max_tokens."""

    max_tokens: Count = 4096
    truncate: bool = False
    by: ColumnRef | None = None


@dataclass
class PerClassOptions(BatchingOptions):
    """Batches of several classes with the same number of rows each."""

    classes: Count = 8
    rows: Count = 4
    by: ColumnRef | None = None


@dataclass
class GroupedOptions(FixedOptions):
    """Batches whose rows share a column's value, a mixture's part or their images' proportions."""

    by: ColumnRef | None = None
    multiple_of: Count | None = None  # of the images' sides

    @property
    def is_by_aspect(self) -> bool:
        return isinstance(self.by, str) and self.by == "aspect"

    def faults(self, key: str) -> Iterator[str]:
        if self.by is None:
            yield (
                f"{key}=grouped needs to know the groups.\nAdd {key}.by with a column's name, with "
                "part for the parts of a mixture, or with aspect for the proportions of images."
            )
        elif self.multiple_of and not self.is_by_aspect:
            yield f"{key}.multiple_of has no effect without {key}.by=aspect.\nRemove it."


@dataclass
class CustomBatchingOptions(CustomOptions):
    """Your own."""

    sampler: Any = None
