"""Folders that Spark, Hive and Delta Lake write give their current rows, or are refused."""

import json
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from datamod import DataModule
from datamod.config.schema.files.tables import TabularOptions
from datamod.datasets.tables import read_sheet
from datamod.errors import ConfigError


def put(name, content=""):
    """In the folder `out`: a dict of columns as Parquet, or else text."""
    path = Path("out", name)
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, dict):
        parquet.write_table(pa.table(content), path)
    else:
        path.write_text(content)


def read(path="out"):
    sheet = read_sheet(path, TabularOptions())
    return {name: sheet.values(name).to_pylist() for name in sheet.names}


def commit(version, *actions):
    put(f"_delta_log/{version:020}.json", "\n".join(map(json.dumps, actions)))


def add(path, **details):
    return {"add": {"path": path, **details}}


@pytest.mark.parametrize("path", ["out", "out/**/*.parquet", "out/**"])
def test_a_spark_folder_reads_as_it_does_in_pyarrow(path):
    put("year=2023/city=New%20York/part-0.snappy.parquet", {"x": [1, 2]})
    put("year=2024/city=__HIVE_DEFAULT_PARTITION__/part-0.snappy.parquet", {"x": [3]})
    put("_temporary/0/year=2024/city=Oslo/part-1.parquet", {"x": [4]})
    put(".spark-staging-1/year=2024/city=Oslo/part-1.parquet", {"x": [5]})
    put("year=2023/city=New%20York/_part-2.parquet", {"x": [6]})
    put("_SUCCESS")
    expected = {"x": [1, 2, 3], "year": [2023, 2023, 2024], "city": ["New York"] * 2 + [None]}
    assert read(path) == parquet.read_table("out").to_pydict() == expected
    notes = " ".join(read_sheet(path, TabularOptions()).notes)
    assert "deleted: 2, such as out/_temporary" in notes and "columns year, city" in notes


def test_only_folders_below_the_path_are_columns():
    put("a=1/b=2/0.csv", "x\nu\n")
    assert read("out/a=1") == read("out/a=1/*/*.csv") == {"x": ["u"], "b": [2]}
    assert read("out/a=1/b=2/0.csv") == {"x": ["u"]}


def test_a_files_own_column_is_not_replaced_by_its_folders():
    put("day=2024-01/0.parquet", {"day": [31]})
    assert read() == {"day": [31]}


def test_the_label_may_be_a_partition():
    for name in ("cat", "dog"):
        put(f"label={name}/0.parquet", {"x": [1.5, 2.5] * 5})
    assert DataModule({"name": "table", "path": "out"}).info.classes == ["cat", "dog"]


def test_a_partition_does_not_ask_unlabelled_texts_for_a_label():
    put("language=en/0.parquet", {"line": ["a b", "b c"] * 5})
    assert DataModule({"name": "text", "path": "out"}).info.classes is None


def test_private_names_are_read_when_they_are_asked_for():
    put("a/_classes.parquet", {"x": ["u"]})
    put("b/_raw/0.parquet", {"x": ["v"]})
    assert read("out/a") == read("out/*/_classes.parquet") == {"x": ["u"]}
    assert read("out/b/_raw") == read("out/*/_raw/*.parquet") == {"x": ["v"]}
    with pytest.raises(ConfigError, match=r"only files that are private.*_raw"):
        read("out/b")


@pytest.mark.parametrize("path", ["out", "out/**"])
def test_beside_text_files_only_a_jobs_own_names_are_private(path):
    for name in ("_Ab3/0.csv", "_xY9.csv", "a.csv", "_temporary/0/a.csv", "_tmp.-ext-1/a.csv"):
        put(name, f"x\n{name}\n")
    put("_SUCCESS", "{}")
    assert read(path) == {"x": ["_Ab3/0.csv", "_xY9.csv", "a.csv"]}


def test_files_that_databricks_has_replaced_or_not_committed_are_left_out():
    names = {job: f"part-00000-tid-{job}-ab-1-c000.parquet" for job in (1, 2, 3)}
    for job, name in names.items():
        put(name, {"x": [job]})
        put(f"_started_{job}")
    put("_committed_1", json.dumps({"added": [names[1]], "removed": []}))
    put("_committed_2", json.dumps({"added": [names[2]], "removed": [names[1]]}))
    assert read() == {"x": [2]}


@pytest.mark.parametrize("path", ["out", "out/**/*.parquet", "out/k=a b"])
def test_a_delta_table_gives_its_current_rows(path):
    for x, name in enumerate(["old", "new", "uncommitted"]):
        put(f"k=a b/{name}.parquet", {"x": [x]})
    put("_change_data/k=a b/0.parquet", {"x": [9]})
    commit(0, {"protocol": {"minReaderVersion": 1}}, add("k=a%20b/old.parquet"))
    new = add("k=a%20b/new.parquet", partitionValues={"k": "a b"})
    commit(1, new, {"remove": {"path": "k=a%20b/old.parquet"}})
    assert read(path)["x"] == [1]


def test_a_delta_log_may_begin_at_a_checkpoint():
    for x in range(3):
        put(f"{x}.parquet", {"x": [x]})
    added, removed = [{"path": "1.parquet"}, None], [None, {"path": "0.parquet"}]
    put(f"_delta_log/{10:020}.checkpoint.parquet", {"add": added, "remove": removed})
    commit(11, add("2.parquet"))
    assert read() == {"x": [1, 2]}


@pytest.mark.parametrize(
    ("version", "action", "cause"),
    [
        (1, add("0.parquet", deletionVector={"cardinality": 1}), "a deletion vector"),
        (1, add("0.parquet", partitionValues={"k": "a"}), "only its log has the values of k"),
        (1, add("gone.parquet"), "gone.parquet is not in the folder"),
        (1, {"metaData": {"configuration": {"delta.columnMapping.mode": "id"}}}, "other names"),
        (1, {"protocol": {"readerFeatures": ["somethingNew"]}}, "uses somethingNew"),
        (1, ["no action"], "damaged"),
        (2, add("0.parquet"), "lacks version 1"),
    ],
)
def test_a_delta_table_whose_files_are_not_its_rows_is_refused(version, action, cause):
    put("0.parquet", {"x": [1, 2]})
    commit(0, add("0.parquet"))
    commit(version, action)
    with pytest.raises(ConfigError, match=f"Delta table.*{cause}"):
        read()


@pytest.mark.parametrize("path", ["out", "out/data", "out/data/**/*.parquet"])
@pytest.mark.parametrize(
    ("mark", "kind"),
    [
        ("metadata/v1.metadata.json", "Iceberg"),
        (".hoodie/hoodie.properties", "Hudi"),
        ("snapshot/snapshot-1", "Paimon"),
        ("_spark_metadata/0", "Spark stream"),
        ("data/delta_0000002_0000002_0000/0.parquet", "transactional Hive"),
    ],
)
def test_tables_with_other_records_of_their_files_are_refused(mark, kind, path):
    put("data/0.parquet", {"x": [1]})
    put(mark)
    with pytest.raises(ConfigError, match=kind):
        read(path)
    assert read("out/data/0.parquet") == {"x": [1]}


def test_the_cache_tells_a_table_from_its_only_partition():
    put("city=Oslo/0.parquet", {"x": [1.5, 2.5] * 5, "label": ["a", "b"] * 5})
    for path, columns in [("out/city=Oslo", 0), ("out", 1)]:
        info = DataModule({"name": "table", "path": path, "cache": True}).info
        assert info.shapes["features.categorical"] == (columns,)
