import json
import pickle
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import datamod
from datamod.config.schema.files.tables import TableOptions
from datamod.datasets.presets.table import TablePreset
from datamod.datasets.reader import ReadContext
from datamod.datasets.rows import table as module
from datamod.datasets.tables import select
from datamod.errors import ConfigError

ROWS = """size,colour,ok,day,label
1,red,yes,2024-01-01,cat
3,7,no,2024-01-20,dog
,red,,2024-01-10,cat
100,green,yes,2031-06-01,dog
5,,no,,
"""
TRAIN = np.arange(3)


def source_of(content=ROWS, context=None, name="t.csv", **keys):
    Path(name).write_text(content)
    return TablePreset(TableOptions(path=name, **keys), context or ReadContext())


def encoded(source, fitted=None):
    features = source.dataset(fitted or source.fit(TRAIN)).columns["features"].columns
    return features["numeric"], features["categorical"]


def fits(source):
    return source.fit(TRAIN)["fields"]["features"]["state"]["columns"]


def names(source):
    return [column["name"] for column in fits(source)]


def test_everything_is_fitted_on_the_training_rows():
    source = source_of()
    numeric, categorical = encoded(source)
    assert (numeric.dtype, categorical.dtype) == (np.float32, np.int64)
    assert numeric[:, 0].tolist() == [-1, 1, -1, 98, 3]
    assert numeric[:, 1].tolist() == [1, 0, 0.5, 1, 0]
    assert numeric[[0, 1, 3, 4], 2].tolist() == [-1, 1, 1, 0]  # the trend stops where training did
    assert np.abs(numeric[:, 2:]).max() <= 1
    assert categorical[:, 0].tolist() == [2, 1, 2, 0, 0]
    assert source.fields(source.fit(TRAIN))["features"].codes == (3,)
    assert (source.labels.classes, source.labels.missing.tolist()) == (["cat", "dog"], [4])


def test_a_new_file_is_encoded_as_in_training():
    trained = source_of(categorical=["colour", "label"])
    fitted = json.loads(json.dumps(trained.fit(TRAIN), allow_nan=False))
    context = ReadContext(fitted=fitted)
    numeric, categorical = encoded(trained)
    new = "Day,extra,OK,Colour,size\n20 Jan 2024,?!,0,7.0,3\n"
    source = source_of(new, context, categorical=["colour", "label"])
    assert source.labels is None
    assert list(source.dataset(fitted)[0]) == ["features"]
    assert [each.tolist() for each in encoded(source, fitted)] == [[numeric[1].tolist()], [[1]]]
    source = source_of("size,colour,ok,day,label\n5,,no,,dog\n", context)
    assert source.labels.values.tolist() == [1]
    assert encoded(source, fitted)[0].tolist() == [numeric[4].tolist()]
    assert encoded(source, fitted)[1].tolist() == [categorical[4].tolist()]
    assert len(source_of("size,colour,ok,day,label\n5,,,,\n", context).labels.missing) == 1
    with pytest.raises(ConfigError, match="trained on the columns ok, day, which the file lacks"):
        source_of("size,colour\n1,red\n", context)
    with pytest.raises(ConfigError, match="row 2: 'big' in the column size is not a number"):
        source_of("size,colour,ok,day\nbig,red,no,\n", context)


def test_a_quantity_stays_one_in_a_new_file():
    trained = source_of("x,y\n1,0.5\n2,1.5\n3,2.5\n")
    labels = source_of("x,y\n1,0\n2,1\n", ReadContext(fitted=trained.fit(TRAIN))).labels
    assert (labels.classes, labels.values.dtype) == (None, np.float32)


def test_choosing_columns():
    assert names(source_of(columns=["OK", "size", "label"])) == ["ok", "size"]
    assert names(source_of(ROWS.replace("100", "lots"), drop=["size", 2])) == ["colour", "day"]
    reserved = ReadContext(reserved=("Colour",))
    assert names(source_of(context=reserved)) == ["size", "ok", "day"]
    assert names(source_of(context=reserved, columns="colour")) == ["colour"]
    assert encoded(source_of(columns="colour"))[0].shape == (5, 0)
    assert encoded(source_of(columns="size"))[1].shape == (5, 0)
    assert names(source_of(",x,y\n0,5,a\n1,6,b\n2,5,a\n")) == ["x"]


def test_an_id_is_no_feature_unless_it_is_asked_for():
    rows = "row_id,shop_id,y\n" + "".join(f"{3 * n},{n % 4},{n // 10}\n" for n in range(20))
    assert source_of(rows).column_use({}) == (["shop_id"], ["y"], ["row_id"])
    assert names(source_of(rows, columns="row_id")) == ["row_id"]
    source_of(rows, cache=True)
    cached = TablePreset(TableOptions(path="t.csv", cache=True), ReadContext())
    assert cached.column_use({}) == (["shop_id"], ["y"], ["row_id"])


def test_each_files_class_names_say_what_its_numbers_mean():
    for number, classes in enumerate([["pos", "neg"], ["neg", "pos"]]):
        about = {"info": {"features": {"label": {"names": classes, "_type": "ClassLabel"}}}}
        columns = {"x": [0.5, 1.5, 2.5], "label": [classes.index("neg"), classes.index("pos"), -1]}
        table = pa.table(columns, metadata={"huggingface": json.dumps(about)})
        pq.write_table(table, f"{number}.parquet")
    labels = TablePreset(TableOptions(path="*.parquet"), ReadContext()).labels
    assert (labels.classes, labels.missing.tolist()) == (["pos", "neg"], [2, 5])
    assert labels.values[[0, 1, 3, 4]].tolist() == [1, 0, 1, 0]

    source = source_of("x,label\n1,0\n2,1\n3,0\n")  # a checkpoint that knows only the numbers
    context = ReadContext(fitted=source.fit(TRAIN))
    assert TablePreset(TableOptions(path="0.parquet"), context).labels.classes == [0, 1]


