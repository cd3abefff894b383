"""The optimizer and the scheduler, the best checkpoint, and early stopping."""

import json
import math
import shutil
from pathlib import Path

import lightning
import pytest
import torch

import datamod
from datamod.errors import ConfigError
from datamod.sources import ArrayDataset
from datamod.training.run import fit
from tests.support import run

pytestmark = pytest.mark.slow

HERE = "tests.training.test_optimization"
SCHEDULERS = "torch.optim.lr_scheduler"
SEEN = []  # each step's optimizer settings


def points():
    x = torch.randn(40, 2, generator=torch.Generator().manual_seed(0))
    return ArrayDataset(x, (x[:, 0] > 0).long())


class Witness(lightning.Callback):
    """Also logs a score for each epoch, and crashes before a step."""

    def __init__(self, scores=(), crash=None):
        self.scores, self.crash = scores, crash

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.crash:
            raise ZeroDivisionError
        optimizer = trainer.optimizers[0]
        SEEN.append({**optimizer.param_groups[0], "kind": type(optimizer)})

    def on_validation_epoch_end(self, trainer, module):
        if self.scores:
            module.log(
                "score", float(self.scores[min(trainer.current_epoch, len(self.scores) - 1)])
            )


def train(overrides, folder="run"):
    """Four steps to an epoch."""
    SEEN.clear()
    base = (
        f"dataset=custom dataset.source._target_={HERE}.points split.val=8 loader.batch_size=8 "
        "model.hidden=4 trainer.enable_progress_bar=false trainer.accelerator=cpu "
        f"trainer.max_epochs=2 trainer.callbacks.w._target_={HERE}.Witness"
    )
    return fit(datamod.compose(f"{base} {overrides}".split()), Path(folder))


def scored(*scores):
    listed = ",".join(map(str, scores))
    return f"metric=score direction=maximize trainer.callbacks.w.scores=[{listed}]"


def saved(name, folder="run"):
    return torch.load(f"{folder}/checkpoints/{name}.ckpt", weights_only=True)


def rates():
    return [step["lr"] for step in SEEN]


@pytest.mark.parametrize(
    ("overrides", "kind", "settings"),
    [
        ("", torch.optim.AdamW, {"lr": 0.003, "weight_decay": 0.01}),
        ("optimizer=sgd optimizer.weight_decay=0.1", torch.optim.SGD, {"weight_decay": 0.1}),
        ("optimizer._target_=torch.optim.Adam lr=0.2", torch.optim.Adam, {"weight_decay": 0}),
    ],
)
def test_the_optimizer_gets_its_keys(overrides, kind, settings):
    train(f"{overrides} trainer.max_steps=2")
    assert all(step["kind"] is kind and settings.items() <= step.items() for step in SEEN)


def test_cosine_warms_up_and_falls_over_the_optimizers_steps():
    train("scheduler=cosine scheduler.warmup=2 lr=1")
    falling = [(1 + math.cos(math.pi * n / 6)) / 2 for n in range(6)]
    assert rates() == pytest.approx([0.5, 1, *falling])
    train("scheduler=cosine scheduler.warmup=0 lr=1 trainer.accumulate_grad_batches=4")
    assert rates() == pytest.approx([1] * 4 + [0.5] * 4)


def test_a_scheduler_that_knows_no_length_is_stepped_by_epochs():
    train(f"scheduler._target_={SCHEDULERS}.ExponentialLR scheduler.gamma=0.5 lr=1")
    assert rates() == [1] * 4 + [0.5] * 4


