"""What `datamod predict` writes, and what it must leave alone."""

import csv
import shutil
from pathlib import Path

import pytest

from datamod.cli.commands import inspect, predict
from datamod.errors import ConfigError
from tests.runs import train

pytestmark = pytest.mark.slow

WRITTEN = {"=1+1": "'=1+1", "@A1": "'@A1", "a\rb": "a\rb", "c;=2": "c;=2", "-": "-", "-3": "-3"}


@pytest.fixture(autouse=True)
def a_run(in_scratch_folder):
    Path("old").mkdir()
    rows = [(n, label) for n, label in enumerate([*WRITTEN] * 5)]
    with open("old/a.csv", "w", newline="") as file:
        csv.writer(file).writerows([("x", "label"), *rows])
    shutil.copytree("old", "new")
    train("dataset=table dataset.path=old trainer.max_epochs=1 trainer.log_every_n_steps=1")


def test_class_names_stay_text_in_one_cell():
    for name, delimiter in (("p.csv", ","), ("p.tsv", "\t")):
        predict.main(["run", "--out", name])
        with open(name, newline="") as file:
            rows = list(csv.DictReader(file, delimiter=delimiter))
        assert [row["label"] for row in rows] == [*WRITTEN.values()] * 5
        assert {row["prediction"] for row in rows} <= {*WRITTEN.values()}
    assert b'"c;=2"' in Path("p.csv").read_bytes()


def test_no_input_is_replaced_but_earlier_predictions_are():
    Path("link.csv").hardlink_to("new/a.csv")
    for path, out, role in [
        ("new", "new/a.csv", "to be predicted"),
        ("new/*.csv", "new/a.csv", "to be predicted"),
        ("new", "link.csv", "to be predicted"),
        ("new", "old/a.csv", "trained on"),
        ("new", "run/checkpoints/last.ckpt", "run's own"),
        ("new", "run/logs/metrics.csv", "run's own"),
    ]:
        before = Path(out).read_bytes()
        with pytest.raises(ConfigError, match=role):
            predict.main(["run", f"dataset.path={path}", "--out", out])
        assert Path(out).read_bytes() == before
    with pytest.raises(ConfigError, match="a file of the data"):
        inspect.main(["dataset=table", "dataset.path=new", "--html", "new/a.csv"])
    Path("other.csv").write_text("anything")
    for out in ("other.csv", "old/p.csv", "old/p.csv"):
        predict.main(["run", "dataset.path=new", "--out", out])
        assert Path(out).read_text().startswith("row,")


def test_a_damaged_run_or_a_wrong_place_gets_a_message():
    def refused(words, *arguments):
        with pytest.raises(ConfigError, match=words):
            predict.main(["run", *arguments])

    refused("is a folder", "--out", "new")
    refused("Cannot write --out", "--out", "new/a.csv/p.csv")
    refused("does not fit the model", "model.hidden=3")
    Path("run/checkpoints/last.ckpt").write_bytes(b"")
    refused("Cannot read run.checkpoints")
    Path("run/config.yaml").write_text("a: [")
    refused("Cannot read run.config.yaml")
