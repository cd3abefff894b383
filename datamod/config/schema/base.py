"""The types that all options share."""

from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any

from datamod.config.value_types import Rule, Values

Count = Annotated[int, Rule(lambda n: n >= 1, "1 or more")]
Whole = Annotated[int, Rule(lambda n: n >= 0, "0 or more")]
NonNegative = Annotated[float, Rule(lambda n: 0 <= n < float("inf"), "0 or more")]
Share = Annotated[float, Rule(lambda n: 0 <= n < 1, "a share from 0 to below 1")]
Channels = Annotated[int, Rule(lambda n: n in (1, 3), "1 or 3")]
SplitSize = Whole | Share
FieldName = str | int
ColumnRef = FieldName | Values  # a field's name or position, or the values themselves
FieldList = FieldName | list[FieldName] | None
Location = str | PathLike


class Options:
    """One choice within a group."""

    name: str


class OpenOptions(Options):
    """An option that passes keys it does not list on to a constructor."""

    extras: dict[str, Any]


@dataclass
class DatasetOptions(Options):
    """A dataset that datamod reads itself."""

    path: Location | None = None
    label: FieldName | None = None
    num_classes: Whole | None = None
    cache: bool = False
    fitted: Location | None = None
