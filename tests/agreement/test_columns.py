"""dataset.keep, dataset.where and the checks of a declaration, on each form of the same rows."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from datamod import DataPipeline
from datamod.errors import ConfigError
from tests.agreement.outcome import write_csv
from tests.datasets.shards.support import write_tokenizer
from tests.samples import png, write_tar

ROWS = [
    {
        "n": n,
        "id": 2**53 + n,
        "gappy": None if n == 1 else 2**24 + n,
        "word": ["a", "NA", "", "b", None, " a"][n % 6],
        "answer": ["yes", "no"][n % 2],
        "day": f"{n + 10}/02/2024",
        "who": f"é{n // 2}" + " " * (n % 2),
        "count": str(n),
        "file": None if n in (2, 7) else "a.png",
    }
    for n in range(12)
]
TABLES = [("table", "rows.csv"), ("table", "rows.parquet")]
FORMS = [*TABLES, ("shards", "rows.parquet"), ("shards", "rows.jsonl")]
FORMS.append(pytest.param("huggingface", "saved", marks=pytest.mark.slow))
each_form = pytest.mark.parametrize(("name", "path"), FORMS)
IMAGE = {"x": {"kind": "image", "column": "file"}}


@pytest.fixture(autouse=True)
def files():
    write_csv("rows.csv", ROWS)
    pq.write_table(pa.Table.from_pylist(ROWS), "rows.parquet", row_group_size=5)
    Path("rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    Path("a.png").write_bytes(png(np.full((4, 4, 3), 7, np.uint8)))


def batch(name, path, fields=(), loader=(), **keys):
    """All the training rows."""
    if name == "huggingface" and not Path(path).exists():
        pytest.importorskip("datasets").Dataset.from_list(ROWS).save_to_disk(path)
    dataset = {"name": name, "path": path, "fields": {"n": "number", **dict(fields)}, **keys}
    settings = {"split": {"val": 0}, "sampler": "sequential", **dict(loader)}
    (only,) = DataPipeline(dataset, batch_size=99, num_workers=0, **settings).loader("train")
    return only


@each_form
def test_keep_rounds_no_id(name, path):
    kept = batch(name, path, keep=["id", "gappy", "count"])
    assert kept["id"] == [row["id"] for row in ROWS]
    assert kept["gappy"] == [row["gappy"] for row in ROWS]
    assert kept["count"].tolist() == list(range(12))


@pytest.mark.parametrize("name", ["table", "shards"])
def test_kept_lists_stay_lists_and_float32_meets_its_bound(name):
    shares = pa.array([0.1, 0.3, 0.4], pa.float32())
    pq.write_table(pa.table({"n": shares, "v": [[0.5], [1.5], [2.5]]}), "v.parquet")
    kept = batch(name, "v.parquet", keep=["v"], where={"n": {"max": 0.3}})["v"]
    assert repr(kept) == "[[0.5], [1.5]]"


@each_form
def test_where_reads_text_as_fields_do(name, path):
    for where, rows in [
        ({"word": None}, [1, 2, 4, 7, 8, 10]),
        ({"word": "a"}, [0, 5, 6, 11]),
        ({"answer": "no", "count": {"min": 8}}, [9, 11]),
        ({"day": {"min": "2024-02-20"}}, [10, 11]),
    ]:
        assert batch(name, path, where=where)["n"].tolist() == rows, where


@each_form
def test_rows_without_a_path_can_be_left_out(name, path):
    rest = [n for n in range(12) if n not in (2, 7)]
    for keys in (
        {"where": {"file": {"not": None}}},
        {"exclude": [2, 7]},
        {"loader": {"on_error": "skip"}},
    ):
        assert batch(name, path, IMAGE, **keys)["n"].tolist() == rest
    for keys in ({}, {"exclude": [2]}, {"where": {"answer": "no"}}):
        with pytest.raises(ConfigError, match=r"no path in the column file|file is missing"):
            batch(name, path, IMAGE, **keys)


@each_form
def test_where_leaves_out_the_gaps_that_a_split_or_a_sampler_would_refuse(name, path):
    rest, where = [0, *range(2, 12)], {"gappy": {"not": None}}
    for split in ("hash", "group"):
        loader = {"split": {"name": split, "by": "gappy", "val": 0.3}}
        assert {*batch(name, path, loader=loader, where=where)["n"].tolist()} < {*rest}
    loader = {"sampler": {"name": "weighted", "weights": "gappy"}}
    assert {*batch(name, path, loader=loader, where=where)["n"].tolist()} <= {*rest}


@each_form
def test_spaces_around_a_key_do_not_part_its_rows(name, path):
    loader = {"split": {"name": "hash", "by": "who", "val": 0.5}}
    rows = batch(name, path, loader=loader)["n"].tolist()
    assert rows == batch(*TABLES[0], loader=loader)["n"].tolist()
    assert rows[1::2] == [n + 1 for n in rows[::2]]


def test_one_of_a_tars_two_images_is_chosen():
    files = {"png": png(np.full((4, 4, 3), 9, np.uint8)), "b.png": Path("a.png").read_bytes()}
    files["cls"] = b"1"
    write_tar("0.tar", [(f"{n}.{name}", each) for n in range(3) for name, each in files.items()])
    for keys, pixel in [({"columns": ["b.png"]}, 7), ({"drop": ["b.png"]}, 9)]:
        pipeline = DataPipeline({"name": "shards", "path": "0.tar", **keys}, split={"val": 0})
        assert next(iter(pipeline.loader("train")))["image"].unique().tolist() == [pixel]


@pytest.mark.parametrize("held", [[0, 1, 2], [0], []])
def test_a_table_reads_the_hubs_cells_of_files(held):
    content = png(np.full((4, 4, 3), 9, np.uint8))
    cells = [{"bytes": content if n in held else None, "path": "a.png"} for n in range(3)]
    kind = pa.struct({"bytes": pa.binary(), "path": pa.string()})
    pq.write_table(pa.table({"n": range(3), "file": pa.array(cells, kind)}), "hub.parquet")
    pixels = batch("table", "hub.parquet", IMAGE)["x"][:, 0, 0, 0]
    assert pixels.tolist() == [9 if n in held else 7 for n in range(3)]


@pytest.mark.parametrize("name", ["table", "shards"])
def test_a_held_out_part_whose_quantities_are_all_minus_one_has_no_labels(name):
    Path("parts").mkdir()
    for part, labels in {"train": [0.5, 1.5], "val": [-1.0, 2.5], "test": [-1.0, -1.0]}.items():
        pq.write_table(pa.table({"n": [1, 2], "y": labels}), f"parts/{part}.parquet")
    dataset = {"name": name, "path": "parts", "fields": {"n": "number", "y": "label"}}
    assert DataPipeline(dataset).factory().data.source.reader.labels.missing.tolist() == [4, 5]


def test_a_table_packs_one_field_of_tokens():
    write_tokenizer()
    write_csv("texts.csv", [{"n": n, "text": "w1 w2 w3"} for n in range(8)])
    text = {"input_ids": {"kind": "text", "column": "text", "tokenizer": "tokenizer.json"}}

    def packs(name, **keys):
        dataset = {"name": name, "path": "texts.csv", "pack": 16, **keys}
        loader = DataPipeline(dataset, split={"val": 0}, batch_size=9).loader("train")
        return [each["input_ids"].tolist() for each in loader]

    assert packs("table", fields=text) == packs("text", tokenizer="tokenizer.json")
    for keys in ({"fields": text, "keep": ["n"]}, {"label": "n"}):
        with pytest.raises(ConfigError, match="needs one text or chat field"):
            packs("table", **keys)


@pytest.mark.parametrize(
    ("fields", "keys", "message"),
    [
        ({"id": {"kind": "number", "column": "count"}}, {"keep": ["id"]}, "a field of the batch"),
        (
            {"f": {"kind": "features", "columns": ["n", "answer"]}, "answer": "label"},
            {},
            r"answer is a label and a feature.*\n.*dataset\.fields\.f\.columns",
        ),
        ({"answer": "image"}, {}, r"Set dataset\.fields\.answer\.root"),
        ({"file": {"kind": "image", "tokenizer": "t"}}, {}, r"tokenizer='?t'?\.\n(?!.*tokenizer)"),
        ({"file": {"kind": "image", "size": "own", "stretch": True}}, {}, "stretch has no effect"),
        ({"word": {"kind": "text", "model_inputs": False}}, {}, "model_inputs has no effect"),
        ({}, {"numeric": ["count"]}, "numeric has no effect on count"),
    ],
)
def test_refusals(fields, keys, message):
    with pytest.raises(ConfigError, match=message):
        batch(*TABLES[0], fields, **keys)


@pytest.mark.parametrize(
    ("kind", "keys", "way_out"),
    [
        ("label", {"as_written": True}, "dataset.fields.s.as_written=true"),
        ("features", {"categorical": ["s"]}, "'dataset.fields.s.categorical=[s]'"),
    ],
)
def test_on_shards_a_way_out_names_the_fields_key(kind, keys, way_out):
    cells = [str(n % 20) for n in range(79)] + ["low"]
    pq.write_table(pa.table({"n": range(80), "s": cells}), "s.parquet")
    with pytest.raises(ConfigError) as refusal:
        batch("shards", "s.parquet", {"s": kind})
    assert str(refusal.value).endswith(way_out)
    assert "dataset.missing" not in str(refusal.value)
    assert len(batch("shards", "s.parquet", {"s": {"kind": kind, **keys}})["n"]) == 80


def test_labels_of_unequal_lengths_are_not_classes():
    source = [(0.5, [1] * (n % 3 + 1)) for n in range(20)]
    with pytest.raises(ConfigError, match="needs one label for each row"):
        DataPipeline({"name": "custom", "source": source, "num_classes": 3}).info  # noqa: B018


def test_a_manifests_row_without_a_path_is_dropped_and_never_predicted():
    write_csv("m.csv", [{"file": row["file"], "label": "ab"[row["n"] % 2]} for row in ROWS])
    dataset = {"name": "image_folder", "path": "m.csv"}
    pipeline = DataPipeline(dataset, split={"val": 0}, on_error="skip", batch_size=99)
    assert len(next(iter(pipeline.loader("train")))["label"]) == 10
    with pytest.raises(ConfigError, match="has no path"):
        pipeline.factory().data.reader.require_every_row()
