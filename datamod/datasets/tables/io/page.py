"""`Page`: the columns of one table file, before all files are joined into a `Sheet`."""

import json
import re
import unicodedata
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.aliases import Cell
from datamod.datasets.tables.infer.arrow_types import plain, without_extension
from datamod.datasets.tables.infer.columns import kind_of
from datamod.errors import ConfigError

MAX_COLUMNS = 100_000
UNNAMED = "unnamed_"  # a column without a name gets this prefix and its position


@dataclass
class Page:
    """What one file holds."""

    path: Path
    names: list[str]
    columns: list[pa.ChunkedArray]
    rows: np.ndarray  # each row's number, as a spreadsheet or an editor counts it
    notes: list[str] = field(default_factory=list)
    is_sparse: bool = False  # a column that the file lacks counts as empty, as in JSON
    decimals: frozenset[str] = frozenset()  # the decimal marks that the file gives reason to expect
    part: str = ""  # train, val or test, if the files are divided into splits
    corrected: bool = False  # release 0.1 read other rows from it, or put them in another split
    class_names: dict[str, list[Cell]] = field(default_factory=dict)  # of columns of class numbers
    tag_names: dict[str, list[Cell]] = field(default_factory=dict)  # for lists of class numbers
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


def with_own_names(page: Page) -> Page:
    """The page with tidy, distinct column names, without duplicate or blank unnamed columns."""
    columns: dict[str, pa.ChunkedArray] = {}
    written = set(page.names)
    for place, (name, column) in enumerate(zip(page.names, page.columns)):
        name = " ".join(unicodedata.normalize("NFC", name).replace("\ufeff", "").split())
        if re.fullmatch(r"|Unnamed: \d+|__index_level_\d+__", name):
            if _is_blank(plain(column)):
                continue
            name = f"{UNNAMED}{place}"
        if name in columns:
            if column.equals(columns[name]):
                page.notes.append(f"{page.path.name}: left out a copy of the column {name}.")
                continue
            first, name = name, f"{name}_{place}"
            while name in columns or name in written:
                name += "_"
            page.notes.append(f"{page.path.name}: a further column {first} is called {name}.")
        columns[name] = column
    page.names, page.columns = list(columns), list(columns.values())
    return page


def _is_blank(column: pa.ChunkedArray) -> bool:
    is_text = kind_of(column) == "categorical"
    return is_text and not pc.any(pc.match_substring_regex(column, r"\S")).as_py()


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