def test_declared_kinds():
    source = source_of(
        "a,b,c,d,y\n007,1,20240131,3,u\n010,0,20240201,4,v\n011,1,20240202,3,u\n",
        numeric="a",
        boolean="b",
        dates="c",
        categorical="d",
        date_format="%Y%m%d",
    )
    kinds = [column["kind"] for column in fits(source)]
    assert kinds == ["numeric", "boolean", "date", "categorical"]
    assert source.column("k", "c")[0] == np.datetime64("2024-01-31")


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("a,b\nx,u\n", {}, "(?s)dataset.label is not set.*a, b"),
        ("class,y\nx,u\n", {}, "y and class could each be the label"),
        (ROWS, {"drop": "color"}, "Did you mean colour"),
        (ROWS, {"numeric": "ok", "boolean": "ok"}, "declared both"),
        (ROWS, {"label": "day"}, "holds dates"),
        ("x,y\n1,2.5\n2,inf\n", {}, "row 3: the label inf"),
        ("y\na\nb\n", {}, "no column left"),
        ('{"x": [1, 2], "y": 1}', {}, r"dataset.drop=\[x\]"),
    ],
)
def test_refusals(content, keys, message):
    with pytest.raises(ConfigError, match=message):
        source_of(content, **keys)


def test_the_limit_on_categories(monkeypatch):
    monkeypatch.setattr(select, "MAX_CATEGORIES", 2)
    with pytest.raises(ConfigError, match="colour has 3 categories"):
        source_of()


def test_notes():
    rows = "".join(f"{n},u{n},{'Male' if n else 'male'},{n % 3}\n" for n in range(30))
    notes = "\n".join(source_of("n,user,sex,y\n" + rows).notes)
    for part in ("n looks like an id", "user looks like an id", "'male' and 'Male'"):
        assert part in notes
    assert not source_of().notes
    assert source_of("x,y\n" + "5,0\n6,1\n" * 2, num_classes=0).labels.classes is None
    assert source_of("x,y\n5,Yes\n6,No\n").labels.classes == ["No", "Yes"]


def test_columns_rows_and_summary():
    source = source_of(drop="ok")
    assert source.column("k", "Colour").tolist() == ["red", "7", "red", "green", None]
    assert np.isnat(source.column("k", "day")).tolist() == [False] * 4 + [True]
    np.testing.assert_array_equal(source.column("k", "size"), [1, 3, np.nan, 100, 5])
    np.testing.assert_array_equal(source.column("k", "ok"), [1, 0, np.nan, 1, 0])
    assert source.readable(1)["ok"] == "no"
    assert source.summary(source.fit(TRAIN), {"train": TRAIN, "val": np.array([3, 4])})[1] == {
        "name": "colour",
        "kind": "categorical",
        "missing": 1,
        "unseen": {"train": 0, "val": 1},
        "fitted": "2 categories",
    }
    assert pickle.loads(pickle.dumps(source)).readable(1) == source.readable(1)


def test_the_cache_spares_the_parse_until_something_changes(monkeypatch):
    expected = encoded(source_of())
    source_of(cache=True).column("split.by", "day")
    with monkeypatch.context() as patch:
        patch.setattr(module, "read_sheet", None)
        again = TablePreset(TableOptions(path="t.csv", cache=True), ReadContext())
        assert all(map(np.array_equal, encoded(again), expected))
        assert len(again.column("split.by", "day")) == 5
    assert "ok" not in names(
        TablePreset(TableOptions(path="t.csv", cache=True, drop="ok"), ReadContext())
    )
    assert source_of(ROWS + "1,red,no,,cat\n", cache=True).size == 6


def test_one_wild_value_does_not_flatten_the_rest():
    source = source_of("x,y\n" + "".join(f"{n},a\n" for n in [*range(99), 1e30]))
    numeric, _ = encoded(source, source.fit(np.arange(100)))
    assert numeric[:99].std() == pytest.approx(1, abs=0.01)


@pytest.mark.slow
@given(st.lists(st.floats() | st.sampled_from([0.0, 1.0]), min_size=4, max_size=8))
def test_features_are_always_finite(values):
    source = source_of("x,y\n" + "".join(f"{value!r},a\n" for value in values), numeric="x")
    json.dumps(source.fit(TRAIN), allow_nan=False)
    assert np.abs(encoded(source)[0]).max() <= 100


def test_batches_are_gathered_and_split_by_time():
    rows = "".join(
        f"2024-01-{n:02},{'ab'[n % 2]},{n / 2 if n != 3 else ''}\n" for n in range(1, 22)
    )
    Path("t.csv").write_text("day,kind,target\n" + rows)
    dataset, split = {"name": "table", "path": "t.csv"}, {"name": "time", "by": "day", "val": 4}
    dm = datamod.DataModule(dataset, split=split, batch_size=5)
    dm.setup("fit")
    assert list(dm.indices("val")) == [17, 18, 19, 20]
    assert 2 not in dm.indices("train")
    loader = dm.train_dataloader()
    assert "gather" in str(loader.explain())
    batch = next(iter(loader))
    assert (batch["label"].dtype, batch["label"].shape) == (torch.float32, (5,))
    assert batch["features"]["categorical"].shape == (5, 1)