@pytest.mark.parametrize(
    "schedule",
    [
        "scheduler=cosine optimizer=sgd",
        f"scheduler._target_={SCHEDULERS}.OneCycleLR scheduler.max_lr=0.1",
        f"scheduler._target_={SCHEDULERS}.StepLR scheduler.step_size=1",
        f"scheduler._target_={SCHEDULERS}.ReduceLROnPlateau scheduler.patience=0",
    ],
)
def test_a_resumed_schedule_ends_with_the_same_weights(schedule, caplog):
    settings = f"{schedule} {scored(2, 1, 3, 1)} trainer.max_epochs=4 checkpoint_every=3"
    train(settings, "whole")
    whole = rates()
    assert len(set(whole)) > 1
    for crash, step in ((7, 6), (8, 8), (13, 12)):
        with pytest.raises(ZeroDivisionError):
            train(f"{settings} trainer.callbacks.w.crash={crash}", f"run{crash}")
        train(f"{settings} ckpt_path=run{crash}/checkpoints/last.ckpt", f"run{crash}")
        assert rates() == whole[step:]
        for name in ("last", "best"):
            ours, theirs = (saved(name, each)["state_dict"] for each in (f"run{crash}", "whole"))
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert "has no effect" not in caplog.text


def test_a_resume_with_another_optimizer_is_refused():
    train("trainer.max_steps=1")
    for change in ("optimizer=sgd", "scheduler=cosine"):
        with pytest.raises(ConfigError, match="was trained with"):
            train(f"{change} ckpt_path=run/checkpoints/last.ckpt")


def test_early_stopping_makes_the_best_checkpoint_the_result(caplog):
    settings = f"{scored(1, 3, 'nan', 3, 4)} split.test=8 split.val=4 trainer.max_epochs=9"
    stopped = train(f"{settings} early_stopping=2")
    assert (saved("best")["global_step"], saved("last")["global_step"]) == (8, 16)
    short = train(f"{settings} trainer.max_epochs=2", "short")
    assert all(stopped[name] == short[name] for name in ("val/loss", "test/loss"))
    again = train(f"{settings} early_stopping=2 ckpt_path=run/checkpoints/last.ckpt")
    assert not SEEN and "early_stopping is reached" in caplog.text
    assert again["test/loss"] == stopped["test/loss"]


def test_two_ranks_stop_early_together():
    ranks = "trainer.devices=2 trainer.strategy=ddp_fork trainer.max_epochs=9 early_stopping=1"
    code = f"from {HERE} import *; train('{ranks} ' + scored(1, 3, 2))"
    run("-c", code)
    assert (saved("best")["global_step"], saved("last")["global_step"]) == (4, 6)
    assert json.loads(Path("run/metrics.json").read_text())["val/loss"] > 0


def test_the_best_follows_a_run_to_another_folder_but_never_into_another_run():
    settings = scored(1, 3, 2, 2)
    train(f"{settings} trainer.max_epochs=3")
    shutil.move("run", "moved")
    for folder in ("moved", "other"):
        train(f"{settings} trainer.max_epochs=4 ckpt_path=moved/checkpoints/last.ckpt", folder)
        assert saved("best", folder)["global_step"] == 8
    train(scored(1, 0), "other")
    assert [saved(name, "other")["global_step"] for name in ("best", "earlier_best_1")] == [4, 8]


def test_weights_that_are_validated_only_after_the_fit_can_be_the_best():
    metrics = train("trainer.max_steps=6 metric=test/loss split.test=4 split.val=4 lr=0.05")
    note = json.loads(Path("run/checkpoints/best.json").read_text())
    assert note == {"version": 1, "metric": "val/loss", "value": metrics["val/loss"], "step": 6}
    assert saved("best")["global_step"] == 6


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ("early_stopping=1 split.val=0", "needs validation"),
        ("early_stopping=1 metric=val/rmse", "logs no val/rmse"),
        ("early_stopping=1 metric=luck", "direction=maximize"),
        ("scheduler.warmup=5", "there is no scheduler"),
        ("optimizer.momentum=0.9", "Unknown key: optimizer.momentum"),
        ("scheduler=cosine trainer.max_epochs=-1", "trainer.max_steps"),
        (f"scheduler._target_={SCHEDULERS}.StepLR", "step_size"),
    ],
)
def test_faults(overrides, message):
    with pytest.raises(ConfigError, match=message):
        train(overrides)
