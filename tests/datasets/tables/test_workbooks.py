"""A workbook's sheet reads like the same table saved as CSV."""

import gzip
from datetime import date, datetime, time
from pathlib import Path

import openpyxl
import pytest

from datamod import DataPipeline
from datamod.datasets.tables import table_files
from datamod.errors import ConfigError
from tests import samples
from tests.datasets.tables.sheets import read, sheet_of, zipped

ROWS = [
    ["town", "mass", "count", "zip", "ok", "day", "seen", "clock"],
    ["Köln", 1.234, 7, "007", True, date(2024, 1, 2), datetime(2024, 1, 2, 3, 4), time(3, 4)],
    ['a "b",\nc', "#DIV/0!", 10**12, "120", False, None, datetime(2024, 2, 1), time(13)],
]
PLAIN = [["x", "y"], [1, "a"], [2, "b"]]


def workbook(merged=(), hidden=(), **sheets):
    book = openpyxl.Workbook()  # its first sheet stays empty
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        sheet.sheet_state = "hidden" if name in hidden else "visible"
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save("t.xlsx")
    return Path("t.xlsx").read_bytes()


def opendocument(rows):
    space = "urn:oasis:names:tc:opendocument:xmlns"
    content = (
        f'<office:document-content xmlns:office="{space}:office:1.0" '
        f'xmlns:table="{space}:table:1.0"><office:body><office:spreadsheet>'
        f'<table:table table:name="a">{rows}</table:table>'
        "</office:spreadsheet></office:body></office:document-content>"
    )
    members = {"content.xml": content, "META-INF/manifest.xml": "<manifest/>"}
    return zipped(mimetype="application/vnd.oasis.opendocument.spreadsheet", **members)


def test_cells_are_those_of_the_csv_file():
    samples.write_csv("clean.csv", ROWS[0], ROWS[1:])
    expected = read(Path("clean.csv").read_bytes())
    assert read(workbook(a=ROWS), "t.xlsx") == expected
    assert read(workbook(a=ROWS), "t.xlsx", decimal="comma") == expected
    assert read(gzip.compress(workbook(a=ROWS)), "t.xlsx.gz") == expected


def test_opendocument_is_read_unless_rows_are_merged():
    cells = (
        'office:value-type="string" office:string-value="x"',
        'office:value-type="float" office:value="1.5"',
    )
    rows = "".join(f"<table:table-row><table:table-cell {c}/></table:table-row>" for c in cells)
    assert read(opendocument(rows), "t.ods") == {"x": [1.5]}
    with pytest.raises(ConfigError, match="merged across rows"):
        read(opendocument(rows.replace("/>", ' table:number-rows-spanned="2"/>')), "t.ods")


def test_titles_totals_and_merged_cells():
    rows = [[], [None, "Report"], [], [None, "kind", "x", "z"], [None, "a", 1, 2]]
    rows += [[None, None, 3, 4], [None, "b", 5, 6], [None, "Total", 9, 12]]
    sheet = sheet_of(workbook(["B2:D2", "B5:B6"], a=rows), "t.xlsx")
    assert sheet.names == ["kind", "x", "z"] and sheet.where(0) == "t.xlsx, row 5"
    assert sheet.values("kind").to_pylist() == ["a", "a", "b"]


def test_a_number_is_not_misread_beside_text_with_decimal_commas():
    content = workbook(a=[["x", "typed"], [1.234, "1,5"], [5.678, "2,5"]])
    with pytest.raises(ConfigError, match=r"dataset\.decimal"):
        read(content, "t.xlsx")
    assert read(content, "t.xlsx", decimal="comma") == {"x": [1.234, 5.678], "typed": [1.5, 2.5]}


def test_one_of_several_sheets_must_be_chosen():
    content = workbook(Notes=[["read me"]], Data=PLAIN)
    with pytest.raises(ConfigError, match=r"2 visible sheets.*\n.*dataset.sheet.*Notes, Data"):
        read(content, "t.xlsx")
    expected = {"x": [1, 2], "y": ["a", "b"]}
    assert read(content, "t.xlsx", sheet="data") == read(content, "t.xlsx", sheet=2) == expected
    assert read(workbook(hidden=["Notes"], Notes=[["read me"]], Data=PLAIN), "t.xlsx") == expected


def test_formulas_without_values_are_not_taken_for_gaps():
    with pytest.raises(ConfigError, match="formulas that were never computed"):
        read(workbook(a=[*PLAIN, ["=A2+A3", "c"]]), "t.xlsx")


def test_a_cut_workbook_is_named():
    with pytest.raises(ConfigError, match=r"t\.xlsx cannot be read"):
        read(workbook(a=PLAIN)[:-50], "t.xlsx")


def test_a_folder_gives_its_workbooks_only_if_it_has_no_other_table():
    workbook(a=PLAIN)
    assert table_files(".") == [Path("t.xlsx")]
    samples.write_csv("rows.csv", PLAIN[0], PLAIN[1:])
    assert table_files(".") == [Path("rows.csv")]


def test_the_cache_tells_sheets_apart():
    workbook(a=PLAIN, b=[*PLAIN, [3, "a"]])
    for sheet, size in {"a": 2, "b": 3}.items():
        dataset = {"name": "table", "path": "t.xlsx", "sheet": sheet, "cache": True}
        assert DataPipeline(dataset, split={"val": 0}).info.sizes["train"] == size
