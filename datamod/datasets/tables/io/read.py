"""Reads a table's files into a `Sheet`, and tells each file's format by its content and name."""

import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from datamod.config.schema.base import Location
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.column_names import parts_are_corrected
from datamod.datasets.reader import ReadContext
from datamod.datasets.tables.io import binary, content, files, workbooks
from datamod.datasets.tables.io.csv.read import read_delimited
from datamod.datasets.tables.io.json_records import read_json
from datamod.datasets.tables.io.origins import short_names, sort_into_parts
from datamod.datasets.tables.io.page import Page, with_own_names
from datamod.datasets.tables.io.partitions import add_partition_columns
from datamod.datasets.tables.io.sheet import Sheet
from datamod.errors import ConfigError


def read_sheet(
    path: Location | list[Path],
    option: TabularOptions,
    context: ReadContext | None = None,
    keeps_json: bool = False,
) -> Sheet:
    """The sheet of `path`: a file, a glob or a folder, or the listed files of `option.path`.

    With `keeps_json`, JSON's lists of records stay text. One Arrow type for all of them would
    reorder their keys, and change numbers and dates.
    """
    if isinstance(path, list):
        found, searched = list(map(Path, path)), option.path
    else:
        found, searched = files.table_files(path), path
    pages = read_pages(
        found, searched, lambda file: with_own_names(read_page(file, option, keeps_json))
    )
    if not pages:
        raise ConfigError(
            f"{found[0]} has no rows.\nCheck the export, or name another dataset.path."
        )
    return Sheet(pages, option, context or ReadContext())


def read_pages(
    found: list[Path], searched: Location | None, read: Callable[[Path], Page]
) -> list[Page]:
    """A `Page` for each file with rows, from train to test. `searched` is the user's path."""
    notes: list[str] = []
    pages = [replace(read(file), part=part) for file, part in sort_into_parts(found, notes).items()]
    if pages := [page for page in pages if len(page.rows)]:
        pages[0].notes += notes + files.left_out_notes(searched)
        pages[0].corrected |= parts_are_corrected(short_names(found))
        add_partition_columns(pages, files.search_root(searched))
    return pages


def read_page(path: Path, option: TabularOptions, keeps_json: bool = False) -> Page:
    """One file's columns, whatever its format."""
    data, suffix = content.read_bytes(path)
    if data.startswith(binary.STARTS) or suffix in files.BINARY_SUFFIXES:
        return binary.read_binary(data, path)
    if data.startswith(workbooks.STARTS):
        return workbooks.read_workbook(data, path, option)
    notes: list[str] = []
    data = content.as_utf8(data, path, option.encoding, notes)
    if suffix in files.JSON_SUFFIXES or re.match(rb'\s*(\[\s*)?\{\s*"', data):
        page = read_json(data, path, notes, keeps_json)
    else:
        page = read_delimited(data, path, suffix, option)
    page.notes[:0] = notes
    return page
