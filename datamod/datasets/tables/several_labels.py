"""Reads multi-label and multi-target labels, from several columns or from one column of tags."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.file_labels import Labels, MultiLabelInfo
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.infer.numbers import TEXT, mask
from datamod.datasets.tables.io.csv.layout import DELIMITERS
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError, suggest
from datamod.indices import Indices

MAX_TAGS = 100_000


def from_columns(
    sheet: Sheet, names: list[str], count: int | None, known: MultiLabelInfo | None
) -> Labels:
    """Labels from several columns: multi-label if all are 0 or 1, or else regression targets.

    A row with a missing value has no label.
    """
    values = np.stack([_numbers(sheet, name) for name in names], 1)
    absent = np.isnan(values).any(1)
    for part, rows in (sheet.origins().parts() or {}).items():
        absent[rows] |= part != "train" and (values[rows] == -1).all()  # all -1: labels withheld
    values[absent] = 0
    is_flag = np.isin(values, (0, 1))
    several = known or MultiLabelInfo(names, multilabel=count != 0 and bool(is_flag.all()))
    if several.multilabel and not is_flag.all():
        row, column = np.argwhere(~is_flag)[0]
        raise ConfigError(
            f"{sheet.where(row)}: the label {names[column]} is {sheet.cell(names[column], row)}, "
            "but it was 0 or 1 in training.\nMend the cell, or list it in dataset.missing."
        )
    return Labels(values.astype(np.float32), None, np.flatnonzero(absent), several)


def from_tags(
    sheet: Sheet, name: str, separator: str | None, known: MultiLabelInfo | None, is_whole: bool
) -> Labels:
    """Multi-hot labels from a column of lists or of separated tags.

    An empty cell or list is a row without tags. A row has no label at all if its cell is a
    missing-value marker such as NA, or if all cells of its split are empty.
    """
    tags, rows, absent = tags_in(sheet, name, separator)
    if is_whole and not sheet.holds_lists(name):
        is_empty = mask(sheet.text(name).is_null())
        for part in (sheet.origins().parts() or {"": np.arange(len(sheet))}).values():
            absent[part] |= is_empty[part].all()
    several = known or MultiLabelInfo(_vocabulary(sheet, name, tags), True, separator)
    codes = pc.index_in(tags, pa.array(several.names, TEXT))
    if codes.null_count:
        place = int(mask(codes.is_null()).argmax())
        raise ConfigError(
            f"{sheet.where(rows[place])}: the label {tags[place].as_py()!r} is none of the classes "
            f"that the checkpoint was trained on.\n{suggest(tags[place], several.names)}"
        )
    shape = len(sheet), len(several.names)
    require_memory(4 * shape[0] * shape[1], f"dataset.label={name}", "Remove the rarest tags.")
    values = np.zeros(shape, np.float32)
    values[rows, codes.to_numpy()] = 1
    return Labels(values, None, np.flatnonzero(absent), several)


def _numbers(sheet: Sheet, name: str) -> np.ndarray:
    values = sheet.single("dataset.label", name)
    if kind_of(values) not in ("numeric", "boolean") and values.null_count < len(values):
        row = int(mask(values.is_valid()).argmax())
        raise ConfigError(
            f"{sheet.where(row)}: the label {name} is {sheet.cell(name, row)!r}, but each of "
            "several labels must be a number, or yes or no.\nTrain on it alone, or give each of "
            "its classes a column."
        )
    numbers: np.ndarray = values.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    require_float32_labels(sheet, name, numbers)
    return numbers


def tags_in(sheet: Sheet, name: str, separator: str | None) -> tuple[pa.Array, Indices, np.ndarray]:
    """All the tags, the row of each, and which rows have no label."""
    lists = sheet.values(name, "categorical")
    absent = mask(lists.is_null())
    if sheet.holds_lists(name):
        _require_tags(sheet, name, lists)
    else:
        texts = sheet.text(name)
        absent &= mask(texts.is_valid())
        mark = DELIMITERS.get(separator or "comma", separator)
        lists = pc.split_pattern(texts.fill_null(""), mark)
    tags = pc.utf8_trim_whitespace(pc.list_flatten(lists).cast(TEXT)).fill_null("")
    rows = pc.list_parent_indices(lists).to_numpy()
    is_tag = ~mask(pc.equal(tags, "")) & ~absent[rows]
    return tags.filter(is_tag), rows[is_tag], absent


def _require_tags(sheet: Sheet, name: str, lists: pa.Array) -> None:
    """Refuses lists such as [0, 1, 0] or [0.5, 2.5], which are vectors and not tags."""
    kind = getattr(lists.type, "value_type", None)
    is_text = kind in (pa.string(), pa.large_string(), pa.null())
    if kind is not None and pa.types.is_integer(kind):
        pairs = pa.table({"row": pc.list_parent_indices(lists), "tag": pc.list_flatten(lists)})
        is_text = len(pairs.group_by(["row", "tag"]).aggregate([])) == len(pairs)
    if not is_text:
        raise ConfigError(
            f"{sheet.why_unusable(name)}\nA list must name the row's classes, each once. Give "
            "other values a column each, and list those in dataset.label."
        )


def _vocabulary(sheet: Sheet, name: str, tags: pa.Array) -> list[str]:
    names = sorted(tags.unique().to_pylist())
    if not 0 < len(names) <= MAX_TAGS:
        raise ConfigError(
            f"dataset.label={name} has {len(names):,} different tags, and the limits are 1 and "
            f"{MAX_TAGS:,}.\nCheck it, and dataset.label_separator."
        )
    sheet.require_one_spelling(name, names)
    return sorted(names, key=len) if all(each.isdecimal() for each in names) else names


def require_float32_labels(sheet: Sheet, name: str, numbers: np.ndarray) -> None:
    if (wild := np.abs(numbers) > np.finfo(np.float32).max).any():
        row = int(wild.argmax())
        raise ConfigError(
            f"{sheet.where(row)}: the label {sheet.cell(name, row)} is infinite or too large.\n"
            "Mend the cell, or list it in dataset.missing."
        )
