"""Choosing a table's label and features, and putting them in arrays. Nothing is fitted here."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.column_names import listed
from datamod.datasets.reader import ReadContext
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.infer.columns import Kind, has_long_numbers, kind_of, near_duplicates
from datamod.datasets.tables.infer.numbers import mask
from datamod.datasets.tables.io.names import UNNAMED
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.sheet import Sheet, abridged
from datamod.datasets.tables.io.stray_words import Stray, StrayWords
from datamod.datasets.tables.labels import choose_labels, read_labels
from datamod.datasets.tables.sheet_reader import Contents, sheet_contents
from datamod.errors import ConfigError, Faults, suggest

if TYPE_CHECKING:
    from datamod.config.schema.tables import TableOptions

VERSION = 5  # of the arrays, and of how cells are read into them
MAX_CATEGORIES = 1_000_000
_MAX_FAULTS = 10
_FEW_ROWS = 10  # in so few, any column may differ in each row
_ID_NAME = re.compile(r"(?i:\bid|_id)$|[a-z]I[dD]$")
_MEASURE = re.compile(r"[$€£]\s?[\d.,]+\w?|[\d.,]+ [^\d\s]{1,4}")


def parse(sheet: Sheet, option: "TableOptions", context: ReadContext) -> Contents:
    """`cells` has a row for each feature: float64 numbers, or int64 codes or microseconds."""
    notes: list[str] = []
    label = _label(sheet, option, context)
    faults, labels = Faults(), None
    strays: list[Stray] = []
    unusable: list[str] = []
    with _gathering(strays):
        labels = read_labels(sheet, label, option, context)
    wanted = (
        _as_fitted(sheet, context) if context.fitted else _chosen(sheet, label, option, context)
    )
    require_memory(8 * len(wanted) * len(sheet), option.path, "Choose fewer dataset.columns.")
    cells = np.empty((len(wanted), len(sheet)), np.int64)
    columns: list[dict[str, Any]] = []
    for name, kind in wanted.items():
        with faults.collect(), _gathering(strays):
            values = _values(sheet, name, kind)
            if kind_of(values) is None:
                unusable.append(name)
                continue
            is_default = not context.fitted and option.columns is None
            if is_default and _is_index(name, values):
                notes.append(f"The column {name} numbers the rows, and is not a feature.")
                continue
            if is_default and kind is None and is_id(name, values):
                notes.append(f"The column {name} is an id, and a feature only in dataset.columns.")
                continue
            column = _store(name, values, cells[len(columns)])
            columns.append(column)
            is_new = not context.fitted and kind is None
            notes += _remarks(column, values, is_new, is_alone=len(wanted) == 1)
        if len(faults) >= _MAX_FAULTS:
            break
    if strays:
        faults.extend(sheet.stray_words(strays).faults)
    if unusable:
        causes = "\n".join(map(sheet.why_unusable, unusable[:_MAX_FAULTS]))
        faults.append(f"{causes}\n{_leaving_out(unusable, option, context)}")
    faults.raise_if_any()
    if not columns:
        raise ConfigError(
            f"dataset.path={option.path} has no column left to learn from, of {sheet.names[:10]}.\n"
            "Check dataset.columns, dataset.drop and dataset.delimiter."
        )
    arrays, meta = sheet_contents(sheet, label, labels)
    meta |= {"columns": columns, "notes": sheet.notes + abridged(notes)}
    return arrays | {"cells": cells[: len(columns)]}, meta


@contextmanager
def _gathering(strays: list[Stray]) -> Iterator[None]:
    try:
        yield
    except StrayWords as error:
        strays.extend(error.strays)


def _leaving_out(names: list[str], option: "TableOptions", context: ReadContext) -> str:
    if context.fitted:
        return "Write such columns as they were in training."
    override = list_override("dataset.drop", [*listed(option.drop), *names])
    return f"To leave such columns out, add: {override}"


def _label(sheet: Sheet, option: "TableOptions", context: ReadContext) -> Any:
    label = choose_labels(sheet, option.label, context)
    if label is None and option.label is None and not context.fitted:
        raise ConfigError(
            f"dataset.label is not set, and {option.path} has no column label, target, class or y."
            f"\nSet it to the column to predict. {suggest('', sheet.names)}"
        )
    return label


def _chosen(
    sheet: Sheet, label: Any, option: "TableOptions", context: ReadContext
) -> dict[str, Kind | None]:
    left_out = {*listed(label), *(sheet.find("dataset.drop", name) for name in listed(option.drop))}
    if option.columns is None:
        names = sheet.names
        left_out |= {sheet.part_column, *map(sheet.get, context.reserved)}
    else:
        names = [sheet.find("dataset.columns", name) for name in listed(option.columns)]
    return {name: sheet.declared.get(name) for name in names if name not in left_out}


def _as_fitted(sheet: Sheet, context: ReadContext) -> dict[str, Kind | None]:
    kinds = {column["name"]: column["kind"] for column in (context.fitted or {})["columns"]}
    found = {sheet.get(name) or "": kind for name, kind in kinds.items()}
    if lacking := [name for name in kinds if sheet.get(name) is None]:
        raise ConfigError(
            f"The checkpoint was trained on the columns {', '.join(lacking[:10])}, which the file "
            f"lacks.\nAdd them; their cells may be empty. It has: {', '.join(sheet.names[:30])}."
        )
    if len(found) < len(kinds):
        raise ConfigError(
            "The checkpoint was trained on columns whose names differ only in case or spacing.\n"
            f"Write the header as in training: {', '.join(list(kinds)[:30])}."
        )
    return found


def _values(sheet: Sheet, name: str, kind: Kind | None) -> pa.Array:
    sheet.require_in_all_parts(name)
    values = sheet.read(name, kind)
    if kind is None and has_long_numbers(values):
        return sheet.read(name, "categorical")
    return values


def _is_index(name: str, values: pa.Array) -> bool:
    """What pandas and R write beside the data."""
    is_countable = pa.types.is_integer(values.type) and name.startswith(UNNAMED)
    return is_countable and (name == f"{UNNAMED}0" or len(values.unique()) == len(values))


def is_id(name: str, values: pa.Array) -> bool:
    """Named so, and different in each row. In a sorted file it would give the label away."""
    is_whole_or_text = pa.types.is_integer(values.type) or kind_of(values) == "categorical"
    is_named = is_whole_or_text and _ID_NAME.search(name) is not None
    return is_named and len(values.unique()) == len(values) > _FEW_ROWS


def _store(name: str, values: pa.Array, into: np.ndarray) -> dict[str, Any]:
    column = {"name": name, "kind": kind_of(values), "is_whole": pa.types.is_integer(values.type)}
    if column["kind"] == "date":
        into[:] = values.to_numpy(zero_copy_only=False).view(np.int64)
    elif column["kind"] == "categorical":
        encoded = values.dictionary_encode()
        if len(encoded.dictionary) > MAX_CATEGORIES:
            raise ConfigError(
                f"The column {name} has {len(encoded.dictionary):,} categories, more than the "
                f"limit of {MAX_CATEGORIES:,}.\nLeave it out with "
                f"{list_override('dataset.drop', [name])}"
            )
        into[:] = encoded.indices.fill_null(-1)
        column["words"] = encoded.dictionary.to_pylist()
    else:
        floats = values.cast(pa.float64(), safe=False)
        into.view(np.float64)[:] = floats.to_numpy(zero_copy_only=False)
    return column


def _remarks(column: dict[str, Any], values: pa.Array, is_new: bool, is_alone: bool) -> list[str]:
    name, count = column["name"], len(values) - values.null_count
    drop = f"{list_override('dataset.drop', [name])} leaves it out"
    if pa.types.is_floating(values.type) and (wild := mask(pc.is_inf(values)).sum()):
        return [f"The column {name} has {wild:,} infinite values, which count as missing."]
    if not is_new:
        return []
    if not count:
        return [f"The column {name} is empty."]
    if words := column.get("words"):
        if len(words) > max(10, 0.8 * count) or len(words) > max(100, 0.5 * count):
            what = "free text" if np.mean([w.count(" ") for w in words[:100]]) > 2 else "an id"
            ways = []
            if is_alone or what == "free text":
                ways.append("dataset=text reads its words")
            if not is_alone:
                ways.append(drop)
            return [
                f"The column {name} looks like {what}, with {len(words):,} different values in "
                f"{count:,} rows, and is used as categories; {', and '.join(ways)}."
            ]
        if len(words) > 2 and all(_MEASURE.fullmatch(word) for word in words):
            return [f"The column {name} has units, as in {words[0]!r}, and is used as categories."]
        if twins := near_duplicates(words):
            return [f"The column {name} has both {twins[0]!r} and {twins[1]!r}, which stay apart."]
    if column["kind"] == "numeric":
        low, high = (end.as_py() for end in pc.min_max(values).values())
        is_serial = 20_000 < low <= high < 80_000 or 19_000_000 < low <= high < 22_000_000
        if is_serial and re.search(r"(?i)date|datum", name):
            return [f"The column {name} may hold dates, as in {low}, but is used as numbers."]
        counts_up = column["is_whole"] and high - low + 1 == count > _FEW_ROWS
        if counts_up and len(values.unique()) == len(values):
            return [f"The column {name} looks like an id, and is used as numbers; {drop}."]
    return []
