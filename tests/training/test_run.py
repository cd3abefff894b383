import json
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch

import datamod
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset, Ragged
from datamod.training.metrics import Scores
from datamod.training.run import fit
from tests.support import Apply, Stream

pytestmark = pytest.mark.slow

HERE = "tests.training.test_run"
LAST = "run/checkpoints/last.ckpt"
X = np.random.default_rng(0).normal(size=(400, 2))


def train(*overrides):
    quick = ["trainer.max_epochs=4", "trainer.enable_progress_bar=false", "trainer.accelerator=cpu"]
    return fit(datamod.compose([*quick, *overrides]), Path("run"))


def custom(function):
    return "dataset=custom", f"dataset.source._target_={HERE}.{function}"


def named_classes():
    return ArrayDataset(label=np.where(X[:, 0] > 0, "right", "left"), point=X)


def quantities():
    return ArrayDataset(X, X.sum(axis=1))


def sequences():
    return ArrayDataset(Ragged([[1], [1, 2]] * 9), [0, 1] * 9)


def lists():
    return Apply(20, lambda n: ([1] * (1 + n % 3), n % 2))


def stream():
    return Stream(400, lambda n: (X[n], int(X[n, 0] > 0)))


def with_ids():
    return Apply(400, lambda n: {"id": n, "path": "a.png", "x": X[n], "label": int(X[n, 0] > 0)})


class Net(torch.nn.Sequential):
    def __init__(self, num_classes, width):
        super().__init__(torch.nn.Flatten(), torch.nn.Linear(width, num_classes))


class Own(lightning.LightningModule):
    def __init__(self, info):
        super().__init__()
        self.save_hyperparameters(logger=False)
        self.weight, self.classes = torch.nn.Parameter(torch.ones(1)), info.num_classes

    def training_step(self, batch, index):
        self.log("classes", float(self.classes))
        return self.weight.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())


def test_a_users_network_is_sized_from_the_data():
    assert train(f"model._target_={HERE}.Net", "model.width=64", "lr=0.02")["val/acc"] > 0.85


def test_a_users_lightning_module_runs_as_it_is():
    assert train(f"model._target_={HERE}.Own", "trainer.max_epochs=1") == {"classes": 10}
    assert train(
        f"model._target_={HERE}.Own", "trainer.max_epochs=2", "ckpt_path=run/checkpoints/last.ckpt"
    )


def test_the_input_is_not_an_id_and_a_stream_takes_its_class_count():
    assert train(*custom("with_ids"))["val/acc"] > 0.9
    held_out = f"dataset.val_source._target_={HERE}.stream"
    assert train(*custom("stream"), held_out, "dataset.num_classes=2")["val/acc"] > 0.9


def test_max_steps_alone_is_reached_and_callbacks_may_be_named():
    overrides = [
        "trainer.max_steps=40",
        "loader.batch_size=999",
        "trainer.callbacks.timer._target_=lightning.pytorch.callbacks.Timer",
    ]
    train("trainer.max_epochs=null", *overrides)
    assert torch.load("run/checkpoints/last.ckpt", weights_only=True)["global_step"] == 40


def test_text_labels_and_regression():
    assert train(*custom("named_classes"))["val/acc"] > 0.9
    assert train(*custom("quantities"), "hydra.run.dir=other")["val/rmse"] < 0.3


def test_metrics_are_those_of_the_final_weights():
    one_epoch, into_the_next = (
        train(f"trainer.max_steps={steps}")["val/loss"] for steps in (45, 60)
    )
    assert into_the_next < one_epoch


@pytest.mark.parametrize("validation", ["check_val_every_n_epoch=2", "val_check_interval=2"])
def test_the_checkpoint_has_the_final_weights_whenever_validation_runs(validation):
    settings = [*custom("quantities"), "loader.batch_size=128", f"trainer.{validation}"]
    whole = train(*settings, "trainer.max_epochs=3")
    assert torch.load(LAST, weights_only=True)["global_step"] == 9
    train(*settings, "trainer.max_epochs=1")
    resumed = train(*settings, "trainer.max_epochs=3", f"ckpt_path={LAST}")
    assert resumed["val/loss"] == whole["val/loss"]


