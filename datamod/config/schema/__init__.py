"""Every option of every group, with its keys, their types and their defaults.

YAML and Python both take their defaults from here. This module must not import torch.
"""

from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, Literal

from datamod.config.kinds import Callback, Rows, Rule, Target
from datamod.config.schema import arrays, images, tables, texts
from datamod.config.schema.base import (
    Column,
    Count,
    Field,
    FieldList,
    NonNegative,
    Open,
    Option,
    Size,
    Whole,
)

DEFAULT_BATCH_SIZE = 32
DEFAULT_VAL_SHARE = 0.2
DEFAULT_EPOCHS = 15  # unless max_steps is set


@dataclass
class Dataset(Option):
    input: Field | None = None
    label: Column | None = None
    num_classes: Whole | None = None


@dataclass
class Digits(Dataset):
    """scikit-learn's 1,797 handwritten digits; no download."""


@dataclass
class CustomDataset(Dataset):
    """Any map-style or iterable dataset."""

    source: Target = None
    val_source: Target = None
    test_source: Target = None
    shard: bool | None = None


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
    path: str | PathLike | None = None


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


@dataclass
class AutoCollate(Option):
    """Stacks, also dataclasses and None, and pads the dataset's ragged columns."""


@dataclass
class DefaultCollate(Option):
    """Exactly what torch's default_collate gives."""


@dataclass
class Pack(Option):
    """Joins sequences end to end, with offsets and position ids."""

    max_length: Count | None = None
    fields: FieldList = None


@dataclass
class Pad(Pack):
    """Pads sequences to the longest in the batch."""

    side: Literal["left", "right"] = "right"
    value: float | dict[Any, float] | None = None  # the tokenizer's padding id, or else 0
    shared: bool = False
    multiple_of: Count = 1
    mask: bool = False
    lengths: bool = False


@dataclass
class AsList(Option):
    """Keeps fields as lists with an entry for each sample."""

    fields: FieldList = None


@dataclass
class CustomCollate(Option):
    """Your own."""

    source: Callback = None


@dataclass
class Transform(Option):
    """Samples as they are, unless train or eval is set."""

    train: Callback | list[Callback] = None
    eval: Callback | list[Callback] = None
    field: Field | None = None
    per: Literal["auto", "sample", "batch"] = "auto"


@dataclass
class ImageNet(Transform):
    """Random resized crops and flips, normalised as for ImageNet; centre crops to evaluate."""

    size: Count = 224


@dataclass
class Cifar(Transform):
    """Small shifts and flips for small images, normalised."""

    size: Count = 32


@dataclass
class Loader(Option):
    """Times the first batches, and starts workers only where they help."""

    batch_size: Count | Literal["none"] | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    num_workers: Whole | Literal["auto"] = "auto"
    prefetch_factor: Count | None = None
    persistent_workers: bool = True
    timeout: NonNegative = 0
    worker_init_fn: Callback = None
    multiprocessing_context: Any = None
    in_order: bool = True
    backend: Literal["auto", "inline", "thread", "process"] = "auto"
    on_error: Literal["raise", "skip"] = "raise"
    pin_memory: bool = False
    pin_memory_device: str = ""
    device: Any = None
    resident: bool = False
    seed: int | None = None
    rank: Whole | None = None
    world_size: Count | None = None


@dataclass
class Model(Open):
    """A network or a LightningModule; other keys are its arguments."""

    _target_: str = "datamod.models.auto"


@dataclass
class Trainer(Open):
    """Lightning's Trainer; it takes any of its arguments."""

    max_epochs: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] | None = None
    max_steps: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] = -1
    accelerator: str = "auto"
    devices: int | str | list[int] = 1


@dataclass
class Root(Option):
    """The keys that belong to no group."""

    seed: int = 0
    ckpt_path: str | None = None
    lr: NonNegative = 0.003
    checkpoint_every: Count | None = None
    metric: str | None = None  # what a sweep ranks by; val/loss by default
    direction: Literal["minimize", "maximize"] | None = None  # for a metric of the user's own


# The first option of each group is its default.
DATA_GROUPS: dict[str, dict[str, type[Option]]] = {
    "dataset": {
        "digits": Digits,
        "mnist": arrays.Mnist,
        "fashion_mnist": arrays.FashionMnist,
        "image_folder": images.ImageFolder,
        "table": tables.Table,
        "text": texts.Text,
        "arrays": arrays.Arrays,
        "huggingface": arrays.HuggingFace,
        "custom": CustomDataset,
    },
    "split": {"holdout": Holdout, "group": Group, "time": Time, "kfold": KFold, "given": Given},
    "sampler": {
        "auto": AutoSampler,
        "sequential": Sequential,
        "random": Random,
        "weighted": Weighted,
        "subset": Subset,
        "mixture": Mixture,
        "custom": Custom,
    },
    "batch_sampler": {
        "none": NoBatchSampler,
        "fixed": Fixed,
        "bucket": Bucket,
        "token_budget": TokenBudget,
        "per_class": PerClass,
        "custom": CustomBatching,
    },
    "collate": {
        "auto": AutoCollate,
        "default": DefaultCollate,
        "pad": Pad,
        "pack": Pack,
        "list": AsList,
        "custom": CustomCollate,
    },
    "transform": {"none": Transform, "imagenet": ImageNet, "cifar": Cifar},
    "loader": dict.fromkeys(["default", "debug", "workers", "gpu"], Loader),
}
GROUPS: dict[str, dict[str, type[Option]]] = {
    **DATA_GROUPS,
    "model": dict.fromkeys(["auto", "mlp", "cnn", "text"], Model),
    "trainer": {"default": Trainer},
}

# Options that are another option with other defaults.
PRESETS: dict[tuple[str, str], dict[str, Any]] = {
    ("loader", "debug"): {"backend": "inline", "shuffle": False},
    ("loader", "workers"): {"num_workers": 4},
    ("loader", "gpu"): {"device": "auto"},
    ("model", "mlp"): {"_target_": "datamod.models.MLP"},
    ("model", "cnn"): {"_target_": "datamod.models.CNN"},
    ("model", "text"): {"_target_": "datamod.models.BagOfTokens"},
}
