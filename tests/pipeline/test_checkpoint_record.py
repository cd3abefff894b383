"""What a checkpoint settles about the files that are read with it."""

import json
import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from datamod import DataModule
from datamod.errors import ConfigError, DataWarning, StateError
from datamod.training.tasks.building import build_model
from tests import samples
from tests.fitting import trainer

TABLE = {"name": "table", "path": "table.csv", "label": "price"}
WRITTEN = {"name": "table", "path": "old.csv"}


def save(keys, **groups):
    """Saves last.ckpt with what the data has fitted, and no model."""
    data = DataModule(keys, **groups)
    next(iter(data.train_dataloader()))
    torch.save({"DataModule": json.loads(json.dumps(data.state_dict()))}, "last.ckpt")
    return data


def resume(keys):
    data = DataModule(keys)
    data.load_state_dict(torch.load("last.ckpt")["DataModule"])
    return data.train_dataloader()


def train(keys):
    data = DataModule(keys)
    model, fitter = (
        build_model({"_target_": "datamod.models.auto"}, data, 0.01),
        trainer(max_epochs=1),
    )
    fitter.fit(model, data)
    fitter.save_checkpoint("last.ckpt")
    return model, data


def first_batch(keys, **changes):
    data = DataModule(keys | {"fitted": "last.ckpt"} | changes)
    return next(iter(data.predict_dataloader()))


def reorder(path):
    header, *rows = Path(path).read_text().splitlines()
    rows[0], rows[14] = rows[14], rows[0]  # of one class, so that the split stays
    Path(path).write_text("\n".join([header, *rows]))


@pytest.mark.parametrize(
    "change",
    [
        {"label": "size"},
        {"label": "prise"},
        {"drop": ["town"]},
        {"columns": "size"},
        {"categorical": "size"},
        {"num_classes": 7},
    ],
)
def test_settings_that_differ_from_the_fitted_ones_are_refused(change):
    samples.table()
    save(TABLE)
    with pytest.raises(ConfigError, match=rf"dataset\.{next(iter(change))}=.* was fitted with"):
        first_batch(TABLE, **change)
    for same in ({"label": " Price"}, {"label": None}, {"num_classes": 0}):
        assert first_batch(TABLE, **same)["label"][0] == 1e5


def test_a_vocabulary_cannot_be_changed():
    samples.text()
    save(keys := {"name": "text", "path": "texts.csv"})
    with pytest.raises(ConfigError, match=r"dataset\.lowercase=false, but"):
        first_batch(keys, lowercase=False)


def test_a_flat_token_file_keeps_its_vocabulary_size():
    np.save("ids.npy", np.arange(99))
    save(keys := {"name": "text", "path": "ids.npy", "window": 4, "vocab_size": 128})
    assert first_batch(keys)["tokens"].shape == (24, 4)
    with pytest.raises(ConfigError, match=r"fitted with dataset\.vocab_size=128"):
        first_batch(keys, vocab_size=256)


def swap_images():
    first, second = Path("moved/a/00.png"), Path("moved/a/03.png")
    content = first.read_bytes()
    first.write_bytes(second.read_bytes())
    second.write_bytes(content)


def swap_arrays():
    images, labels = samples.pictures()
    np.savez("moved.npz", x=np.roll(images, 3, axis=0), y=labels)


def swap_dataset():
    import datasets

    shutil.rmtree("moved")
    datasets.load_from_disk("saved").select(np.roll(np.arange(60), 3)).save_to_disk("moved")


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("table", lambda: reorder("moved.csv")),
        ("text", lambda: reorder("moved.csv")),
        ("image_folder", swap_images),
        ("arrays", swap_arrays),
        ("huggingface", swap_dataset),
    ],
)
def test_a_copy_resumes_and_other_data_does_not(name, change):
    path = Path(samples.WRITERS[name]().partition("=")[2])
    save({"name": name, "path": str(path)})
    moved = {"name": name, "path": f"moved{path.suffix}"}
    (shutil.copytree if path.is_dir() else shutil.copyfile)(path, moved["path"])
    resume(moved)
    change()
    with pytest.raises(StateError, match="trained on other data"):
        resume(moved)


def test_evaluating_a_changed_file_warns_and_resuming_on_it_is_refused():
    samples.table()
    model, _ = train(TABLE)
    trainer().validate(model, DataModule(TABLE), ckpt_path="last.ckpt")
    with open("table.csv", "a") as file:
        file.write("1,x,2024-03-01,a,5\n")
    with pytest.warns(DataWarning, match=r"table\.csv has changed"):
        trainer().validate(model, DataModule(TABLE), ckpt_path="last.ckpt")
    with pytest.raises(StateError, match=r"60 rows.*61 rows"):
        trainer(max_epochs=2).fit(model, DataModule(TABLE), ckpt_path="last.ckpt")
    other = TABLE | {"path": shutil.copy("table.csv", "other.csv")}
    trainer().validate(model, DataModule(other), ckpt_path="last.ckpt")
    # A run that only borrowed what was fitted resumes on its own data.
    shutil.copy("last.ckpt", "first.ckpt")
    model, _ = train(other := other | {"fitted": "first.ckpt"})
    trainer(max_epochs=2).fit(model, DataModule(other), ckpt_path="last.ckpt")