class Crash(lightning.Callback):
    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 3:
            raise ZeroDivisionError


def test_validating_within_an_epoch_also_saves():
    crash = f"trainer.callbacks.crash._target_={HERE}.Crash"
    with pytest.raises(ZeroDivisionError):
        train(*custom("quantities"), "trainer.val_check_interval=2", crash)
    assert torch.load(LAST, weights_only=True)["global_step"] == 2


def test_a_resumed_run_says_that_it_keeps_its_learning_rate(caplog):
    train(*custom("quantities"), "trainer.max_epochs=1")
    train(*custom("quantities"), "trainer.max_epochs=2", f"ckpt_path={LAST}")
    assert "has no effect" not in caplog.text
    train(*custom("quantities"), "trainer.max_epochs=3", f"ckpt_path={LAST}", "lr=0.5")
    assert "lr=0.5 has no effect" in caplog.text and "lr=0.003" in caplog.text


def test_a_diverged_run_has_null_for_its_metrics():
    metrics = train(*custom("quantities"), "trainer.max_epochs=1", "lr=1e30")
    assert metrics["val/loss"] is None
    assert json.loads(Path("run/metrics.json").read_text()) == metrics


def test_scores_weigh_rows_equally_and_average_the_recall_of_the_classes_present():
    scores = Scores(3)
    scores.update(torch.tensor(1.0), torch.eye(3)[[0, 0, 2, 0]], torch.tensor([0, 0, 0, 0]))
    scores.update(torch.tensor(6.0), torch.eye(3)[[1]], torch.tensor([1]))
    found = {name: float(value) for name, value in scores.compute().items()}
    assert found == pytest.approx({"loss": 2, "acc": 0.8, "balanced_acc": 0.875})


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (custom("sequences"), "needs in_features"),
        ([f"model._target_={HERE}.Net"], "'width'"),
        (["model._target_=builtins.dict"], "nn.Module"),
        (["ckpt_path=absent.ckpt"], "not a file"),
        (["trainer.precision=7"], "Lightning refuses"),
        (["trainer.val_check_interval=100"], "Lightning refuses"),
        ([f"ckpt_path={__file__}"], "not a checkpoint"),
        (["model.hidden=2.5"], "whole number"),
        (["model.dropout=2"], "model.dropout=2"),
        (["collate=list"], "one tensor"),
        (custom("stream"), "dataset.num_classes"),
        ([*custom("lists"), "collate=pad"], "needs in_features"),
    ],
)
def test_faults(overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(*overrides)


def test_a_resume_names_the_settings_that_differ(caplog):
    settings = *custom("quantities"), "trainer.max_epochs=1"
    train(*settings, "collate=default")
    train(*settings, "collate=default", "loader.num_workers=0", f"ckpt_path={LAST}")
    assert "other settings" not in caplog.text
    train(*settings, "dataset.input=0", f"ckpt_path={LAST}")
    assert "settings: dataset.input=null, now 0; collate=default, now auto." in caplog.text


def test_a_new_run_in_a_used_folder_keeps_the_earlier_checkpoints(caplog):
    saved = []
    for seed in range(3):
        train(*custom("quantities"), "trainer.max_epochs=1", f"seed={seed}")
        saved.append(Path(LAST).read_bytes())
    kept = sorted(each for each in Path(LAST).parent.iterdir() if "best" not in each.name)
    assert [file.name for file in kept] == ["earlier_1.ckpt", "earlier_2.ckpt", "last.ckpt"]
    assert [file.read_bytes() for file in kept] == saved and len(set(saved)) == 3
    assert f"add ckpt_path={kept[1]}" in caplog.text
