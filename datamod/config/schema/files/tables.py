"""The keys of datasets that are read from tables."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Literal

from datamod.config.schema.base import (
    ComposedOptions,
    Count,
    DatasetOptions,
    Duration,
    FieldList,
    FieldName,
    FieldOptions,
    FilterOptions,
    Location,
    Whole,
)
from datamod.config.schema.files.packing import PackingOptions
from datamod.config.value_types import Rule
from datamod.errors import conflict

_DELIMITER_NAMES = ("comma", "semicolon", "tab", "pipe", "space")
Delimiter = Annotated[
    str,
    Rule(
        lambda v: v in _DELIMITER_NAMES or (len(v) == 1 and v.isascii() and v not in '"\r\n\0'),
        f"one character, or {', '.join(_DELIMITER_NAMES)}",
    ),
]
Positive = Annotated[float, Rule(lambda n: 0 < n < 1e300, "above 0")]


def is_frame(path: object) -> bool:
    """Whether dataset.path is a DataFrame, an Arrow table or a list of dicts."""
    if isinstance(path, list | tuple):
        return bool(path) and all(isinstance(row, Mapping) for row in path)
    return hasattr(path, "__arrow_c_stream__") or hasattr(path, "__dataframe__")


Frame = Annotated[Any, Rule(is_frame, "a table in memory")]


@dataclass
class ColumnsKeys(FieldOptions):
    """The keys of a field that may be made of several columns."""

    columns: FieldList = None

    def wanted(self, name: str) -> list[FieldName]:
        if self.columns is None:
            return super().wanted(name)
        return list(self.columns) if isinstance(self.columns, list | tuple) else [self.columns]

    def faults(self, key: str) -> Iterable[str]:
        if self.column is not None and self.columns is not None:
            yield conflict(f"{key}.column and {key}.columns are both set", f"Remove {key}.column")
        if self.columns in ([], ()):
            yield f"{key}.columns is empty.\nList at least one column."


@dataclass
class LabelKeys(ColumnsKeys):
    """A class, several classes, or one or more quantities."""

    kind: ClassVar[str] = "label"

    num_classes: Whole | None = None  # 0 for quantities
    separator: Delimiter | None = None  # of the tags in a cell
    as_written: bool = False  # each text is a class, also one such as 007, yes or NA

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        yield from _tag_faults(key, "separator", "columns", self)


@dataclass
class FeaturesKeys(ColumnsKeys):
    """Scaled numbers and category codes. A column's kind is inferred unless it is listed."""

    kind: ClassVar[str] = "features"

    categorical: FieldList = None
    numeric: FieldList = None
    boolean: FieldList = None
    dates: FieldList = None


@dataclass
class NumberKeys(FieldOptions):
    """One number for each row, unscaled."""

    kind: ClassVar[str] = "number"


@dataclass
class RawKeys(FieldOptions):
    """The cells as they are, in a list."""

    kind: ClassVar[str] = "raw"

    fill: str | None = None  # stands for a gap
    numeric: bool = False  # numbers that are written as text become numbers, unrounded
    collate: bool = False  # a batch joins them as torch does, so that records become a dict


def _tag_faults(key: str, separator: str, columns: str, keys: object) -> Iterable[str]:
    """`separator` and `columns` are what those keys are called."""
    values = vars(keys)
    if values[separator] and isinstance(values[columns], list | tuple) and len(values[columns]) > 1:
        clash = f"{key}.{separator} divides one column, but {key}.{columns} lists several"
        yield conflict(clash, f"Remove {key}.{separator}")
    if values[separator] and values["num_classes"] == 0:
        clash = f"{key}.{separator} reads classes, but {key}.num_classes=0 asks for none"
        yield conflict(clash, f"Remove {key}.num_classes")


@dataclass
class TabularOptions(DatasetOptions):
    """How a table's file is read. Each key is found from the file unless it is set."""

    encoding: str | None = None
    delimiter: Delimiter | None = None
    quoted: bool | None = None
    header: bool | None = None
    skip_rows: Whole | None = None
    skip_footer: Whole | None = None
    decimal: Literal["point", "comma"] | None = None
    date_format: str | None = None
    missing: str | float | list[str | float] | None = None
    categorical: FieldList = None
    header_rows: Count | None = None
    sheet: FieldName | None = None  # of a workbook

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.header is False and self.header_rows:
            clash = f"{key}.header=false, but {key}.header_rows={self.header_rows}"
            yield conflict(clash, f"Remove {key}.header_rows")


@dataclass
class SeveralLabelsOptions(TabularOptions):
    """For a table whose label may be several columns, or one column of tags."""

    label: FieldList = None  # type: ignore[assignment]
    label_separator: Delimiter | None = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        yield from _tag_faults(key, "label_separator", "label", self)


@dataclass
class TableOptions(ComposedOptions, PackingOptions, SeveralLabelsOptions):
    """Rows of CSV, TSV, Excel, Parquet, Arrow or JSON Lines files, or of a table in memory."""

    proposing = ("label_separator", "columns", "drop")

    path: Location | Frame | None = None
    columns: FieldList = None
    drop: FieldList = None
    numeric: FieldList = None
    boolean: FieldList = None
    dates: FieldList = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.cache and is_frame(self.path):
            yield f"{key}.cache=true has no effect, as {key}.path is in memory.\nRemove it."


@dataclass
class SeriesOptions(FilterOptions, TabularOptions):
    """Sliding windows over a table of one or many series."""

    label: FieldList = None  # type: ignore[assignment]
    time: FieldList = None  # a column, a day and a clock, or none for even rows in order
    by: FieldList = None  # what tells the series apart
    window: Count | None = None  # the steps in `past`
    horizon: Count = 1  # the steps in `label`
    max_step: Positive | Duration | None = None
    columns: FieldList = None  # in `past`, after the label; unset, all that hold numbers
    drop: FieldList = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        needs = {
            "time": "the column of times, or to none if the rows are evenly spaced and in order",
            "label": "the column to forecast",
            "window": "the number of steps that the model is given",
        }
        for name, meaning in needs.items():
            if getattr(self, name) in (None, [], ()):
                yield f"{key}=series needs {key}.{name}.\nSet it to {meaning}."
        if isinstance(self.time, list | tuple) and len(self.time) > 2:
            yield f"{key}.time lists {len(self.time)} columns.\nGive one, or a day and a clock."
        if self.cache:
            yield f"{key}.cache=true has no effect, as no window is stored.\nRemove it."

    def time_column(self) -> FieldName | None:
        if isinstance(self.time, list | tuple):
            return self.time[0] if len(self.time) == 1 else "+".join(map(str, self.time))
        return "none" if self.time is None else self.time  # unset, it is a fault of its own
