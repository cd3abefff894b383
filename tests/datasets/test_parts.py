"""What files say about their parts is obeyed, so that no held-out row is trained on."""

from pathlib import Path

import numpy as np
import pytest

from datamod import DataPipeline
from datamod.datasets.column_names import parts_are_corrected, parts_of_files
from datamod.errors import ConfigError
from tests.samples import write_csv

WORDS = ["Train", "test", "train", "validation", "train", "train"] * 2
ROWS = {"train": [0, 2, 4, 5, 6, 8, 10, 11], "val": [3, 9], "test": [1, 7]}


def rows_of(data):
    return {part: data.indices(part).tolist() for part in ROWS}


def table(path, words, column="split"):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    rows = [(n + 0.5, word, "ab"[n % 2]) for n, word in enumerate(words)]
    write_csv(path, ["x", column, "label"], rows)
    return {"name": "table", "path": path}


@pytest.mark.parametrize(
    ("paths", "parts", "corrected"),
    [
        ("train.csv test-0.csv notes.csv", ["train", "test", ""], False),
        ("a.csv b.csv", None, False),
        ("val.csv test.csv", None, False),
        ("env=dev/0.csv env=test/0.csv partition=0/0.csv", None, False),
        ("set=a/train.csv set=a/test.csv", ["train", "test"], False),
        ("split=train/0.csv y=1/Subset=Validation/0.csv", ["train", "val"], True),
        ("split=train/train-0.csv split=test/train-0.csv", ["train", "test"], True),
        ("train.csv validate.csv", ["train", "val"], True),
        ("data.csv test.csv", ["train", "test"], True),
        ("train.csv eval.csv split=holdout/0.csv", ["train", "", ""], True),
    ],
)
def test_paths_name_the_parts(paths, parts, corrected):
    assert parts_of_files(paths.split(), []) == parts
    assert parts_are_corrected(paths.split()) == corrected


def test_partition_folders_are_parts_and_no_feature():
    for part in ("train", "val", "test"):
        table(f"rows/split={part}/0.csv", "xy", column="town")
    data = DataPipeline({"name": "table", "path": "rows"})
    assert rows_of(data) == {"train": [0, 1], "val": [2, 3], "test": [4, 5]}
    assert next(iter(data.loader("train")))["features"]["categorical"].shape == (2, 1)


def test_partition_folders_of_arrays_are_parts():
    for part in ("train", "val", "test"):
        Path(f"rows/split={part}").mkdir(parents=True)
        np.savez(f"rows/split={part}/0.npz", x=np.ones((2, 3), "f4"), y=[0, 1])
    data = DataPipeline({"name": "arrays", "path": "rows"})
    assert rows_of(data) == {"train": [0, 1], "val": [2, 3], "test": [4, 5]}


@pytest.mark.parametrize("cache", [False, True])
def test_a_column_gives_the_parts(cache):
    dataset = table("t.csv", WORDS) | {"cache": cache}
    for data in (DataPipeline(dataset), DataPipeline(dataset)):
        assert rows_of(data) == ROWS and data.factory().data.reader.corrected
        assert next(iter(data.loader("train")))["features"]["categorical"].shape == (8, 0)


def test_an_array_gives_the_parts():
    np.savez("a.npz", x=np.ones((12, 3), "f4"), y=np.arange(12) % 2, subset=WORDS)
    assert rows_of(DataPipeline({"name": "arrays", "path": "a.npz"})) == ROWS


def test_a_held_out_file_stays_held_out_whatever_its_column_says():
    table("rows/train.csv", ["train", "train", "val"])
    table("rows/test.csv", ["train"])
    data = DataPipeline({"name": "table", "path": "rows"})
    assert rows_of(data) == {"train": [0, 1], "val": [2], "test": [3]}


@pytest.mark.parametrize(
    ("words", "keys"),
    [
        (WORDS, {"drop": "split"}),
        (["train", "test"] * 6, {"label": "split"}),
        (["test", "control"] * 6, {}),
    ],
)
def test_a_column_with_another_use_gives_no_parts(words, keys):
    data = DataPipeline(table("t.csv", words) | keys, split={"val": 0})
    assert data.info.sizes["train"] == 12 and not data.factory().data.reader.corrected


@pytest.mark.parametrize("words", [["train", "test", "restval"], ["train", "train", "eval"]])
def test_a_row_of_no_known_part_is_refused(words):
    with pytest.raises(ConfigError, match=f"row 4 has '{words[2]}' in the column split"):
        DataPipeline(table("t.csv", words)).indices("train")
