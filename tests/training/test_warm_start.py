"""init_from and freeze: weights keep their meaning on new data, or the run is refused."""

import shutil
from pathlib import Path

import pytest
import torch
from PIL import Image

import datamod
from datamod.cli.commands import resume
from datamod.errors import ConfigError, DataWarning, StateError
from datamod.training.run import fit
from tests import samples, tiny_encoders
from tests.runs import QUIET, predictions, train

HEAD = {"network.layers.3.weight", "network.layers.3.bias"}
OLD, NEW = (f"dataset=table dataset.path={name}.csv dataset.label=y" for name in ("old", "new"))
slow = pytest.mark.slow


def table(name, labels="ab", order=("size", "town", "y"), towns="xyz", shift=0):
    rows = [
        {"size": n % 7 + 0.5 + shift, "town": towns[n % len(towns)], "y": labels[n % len(labels)]}
        | {"age": n % 5 + 0.5}
        for n in range(30)
    ]
    samples.write_csv(f"{name}.csv", order, [[row[key] for key in order] for row in rows])


def first(settings):
    config = datamod.compose(f"{QUIET} {settings} trainer.max_steps=2".split())
    fit(config, Path("first"))


def start(settings):
    """A run that takes one step, and moves nothing."""
    train(f"{settings} init_from=first lr=0 trainer.max_steps=1")


def changed():
    then, now = (
        torch.load(f"{run}/checkpoints/last.ckpt")["state_dict"] for run in ("first", "run")
    )
    return {name for name in now if name not in then or not torch.equal(then[name], now[name])}


@slow
def test_a_table_is_read_as_the_weights_know_it():
    table("old", [10.5, 20.5, 70.5])
    first(OLD)
    table("new", [900.5, 901.5], ("y", "town", "size"), towns="zy", shift=2)
    start(NEW)
    assert changed() == set()
    now = predictions("dataset.path=old.csv")
    shutil.rmtree("run")
    Path("first").rename("run")
    assert now == predictions("dataset.path=old.csv", "--split", "all")


@slow
@pytest.mark.parametrize(
    ("labels", "head"),
    [("ba", set()), ("cd", HEAD), ("abc", HEAD), ([1.5, 2.5], HEAD | {"label_mean", "label_std"})],
)
def test_other_labels_get_a_new_head(labels, head):
    table("old")
    first(OLD)
    table("new", labels, shift=10)
    start(NEW)
    assert changed() == head


def numbered(names):
    data = torch.utils.data.TensorDataset(torch.rand(20, 3), torch.arange(20) % 2)
    data.classes = list(names)
    return data


@slow
def test_classes_in_another_order_get_a_new_head():
    own = "dataset=custom dataset.source._target_=tests.training.test_warm_start.numbered"
    first(f"{own} dataset.source.names=ab")
    start(f"{own} dataset.source.names=ba")
    assert changed() == HEAD


@slow
def test_what_would_misread_the_weights_is_refused():
    table("old")
    first(OLD)
    table("new", "cd", ("size", "town", "age", "y"), shift=10)
    with pytest.raises(ConfigError, match=r"differs in the columns age \(numeric\)"):
        start(NEW)
    for more, fault in {
        "dataset.categorical=size": r"size \(categorical\)",
        "model.hidden=8": r"layers.0.bias is \[256\] there, and \[8\] here",
        "freeze=layer": "freeze=layer matches no parameter",
        "freeze=layers": "of the new head",
    }.items():
        with pytest.raises(ConfigError, match=fault):
            start(f"{NEW} dataset.drop=age {more}")


@slow
def test_rows_that_were_trained_on_are_not_drawn_for_validation():
    def write(name, numbers):
        samples.write_csv(f"{name}.csv", ["size", "y"], [(n + 0.5, "ab"[n % 2]) for n in numbers])

    write("old", range(100))
    first(OLD)
    start(OLD)
    write("new", range(100, 200))
    start(NEW)
    Path("run").rename("second")
    with pytest.raises(ConfigError, match="trained on rows that are now in val"):
        train(f"{OLD} init_from=second split.seed=5")
    write("new", reversed(range(150)))
    for settings in (NEW, f"{OLD} split.seed=5", f"{OLD} split=kfold split.fold=1"):
        with pytest.raises(ConfigError, match="trained on rows that are now in val"):
            start(settings)
    with pytest.warns(DataWarning, match="trained on rows that are now in val"):
        start(f"{NEW} split=hash split.by=size dataset.columns=[size]")
    Path("new.csv").replace("old.csv")
    with pytest.raises(ConfigError, match="held out other rows of old"):
        start(OLD)


@slow
def test_words_keep_their_ids_and_another_tokenizer_is_refused():
    first(f"dataset=text {samples.text()}")
    samples.write_csv("new.csv", ["text", "label"], [("bad bad odd", "n"), ("good", "p")] * 9)
    with pytest.warns(DataWarning, match="lacks 1 of these 3 words"):
        start("dataset=text dataset.path=new.csv")
    ours, theirs = (
        datamod.DataModule(
            {"name": "text", "path": "new.csv", "fitted": f"{run}/checkpoints/last.ckpt"}
        )
        for run in ("run", "first")
    )
    batches = (next(iter(data.predict_dataloader()))["tokens"] for data in (ours, theirs))
    assert torch.equal(*batches) and changed() == set()
    tiny_encoders.tokenizer()
    with pytest.raises(ConfigError, match="token ids other meanings"):
        start("dataset=text dataset.path=new.csv dataset.tokenizer=tiny")


@slow
def test_a_forgotten_transform_is_refused():
    for n in range(10):
        (folder := Path("old", "ab"[n % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (16, 16), (n * 20, 9, 9)).save(folder / f"{n}.png")
    settings = "dataset=image_folder dataset.path=old model.hidden=4"
    first(f"{settings} transform=cifar transform.size=16")
    with pytest.raises(ConfigError, match=r"had a transform \(name=cifar"):
        start(settings)
    with pytest.warns(DataWarning, match="another transform"):
        start(f"{settings} transform.eval=[]")


@slow
def test_frozen_layers_stay_also_after_a_resume_without_the_first_run():
    for name, classes in {"old": "ab", "new": "cd"}.items():
        for n in range(10):
            (folder := Path(name, classes[n % 2])).mkdir(parents=True, exist_ok=True)
            Image.new("RGB", (16, 16), (n * 20, 9, 9)).save(folder / f"{n}.png")
    first("dataset=image_folder dataset.path=old model.hidden=4")
    new = "dataset=image_folder dataset.path=new model.hidden=4"
    with pytest.raises(StateError, match=r"(?s)trained on other data.*init_from"):
        train(f"{new} ckpt_path=first/checkpoints/last.ckpt")
    train(f"{new} init_from=first freeze=[convolutions,*.0.bias] trainer.max_epochs=1")
    Path("first").rename("gone")
    resume.main(["run", "trainer.max_epochs=2"])
    Path("gone").rename("first")
    assert changed() == HEAD | {"network.layers.0.weight"}
