"""A sheet's columns as labels."""

from itertools import product
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from datamod.datasets.column_names import choose_label, listed
from datamod.datasets.file_labels import Labels
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.infer.columns import as_numpy, kind_of
from datamod.datasets.tables.infer.numbers import mask
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.sheet import Sheet
from datamod.datasets.tables.several_labels import from_columns, from_tags, require_float32_labels
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.tables import TabularOptions

_MARKS = {"|": "pipe", ";": "semicolon", ",": "comma"}


def choose_labels(sheet: Sheet, wish: Any, context: ReadContext, unless: Any = None) -> Any:
    """As `choose_label`, but it may give a list of columns."""
    if context.fitted is not None and isinstance(trained := context.fitted.get("label"), list):
        found = list(map(sheet.get, trained))
        return None if None in found else found
    if context.fitted is None and len(listed(wish)) > 1:
        found = list(dict.fromkeys(sheet.find("dataset.label", name) for name in wish))
        return found if len(found) > 1 else found[0]
    return choose_label(sheet, next(iter(listed(wish)), None), context, unless)


def read_labels(
    sheet: Sheet, name: str | list[str] | None, option: "TabularOptions", context: ReadContext
) -> Labels | None:
    """None if there is no label, or if it is unusable and the rows are only predicted."""
    if name is not None:
        count, known = context.class_count(option.num_classes), context.classes
        with context.reading_labels(sheet.notes):
            several, separator = context.several, getattr(option, "label_separator", None)
            if isinstance(name, list):
                return from_columns(sheet, name, count, several)
            if several or (context.fitted is None and (separator or sheet.holds_lists(name))):
                return from_tags(sheet, name, separator or (several and several.separator), several)
            values = _typed(sheet, name, count, known)
            if kind_of(values) == "categorical" and not (count or sheet.is_as_written(name)):
                _require_single_classes(sheet, name, values)
            column, absent = _as_column(sheet, name, values), mask(values.is_null())
            return Labels.of(column, count, known, absent, sheet.origins().parts())
    return None


def _typed(sheet: Sheet, name: str, count: int | None, known: list[Any] | None) -> pa.Array:
    is_named = bool(known) and all(isinstance(each, str) for each in known or ())
    values = sheet.single("dataset.label", name, "categorical" if is_named else None)
    if values.null_count == len(values):
        if known is None and count != 0:
            raise ConfigError(
                f"dataset.label={name} has no value in any row.\nChoose another column."
            )
        return pa.nulls(len(values), pa.float64())
    if kind_of(values) == "date":
        raise ConfigError(
            f"dataset.label={name} holds dates.\nChoose another column, or read them as "
            f"classes with {list_override('dataset.categorical', [name])}"
        )
    if kind_of(values) == "boolean" and known is None:
        words = sheet.values(name, "categorical")
        answers = sorted(word.lower() for word in words.drop_null().unique().to_pylist())
        if answers in (["no", "yes"], ["n", "y"]):
            return words  # the classes keep their names
    return values


def _require_single_classes(sheet: Sheet, name: str, values: pa.Array) -> None:
    """Refuses a label such as a|b beside a and b, which may be one class or two tags."""
    distinct = values.drop_null().unique().to_pylist()
    sheet.require_one_spelling(name, distinct)
    words = set(distinct[:1000])
    for mark, word in product(_MARKS, sorted(words)):
        if mark in word and all(part.strip() in words for part in word.split(mark)):
            raise ConfigError(
                f"The label {word!r} may be one class or several.\nIf {name} lists several for a "
                f"row, set dataset.label_separator={_MARKS[mark]}. If not, add: "
                f"{sheet.as_written_override(name)}"
            )


def _as_column(sheet: Sheet, name: str, values: pa.Array) -> np.ndarray:
    if kind_of(values) == "boolean":
        return mask(values)
    if kind_of(values) == "categorical":
        return as_numpy(values)
    column = np.array(values.fill_null(0))
    require_float32_labels(sheet, name, column)
    return column
