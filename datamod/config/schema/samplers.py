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
from datamod.config.value_types import RowList, Rule, Target, fits

DEFAULT_BATCH_SIZE = 32
Shares = list[NonNegative] | dict[str, NonNegative]


def _is_schedule(value: object) -> bool:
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
    """Shuffled, unless `loader.shuffle=false`.

    Shards that are remote or exceed their cache are drawn as by `blocks`.
    """


@dataclass
class SequentialOptions(Options):
    """Every training row once, in order."""


@dataclass
class RandomOptions(Options):
    """A new shuffle each epoch, or independent draws."""

    replacement: bool = False
    """Draw each row independently, so that rows may repeat."""
    num_samples: Count | None = None
    """The draws in an epoch. Unset, one for each training row."""


@dataclass
class WeightedOptions(Options):
    """Draws by weight. It balances the classes unless `weights` is set."""

    weights: ColumnRef | dict[Any, float] | None = None
    """A column; a weight for each class, as in `[1,5]` or `{rare:5}`; or one for each row of the
    dataset or of the training split."""
    by: ColumnRef | None = None
    """The column of classes, if it is not the label."""
    power: NonNegative = 1.0
    """The weights are raised to it, so 0.5 softens the balance and 0 removes it."""
    replacement: bool = True
    """Without it, the weights only decide the order, unless `num_samples` is small."""
    num_samples: Count | None = None
    """The draws in an epoch. Unset, one for each training row that can be drawn."""


@dataclass
class BlocksOptions(Options):
    """A shuffle that keeps to a few blocks of shards at a time.

    It draws by weight if `weights`, `by` or `power` is set.
    """

    described_in = (WeightedOptions,)

    lanes: Annotated[int, Rule(lambda n: 1 <= n <= 1 << 16, "from 1 to 65,536")] | None = None
    """The runs of blocks that draws take in turn. Ranks keep to their own blocks if their number
    divides it. Unset, 48 unless blocks are large."""
    window: Annotated[int, Rule(lambda n: 1 <= n <= 1 << 20, "from 1 to 1,048,576")] | None = None
    """The blocks that each lane has open. Unset, up to 16, within about half of
    `dataset.cache_limit`."""
    weights: ColumnRef | dict[Any, float] | None = None
    by: ColumnRef | None = None
    power: NonNegative | None = None
    num_samples: Count | None = None


@dataclass
class SubsetOptions(Options):
    """The same part of the training rows in every epoch, shuffled. It needs one of its keys."""

    indices: RowList | Annotated[float, Rule(lambda n: 0 < n <= 1, "a share up to 1")] | None = None
    """The dataset's row numbers, as a list or a file. Held-out ones are left out, with a
    warning."""
    share: Annotated[float, Rule(lambda n: 0 < n <= 1, "above 0 and at most 1")] | None = None
    """A random share of the training rows, above 0 and at most 1."""

    def faults(self, key: str) -> Iterator[str]:
        if self.indices is None and self.share is None:
            yield f"{key}=subset needs rows.\nAdd {key}.indices=[0,1,2] or {key}.share=0.1."
        yield from both_choose_rows(self, key, "indices", "share")


@dataclass
class MixtureOptions(Options):
    """Gives each part of a mixture, or dataset of a ConcatDataset, its share."""

    shares: Shares | None = None
    """A number for each part, by name or in order; only the ratios matter. Setting it chooses this
    option. Unset, a mixture gives each row once, and a ConcatDataset's datasets get equal
    shares."""
    num_samples: Count | None = None
    """The draws in an epoch. Unset, the training rows of all parts."""
    schedule: Schedule | None = None
    """Later shares, as in `[{after:32000,shares:{web:1,chats:4}}]`. `after` counts all ranks' draws
    from the start of the run."""
    unit: Literal["tokens", "rows"] | None = None
    """What the shares count: `tokens` or `rows`. Unset, tokens for text without a label column."""

    def faults(self, key: str) -> Iterator[str]:
        starts = [entry["after"] for entry in self.schedule or ()]
        if starts != sorted(set(starts)):
            yield f"{key}.schedule changes after {starts} draws.\nMake those numbers rise."


@dataclass
class CustomSamplerOptions(CustomOptions):
    """Your own."""

    source: Target = None
    """A sampler, or a `_target_` that gets the training rows as its first missing argument and
    yields positions among them."""


@dataclass
class NoBatchSamplerOptions(Options):
    """Batches follow from `sampler` and `loader.batch_size`."""


@dataclass
class BatchingOptions(Options):
    """The keys that every batch sampler has."""

    sampler: Any = None
    """The sampler that draws the rows, with its keys below it."""
    drop_last: bool = False
    """Leave out training batches that are not full."""


@dataclass
class FixedOptions(BatchingOptions):
    """Batches of one size."""

    batch_size: Count = DEFAULT_BATCH_SIZE
    """The rows in each rank's batch."""


@dataclass
class BucketOptions(FixedOptions):
    """Batches of one size whose rows are of similar length."""

    by: ColumnRef | None = None
    """A sequence field, or a column of lengths. Unset, a row's longest field among those that
    vary."""


@dataclass
class TokenBudgetOptions(BatchingOptions):
    """Batches of rows of similar length, whose padded size stays within a budget."""

    described_in = (BucketOptions,)

    max_tokens: Count = 4096
    """The most that rows × padded length may be."""
    truncate: bool = False
    """Cut a row that is over the budget, which is otherwise an error."""
    by: ColumnRef | None = None


@dataclass
class PerClassOptions(BatchingOptions):
    """Batches of several classes with the same number of rows each.

    The rows of small classes repeat.
    """

    classes: Count = 8
    """The classes in a batch."""
    rows: Count = 4
    """The rows of each."""
    by: ColumnRef | None = None
    """The column of classes, if it is not the label."""


@dataclass
class GroupedOptions(FixedOptions):
    """Batches whose rows are of one group. It needs `by`."""

    by: ColumnRef | None = None
    """A column, `part` for a mixture's parts, or `aspect` for the images' proportions."""
    multiple_of: Count | None = None
    """Under `by=aspect`, what the images' sides are multiples of. Unset, 32 for a size of 224, and
    64 for 512."""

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

    source: Target = None
    """A batch sampler, or its `_target_` and arguments."""
    sampler: Any = None
    """The sampler that the source's argument `sampler` gets."""
