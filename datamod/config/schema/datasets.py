"""The keys of datasets that come ready-made."""

from dataclasses import dataclass

from datamod.config.schema.base import Column, Field, Option, Whole
from datamod.config.value_types import Target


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
