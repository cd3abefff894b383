"""Columns, kinds and class names are those of all rows of all files."""

import json
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from datamod.errors import ConfigError
from tests.datasets.shards.support import (
    data_bytes,
    pipeline,
    whole,
    write_lines,
    write_tokenizer,
)
from tests.samples import png, write_tar

TURNS = [{"role": "user", "content": "w1"}, {"role": "assistant", "content": "w2"}]


def reader_of(path, keys=(), **settings):
    return pipeline(path, keys, **settings).factory().data.reader


def test_a_label_and_a_feature_that_start_late_are_found_in_one_pass(server):
    write_lines("data/a.jsonl", [{"x": n, "label": None} for n in range(1100)])
    write_lines(
        "data/b.jsonl", [{"x": n / 2, "z": [0.5], "y": 0, "label": n / 4} for n in range(9)]
    )
    data = pipeline(server.url("http", "data/{a,b}.jsonl"))
    reader = data.factory().data.reader
    assert sum(server.sent) == data_bytes()
    assert reader.labels.classes is None and reader.labels.values[1100:1103].tolist() == [
        0,
        0.25,
        0.5,
    ]
    assert "a.jsonl has no values for z." in reader.notes
    assert data.factory().data.dataset[1101]["x"] == 0.5


def test_a_label_that_only_a_later_tar_has_is_found():
    image = png(np.zeros((2, 2), np.uint8))
    write_tar("data/a.tar", [("1.png", image)])
    write_tar("data/b.tar", [("2.jpg", image), ("2.json", b'{"kind": "cat"}')])
    data = pipeline("data", {"label": "kind"})
    assert data.info.classes == ["cat"] and data.indices("train").tolist() == [1]


def test_a_column_of_numbers_and_lists_is_refused_with_its_files():
    write_lines("data/a.jsonl", [{"x": 1, "n": 1, "label": 0}])
    write_lines("data/b.jsonl", [{"x": [1], "n": 2, "label": 1}])
    with pytest.raises(ConfigError, match=r"x has .*integer in a\.jsonl, integers in b\.jsonl"):
        whole("data")
    assert whole("data", {"drop": ["x"]})["features"]["numeric"].tolist() == [[-1], [1]]


def test_a_word_for_a_gap_does_not_turn_numbers_into_categories():
    cells = [1.0, "NA", "3", 2.0]
    write_lines("a.jsonl", [{"x": x, "label": y} for x, y in zip(cells, [0.5, 1.5, 2.5, "NA"])])
    batch = whole("a.jsonl", split="train")
    assert batch["features"]["numeric"].tolist() == [[-1], [-1], [1]]
    assert batch["label"].tolist() == [0.5, 1.5, 2.5]
    assert whole("a.jsonl", {"categorical": ["x"]})["features"]["numeric"].shape == (4, 0)


def write_named(path, names, animals):
    features = {"kind": {"names": names, "_type": "ClassLabel"}}
    codes = [names.index(each) if each else -1 for each in animals]
    rows = {"text": [each or "" for each in animals], "kind": codes, "n": range(len(codes))}
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(rows, metadata=metadata), path)


def test_each_files_class_numbers_mean_its_own_names():
    write_named("a.parquet", ["cat", "dog"], ["dog", "cat"])
    write_named("b.parquet", ["owl", "dog", "cat"], ["cat", None, "owl", "dog"])
    batch = whole("*.parquet", split="train")
    classes = pipeline("*.parquet").info.classes
    assert classes == ["cat", "dog", "owl"]
    assert [classes[code] for code in batch["label"]] == list(batch["text"])
    assert reader_of("*.parquet").corrected and not reader_of("a.parquet").corrected
    with pytest.raises(ConfigError, match=r"b\.parquet numbers the classes of kind otherwise"):
        whole("*.parquet", {"label": "n"})


def test_parquet_keeps_tensors_durations_and_nested_bytes():
    grids = np.arange(12, dtype="f4").reshape(2, 2, 3)
    nested = [[{"bytes": b"\x89PNG\x00", "path": "a.png"}], []]
    columns = {
        "grid": pa.FixedShapeTensorArray.from_numpy_ndarray(grids),
        "turned": pa.FixedShapeTensorArray.from_numpy_ndarray(grids.transpose(0, 2, 1)),
        "took": pa.array([1500, 250], pa.duration("ms")),
        "images": nested,
    }
    pq.write_table(pa.table(columns), "a.parquet")
    sample = pipeline("a.parquet", {"columns": list(columns)}).factory().data.dataset[0]
    assert np.array_equal(sample["grid"], grids[0]) and np.array_equal(sample["turned"], grids[0].T)
    assert sample["took"] == 1.5 and sample["images"] == nested[0]


