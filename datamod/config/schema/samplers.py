"""The keys of the sampler and batch_sampler groups."""

from dataclasses import dataclass
from typing import Annotated, Any

from datamod.config.schema.base import Column, Count, NonNegative, Option
from datamod.config.value_types import Rows, Rule, Target

DEFAULT_BATCH_SIZE = 32


@dataclass
class AutoSampler(Option):
    """Shuffled, unless loader.shuffle is false."""


@dataclass
class Sequential(Option):
    """Every training row once, in order."""


@dataclass
class Random(Option):
    """A new shuffle each epoch, or independent draws."""

    replacement: bool = False
    num_samples: Count | None = None


@dataclass
class Weighted(Option):
    """Draws by weight; balances the classes unless weights are given."""

    weights: Column | dict[Any, float] | None = None
    by: Column | None = None
    power: NonNegative = 1.0
    replacement: bool = True
    num_samples: Count | None = None


@dataclass
class Subset(Option):
    """Some of the training rows, shuffled."""

    indices: Rows | Annotated[float, Rule(lambda n: 0 < n <= 1, "a share up to 1")] | None = None
    share: Annotated[float, Rule(lambda n: 0 < n <= 1, "above 0 and at most 1")] | None = None


@dataclass
class Mixture(Option):
    """Gives each dataset of a ConcatDataset its share of the epoch."""

    shares: list[NonNegative] | None = None
    num_samples: Count | None = None


@dataclass
class Custom(Option):
    """Your own."""

    source: Target = None


@dataclass
class NoBatchSampler(Option):
    """Batches follow from sampler and loader.batch_size."""


@dataclass
class Batching(Option):
    sampler: Any = None  # an option of the sampler group
    drop_last: bool = False


@dataclass
class Fixed(Batching):
    """Batches of one size."""

    batch_size: Count = DEFAULT_BATCH_SIZE


@dataclass
class Bucket(Fixed):
    """Batches of one size whose rows are of similar length."""

    by: Column | None = None


@dataclass
class TokenBudget(Batching):
    """Batches whose padded size stays within max_tokens."""

    max_tokens: Count = 4096
    truncate: bool = False
    by: Column | None = None


@dataclass
class PerClass(Batching):
    """Batches of several classes with the same number of rows each."""

    classes: Count = 8
    rows: Count = 4
    by: Column | None = None


@dataclass
class CustomBatching(Option):
    """Your own."""

    source: Target = None
    sampler: Any = None
