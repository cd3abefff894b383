"""Giving each of a file's columns a name of its own."""

import re
import unicodedata

import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.tables.infer.arrow_types import plain
from datamod.datasets.tables.infer.columns import kind_of
from datamod.datasets.tables.io.page import Page

UNNAMED = "unnamed_"


def with_own_names(page: Page) -> Page:
    """The page with tidy, distinct column names, less its copied and blank unnamed columns."""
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
