"""Reads a table's label columns as classes, regression targets or tags, for the label field."""

from dataclasses import replace
from itertools import product

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell, State
from datamod.config.schema.files.tables import LabelKeys
from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.datasets.tables.infer.columns import as_numpy, kind_of
from datamod.datasets.tables.infer.numbers import TEXT, mask
from datamod.datasets.tables.io.overrides import list_override
from datamod.datasets.tables.io.sheet import Sheet
from datamod.datasets.tables.several_labels import from_columns, from_tags, require_float32_labels
from datamod.errors import ConfigError

_MARKS = {"|": "pipe", ";": "semicolon", ",": "comma"}


def state_of(labels: Labels) -> State:
    """The state with which `labels_in` encodes other rows in the same way."""
    return {"classes": labels.classes, "several": labels.several and labels.several._asdict()}


def labels_in(
    sheet: Sheet,
    columns: list[str],
    keys: LabelKeys,
    known: State | None = None,
    is_whole: bool = True,
) -> Labels:
    """The labels in these columns.

    `known` is the `state_of` earlier labels, whose classes are then kept. Unless `is_whole`, the
    sheet is one block of a larger dataset.
    """
    classes = known["classes"] if known else None
    several = MultiLabelInfo(**known["several"]) if known and known["several"] else None
    count = 0 if known and classes is None else keys.num_classes
    if len(columns) > 1:
        return from_columns(sheet, columns, count, several)
    (name,) = columns
    if (
        name in sheet.class_names
        and count != 0
        and not _were_numbers(classes, sheet.class_names[name])
    ):
        return _from_class_numbers(sheet, name, count, classes)
    if sheet.holds_lists(name) and pa.types.is_fixed_size_list(sheet.raw(name).type):
        return _from_vectors(sheet, name, count, classes)
    if several or (not known and (keys.separator or sheet.holds_lists(name))):
        separator = keys.separator or (several.separator if several else None)
        return from_tags(sheet, name, separator, several, is_whole)
    if keys.as_written and pa.types.is_floating(sheet.raw(name).type):  # keeps infinite values
        numbers = sheet.raw(name).to_numpy(zero_copy_only=False)
        return Labels.of(numbers, count, classes, None, sheet.origins().parts())
    if keys.as_written and sheet.raw(name).type == TEXT:
        values = sheet.raw(name)
    else:
        values = _typed(sheet, name, count, classes)
        if kind_of(values) == "categorical" and not (known or count or sheet.is_as_written(name)):
            _require_single_classes(sheet, name, values)
    column, absent = _as_column(sheet, name, values), mask(values.is_null())
    if name in sheet.class_names:
        absent |= column < 0
    return Labels.of(column, count, classes, absent, sheet.origins().parts())


def _were_numbers(known: list[Cell] | None, names: list[Cell]) -> bool:
    """Whether a checkpoint knows the classes by their numbers, because its files had no names."""
    is_numbered = known is not None and all(type(each) is int for each in known)
    return is_numbered and set(map(str, known or ())).isdisjoint(map(str, names))


def _from_class_numbers(
    sheet: Sheet, name: str, count: int | None, known: list[Cell] | None
) -> Labels:
    """Labels from class numbers with names. `known` classes are matched by name; -1 is no label."""
    names, codes = sheet.class_names[name], np.array(sheet.raw(name).fill_null(-1), np.int64)
    if known is None and count not in (None, len(names)):
        raise ConfigError(
            f"dataset.num_classes={count}, but {name} has {len(names)} classes.\nRemove it."
        )
    if codes.max(initial=0) >= len(names):
        raise ConfigError(
            f"{sheet.where(int(codes.argmax()))} has the label {codes.max()}, but {name} names "
            f"only {len(names)} classes.\nSave it with all their names."
        )
    if known in (None, names):
        return Labels(np.maximum(codes, 0), list(names), np.flatnonzero(codes < 0))
    texts = np.array([str(each) for each in names], object)[np.maximum(codes, 0)]
    return replace(Labels.of(texts, None, list(map(str, known or ())), codes < 0), classes=known)


def _from_vectors(sheet: Sheet, name: str, count: int | None, known: list[Cell] | None) -> Labels:
    """Labels from fixed-size lists: class numbers if they are one-hot, else regression targets."""
    lists = sheet.raw(name)
    absent, numbers = mask(lists.is_null()), lists.flatten().to_numpy(zero_copy_only=False)
    if numbers.dtype.kind not in "biuf":
        raise ConfigError(f"The label {name} holds {lists.type}.\nSave numbers, or one text a row.")
    values = np.zeros((len(lists), lists.type.list_size), numbers.dtype)
    values[~absent] = present = numbers.reshape(-1, values.shape[1])
    if values.shape[1] == 1:
        values = values[:, 0]
    elif count != 0 and np.isin(present, (0, 1)).all() and (present.sum(1) == 1).all():
        sheet.notes.append(f"{name} is one-hot, and is read as class numbers.")
        values, count = values.argmax(1), count or values.shape[1]
    elif known:
        raise ConfigError(f"The label {name} was one-hot in training.\nSave it so in all rows.")
    return Labels.of(values, count, known, absent, sheet.origins().parts())


def _typed(sheet: Sheet, name: str, count: int | None, known: list[Cell] | None) -> pa.Array:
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
