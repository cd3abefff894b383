"""The rules for parts, labels and groups that all datasets of files share."""

from pathlib import Path

import numpy as np
import pytest

from datamod import DataModule
from datamod.errors import ConfigError
from tests import samples
from tests.samples import write_csv

X = np.zeros((40, 2), np.float32)


def arrays(keys=None, **content):
    np.savez("a.npz", **content)
    return DataModule({"name": "arrays", "path": "a.npz"} | (keys or {}))


@pytest.mark.parametrize("cache", [False, True])
@pytest.mark.parametrize("name", ["table", "text"])
def test_files_that_are_named_after_parts_are_parts(name, cache, caplog):
    Path("data/valid").mkdir(parents=True)
    rows = [(f"w{n % 3}", n % 2) for n in range(10)]
    write_csv("data/train-0.csv", ["text", "label"], rows)
    write_csv("data/train-1.csv", ["text", "label"], rows)
    write_csv("data/valid/0.csv", ["label", "text"], [(1, "w0")] * 3)
    write_csv("data/submission.csv", ["id"], [(1,)])
    keys = {"name": name, "path": "data", "cache": cache}
    for header, row, size in [
        (["text", "label"], ("w1", 1), 2),
        (["text", "label"], ("w1", -1), 0),
        (["id", "text"], (7, "w1"), 0),
    ]:
        write_csv("data/test.csv", header, [row] * 2)
        data = DataModule(keys)
        assert (data.info.sizes, data.info.classes) == (
            {"train": 20, "val": 3, "test": size},
            [0, 1],
        )
        assert data.indices("val").tolist() == [20, 21, 22]
    assert "not train, val or test: submission.csv" in caplog.text
    write_csv("data/test.csv", ["id", "label"], [(7, 1)])
    with pytest.raises(ConfigError, match=r"test\.csv lacks the column text"):
        DataModule(keys).setup()


def test_a_key_that_a_held_out_file_lacks_gets_a_note(caplog):
    Path("train.jsonl").write_text('{"mass": 1.5, "label": "a"}\n' * 10)
    Path("test.jsonl").write_text('{"weight": 1.5, "label": "a"}\n')
    DataModule({"name": "table", "path": "*.jsonl"}).setup()
    assert "test.jsonl has no values for mass" in caplog.text


def test_files_of_lines_come_in_parts_too():
    Path("wiki.train.txt").write_text("a b\n" * 10)
    Path("wiki.dev.txt").write_text("c\n" * 3)
    sizes = DataModule({"name": "text", "path": "wiki.*.txt"}).info.sizes
    assert sizes == {"train": 10, "val": 3, "test": 0}


def test_a_dev_folder_of_images_is_the_val_part():
    samples.image_folder()
    Path("data/dev").mkdir(parents=True)
    Path("images").rename("data/train")
    Path("data/dev/a").symlink_to(Path("data/train/a").resolve())
    info = DataModule({"name": "image_folder", "path": "data"}).info
    assert (info.classes, info.sizes["val"]) == (["a", "b", "c"], 20)


@pytest.mark.parametrize(
    ("train", "test", "classes", "size"),
    [
        ([0, 1] * 20, [-1, -1], [0, 1], 0),
        ([0, 1] * 20, [-1, 1], [0, 1], 1),
        (["a", "b"] * 20, ["-1", "a"], ["a", "b"], 1),
        (["a", "b"] * 20, ["", "a"], ["a", "b"], 1),
        (["-1", "a"] * 20, ["-1", "a"], ["-1", "a"], 2),
        ([-1, 1] * 20, [-1, -1], [-1, 1], 2),
        (np.arange(40) * 1.5, [-1, -1], None, 0),
        (np.arange(40) * 1.5, [-1, 2.5], None, 2),
    ],
)
def test_minus_one_hides_a_label_unless_it_is_a_value(train, test, classes, size):
    info = arrays(x_train=X, y_train=train, x_test=X[:2], y_test=test).info
    assert (info.classes, info.sizes["test"]) == (classes, size)


def test_a_label_that_float32_cannot_hold_is_refused():
    with pytest.raises(ConfigError, match=r"Row 39 has the label .* too large for float32"):
        arrays(x=X, y=[*np.arange(39) * 0.3, -1e39]).setup()
    log_chances = arrays(x=X, y=[*np.arange(39) * -0.3, -np.inf])
    assert log_chances.predict_dataloader().dataset[39]["y"] == -np.inf


def test_the_guess_at_whole_numbers_is_announced_both_ways(caplog):
    arrays(x=X, y=np.arange(40) * 0.3).setup()
    arrays({"num_classes": 2}, x=X, y=[120, 250] * 20).setup()
    assert "whole numbers" not in caplog.text
    arrays(x=X, y=[120, 250] * 20).setup()
    assert "taken as 2 classes; dataset.num_classes=0" in caplog.text
    write_csv("t.csv", ["x", "label"], [(n, n % 30 * 2) for n in range(90)])
    DataModule({"name": "table", "path": "t.csv"}).setup()
    assert "taken as a quantity; dataset.num_classes=30" in caplog.text


@pytest.mark.parametrize("shape", [(40, 4, 4), (40, 3)])
def test_a_number_of_classes_without_effect_is_refused(shape):
    with pytest.raises(ConfigError, match="num_classes=2 has no effect"):
        arrays({"num_classes": 2}, x=X, y=np.ones(shape, int)).setup()


@pytest.mark.parametrize("twins", [("P3", "p3"), ("2", "2.0"), ("007", "7")])
def test_groups_that_are_spelled_in_two_ways_are_on_one_side(twins):
    write_csv("t.csv", ["x", "g", "label"], [(1, g, "a") for g in [*twins, *"abcdef"]])
    for seed in range(8):
        split = {"name": "group", "by": "g", "val": 0.5, "seed": seed}
        val = DataModule({"name": "table", "path": "t.csv"}, split=split).indices("val")
        assert (0 in val) == (1 in val)


def test_a_split_takes_a_columns_position():
    samples.table()
    named, placed = (
        DataModule({"name": "table", "path": "table.csv"}, split={"name": "group", "by": by})
        for by in ("town", 1)
    )
    assert placed.indices("val").tolist() == named.indices("val").tolist()
    assert placed.info == named.info