@pytest.mark.parametrize("format", ["jsonl", "parquet"])
def test_a_column_or_a_folder_gives_the_parts_and_is_no_feature(format):
    rows = [{"x": n, "label": n % 2} for n in range(4)]
    files = {
        f"column/a.{format}": [r | {"split": s} for r, s in zip(rows, ["test", "train"] * 2)],
        f"folders/split=train/a.{format}": rows[1::2],
        f"folders/split=test/a.{format}": rows[::2],
    }
    for path, own in files.items():
        write_lines(path, own)
        if format == "parquet":
            pq.write_table(pa.Table.from_pylist(own), path)
    for path in ("column", "folders"):
        batch = whole(path, split="test")
        assert batch["features"]["numeric"].tolist() == [[-2], [0]]
        assert batch["features"]["categorical"].shape == (2, 0) and reader_of(path).corrected


def test_folders_whose_names_a_url_escapes_give_parts_and_columns(server):
    for folder in ("split=train/year=1", "split=train/year=3", "split=test/year=5"):
        write_lines(f"data/{folder}/a.jsonl", [{"label": 0}])
    folders = "{split%3Dtrain/year%3D1,split%3Dtrain/year%3D3,split%3Dtest/year%3D5}"
    batch = whole(server.url("http", f"data/{folders}/a.jsonl"), split="test")
    assert batch["features"]["numeric"].tolist() == [[3]]


def test_json_files_of_rows_are_shards_and_descriptions_are_not():
    for name in ("a.jsonl", "b.json"):
        write_lines(f"data/{name}", [{"x": [0.5], "label": n} for n in range(2)])
    Path("data/info.json").write_text(json.dumps({"rows": [{"a": 1}]}, indent=1))
    Path("data/classes.json").write_text('["cat", "dog"]')
    assert reader_of("data").size == 4
    for name, words in (("c.json", "one JSON value"), ("d.jsonl.xz", "compressed in a way")):
        Path("data", name).write_text('[{"x": [0.5]}]')
        with pytest.raises(ConfigError, match=words):
            reader_of("data")


def test_a_line_that_is_skipped_is_no_row_of_gaps():
    Path("a.jsonl").write_text('{"x": 1}\n{oops\n{"x": 3}\n')
    assert pipeline("a.jsonl", on_error="skip").indices("train").tolist() == [0, 2]


@pytest.mark.parametrize(
    ("row", "keys", "words"),
    [
        ({"id": "w1", "messages": TURNS}, {}, "messages holds conversations"),
        ({"id": "w1", "messages": TURNS}, {"tokenizer": None}, "messages holds conversations"),
        ({"chosen": TURNS, "rejected": TURNS}, {}, "fields={chat:"),
        ({"id": "w1", "story": ["w2"]}, {}, "named like a text"),
        ({"text": "w1", "text_pair": "w2"}, {}, "pair of texts"),
        ({"text": "w1", "title": "w2"}, {"columns": ["text", "title"]}, "lose title"),
    ],
)
def test_the_text_is_never_guessed(row, keys, words):
    write_lines("a.jsonl", [row] * 2)
    with pytest.raises(ConfigError, match=words):
        reader_of("a.jsonl", {"tokenizer": "unread.json"} | keys)


def test_a_tokenizer_does_not_drop_an_image():
    write_tar("a.tar", [("1.png", png(np.zeros((2, 2), np.uint8))), ("1.txt", b"w1 w2")])
    keys = {"tokenizer": write_tokenizer()}
    with pytest.raises(ConfigError, match=r"only the tokens of txt, and lose png"):
        reader_of("a.tar", keys)
    assert whole("a.tar", keys | {"drop": ["png"]})["tokens"].tolist() == [[4, 5]]


def test_a_split_by_the_text_still_trains_on_it():
    write_lines("a.jsonl", [{"id": "w0", "text": f"w{n % 9}", "label": 0} for n in range(1, 30)])
    split = {"name": "hash", "by": "text", "val": 0.3}
    for keys in ({}, {"tokenizer": write_tokenizer()}):
        data = pipeline("a.jsonl", keys, split=split).factory().data
        assert "text" in data.reader.column_use(data.fitted).inputs
    assert data.reader.column_use(data.fitted) == (["text"], ["label"], ["id"])
    assert data.dataset[0]["tokens"].tolist() == [4]


def test_the_images_size_and_depth_are_those_of_rows_from_all_over():
    sides = [4 if 10 < n < 30 else 2 for n in range(40)]
    images = [np.full((side, side), 4095 if side == 4 else 819, np.uint16) for side in sides]
    write_tar("a.tar", [(f"{n}.png", png(image)) for n, image in enumerate(images)])
    dataset = pipeline("a.tar", {"channels": 1}).factory().data.dataset
    assert torch.as_tensor(dataset[0]["png"]).shape == (1, 256, 256)
    assert [int(dataset[row]["png"].max()) for row in (0, 20)] == [51, 255]
