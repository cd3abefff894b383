"""`datamod test`, `predict` and `resume` on a run's folder."""

import json
import sys
from pathlib import Path

import lightning
import numpy as np
import pytest
import torch
import yaml

import datamod
from datamod import cli
from datamod.cli.commands import test as command
from datamod.errors import ConfigError
from datamod.training.run import fit
from tests.runs import predictions, train
from tests.support import ROOT, run

MODELS = "model._target_=tests.own_models"
TABLE = "dataset=table dataset.path=t.csv split.val=12 trainer.max_epochs=1"


@pytest.fixture(autouse=True)
def table(in_scratch_folder):
    values = np.random.default_rng(0).normal(size=60)
    lines = ["x,label", *(f"{x},{'abc'[int(x > -0.4) + int(x > 0.4)]}" for x in values)]
    Path("t.csv").write_text("\n".join(lines))
    Path("new.csv").write_text("\n".join([*lines[:4], "0.5,"]))


def scores(*arguments):
    command.main(["run", *arguments, "--out", "scores.json"])
    return json.loads(Path("scores.json").read_text())


def loss_of(rows):
    return -np.mean([np.log(float(row[f"probability_{row['label']}"])) for row in rows])


@pytest.mark.slow
def test_both_commands_agree_with_the_run_on_each_split_and_checkpoint():
    # Where more loss is better, the best checkpoint is the first, and not the last.
    worst = "metric=val/x/loss direction=maximize"
    metrics = train(f"{TABLE} split.test=9 trainer.max_epochs=3 {worst} {ALIAS}")
    assert scores() == {name: v for name, v in metrics.items() if name.startswith("test/")}
    assert scores("--split", "val")["val/loss"] == metrics["val/loss"]
    best = json.loads(Path("run/checkpoints/best.json").read_text())["value"]
    assert scores("--split=val", "--checkpoint=best")["val/loss"] == best != metrics["val/loss"]
    rows = predictions("--split=val", "--checkpoint=best", "--probabilities")
    assert [int(row["row"]) for row in rows] == np.load("run/split.npz")["val"].tolist()
    assert [int(row["file_row"]) - 2 for row in rows] == [int(row["row"]) for row in rows]
    assert loss_of(rows) == pytest.approx(best, abs=1e-4)
    rows = predictions("--split=train", "--probabilities")
    assert scores("--split=train")["test/loss"] == pytest.approx(loss_of(rows), abs=1e-4)


class Alias(lightning.Callback):
    def on_validation_end(self, trainer, module):
        trainer.callback_metrics["val/x/loss"] = trainer.callback_metrics["val/loss"]


ALIAS = "trainer.callbacks.alias._target_=tests.cli.test_saved_runs.Alias"


def test_a_ready_made_datasets_predictions_have_its_labels():
    metrics = train("trainer.max_steps=5 split.val=40")
    rows = predictions("--split=val", "--probabilities")
    assert loss_of(rows) == pytest.approx(metrics["val/loss"], abs=1e-4)


@pytest.mark.slow
def test_new_files_are_scored_whole_and_never_split():
    train(TABLE)
    rows = predictions("dataset.path=new.csv", "--probabilities")
    assert scores("dataset.path=new.csv")["test/loss"] == pytest.approx(loss_of(rows[:3]), abs=1e-4)
    Path("bare.csv").write_text("x\n1\n2\n")
    for arguments, words in [
        ("dataset.path=bare.csv", "no labels"),
        ("--split=test", "no test rows"),
        ("--checkpoint=bets", "best, last or"),
        ("sampler=weighted", "options stay as they are"),
        ("--out=run/metrics.json", "run's own files"),
    ]:
        with pytest.raises(ConfigError, match=words):
            command.main(["run", arguments])


@pytest.mark.parametrize("model", ["Plain", "Own", "Own model.gives=log_softmax"])
@pytest.mark.slow
def test_a_users_module_is_scored_and_predicts(model):
    metrics = train(f"{TABLE} {MODELS}.{model}")
    assert scores()["val/loss"] == pytest.approx(metrics["val/loss"])
    rows = predictions("--split=val", "--probabilities")
    assert loss_of(rows) == pytest.approx(metrics["val/loss"], abs=1e-4)
    if model == "Own":
        chosen = predictions("--split=val", "model.gives=argmax")
        assert [row["prediction"] for row in chosen] == [row["prediction"] for row in rows]


@pytest.mark.slow
def test_a_module_with_its_own_optimizer_is_not_trained_at_lr_in_silence(caplog):
    train(f"{TABLE} {MODELS}.Own lr=0.5 model.lr=${{lr}}")
    assert "reaches nothing" not in caplog.text
    train(f"{TABLE} {MODELS}.Own lr=0.5")
    assert "lr reaches nothing, as Own builds its own optimizer" in caplog.text
    with pytest.raises(ConfigError, match="lr reaches nothing"):
        fit(datamod.compose(f"{TABLE} {MODELS}.create_own".split()), Path("job"), swept=["lr"])


@pytest.mark.filterwarnings("ignore:The model has 7 outputs")
@pytest.mark.parametrize(("factory", "outputs"), [("create_model", 3), ("create_fixed", 7)])
@pytest.mark.slow
def test_a_factory_gets_the_class_count_if_it_takes_one(factory, outputs):
    metrics = train(f"{TABLE} {MODELS}.{factory} model.width=1")
    weights = torch.load("run/checkpoints/last.ckpt")["state_dict"]
    assert len(weights["network.bias"]) == outputs
    assert scores()["val/loss"] == metrics["val/loss"]


@pytest.mark.parametrize(
    ("typed", "words"),
    [("trian", "Did you mean train?"), ("eval", "mean test?"), ("lr=1", "datamod train lr=1?")],
)
def test_an_unknown_command_says_so(typed, words, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["datamod", typed])
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert f"{typed!r} is not a command" in (text := capsys.readouterr().err) and words in text


@pytest.mark.slow
def test_resume_repeats_the_settings_also_of_an_earlier_release_and_from_another_folder():
    job = ["train", *TABLE.split(), "sampler=weighted", "loader.batch_size=8", "lr=0.01"]
    runs = [[*job, "trainer.max_epochs=3", "hydra.run.dir=whole"], [*job, "hydra.run.dir=run"]]
    run(ROOT / "tests/programs/commands.py", json.dumps(runs))
    config = yaml.safe_load(Path("run/config.yaml").read_text())
    saved = torch.load("run/checkpoints/last.ckpt")
    del config["optimizer"], config["scheduler"], config["early_stopping"], saved["datamod_run"]
    Path("run/config.yaml").write_text(yaml.safe_dump(config))
    torch.save(saved, "run/checkpoints/last.ckpt")
    Path("elsewhere").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("elsewhere")
        resumes = [["resume", "../run", "trainer.max_epochs=3"], ["resume", "../run"]]
        output = run(ROOT / "tests/programs/commands.py", json.dumps(resumes))
    assert output.count("trainer.max_epochs=3 is reached") == 1 and "Warning" not in output
    whole, resumed = (torch.load(f"{name}/checkpoints/last.ckpt") for name in ("whole", "run"))
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)
    assert Path("run/train.log").read_text().count("result:") == 3
