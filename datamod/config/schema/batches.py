"""The keys of the groups that turn rows into batches: collate, transform and loader."""

from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, FieldList, FieldName, NonNegative, Options, Whole
from datamod.config.value_types import Callback


@dataclass
class AutoCollateOptions(Options):
    """Stacks, also dataclasses and None, and pads the dataset's ragged columns."""


@dataclass
class DefaultCollateOptions(Options):
    """Exactly what torch's default_collate gives."""


@dataclass
class PackOptions(Options):
    """Joins sequences end to end, with offsets and position ids."""

    max_length: Count | None = None
    fields: FieldList = None


@dataclass
class PadOptions(PackOptions):
    """Pads sequences to the longest in the batch."""

    side: Literal["left", "right"] = "right"
    value: float | dict[Any, float] | None = None  # the tokenizer's padding id, or else 0
    shared: bool = False
    multiple_of: Count = 1
    mask: bool = False
    lengths: bool = False


@dataclass
class AsListOptions(Options):
    """Keeps fields as lists with an entry for each sample."""

    fields: FieldList = None


@dataclass
class CustomCollateOptions(Options):
    """Your own."""

    source: Callback = None


@dataclass
class TransformOptions(Options):
    """Samples as they are, unless train or eval is set."""

    train: Callback | list[Callback] = None
    eval: Callback | list[Callback] = None
    field: FieldName | None = None
    per: Literal["auto", "sample", "batch"] = "auto"


@dataclass
class ImageNetOptions(TransformOptions):
    """Random resized crops and flips, normalised as for ImageNet; centre crops to evaluate."""

    size: Count = 224


@dataclass
class CifarOptions(TransformOptions):
    """Small shifts and flips for small images, normalised."""

    size: Count = 32


@dataclass
class LoaderOptions(Options):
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