@pytest.mark.parametrize(("name", "warning"), [("table", "scaling"), ("image_folder", "class num")])
def test_evaluating_without_the_checkpoint_warns(name, warning):
    keys = {"name": name, "path": samples.WRITERS[name]().partition("=")[2]}
    model, data = train(keys)
    trainer().validate(model, data)
    with pytest.warns(DataWarning, match=warning):
        trainer().validate(model, DataModule(keys))
    pickle.dumps(spawned := DataModule(keys))  # all that ddp_spawn's fit does to the original
    trainer().validate(model, spawned)


def test_numbered_classes_of_arrays_need_no_checkpoint():
    samples.arrays()
    model, _ = train(keys := {"name": "arrays", "path": "arrays.npz"})
    assert trainer().validate(model, DataModule(keys))


def test_skipped_images_keep_their_split_under_a_checkpoint():
    samples.image_folder()
    Path("images/a/03.png").write_bytes(b"junk")
    keys = {"name": "image_folder", "path": "images", "cache": True}
    before = save(keys, on_error="skip")
    after = DataModule(keys | {"fitted": "last.ckpt"}, on_error="skip")
    assert after.indices("val").tolist() == before.indices("val").tolist()
    for data in (before, after, DataModule(keys | {"fitted": "last.ckpt"}, on_error="skip")):
        with pytest.raises(ConfigError, match=r"(?s)03\.png.*not in prediction"):
            list(data.predict_dataloader())


@pytest.mark.parametrize("cache", [False, True])
def test_cells_are_read_as_in_training(cache, caplog):
    def features(*rows):
        samples.write_csv("new.csv", header[:4], rows)
        found = first_batch(WRITTEN, path="new.csv", cache=cache)["features"]
        return [found[kind].tolist() for kind in ("numeric", "categorical")]

    header = ["mass", "price", "day", "code", "label"]
    rows = [
        (f"{10 + n} kg", f"1.{100 + n},5", f"{n % 28 + 1:02}/02/2024", f"{7 + n % 3:03}", n % 2)
        for n in range(60)
    ]
    samples.write_csv("old.csv", header, rows)
    save(WRITTEN | {"missing": [-999], "cache": cache})
    expected = features(("10 kg", "1100", "2024-02-01", "007"))
    assert expected[1] == [[1]] and features(("10", "1.100", "01/02/2024", "7")) == expected
    assert features(("-999", "1", "", "")) == features(("", "1", "", ""))
    with pytest.raises(ConfigError, match=r"'10000 g' .* is in g, but in training .* was in kg"):
        features(("10000 g", "1", "", ""))
    with pytest.raises(ConfigError, match=r"may be 1\.100 or 1100"):
        features(("10.5", "1.100", "", ""))
    features(("1", "1", "", "7"), ("1", "1", "", "12"))
    assert "code has a category that training has not seen in 1 of 2 rows (50%)" in caplog.text


def test_an_open_date_order_suggests_both():
    samples.write_csv("old.csv", ["day", "label"], [("01/02/2024", "a")])
    with pytest.raises(ConfigError, match=r"=%d/%m/%Y or dataset\.date_format=%m/%d/%Y"):
        DataModule(WRITTEN).setup()


def test_arrays_must_be_like_the_trained_ones_and_get_their_name():
    images, _ = samples.pictures()
    samples.arrays()
    save(keys := {"name": "arrays", "path": "arrays.npz", "input": "x"})
    np.save("new.npy", images)
    assert list(first_batch(keys, path="new.npy")) == ["x"]
    np.savez("new.npz", x=images[:, 0], other=images, y=np.full(60, "unknown"))
    batch = first_batch(keys, path="new.npz", input="other")
    assert list(batch) == ["x"] and np.array_equal(batch["x"], images[:32])
    for wrong in (images.astype(np.int64), images[:, :5], images[0]):
        np.save("new.npy", wrong)
        with pytest.raises(ConfigError, match=r"trained on uint8 of shape \(28, 28\)"):
            first_batch(keys, path="new.npy")


def test_a_hugging_face_input_gets_its_trained_name():
    import datasets

    samples.huggingface()
    save(keys := {"name": "huggingface", "path": "saved"})
    datasets.Dataset.from_dict({"z": [[0.5]], "label": ["unknown"]}).save_to_disk("new")
    assert list(first_batch(keys, path="new", input="z")) == ["x"]


def test_only_prediction_passes_over_unusable_labels():
    samples.table()
    model, _ = train(TABLE)
    header = ["size", "town", "day", "label", "price"]
    samples.write_csv("new.csv", header, [(1, "x", "", "a", "unknown")] * 3)
    data = DataModule(TABLE | {"path": "new.csv"})
    assert len(trainer().predict(model, data, ckpt_path="last.ckpt")[0]) == 3
    with pytest.raises(ConfigError, match="unknown"):
        data.val_dataloader()
    with pytest.raises(ConfigError, match=r"needs the field features, but the batch has \['x'\]"):
        model.predict_step({"x": 0}, 0)
