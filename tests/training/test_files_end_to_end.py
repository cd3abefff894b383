"""Built-in datasets from end to end: config, split, fit, checkpoint and prediction."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

import datamod
from datamod import DataModule, models, transforms
from datamod.cli.commands import predict
from datamod.collate import Pack, Pad
from datamod.datasets import file_labels
from datamod.errors import ConfigError, DataWarning, StateError
from datamod.training.run import fit
from datamod.training.tasks.building import build_model
from tests import samples
from tests.fitting import trainer
from tests.runs import PRICES, QUIET, build, predictions, train
from tests.support import ROOT, Apply, assert_same, run

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", samples.WRITERS)
def test_each_dataset_trains_its_default_model_and_predicts(name):
    metrics = train(f"dataset={name} {samples.WRITERS[name]()} trainer.max_epochs=8")
    assert metrics["val/acc"] >= 0.9
    assert len(predictions()) == samples.ROWS * (2 if "mnist" in name else 1)


def test_regression_beats_the_training_mean_whatever_the_labels_scale():
    metrics = train(f"dataset=table {samples.table()} dataset.label=price split=time split.by=day")
    prices = np.array([1e5 + row % 7 * 1000.5 for row in range(samples.ROWS)])
    with np.load("run/split.npz") as split:
        baseline = np.sqrt(np.mean((prices[split["val"]] - prices[split["train"]].mean()) ** 2))
    assert metrics["val/baseline_rmse"] == pytest.approx(baseline, rel=1e-4)
    assert metrics["val/rmse"] < baseline / 2
    assert (
        np.abs([float(row["prediction"]) for row in predictions()] - prices).mean() < baseline / 2
    )
    assert "train/data_wait" in Path("run/logs/metrics.csv").read_text()


@pytest.mark.parametrize(
    "split",
    [
        "holdout",
        {"name": "kfold"},
        {"name": "group", "by": "town"},
        {"name": "time", "by": "price"},
        {"name": "given", "val": [4, 5]},
    ],
)
def test_rows_without_a_label_are_in_no_split_and_the_others_keep_their_numbers(split, caplog):
    samples.table()
    data = DataModule(PRICES, split=split)
    rows = np.r_[data.indices("train"), data.indices("val")]
    assert sorted(rows) == [row for row in range(samples.ROWS) if row not in (5, 6)]
    labels = torch.cat([batch["label"] for batch in data.val_dataloader()])
    np.testing.assert_allclose(labels, 1e5 + data.indices("val") % 7 * 1000.5)
    assert "2 of 60 rows have no label" in caplog.text


def test_samplers_take_columns_and_class_names():
    def drawn(overrides):
        data = build(f"dataset=table {samples.table()} sampler=weighted {overrides}")
        return data.indices("train")[list(data.train_dataloader().sampler)]

    assert all(drawn("sampler.weights={a:0}") % 7 > 3)
    assert set(drawn("sampler.by=town sampler.weights={x:0,y:0}") % 3) == {2}


def test_a_new_file_is_encoded_as_in_training():
    samples.table()
    data = DataModule(PRICES, batch_size=64)
    model = build_model({"_target_": "datamod.models.auto"}, data, 0.01)
    fitter = trainer(max_epochs=1)
    fitter.fit(model, data)
    fitter.save_checkpoint("last.ckpt")
    (expected,) = fitter.predict(model, data)
    samples.write_csv("new.csv", ["day", "label", "town", "size"], [("2024-03-02", "b", "y", 4.5)])
    new = PRICES | {"path": "new.csv"}
    (found,) = trainer().predict(model, DataModule(new), ckpt_path="last.ckpt")
    torch.testing.assert_close(found, expected[4:5])
    (found,) = trainer().predict(model, DataModule(new | {"fitted": "last.ckpt"}))
    torch.testing.assert_close(found, expected[4:5])
    by_hand = DataModule(new)
    by_hand.load_state_dict(json.loads(json.dumps(data.state_dict(), allow_nan=False)))
    torch.testing.assert_close(trainer().predict(model, by_hand)[0], expected[4:5])
    with pytest.warns(DataWarning, match="ckpt_path"):
        trainer().predict(model, DataModule(PRICES))
    with pytest.raises(StateError, match="dataset=table"):
        DataModule({"name": "text", "path": "new.csv", "fitted": "last.ckpt"}).setup()


def test_predictions_name_their_rows_and_are_scored(capsys, caplog):
    samples.table()
    Path("table.csv").write_text(Path("table.csv").read_text() + "made by us\nin March\n")
    train("dataset=table dataset.path=table.csv dataset.drop=price dataset.skip_footer=2")
    assert len(predictions()) == samples.ROWS
    assert "60 labelled rows, the training rows among them" in capsys.readouterr().out
    assert predictions("loader.device=cuda", "loader.resident=true") == predictions()
    rows = [(0.5, "x", "", "a"), ("",) * 4, (0.5, "x", "", "b"), (6.5, "y", "", "")]
    samples.write_csv("new.csv", ["size", "town", "day", "label"], rows)
    found = predictions("dataset.path=new.csv")
    assert [(row["file_row"], row["label"]) for row in found] == [("2", "a"), ("4", "b"), ("5", "")]
    assert "acc 0.5000 on 2 labelled rows\n" in capsys.readouterr().out
    assert "new.csv: left out 1 empty row." in caplog.text and "dropped" not in caplog.text
    samples.write_csv("new.csv", ["size", "town", "day", "label"], [(1, "x", "", "unknown")])
    assert "label" not in predictions("dataset.path=new.csv")[0]
    assert "The labels are not used. The label 'unknown'" in caplog.text


def test_a_manifests_run_predicts_a_folder_or_one_image(capsys):
    samples.image_folder()
    files = sorted(Path("images").rglob("*.png"))
    samples.write_csv("m.csv", ["file", "age"], [(file, n / 2) for n, file in enumerate(files)])
    train("dataset=image_folder dataset.path=m.csv dataset.label=age trainer.max_epochs=1")
    errors = [float(row["prediction"]) - float(row["label"]) for row in predictions()]
    printed = float(capsys.readouterr().out.split("rmse ")[-1].split()[0])
    assert printed == pytest.approx(np.sqrt(np.mean(np.square(errors))), abs=1e-3)
    assert len(predictions("dataset.path=images")) == samples.ROWS
    assert [row["path"] for row in predictions(f"dataset.path={files[0]}")] == ["00.png"]


def test_a_text_over_the_token_budget_is_predicted():
    budget = "batch_sampler=token_budget batch_sampler.max_tokens=20 collate=pad"
    settings = f"dataset=text {samples.text()} {budget} trainer.max_epochs=1"
    fit(datamod.compose([*settings.split(), QUIET.split()[0]]), Path("run"))
    Path("new.txt").write_text("bad " * 50 + "\n\ngood\n")
    assert [row["file_row"] for row in predictions("dataset.path=new.txt")] == ["1", "3"]


def test_predict_refuses_what_it_cannot_answer(monkeypatch):
    np.savez("a.npz", x=np.ones((20, 2), np.float32), y=np.arange(20) % 2)
    train("dataset=arrays dataset.path=a.npz trainer.max_epochs=1")
    np.save("new.npy", np.array([[0, 1], [np.nan, 1]]))
    with pytest.raises(ConfigError, match="1 of 2 rows, first for row 1"):
        predictions("dataset.path=new.npy")
    with pytest.raises(ConfigError, match="Unknown key: data="):
        predictions("data.path=new.npy")
    monkeypatch.setenv("HOME", str(Path.cwd()))
    for path in ("~/new.npy", "{x: new.npy}"):
        with pytest.raises(ConfigError, match="file to be predicted"):
            predictions(f"dataset.path={path}", "--out", "new.npy")
    torch.save({}, "run/checkpoints/last.ckpt")
    with pytest.raises(ConfigError, match="lacks the weights"):
        predictions()


def test_a_resumed_run_on_files_ends_with_the_same_weights():
    settings = f"dataset=image_folder {samples.image_folder()} transform=cifar"
    train(f"{settings} trainer.max_epochs=2")
    whole = torch.load("run/checkpoints/last.ckpt")["state_dict"]
    train(f"{settings} trainer.max_epochs=1")
    train(f"{settings} trainer.max_epochs=2 ckpt_path=run/checkpoints/last.ckpt")
    assert_same(torch.load("run/checkpoints/last.ckpt")["state_dict"], whole)


def test_a_resume_keeps_classes_that_a_new_run_would_read_otherwise(monkeypatch):
    Path("parts").mkdir()
    samples.write_csv("parts/train.csv", ["x", "label"], [(n, "ab"[n % 2]) for n in range(40)])
    samples.write_csv("parts/test.csv", ["x", "label"], [(n, -1) for n in range(8)])
    settings = "dataset=table dataset.path=parts"
    with monkeypatch.context() as earlier:  # as a release that took the text -1 for a class
        earlier.setattr(file_labels, "_hidden", lambda column, *_: np.zeros(len(column), bool))
        train(f"{settings} trainer.max_epochs=1")
    assert build(settings).info.classes == ["a", "b"]
    train(f"{settings} trainer.max_epochs=2 ckpt_path=run/checkpoints/last.ckpt")
    saved = torch.load("run/checkpoints/last.ckpt")
    assert (saved["epoch"], saved["datamod_info"]["classes"]) == (1, ["-1", "a", "b"])


def test_two_ranks_share_one_cache_and_the_command_predicts():
    settings = f"dataset=text {samples.text()} dataset.cache=true trainer.max_epochs=8 {QUIET}"
    ranks = "trainer.devices=2 trainer.accelerator=cpu hydra.run.dir=run"
    assert "waited:" in run(ROOT / "train.py", *settings.split(), *ranks.split())
    entries = Path(".cache/entries").rename("of_two_ranks")
    build(settings).train_dataloader()  # a file has an entry for each stage of its reading
    assert {*os.listdir(entries)} == {*os.listdir(".cache/entries")} != set()
    Path("new.txt").write_text("bad the\nfine good\n")
    assert [row["prediction"] for row in predictions("dataset.path=new.txt")] == ["n", "p"]
    assert "no config.yaml" in run("-m", "datamod", "predict", "nowhere", status=2)
    with pytest.raises(ConfigError, match="file to be predicted"):
        predict.main(["run", "dataset.path=new.txt", "--out", "new.txt"])


def test_a_language_model_learns_the_next_token():
    np.tile(np.arange(5, dtype=np.uint16), 200).tofile("tokens.bin")
    settings = "dataset=text dataset.path=tokens.bin dataset.dtype=uint16 dataset.window=8"
    assert train(f"{settings} trainer.max_epochs=3")["val/acc"] == 1


def test_the_text_model_ignores_padding_of_any_kind():
    model, texts = models.BagOfTokens(9, 2).eval(), [[3, 4, 5], [6], []]
    expected = model(Pack()(texts))
    for pad in (Pad(), Pad("left", multiple_of=8), Pad("left", 7, mask=True), Pad(lengths=True)):
        torch.testing.assert_close(model(pad(texts)), expected)
    assert not torch.allclose(model(Pad(value=7)(texts)), expected)


def test_texts_without_a_padding_id_get_a_mask():
    Path("ids.jsonl").write_text('{"tokens": [0, 1], "label": 0}\n{"tokens": [2], "label": 1}\n')
    (batch,) = build("dataset=text dataset.path=ids.jsonl split.val=0").predict_dataloader()
    assert batch["tokens"].mask.tolist() == [[True, True], [True, False]]


@pytest.mark.parametrize("cache", ["false", "true"])
@pytest.mark.parametrize("recipe", ["imagenet", "cifar"])
def test_recipes_size_mixed_images_alike_for_any_worker_count(recipe, cache):
    settings = (
        f"dataset=image_folder {samples.image_folder((40, 55, 70))} dataset.cache={cache} "
        f"transform={recipe} transform.size=24"
    )
    inline, workers = (build(f"{settings} loader.num_workers={n}") for n in (0, 2))
    loader = inline.train_dataloader()
    first, second = list(loader), list(loader)
    assert_same(list(workers.train_dataloader()), first)
    assert first[0]["image"].shape == (32, 3, 24, 24) and inline.info.input_shape == (3, 24, 24)
    assert first[0]["image"].dtype == torch.float32
    assert not torch.equal(first[0]["image"], second[0]["image"])
    assert_same(list(inline.val_dataloader()), list(workers.val_dataloader()))
    if cache == "true":  # it keeps whole images, and these are too small to be shrunk
        uncached = build(f"{settings} dataset.cache=false loader.num_workers=0")
        one_level = 1 / 255 / 0.22  # the two are resized by different code
        torch.testing.assert_close(list(uncached.train_dataloader()), first, rtol=0, atol=one_level)
    workers.teardown()


def test_where_each_step_runs():
    samples.mnist()
    seen = []

    def note(value):
        seen.append((type(value["image"]), value["image"].ndim))
        return value

    def first_batch(**transform):
        seen.clear()
        data = DataModule({"name": "mnist", "path": "idx"}, transform=transform)
        return next(iter(data.train_dataloader()))

    crop = transforms.CenterCrop(8)
    assert first_batch(train=[note, crop])["image"].shape == (32, 1, 8, 8)
    assert set(seen) == {(torch.Tensor, 3)}
    assert first_batch(train=[crop, note], per="batch")["image"].shape == (32, 1, 8, 8)
    assert set(seen) == {(torch.Tensor, 4)}


def test_our_transforms_find_the_image_of_any_dataset():
    from PIL import Image

    dataset = Apply(6, lambda row: (Image.new("RGB", (20 + row, 12), (row, 0, 255)), row % 2))
    steps = [transforms.Resize([8, 8]), transforms.Normalize([0], [1])]
    images, _ = next(iter(DataModule(dataset, transform={"eval": steps}).predict_dataloader()))
    torch.testing.assert_close(images[5, :, 0, 0], torch.tensor([5 / 255, 0, 1]))


@pytest.mark.parametrize("per", ["sample", "batch"])
def test_albumentations(per):
    flip = "{_target_:albumentations.VerticalFlip,p:1}"
    settings = f"dataset=image_folder {samples.image_folder()}"
    plain, flipped = (
        next(iter(build(each).val_dataloader()))["image"]
        for each in (settings, f"{settings} transform.eval={flip} transform.per={per}")
    )
    assert torch.equal(flipped, plain.flip(2))


def test_torchvision():
    v2 = pytest.importorskip("torchvision.transforms.v2")
    samples.mnist()
    steps = [v2.RandomCrop(20), transforms.Normalize([0], [1]), v2.MixUp(num_classes=10)]
    data = DataModule({"name": "mnist", "path": "idx"}, transform={"train": steps})
    batch = next(iter(data.train_dataloader()))
    assert (batch["image"].shape, batch["label"].shape) == ((32, 1, 20, 20), (32, 10))
    model = build_model({"_target_": "datamod.models.auto"}, data, 0.01)
    trainer(max_epochs=1).fit(model, data)


def test_a_resume_in_place_keeps_the_first_runs_files_and_a_refused_one_changes_none():
    settings = f"dataset=table {samples.table()}"
    train(f"{settings} trainer.max_epochs=1")
    kept = {
        name: Path("run", name).read_bytes()
        for name in ("config.yaml", "split.npz", "logs/metrics.csv")
    }
    settings += " trainer.max_epochs=2 ckpt_path=run/checkpoints/last.ckpt"
    with pytest.raises(StateError):
        train(f"{settings} split.seed=1")
    assert kept == {name: Path("run", name).read_bytes() for name in kept}
    train(settings)
    assert Path("run/logs/metrics.csv").read_bytes() == kept["logs/metrics.csv"]
    assert Path("run/logs_2/metrics.csv").exists() and "ckpt" in Path("run/config.yaml").read_text()


def test_semicolons_inside_quoted_cells_are_no_delimiter():
    samples.write_csv("odd.csv", ['"a;', "label"], [(f'"{n};', n % 2) for n in range(10)])
    assert DataModule({"name": "table", "path": "odd.csv"}).info.num_classes == 2
