"""Excel and OpenDocument workbooks. A sheet is read like the same table saved as CSV."""

import csv
import io
import re
import zipfile
from dataclasses import replace
from datetime import datetime, time, timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.column_names import Names
from datamod.datasets.sizes import require_memory
from datamod.datasets.tables.io import content
from datamod.datasets.tables.io.csv.read import read_delimited
from datamod.datasets.tables.io.page import Page
from datamod.errors import ConfigError

if TYPE_CHECKING:
    from python_calamine import CalamineSheet, CalamineWorkbook


STARTS = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0")
_CellRange = tuple[tuple[int, int], tuple[int, int]]  # its first and last cell's row and column
# Cells that calamine gives as empty, although they are not.
_UNCOMPUTED = re.compile(rb'<c (?![^<>]*t="str")[^<>]*><f\b[^<]*(?:</f>)?(?:<v ?/>|<v></v>)?</c>')
_MERGED_ROWS = re.compile(rb'number-rows-spanned="(?!1")')


def read_workbook(data: bytes, path: Path, option: TabularOptions) -> Page:
    from python_calamine import CalamineError, CalamineWorkbook

    try:
        is_opendocument = data.startswith(b"PK") and "content.xml" in _checked_members(data, path)
        with CalamineWorkbook.from_filelike(io.BytesIO(data)) as book:
            sheet = _choose_sheet(book, path, option.sheet)
            merges = None if is_opendocument else sheet.merged_cell_ranges  # not given for .ods
            text = _as_csv(sheet, merges or [], option.decimal == "comma")
    except (CalamineError, *content.UNREADABLE) as error:
        raise ConfigError(
            f"{path} cannot be read as a workbook: {error}.\n"
            "Save it again as .xlsx without a password, or export the sheet as CSV."
        ) from None
    page = read_delimited(text, path, ".csv", replace(option, delimiter=",", quoted=True))
    if page.decimals:  # text with decimal commas says nothing about the cells that hold numbers
        page.decimals |= {"."}
    return page


def _checked_members(data: bytes, path: Path) -> list[str]:
    """The names in the archive, which is refused if it is too large or would be misread."""
    with zipfile.ZipFile(io.BytesIO(data)) as archive:
        size = sum(member.file_size for member in archive.infolist())
        content.check_unpacked_size(size, len(data), path)
        require_memory(size, path, content.FEWER_ROWS)
        for name in archive.namelist():
            if name.startswith("xl/worksheets/") and _UNCOMPUTED.search(archive.read(name)):
                raise ConfigError(
                    f"{path} has formulas that were never computed.\n"
                    "Open it in a spreadsheet program and save it, which stores their values."
                )
            if name == "content.xml" and _MERGED_ROWS.search(archive.read(name)):
                raise ConfigError(
                    f"{path} has cells that are merged across rows, which cannot be read in this "
                    "format.\nSave it as .xlsx."
                )
        return archive.namelist()


def _choose_sheet(book: "CalamineWorkbook", path: Path, wish: str | int | None) -> "CalamineSheet":
    """dataset.sheet, or else the only visible sheet that has cells."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    if wish is not None:
        names = Names(book.sheet_names, f"a sheet of {path}")
        return book.get_sheet_by_name(names.find("dataset.sheet", wish))
    filled = [
        sheet
        for about in book.sheets_metadata
        if about.typ == SheetTypeEnum.WorkSheet and about.visible == SheetVisibleEnum.Visible
        if (sheet := book.get_sheet_by_name(about.name)).start is not None
    ]
    if len(filled) != 1:
        raise ConfigError(
            f"{path} has {len(filled)} visible sheets with cells.\n"
            f"Choose with dataset.sheet, from: {', '.join(book.sheet_names[:30])}."
        )
    return filled[0]


def _as_csv(sheet: "CalamineSheet", merges: list[_CellRange], has_decimal_commas: bool) -> bytes:
    """The sheet as CSV. A cell that is merged downwards gives its value to each of its rows."""
    rows = sheet.to_python()
    first_row, first_column = sheet.start or (0, 0)
    for (top, left), (bottom, _) in merges:
        column = left - first_column
        if top >= first_row and 0 <= column < sheet.width:
            merged = rows[top - first_row : bottom - first_row + 1]
            for row in merged[1:]:
                row[column] = merged[0][column]
    text = io.StringIO()
    text.write("\n" * first_row)  # so that rows keep their numbers
    writer = csv.writer(text)
    writer.writerows([_spelled(cell, has_decimal_commas) for cell in row] for row in rows)
    return text.getvalue().encode()


def _spelled(cell: object, has_decimal_commas: bool) -> str:
    if isinstance(cell, timedelta):
        cell = cell.total_seconds()
    if isinstance(cell, float):
        number = repr(cell).removesuffix(".0")
        return number.replace(".", ",") if has_decimal_commas else number
    if isinstance(cell, datetime) and cell.time() == time():
        cell = cell.date()
    return str(cell)
