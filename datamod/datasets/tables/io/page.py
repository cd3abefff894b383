"""One file's columns, before they are joined with the other files'."""

import json
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell
from datamod.datasets.tables.infer.arrow_types import without_extension
from datamod.errors import ConfigError

MAX_COLUMNS = 100_000


@dataclass
class Page:
    """What one file holds."""

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray  # each row's number, as a spreadsheet or an editor counts it
    notes: list[str] = field(default_factory=list)
    is_sparse: bool = False  # a column that it lacks is empty, as in JSON
    decimals: frozenset[str] = frozenset()  # the decimal marks that the file gives reason to expect
    part: str = ""  # train, val or test, if the files come in parts
    corrected: bool = False  # release 0.1 read other rows from it, or put them in another part
    class_names: dict[str, list[Cell]] = field(default_factory=dict)  # of columns of class numbers
    tag_names: dict[str, list[Cell]] = field(default_factory=dict)  # of columns of lists of those
    partition_names: list[str] = field(default_factory=list)  # columns that its folders give


def page_of(path: Path, table: pa.Table, rows: np.ndarray, is_sparse: bool) -> Page:
    """The page of an Arrow table, in which each field of a nested record becomes a column."""
    class_names, tag_names = hub_class_names(table.schema), hub_tag_names(table.schema)
    while True:
        table = pa.table(list(map(without_extension, table.columns)), table.column_names)
        if not any(map(pa.types.is_struct, table.schema.types)):
            break
        table = table.flatten()
    check_width(table.num_columns, path)
    page = Page(path, table.column_names, table.columns, rows, is_sparse=is_sparse)
    return replace(page, class_names=class_names, tag_names=tag_names)


def hub_features(schema: pa.Schema) -> dict[str, Any]:
    """What Hugging Face's datasets has saved about each column; empty for other writers' files."""
    with suppress(KeyError, TypeError, ValueError):
        return dict(json.loads(schema.metadata[b"huggingface"])["info"]["features"])
    return {}


def hub_tag_names(schema: pa.Schema) -> dict[str, list[Cell]]:
    """The names that Hugging Face has saved for the classes in each column of lists."""
    found = {}
    for name, each in hub_features(schema).items():
        with suppress(LookupError, TypeError):
            found[name] = (each[0] if isinstance(each, list) else each["feature"])["names"]
    return found


def hub_class_names(schema: pa.Schema) -> dict[str, list[Cell]]:
    """The names that Hugging Face has saved for the classes of each column."""
    return {
        name: each["names"]
        for name, each in hub_features(schema).items()
        if isinstance(each, dict) and each.get("names") and schema.names.count(name) == 1
        if pa.types.is_integer(schema.field(name).type)
    }


def check_width(count: int, path: Path) -> None:
    if count > MAX_COLUMNS:
        raise ConfigError(
            f"{path} has {count:,} columns, more than the limit of {MAX_COLUMNS:,}.\n"
            "Save it as a matrix in a .npy file, and use dataset=arrays."
        )
