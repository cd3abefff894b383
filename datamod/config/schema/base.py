"""The base classes of all options, and the types that their keys share."""

import dataclasses
import typing
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from os import PathLike
from typing import Annotated, Any, ClassVar

from datamod.config.value_types import Annotation, Rule, Target, Values, fits
from datamod.errors import conflict, show
from datamod.system.durations import duration

Count = Annotated[int, Rule(lambda n: n >= 1, "1 or more")]
Whole = Annotated[int, Rule(lambda n: n >= 0, "0 or more")]
NonNegative = Annotated[float, Rule(lambda n: 0 <= n < float("inf"), "0 or more")]
Share = Annotated[float, Rule(lambda n: 0 <= n < 1, "a share from 0 to below 1")]
Channels = Annotated[int, Rule(lambda n: n in (1, 3), "1 or 3")]
Duration = Annotated[str, Rule(lambda v: bool(duration(v)), "a time such as 30min, 12h or 7d")]
SplitSize = Whole | Share
FieldName = str | int
ColumnRef = FieldName | Values  # a field's name or position, or the values themselves
FieldList = FieldName | list[FieldName] | None
Location = str | PathLike
_Value = str | float | bool | None


def _is_condition(given: object) -> bool:
    if not isinstance(given, Mapping):
        return fits(given, _Value | list[_Value]) and given not in ([], ())
    kinds = {"min": str | float, "max": str | float, "not": _Value | list[_Value]}
    return bool(given) and all(key in kinds and fits(given[key], kinds[key]) for key in given)


Conditions = Annotated[
    dict[str, Any],
    Rule(
        lambda columns: all(map(_is_condition, columns.values())),
        "a mapping from each column to a value, a list, or min, max and not, such as "
        "{site:[north,east],age:{min:18}}",
    ),
]


class Options:
    """The keys of one option of a group, as a dataclass. Values are checked against its types.

    `--help` shows the class's docstring, and for each key the string on the line below it.
    """

    __dataclass_fields__: ClassVar[dict[str, dataclasses.Field[object]]]
    name: str  # the option's, such as "weighted"
    # Classes whose keys of the same names mean the same, so that those are described only there.
    described_in: ClassVar[tuple[type["Options"], ...]] = ()

    def faults(self, key: str) -> Iterable[str]:
        """What is wrong with the keys together, each with its way out. It must read no data.

        Args:
            key: The option's place in the config, such as "sampler".
        """
        return ()


class OpenOptions(Options):
    """An option that passes keys it does not list on to a constructor."""

    extras: dict[str, Any]


@dataclass
class DatasetOptions(Options):
    """The keys that every dataset of files has."""

    path: Location | None = None
    """Where the files are, on a disk or at a URL."""
    label: FieldName | None = None
    """The column to predict, or `none`. Unset, `label`, or the only one of `labels`, `y`, `target`,
    `targets` and `class`."""
    num_classes: Whole | None = None
    """The number of classes, or 0 for regression. Unset, the labels decide."""
    cache: bool = False
    """Decode, parse or tokenise once, and keep the result on disk."""
    fitted: Location | None = None
    """A checkpoint whose scaling, categories, vocabulary, classes and transform are used."""

    def faults(self, key: str) -> Iterable[str]:
        if self.path is None:
            yield f"{key}={self.name} needs its files.\nSay where they are with {key}.path."

    def time_column(self) -> FieldName | None:
        """The column that split=time goes by, unless split.by is set."""
        return None


@dataclass
class FieldOptions(Options):
    """The keys of one entry of dataset.fields."""

    kind: ClassVar[str]

    column: FieldName | None = None
    """The column that it reads. Unset, the field's name."""

    def wanted(self, name: str) -> list[FieldName]:
        """The columns that the field reads. `name` is the field's."""
        return [name if self.column is None else self.column]

    @property
    def is_target(self) -> bool:
        """Whether a model learns to predict it, and is not given it."""
        return self.kind in ("label", "mask")


@dataclass(kw_only=True)
class FilterOptions(Options):
    """The keys that leave out rows once the split is made. List it first among the bases."""

    where: Conditions | None = None
    """For each column a value, a list, or any of `min`, `max` (both inclusive) and `not`, as in
    `{site:[north,east],age:{min:18}}`. Rows that fail are in no split."""
    train_where: Conditions | None = None
    """As `where`, for the training rows only."""
    exclude: Location | list[Whole] | None = None
    """Row numbers to leave out: a list, or a table with a column `row`."""


@dataclass(kw_only=True)
class ComposedOptions(FilterOptions):
    """The keys of datasets whose samples can be declared. List it first among an option's bases."""

    proposing: ClassVar[tuple[str, ...]] = ()  # the keys that only say which fields to propose

    fields: dict[str, Any] | None = None
    """What a sample holds: a kind, or `kind` and its keys, for each name, as in
    `{photo:image,outcome:label}`. Keys that only propose fields, such as `label` and `size`, are
    then refused."""
    keep: FieldList = None
    """Columns to add to each batch: numbers as tensors, and the rest as lists."""


@dataclass
class CustomOptions(Options):
    """An option whose object the user gives."""

    source: Target = None

    def faults(self, key: str) -> Iterable[str]:
        if self.source is None:
            yield f"{key}=custom needs its source.\nAdd {key}.source._target_=my_module.MyClass."


def keys_of(options: type[Options]) -> list[str]:
    """The names of its keys."""
    return [field.name for field in dataclasses.fields(options)]


def types_of(options: type[Options]) -> dict[str, Annotation]:
    """Each key's type, also where a module's annotations are strings."""
    hints = typing.get_type_hints(options, include_extras=True)
    return {key: hints[key] for key in keys_of(options)}


def both_choose_rows(option: Options, key: str, first: str, second: str) -> Iterator[str]:
    """The fault, if two keys are set that each say which rows to take."""
    values = [getattr(option, name) for name in (first, second)]
    if all(value is not None for value in values):
        clash = f"{key}.{first}={show(values[0])} and {key}.{second}={show(values[1])}"
        yield conflict(f"{clash} both choose the rows", "Remove one of them")
