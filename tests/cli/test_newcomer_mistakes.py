"""What a newcomer gets wrong, and whether the answer shows the way out."""

import shlex
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

import datamod
from datamod import DataModule
from datamod.cli.commands import inspect, predict
from datamod.config.hydra.overrides import output_file
from datamod.datasets.cache import cache_folder
from datamod.errors import ConfigError
from tests import samples
from tests.runs import PRICES, build, predictions, train

pytestmark = pytest.mark.slow


def test_numbers_in_another_unit_get_a_note(caplog):
    def write(name, masses):
        samples.write_csv(name, ["mass", "flat", "label"], [(m, 1, int(m > 4000)) for m in masses])

    grams = np.linspace(2700, 5700, 40)
    write("g.csv", grams)
    train("dataset=table dataset.path=g.csv trainer.max_epochs=1")
    write("heavy.csv", [5700, 5600, 1e6])
    predictions("dataset.path=heavy.csv")
    assert "Check its unit" not in caplog.text
    write("kg.csv", grams / 1000)
    predictions("dataset.path=kg.csv")
    assert "mass is far from training's mean in 40 of 40 values: its median is 4.2," in caplog.text


@pytest.mark.parametrize(
    ("wish", "way_out"),
    [
        ({"sampler": "weighted"}, "sampler.by"),
        ({"batch_sampler": {"name": "per_class", "classes": 2}}, "batch_sampler.by"),
        ({"split": {"stratify": True}}, "Remove split.stratify"),
    ],
)
def test_a_quantity_is_named_as_the_reason_for_no_classes(wish, way_out):
    samples.table()
    for dataset, count in ((PRICES, None), ([(0.5, 0), (0.5, 1)] * 9, 0)):
        with pytest.raises(ConfigError, match=f"as a quantity.\n.*{way_out}.*num_classes"):
            DataModule(dataset, num_classes=count, **wish).setup()
    assert DataModule(PRICES, num_classes=7, **wish).info.num_classes == 7


@pytest.mark.parametrize(
    ("key", "typed", "meant"),
    [
        ("label", "Body Mass (g)", "Body Mass (g)"),
        ("label", "it's 5\" (größe)", "it's 5\" (größe)"),
        ("path", "~/x.csv", "~/x.csv"),
        ("drop", "[Body Mass (g), year]", ["Body Mass (g)", "year"]),
    ],
)
def test_an_unreadable_override_is_shown_with_its_quotes(key, typed, meant):
    with pytest.raises(ConfigError) as caught:
        datamod.compose(["dataset=table", f"dataset.{key}={typed}"])
    fault, way_out = str(caught.value).splitlines()
    assert f"dataset.{key}={typed}" in fault and "dataset=table" not in fault
    mended = shlex.split(way_out.partition(": ")[2])
    assert datamod.compose(["dataset=table", *mended]).dataset[key] == meant


def test_an_override_is_not_taken_for_the_output_file():
    Path("new.csv").touch()
    with pytest.raises(ConfigError, match=r"--html needs a file's name, but dataset\.drop=year"):
        inspect.main(["--html", "dataset.drop=year"])
    with pytest.raises(ConfigError, match="--out needs a file's name"):
        predict.main(["run", "--out", "dataset.path=new.csv"])
    Path("seed=1").mkdir()
    for name in ("lr=0.1.csv", "seed=1/out", "./dataset.path=new.csv", "day=3"):
        assert output_file("--out", name, (".csv",)) == Path(name)


@pytest.mark.parametrize(
    ("slip", "hint"),
    [
        (lambda: build("epochs=3"), "Did you mean trainer.max_epochs?"),
        (lambda: DataModule("digits", val_split=0.1), 'split={"val": 0.1'),
        (lambda: DataModule("digits", samplr="weighted"), "Did you mean the group sampler?"),
        (lambda: DataModule("penguins.csv"), '{"name": "table", "path": "penguins.csv"}'),
        (lambda: build("dataset=a.npz"), "dataset=arrays with dataset.path"),
    ],
)
def test_hints(slip, hint):
    with pytest.raises(ConfigError) as caught:
        slip()
    assert hint in str(caught.value)


def test_a_table_of_texts_is_pointed_to_the_text_dataset():
    rows = [(f"this is text number {n}", "ab"[n % 2]) for n in range(40)]
    samples.write_csv("t.csv", ["text", "label"], rows)
    report = build("dataset=table dataset.path=t.csv").inspect()
    said = [f"{each.message} {each.way_out}" for each in (*report.findings, *report.remarks)]
    assert sum("dataset=text" in each for each in said) == 2 and "dataset.drop" not in str(said)


def test_predict_points_from_a_sweep_to_its_jobs():
    Path("sweep/0/checkpoints").mkdir(parents=True)
    Path("sweep/0/checkpoints/last.ckpt").touch()
    with pytest.raises(ConfigError, match=r"runs inside it, such as sweep.0\."):
        predict.main(["sweep"])


def test_another_path_is_cached_only_on_request_and_predicted_alike():
    def entries():
        return len(list(cache_folder().glob("entries/*.entry")))

    train(f"dataset=image_folder {samples.image_folder()} dataset.cache=true trainer.max_epochs=1")
    Image.fromarray(samples.pictures(90)[0][0, :70]).save("one.jpg")
    uncached = predictions("dataset.path=one.jpg")
    assert entries() == 1
    assert predictions("dataset.path=one.jpg", "dataset.cache=true") == uncached and entries() == 2
