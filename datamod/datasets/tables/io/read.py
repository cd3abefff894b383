"""From files to a sheet, whatever their formats."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.io import files, typed_formats
from datamod.datasets.tables.io.csv.read import read_delimited
from datamod.datasets.tables.io.files import Page
from datamod.datasets.tables.io.names import with_own_names
from datamod.datasets.tables.io.origins import sort_into_parts
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from datamod.config.schema.tables import TabularOptions


def read_sheet(path: Any, option: "TabularOptions", context: ReadContext | None = None) -> Sheet:
    """`path` is a file, a glob or a folder, or a list of files."""
    found = list(map(Path, path)) if isinstance(path, list) else files.table_files(path)
    if not (pages := read_pages(found, lambda file: with_own_names(_read_page(file, option)))):
        raise ConfigError(
            f"{found[0]} has no rows.\nCheck the export, or name another dataset.path."
        )
    return Sheet(pages, option, context or ReadContext())


def read_pages(found: list[Path], read: Callable[[Path], Page]) -> list[Page]:
    """Those that have rows, part after part."""
    notes: list[str] = []
    pages = [replace(read(file), part=part) for file, part in sort_into_parts(found, notes).items()]
    if pages := [page for page in pages if len(page.rows)]:
        pages[0].notes += notes
    return pages


def _read_page(path: Path, option: "TabularOptions") -> Page:
    data, suffix = files.read_bytes(path)
    if data.startswith(typed_formats.BINARY_STARTS) or suffix in files.BINARY_SUFFIXES:
        return typed_formats.read_binary(data, path)
    notes: list[str] = []
    data = files.as_utf8(data, path, option.encoding, notes)
    if suffix in files.JSON_SUFFIXES or re.match(rb'\s*(\[\s*)?\{\s*"', data):
        page = typed_formats.read_json(data, path)
    else:
        page = read_delimited(data, path, suffix, option)
    page.notes[:0] = notes
    return page
