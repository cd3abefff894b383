"""The keys of the collate group."""

from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import (
    Count,
    CustomOptions,
    FieldList,
    Options,
)
from datamod.config.value_types import Callback


@dataclass(kw_only=True)
class CollateOptions(Options):
    """The keys of every built-in collate."""

    as_tuple: bool | list[str] = False  # true for (input, target), or else the fields to give


@dataclass
class AutoCollateOptions(CollateOptions):
    """Stacks, also dataclasses and None, and pads the dataset's ragged columns."""


@dataclass
class DefaultCollateOptions(CollateOptions):
    """Exactly what torch's default_collate gives."""


@dataclass
class PackOptions(CollateOptions):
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
    axis: int | dict[Any, int] | None = None  # the one that the dataset says varies, or else 0


@dataclass
class AsListOptions(CollateOptions):
    """Keeps fields as lists with an entry for each sample."""

    fields: FieldList = None


@dataclass
class CustomCollateOptions(CustomOptions):
    """Your own."""

    source: Callback = None
