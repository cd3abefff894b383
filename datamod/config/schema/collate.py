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

    as_tuple: bool | list[str] = False
    """`true` gives `(input, target)` in place of a dict; a list gives those fields."""


@dataclass
class AutoCollateOptions(CollateOptions):
    """As `default`, but it also takes dataclasses and None, refuses samples whose keys differ, and
    pads the fields that are known to vary in length.
    """


@dataclass
class DefaultCollateOptions(CollateOptions):
    """Exactly what torch's `default_collate` gives."""


@dataclass
class PackOptions(CollateOptions):
    """Joins sequences end to end, with offsets and position ids."""

    max_length: Count | None = None
    """Cuts off the end of longer sequences."""
    fields: FieldList = None
    """The fields that are sequences. Unset, all that have an axis."""


@dataclass
class PadOptions(PackOptions):
    """Pads sequences to the longest in the batch."""

    side: Literal["left", "right"] = "right"
    """Pad on the `left` or `right`."""
    value: float | dict[Any, float] | None = None
    """A number, or one for each field. Unset, the tokenizer's padding id, or 0. Labels that hold
    -100 get -100, and attention masks 0, unless a mapping names them."""
    shared: bool = False
    """Pad all fields to one width."""
    multiple_of: Count = 1
    """Round the width up to a multiple of this, within `max_length`."""
    mask: bool = False
    """Give `Padded` fields, with a mask that is true on real items."""
    lengths: bool = False
    """Give `Padded` fields, with the rows' lengths."""
    axis: int | dict[Any, int] | None = None
    """A sample's axis that varies, or one for each field. Unset, the one that the dataset declares,
    or 0."""


@dataclass
class AsListOptions(CollateOptions):
    """Keeps fields as lists with an entry for each sample."""

    fields: FieldList = None
    """The fields to keep as lists. Unset, all."""


@dataclass
class CustomCollateOptions(CustomOptions):
    """Your own function of a list of samples."""

    source: Callback = None
    """The callable, by its import path or `_target_`."""
