"""Files as people save them read like the clean file, or the message names the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import tracemalloc
from datetime import date, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from uuid import UUID

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.tables import read_sheet, table_files
from datamod.datasets.tables.io import binary
from datamod.datasets.tables.io import content as file_content
from datamod.errors import ConfigError
from tests.datasets.tables.sheets import read, sheet_of, zipped

CLEAN = "city,mass,count\nMünchen,1.5,1200\nOslo,22.25,7\nLyon,,30\nBern,0.5,4\n"
VALUES = {
    "city": ["München", "Oslo", "Lyon", "Bern"],
    "mass": [1.5, 22.25, None, 0.5],
    "count": [1200, 7, 30, 4],
}
HEADER, BODY = CLEAN.split("\n", 1)
RECORDS = [dict(zip(VALUES, row)) for row in zip(*VALUES.values())]
LINES = "".join(json.dumps(record) + "\n" for record in RECORDS)


def cells(*texts, **keys):
    rows = "".join(f'"{text}",k\n' for text in texts)
    return read("x,other\n" + rows, **keys)["x"]


SAVED = {
    "crlf": CLEAN.replace("\n", "\r\n"),
    "cr": CLEAN.replace("\n", "\r"),
    "bom": CLEAN.encode("utf-8-sig"),
    "utf-16": CLEAN.replace(",", "\t").encode("utf-16"),
    "utf-16 without a bom": CLEAN.encode("utf-16-le"),
    "windows-1252": CLEAN.encode("cp1252"),
    "decomposed accents": CLEAN.replace("ü", "u\u0308"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "thousands points": CLEAN.replace(",", ";").replace(".", ",").replace("1200", "1.200"),
    "thousands commas": CLEAN.replace("1200", '"1,200"'),
    "thousands spaces": CLEAN.replace("1200", "1\u202f200"),
    "pipes": CLEAN.replace(",", "|"),
    "sep line": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": "Report, final\n\n" + CLEAN,
    "padded title": "Report,,\n,,\n" + CLEAN,
    "title with an open quote": 'Pipes of 5" and more\n' + CLEAN,
    "details": "Exported,2024-01-05,\nBy,me,\n\n" + CLEAN,
    "groups": "Place,Measures,\n" + CLEAN,
    "units": f"{HEADER}\n,(kg),pieces\n{BODY}",
    "units that are dashes": f"{HEADER}\n,-,\n{BODY}",
    "empty rows": "\n" + CLEAN.replace("\nLyon", "\n\n  \n,,\nLyon") + ",,\n",
    "empty columns": "".join(f",{line},,\n" for line in CLEAN.splitlines()),
    "trailing separators": f"{HEADER}\n" + BODY.replace("\n", ",\n"),
    "total": CLEAN + "Total,24.25,1241\n",
    "remark": CLEAN + "\nSource: a survey\n",
    "padded remark": CLEAN + "Total,24.25,1241\n,,\nSource: a survey,,\n",
    "repeated header": CLEAN.replace("Lyon", f"{HEADER}\nLyon"),
    "spaces": CLEAN.replace(",", " , ").replace("Oslo", ' "Oslo"'),
    "na": CLEAN.replace(",,", ",#N/A,"),
    "dash": CLEAN.replace(",,", ",-,"),
    "copy": "".join(f"{line},{line.split(',')[0]}\n" for line in CLEAN.splitlines()),
}


@pytest.mark.parametrize("content", SAVED.values(), ids=SAVED)
def test_a_saved_file_reads_like_the_clean_one(content):
    assert read(content) == VALUES


PACKED = {
    "t.csv.gz": gzip.compress(CLEAN.encode()),
    "T.CSV.BZ2": bz2.compress(CLEAN.encode()),
    "t.jsonl.xz": lzma.compress(LINES.encode()),
    "t.csv.zst": pa.compress(CLEAN.encode(), "zstd", asbytes=True),
    "t.zip": zipped(**{"t.csv": CLEAN, "__MACOSX/._t.csv": "x"}),
    "t.jsonl": "\ufeff" + LINES.replace("\n", "\r\n\r\n"),
    "t.json": json.dumps(RECORDS, indent=1),
    "mixed.jsonl": LINES.replace("22.25", '"22.25"').replace("null", '"NA"'),
}


@pytest.mark.parametrize("name", PACKED)
def test_other_formats(name):
    assert read(PACKED[name], name) == VALUES


def test_a_folder_of_formats_and_column_orders():
    table = pa.table(VALUES)
    Path("d/.hidden").mkdir(parents=True)
    pyarrow.parquet.write_table(table[:1], "d/part-1.parquet")
    for name, new, rows in [
        ("2", pa.ipc.new_file, table[1:2]),
        ("3", pa.ipc.new_stream, table[2:3]),
    ]:
        with new(f"d/part-{name}.arrow", table.schema) as writer:
            writer.write_table(rows)
    Path("d/part-10.csv").write_text("Count , MASS,city\n4,0.5,Bern\n")
    for stray in ("d/.hidden/x.csv", "d/info.json", "d/README.md"):
        Path(stray).write_text("{}")
    for path in ("d", "d/part-*"):
        sheet = read_sheet(path, TabularOptions())
        assert {name: sheet.values(name).to_pylist() for name in sheet.names} == VALUES
        assert sheet.where(3) == "part-10.csv, row 2"
    Path("d/part-11.csv").write_text("city,weight,count\nRome,1,2\n")
    with pytest.raises(ConfigError, match=r"part-11.*lacks \['mass'\] and adds \['weight'\]"):
        read_sheet("d", TabularOptions())
    with pytest.raises(ConfigError, match="matches no file"):
        table_files("e/*.csv")


def test_json_files_may_lack_keys_as_their_records_may():
    Path("a.jsonl").write_text('{"x": 1}\n')
    Path("b.jsonl").write_text('{"x": 2, "y": "b"}\n')
    assert read_sheet("*.jsonl", TabularOptions()).values("y").to_pylist() == [None, "b"]


def test_arrow_types():
    table = {
        "kind": pa.array(["a", None]).dictionary_encode(),
        "day": [date(2024, 1, 31), None],
        "price": [Decimal("1.250"), None],
        "small": pa.array([np.nan, 2], pa.float32()),
        "place": [{"x": 1}, None],
        "ids": [[1, 2], []],
        "zip": ["01234", "99999"],
    }
    pyarrow.parquet.write_table(pa.table(table), "t.parquet")
    assert read(Path("t.parquet").read_bytes(), "t.parquet") == {
        "kind": ["a", None],
        "day": [datetime(2024, 1, 31), None],
        "price": [1.25, None],
        "small": [None, 2],
        "place.x": [1, None],
        "ids": [[1, 2], []],
        "zip": ["01234", "99999"],
    }


def as_parquet(**columns):
    pyarrow.parquet.write_table(pa.table(columns), buffer := io.BytesIO(), compression="zstd")
    return buffer.getvalue()


def as_arrow(compression=None, **columns):
    table, options = pa.table(columns), pa.ipc.IpcWriteOptions(compression=compression)
    with pa.ipc.new_stream(buffer := io.BytesIO(), table.schema, options=options) as writer:
        writer.write_table(table)
    return buffer.getvalue()


ID = UUID("f81d4fae-7dec-11d0-a765-00a0c91e6bf6")
RARER_TYPES = {
    "unmarked text": (lambda: pa.array(["é".encode(), None]), "é"),
    "unmarked categories": (lambda: pa.array([b"a", None]).dictionary_encode(), "a"),
    "padded text": (lambda: pa.array([b"ab\0\0", None], pa.binary(4)), "ab"),
    "digest": (lambda: pa.array([b"\xff\xa0", None], pa.binary(2)), "ffa0"),
    "uuid": (lambda: pa.array([ID.bytes, None], pa.uuid()), str(ID)),
    "json": (lambda: pa.array(['{"a": 1}', None], pa.json_()), '{"a": 1}'),
    "bool8": (lambda: pa.array([1, None], pa.bool8()), True),
    "half": (lambda: pa.array(np.float16([1.5, np.nan])), 1.5),
    "wide decimal": (lambda: pa.array([Decimal("1.5"), None], pa.decimal256(40, 1)), 1.5),
    "duration": (lambda: pa.array([timedelta(minutes=1), None]), 60),
    "time": (lambda: pa.array([1, None], pa.time64("ns")), "00:00:00.000000001"),
}


@pytest.mark.parametrize("write", [as_parquet, as_arrow])
@pytest.mark.parametrize(("column", "value"), RARER_TYPES.values(), ids=RARER_TYPES)
def test_rarer_types_are_read_also_inside_a_record(column, value, write):
    sheet = sheet_of(write(x=column(), inner=pa.StructArray.from_arrays([column()], ["x"])))
    assert sheet.values("x").to_pylist() == sheet.values("inner.x").to_pylist() == [value, None]
    assert sheet.cell("x", 0) and not sheet.cell("x", 0).startswith("b'")


def test_runs_of_equal_values_are_read():
    assert read(as_arrow(x=pc.run_end_encode(pa.array([4, 4, 5])))) == {"x": [4, 4, 5]}


def test_broken_text_in_parquet_is_a_fault_of_its_column_only():
    cut = pa.array([b"fine", "🙂".encode()[:2]]).view(pa.string())
    sheet = sheet_of(as_parquet(x=[1, 2], bio=cut))
    assert sheet.values("x").to_pylist() == [1, 2]
    with pytest.raises(ConfigError, match="row 2: the column bio holds bytes that are not UTF-8"):
        sheet.text("bio")


@pytest.mark.parametrize("form", ["{}\n{}", "[{},\n{}]"])
def test_half_an_emoji_in_json_is_replaced_with_a_note(form):
    texts = ["🙂 \\ud83d", "a\ud83d \ude42🙂\\\ud83d"]
    sheet = sheet_of(form.format(*(json.dumps({"x": text}) for text in texts)), "t.json")
    assert sheet.text("x").to_pylist() == [texts[0], "a\ufffd \ufffd🙂\\\ufffd"]
    assert "3, from line 2 on" in sheet.notes[0]


def test_names_and_words_match_in_either_unicode_form():
    Path("e\u0301te\u0301").mkdir()
    Path("e\u0301te\u0301/cafe\u0301-1.csv").write_text("x\nnée\nne\u0301e\nb\n", "utf-8")
    for path in ("été", "été/café-1.csv", "été/café-*.csv"):
        sheet = read_sheet(path, TabularOptions(missing="ne\u0301e"))
        assert sheet.values("x").to_pylist() == [None, None, "b"]


def test_json_keeps_long_ids_and_dates_as_written():
    sheet = sheet_of('{"id": 123456789012345678901, "d": "2024-01-31"}\n{"id": 5}\n', "t.jsonl")
    assert sheet.values("id").to_pylist() == ["123456789012345678901", "5"]
    assert sheet_of('{"d": "2024-01-31"}', "t.jsonl").text("d").to_pylist() == ["2024-01-31"]


@pytest.mark.parametrize(
    ("texts", "keys", "expected"),
    [
        (["007", "12"], {}, ["007", "12"]),
        (["01", "02", "1.5"], {}, [1, 2, 1.5]),
        (["9007199254740993", "1"], {}, [9007199254740993, 1]),
        (["9999999999999999999", "1"], {}, ["9999999999999999999", "1"]),
        (["1e3", "+2", "−.5", "inf", "None"], {}, [1000, 2, -0.5, np.inf, None]),
        (["1.234", "5.678"], {}, [1.234, 5.678]),
        (["1,234", "5,678"], {"decimal": "comma"}, [1.234, 5.678]),
        (["1,234", "5,678"], {"decimal": "point"}, [1234, 5678]),
        (["1,234,567", "5,678"], {}, [1234567, 5678]),
        (["$1,200.50", "$3.00", "-$4.00"], {}, [1200.5, 3, -4]),
        (["(1,200.50)", "3.25-", "4"], {}, [-1200.5, -3.25, 4]),
        (["(1,2)", "(3,4)"], {}, ["(1,2)", "(3,4)"]),
        (["12 %", "7 %"], {}, [12, 7]),
        (["5 kg", "300 g"], {}, ["5 kg", "300 g"]),
        (["A1", "A2"], {}, ["A1", "A2"]),
        (["-999", "3", "NA", "-999.0"], {"missing": -999}, [None, 3, None, None]),
        (["NA", "EU", ""], {"missing": []}, ["NA", "EU", None]),
        (["None", "Mild", "n/a"], {}, ["None", "Mild", None]),
        (["Yes", "no ", "TRUE", ""], {}, [True, False, True, None]),
        (["F", "F"], {}, ["F", "F"]),
        (["1", "2", "3+"], {"categorical": "X"}, ["1", "2", "3+"]),
        (["1.2.10", "1.3.11"], {}, ["1.2.10", "1.3.11"]),
        (["555-12-3456", "123-45-6789"], {}, ["555-12-3456", "123-45-6789"]),
        (["01/02/2024"], {"date_format": "%d/%m/%Y"}, [datetime(2024, 2, 1)]),
        (["1/2/2024 9:30"], {"date_format": "%m/%d/%Y"}, [datetime(2024, 1, 2, 9, 30)]),
        (["01/02/2024", "13/02/2024"], {}, [datetime(2024, 2, 1), datetime(2024, 2, 13)]),
        (["2024-01-31T23:30:00.25-01:00"], {}, [datetime(2024, 2, 1, 0, 30, 0, 250_000)]),
        (["1/31/24 12:05 AM"], {}, [datetime(2024, 1, 31, 0, 5)]),
        (["31-Jan-24", "January 31st, 2024", "2024/1/31"], {}, [datetime(2024, 1, 31)] * 3),
    ],
)
def test_cells(texts, keys, expected):
    assert cells(*texts, **keys) == expected


@pytest.mark.parametrize(
    ("texts", "message"),
    [
        (["1", "2", "many", "4"], "row 4: 'many' in the column x is not a number"),
        (["1,234", "5,678"], r"may be 1.234 or 1234.\n.*dataset.decimal"),
        (["1.5", "2.5", "3,5"], "row 4: '3,5'.*decimal point"),
        (["01/02/2024"], r"may be 2024-02-01 or 2024-01-02.\n.*dataset.date_format"),
        (["13/02/2024", "02/13/2024"], "not in the order of the others"),
        (["2023-02-28", "2023-02-29"], "row 3: '2023-02-29'.*not a date"),
    ],
)
def test_unclear_cells(texts, message):
    with pytest.raises(ConfigError, match=message):
        cells(*texts)


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (CLEAN.replace("Oslo", "Oslo, Norway"), "t.csv", "row 3 has 4 cells where 3"),
        (CLEAN.replace("München", "München, Bayern"), "t.csv", "row 2 has 4 cells where 3"),
        (CLEAN + "Rom", "t.csv", r"(?s)row 6 has 1 cells.*skip_footer"),
        ('a,b\n1,"x\n2,y\n3,z\n', "t.csv", r"row 2 has a quote.*\n.*dataset.quoted"),
        ('text\ty\n"so\t2\nit is"\t3\n', "t.tsv", r"line 2 has a quote.*\n.*quoted=true"),
        (BODY, "t.csv", "dataset.header=false"),
        (CLEAN.replace("Lyon", "Subtotal,23.75,1207\nLyon"), "t.csv", "row 4.*Subtotal"),
        (
            CLEAN.replace("Lyon", "Oslo Total,22.25,7\nLyon"),
            "t.csv",
            "row 4 looks like a Oslo Total",
        ),
        ("a,b,c\nx,1,2\ny,3,4\nTotal,4,6\nz,5,5\n", "t.csv", "row 4 looks like a Total"),
        ("a,b,c\nx,1,u\ny,3,v\nTotal,9,\nz,5,u\n", "t.csv", "row 4 looks like a Total"),
        ("a;b\n1.234;x\n", "t.csv", "dataset.decimal"),
        ("a,b\nМосква,1\n".encode("cp1251"), "t.csv", r"line 2.*\n.*dataset.encoding"),
        ("a\n🙂\n🙂".encode()[:-1], "t.csv", r"line 3.*f0 9f 99.\n.*iconv -c"),
        ("", "t.csv", "no rows"),
        (HEADER, "t.csv", "no rows"),
        (b"\x89PNG\r\n\x1a\n\0\0\0", "t.csv", "not utf-8 text"),
        (
            zipped(**{"[Content_Types].xml": "", "xl/a": ""}),
            "t.csv",
            "cannot be read as a workbook",
        ),
        (zipped(a="", b=""), "t.zip", "holds 2 files"),
        (gzip.compress(CLEAN.encode())[:-12], "t.csv.gz", "cannot be read"),
        (b"PAR1\x15 cut", "t.parquet", "not a whole Parquet"),
        (LINES + '{"city": ', "t.jsonl", "line 5 is not valid JSON"),
        (LINES + "null\n", "t.jsonl", "row 5 is null"),
        ('{"a": 1, "a": 2}', "t.jsonl", "same key twice"),
        ('{"a": {"0": 1, "1": 2}, "b": {"0": 3, "1": 4}}', "t.json", "orient"),
        ('{"a": ' + "[" * 100_000, "t.jsonl", "nested deeper"),
        ("".join(f'{{"k{n}": 1}}\n' for n in range(20_000)), "t.jsonl", "different keys"),
        ("a," * 100_001, "t.csv", "limit of 100,000"),
    ],
    ids=lambda value: value[:24] if isinstance(value, str) else "bytes",
)
def test_refusals_name_the_cause(content, name, message):
    with pytest.raises(ConfigError, match=message):
        read(content, name)


@pytest.mark.parametrize(("form", "plain", "numbered"), [("{}", 1, 2), ("[{}]", 2, 1)])
def test_a_key_with_a_dot_does_not_replace_a_nested_one(form, plain, numbered):
    found = read(form.format('{"a": {"b": 1}, "a.b": 2}'), "t.json")
    assert found == {"a.b": [plain], "a.b_1": [numbered]}  # as checkpoints have them


def test_size_limits(monkeypatch):
    monkeypatch.setattr(file_content, "MAX_UNPACKED", 20)
    with pytest.raises(ConfigError, match="unpacks to more than"):
        read(gzip.compress(CLEAN.encode()))
    monkeypatch.setattr(file_content, "MAX_ROW_BYTES", 16)
    with pytest.raises(ConfigError, match="line 2 is longer"):
        read(CLEAN)


def test_a_packed_file_past_the_limit_is_refused_in_little_memory():
    bomb = gzip.compress(b"1,1\n" * (1 << 20)) * 80
    tracemalloc.start()
    try:
        with pytest.raises(ConfigError, match="unpacks to more than 256 MiB"):
            read(bomb)
        assert tracemalloc.get_traced_memory()[1] < 40 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("pack", [gzip.compress, lambda data: pa.compress(data, "zstd")])
def test_a_file_that_packs_very_well_is_read_whole(pack):
    content = b"x\n" + b"1234567\n" * (2 << 20)
    Path("t.csv.gz").write_bytes(pack(content))
    assert file_content.read_bytes(Path("t.csv.gz")) == (content, ".csv")


@pytest.mark.parametrize(
    "write",
    [
        lambda: as_parquet(x=pa.nulls(3_000_000, pa.int8())),
        lambda: as_parquet(x=pa.DictionaryArray.from_arrays([0] * 2000, ["a" * 50_000])),
        lambda: as_parquet(x=["a" * 20_000_000]),
        lambda: as_arrow("zstd", x=["a" * 20_000_000]),
        lambda: as_arrow(x=pa.nulls(3_000_000)),
    ],
    ids=["rows", "repeated text", "long text", "long text in Arrow", "rows in Arrow"],
)
def test_parquet_and_arrow_files_are_measured_before_they_are_unpacked(write, monkeypatch):
    monkeypatch.setattr(binary, "_ANY_RATIO", 1 << 20)
    content, pool = write(), pa.default_memory_pool()
    before = pool.total_bytes_allocated()
    with pytest.raises(ConfigError, match="unpacks to more than"):
        read(content)
    assert pool.total_bytes_allocated() - before < 5 << 20


def test_empty_lines_are_not_given_all_their_cells():
    pool, row = pa.default_memory_pool(), ",".join(f"c{n}" for n in range(300))
    before = pool.total_bytes_allocated()
    assert len(sheet_of(f"{row}\n{row.upper()}\n" + "\n" * 50_000)) == 1
    assert pool.total_bytes_allocated() - before < 5 << 20


def test_keys_settle_the_layout():
    assert list(read(BODY, header=False).values()) == list(VALUES.values())
    assert read(f"a,b,c\nd,e,f\n{CLEAN}the,end\nx,y,z\n", skip_rows=2, skip_footer=2) == VALUES
    assert read(CLEAN + "Total,1,2\n", skip_footer=0)["city"][-1] == "Total"
    assert read("a  b\n1  2\n", delimiter="space") == {"a": [1], "b": [2]}
    assert read("a\nМосква\n".encode("cp1251"), encoding="cp1251") == {"a": ["Москва"]}
    assert read('a,b\n"x,1\n', quoted=False) == {"a": ['"x'], "b": [1]}


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx"])
@pytest.mark.parametrize(
    ("tickers", "names"),
    [("A", ["Close", "Open"]), ("AB", ["Close A", "Close B", "Open A", "Open B"])],
)
def test_a_header_with_levels_from_pandas(name, tickers, names):
    columns = pd.MultiIndex.from_product([["Close", "Open"], list(tickers)], names=["Price", "Of"])
    days = pd.date_range("2024-01-13", periods=3, name="Date")
    frame = pd.DataFrame(np.arange(3 * len(names)).reshape(3, -1), days, columns)
    frame.to_csv(name) if name == "t.csv" else frame.to_excel(name)
    found = read(Path(name).read_bytes(), name)
    assert found == {"Date": list(days), **dict(zip(names, frame.to_numpy().T.tolist()))}


def test_the_rows_of_a_header_can_be_counted():
    assert read(f"{HEADER}\nWhere?,How heavy?,How many?\nq1,q2,q3\n{BODY}", header_rows=3) == VALUES
    found = read(f"city,Box,\n,mass,count\n{BODY}", header_rows=2)
    assert found == dict(zip(["city", "Box mass", "Box count"], VALUES.values()))


def test_rows_are_not_taken_for_layout():
    for last in ("v", "1"):
        assert (
            len(read(f"a,b,c\nBP,1,{last}\nEsso,2,{last}\nTotal,7,{last}\nBP,5,{last}\n")["a"]) == 4
        )
    assert len(read("a,b,c\nSoap,1,2\nPaste Total,3,4\nGel,5,6\n")["a"]) == 3
    assert read('text\ty\n"Hi" he said\t1\n"so\t2\nit is"\t3\n', "t.tsv")["y"] == [1, 2, 3]
    assert read("text\na; b\nc; d\ne\n") == {"text": ["a; b", "c; d", "e"]}
    assert read("word,y\nred,1\nblue,0\nsum,1\n")["word"] == ["red", "blue", "sum"]
    assert read("a,,c\nx,y,z\nu,v,w\n")["a"] == ["x", "u"]
    assert list(read("name,2019,2020,2021\nx,1,5,3\n")) == ["name", "2019", "2020", "2021"]
    assert read("a,b\n1,2\n\n3,4\n5,6\n")["a"] == [1, 3, 5]


def test_names():
    sheet = sheet_of(",Body Mass ,a,a\n0,1,x,oops\n1,2,y,3\n2,3,z,4\n")
    assert sheet.names == ["unnamed_0", "Body Mass", "a", "a_3"]
    assert sheet.find("k", "body_mass") == sheet.find("k", 1) == "Body Mass"
    with pytest.raises(ConfigError, match=r"k=bodymas is not a column.\nDid you mean Body Mass\?"):
        sheet.find("k", "bodymas")


def test_rows_are_numbered_as_in_a_spreadsheet():
    sheet = sheet_of('Title\n\na,b,c\n"x\ny",1,2\n\nz,3,4\n')
    assert [sheet.where(row) for row in (0, 1)] == ["t.csv, row 4", "t.csv, row 6"]
    assert "Title" in sheet.notes[0]


@given(
    st.lists(st.text("ab ,;\t\"\n'é", min_size=1), min_size=1, max_size=8),
    st.sampled_from(",;\t"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
)
def test_any_text_comes_back_as_written(texts, delimiter, quoting):
    writer = csv.writer(buffer := io.StringIO(), delimiter=delimiter, quoting=quoting)
    writer.writerows([("n", "text"), *enumerate(texts)])
    quoted = True if delimiter == "\t" else None  # a TSV file's quotes can be read in two ways
    assert sheet_of(buffer.getvalue(), quoted=quoted).text("text").to_pylist() == texts


@pytest.mark.slow
@given(st.lists(st.floats(allow_nan=False), min_size=1, max_size=8))
def test_any_float_comes_back(values):
    assert cells(*map(repr, values)) == values
    assert cells(*(repr(value).replace(".", ",") for value in values), decimal="comma") == values


@pytest.mark.slow
@given(
    st.datetimes(datetime(1000, 1, 1)),
    st.sampled_from(["%Y-%m-%dT%H:%M:%S.%fZ", "%d %b %Y %I:%M:%S.%f %p", "%B %d, %Y %H:%M:%S.%f"]),
)
def test_any_date_comes_back(moment, form):
    assert cells(moment.strftime(form)) == [moment]


@given(st.text('a1,;."\n\r\t {}[]:/-\0', max_size=40), st.sampled_from(["t.csv", "t.jsonl"]))
def test_anything_is_read_or_refused_in_words(content, name):
    try:
        found = read(content, name)
    except ConfigError as error:
        assert name in str(error)
    else:
        assert len({len(column) for column in found.values()}) == 1
