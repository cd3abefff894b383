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
    """Several columns, in order, in place of `column`."""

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
    """What the model learns: an int64 class, a float32 quantity, or a vector of several.

    Rows without one are dropped.
    """

    kind: ClassVar[str] = "label"

    num_classes: Whole | None = None
    """The number of classes, or 0 for quantities. Unset, text, booleans and whole numbers that are
    few or count up from 0 or 1 are classes."""
    separator: Delimiter | None = None
    """What divides the tags in a cell, written as a `delimiter` is. Lists need none."""
    as_written: bool = False
    """Each text is a class, also one such as `007`, `yes` or `NA`."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        yield from _tag_faults(key, "separator", "columns", self)


@dataclass
class FeaturesKeys(ColumnsKeys):
    """Columns as `numeric` and `categorical`, fitted to the training rows.

    A column's kind is inferred unless it is listed.
    """

    kind: ClassVar[str] = "features"

    categorical: FieldList = None
    """Columns of categories."""
    numeric: FieldList = None
    """Columns of numbers."""
    boolean: FieldList = None
    """Columns of true and false."""
    dates: FieldList = None
    """Columns of dates."""


@dataclass
class NumberKeys(FieldOptions):
    """One unscaled float32 for each row, such as a weight. A gap is NaN. Use `raw` for ids."""

    kind: ClassVar[str] = "number"


@dataclass
class RawKeys(FieldOptions):
    """The cells as the files have them, in a list."""

    kind: ClassVar[str] = "raw"

    fill: str | None = None
    """The text that stands for a null."""
    numeric: bool = False
    """Read numbers that are written as text, without rounding them."""
    collate: bool = False
    """Join the cells as torch's default collate does, so that records become a dict of lists."""


def _tag_faults(key: str, separator: str, columns: str, keys: object) -> Iterable[str]:
    """The conflicts of a label's separator. `separator` and `columns` are those keys' names."""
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
    """A Python codec's name. Unset, UTF-8, UTF-16, UTF-32 or Windows-1252."""
    delimiter: Delimiter | None = None
    """`comma`, `semicolon`, `tab`, `pipe`, `space`, or one character."""
    quoted: bool | None = None
    """Whether `"` encloses cells."""
    header: bool | None = None
    """`false` names the columns `0`, `1` and so on. It is not inferred if all cells are text."""
    skip_rows: Whole | None = None
    """The rows above the header. Unset, titles are skipped."""
    skip_footer: Whole | None = None
    """The non-empty rows below the data. Unset, a total and remarks are skipped."""
    decimal: Literal["point", "comma"] | None = None
    """The decimal mark: `point` or `comma`."""
    date_format: str | None = None
    """A `strptime` format. Unset, ISO 8601, English month names, and any order that only one
    reading allows."""
    missing: str | float | list[str | float] | None = None
    """What means no value, such as `[NA,-999]`; `[]` keeps `NA` as a category. Unset, `NA`, `N/A`,
    `#N/A`, `<NA>`, `NaN`, `NaT`, `null`, `\\N` and `?`."""
    categorical: FieldList = None
    """Columns to take as categories, as they are written."""
    header_rows: Count | None = None
    """The rows in the header. Unset, 1, or the levels that pandas wrote."""
    sheet: FieldName | None = None
    """A workbook's sheet, by name or position from 0. Unset, the only one with cells."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.header is False and self.header_rows:
            clash = f"{key}.header=false, but {key}.header_rows={self.header_rows}"
            yield conflict(clash, f"Remove {key}.header_rows")


@dataclass
class SeveralLabelsOptions(TabularOptions):
    """The keys of a table whose label may be several columns, or one column of tags."""

    label: FieldList = None  # type: ignore[assignment]
    """The column to predict, a list of several, or `none`. Unset, a usual name such as `label` or
    `y`."""
    label_separator: Delimiter | None = None
    """What divides the tags in the label's cells, written as a `delimiter` is."""

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        yield from _tag_faults(key, "label_separator", "label", self)


@dataclass
class TableOptions(ComposedOptions, PackingOptions, SeveralLabelsOptions):
    """Rows of CSV, TSV, Excel, Parquet, Arrow or JSON Lines files. They must fit in memory."""

    proposing = ("label_separator", "columns", "drop")
    described_in = (FeaturesKeys,)

    path: Location | Frame | None = None
    """A file, a folder or a glob. In Python, also a DataFrame, an Arrow table or a list of
    dicts."""
    columns: FieldList = None
    """The features, in order. Unset, all but the label, ids, and the columns of groups and
    weights."""
    drop: FieldList = None
    """Columns to leave out of the features."""
    numeric: FieldList = None
    boolean: FieldList = None
    dates: FieldList = None

    def faults(self, key: str) -> Iterable[str]:
        yield from super().faults(key)
        if self.cache and is_frame(self.path):
            yield f"{key}.cache=true has no effect, as {key}.path is in memory.\nRemove it."


@dataclass
class SeriesOptions(FilterOptions, TabularOptions):
    """Sliding windows over a table of one or many series.

    It needs `label`, `time` and `window`, and takes no `cache`.
    """

    label: FieldList = None  # type: ignore[assignment]
    """The columns to forecast."""
    time: FieldList = None
    """The column of dates or numbers, or two as in `[day,clock]`. `none` says that the rows are
    evenly spaced and in order."""
    by: FieldList = None
    """The columns that tell the series apart."""
    window: Count | None = None
    """The steps in `past`, which the model is given."""
    horizon: Count = 1
    """The steps in `label`."""
    max_step: Positive | Duration | None = None
    """The longest distance between rows that is no hole: a number, or a time such as `4d`. Unset,
    it is found."""
    columns: FieldList = None
    """The columns of `past` that follow the labels. Unset, all numbers and booleans."""
    drop: FieldList = None
    """Columns to leave out of `past`."""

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
