import json
import logging
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import yaml
from hydra.core.hydra_config import HydraConfig

from datamod import __version__, cli
from datamod.config import registry
from datamod.training.trainers import quiet_lightning
from tests.support import ROOT, environment, run

pytestmark = pytest.mark.slow

TRAIN = ROOT / "train.py"
WITHOUT_TORCH = """
import contextlib, sys
from datamod.cli import main
for command in sys.argv[1:]:
    sys.argv = ["datamod", *command.split()]
    with contextlib.suppress(SystemExit):
        main()
    assert "torch" not in sys.modules, command
"""


@pytest.fixture
def train(monkeypatch, capsys):
    """train.py in this process, for commands that end before a fit. Returns what it prints."""
    monkeypatch.setattr(HydraConfig.instance(), "cfg", None)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("HYDRA_FULL_ERROR", "1")

    def call(*arguments, status):
        typed = sys.argv
        with pytest.raises(SystemExit) as end:
            cli.train(list(arguments))
        assert end.value.code == status and sys.argv is typed
        return "".join(capsys.readouterr())

    return call


def metrics(folder):
    return json.loads(Path(folder, "metrics.json").read_text())


@pytest.mark.parametrize("overrides", [[], ["sampler=weighted", "loader.batch_size=64"]])
def test_train_py_learns_the_digits_and_saves_the_run(overrides):
    output = run(TRAIN, *overrides)
    (folder,) = Path("outputs").glob("*/*")
    assert metrics(folder)["val/acc"] >= 0.95 and metrics(folder)["val/balanced_acc"] >= 0.95
    assert 0 < metrics(folder)["val/loss"] < 0.3
    assert "gather" in output and "val/acc" in output and "Warning" not in output
    config = yaml.safe_load((folder / "config.yaml").read_text())
    assert config["sampler"]["name"] == ("weighted" if overrides else "auto")
    assert "val/acc" in (folder / "train.log").read_text()
    assert all(
        (folder / name).exists()
        for name in ("split.npz", "checkpoints/last.ckpt", "logs/metrics.csv")
    )


def test_help_and_config_errors_do_not_import_torch():
    attempts = {
        "--help": "usage: datamod",
        "--version": f"datamod {__version__}\n",
        "train --help": "sweep: grid, joblib, optuna, slurm, submitit_local",
        "predict --help": "usage: datamod predict",
        "predict run dataset.labl=y": "Did you mean dataset.label?",
        "train trainer.precision=32 model=mlp --help": "trainer.precision=32",
        "train trainer.max_epochs=many": "Wrong value: trainer.max_epochs",
        "train trainer.precision=32 model=mlp loader.batchsize=1": "mean loader.batch_size?",
        "train sweep=joblib trainer.precision=32 sampler=auto,weighted loader.shuffle=true": (
            "Conflicting settings"
        ),
        "train sweep=optuna model=mlp lr=0.1,0.2 metric=val/ac": "val/balanced_acc",
    }
    Path("run/checkpoints").mkdir(parents=True)
    Path("run/checkpoints/last.ckpt").touch()
    Path("run/config.yaml").write_text("loader: {}")
    output = run("-c", WITHOUT_TORCH, *attempts)
    assert all(words in output for words in attempts.values()), output


def test_sweeps_are_planned_without_torch_and_a_single_run_without_sweeps():
    code = """
import contextlib, sys
from datamod.cli.commands.train import main
from datamod.config.hydra.compose import Composer
from datamod.errors import ConfigError, Faults
with contextlib.suppress(ConfigError):
    main(["lr=-1"])
assert "datamod.sweeps" not in sys.modules
from datamod.sweeps.plan import plan_sweep
for name in ("joblib", "slurm"):
    plan_sweep(Composer(), [f"sweep={name}", "lr=0,1"], Faults())
assert "torch" not in sys.modules
"""
    run("-c", code)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("trainer.precison=16", "Did you mean trainer.precision?"),
        ("trainer.log_every_n_steps=often", "Wrong value: trainer.log_every_n_steps"),
        ("model=mlp model.hiden=3", "Did you mean model.hidden?"),
    ],
)
def test_a_wrong_argument_of_the_trainer_or_model_starts_no_run(arguments, words, train):
    assert words in train(*arguments.split(), status=2)
    assert not Path("outputs").exists()


def test_lightnings_logging_is_put_back_after_a_run():
    names = ("lightning", "lightning.pytorch", "lightning.pytorch.utilities.rank_zero")

    def state():
        loggers = map(logging.getLogger, names)
        return [(*each.handlers, *each.filters, each.propagate) for each in loggers]

    before, filters = state(), list(warnings.filters)
    with quiet_lightning():
        assert state() != before
    assert state() == before and warnings.filters == filters


def test_help_lists_the_groups(train):
    output = " ".join(train("--help", status=0).split())
    assert all(
        f"{group}: {', '.join(sorted(registry.options_of(group)))}" in output
        for group in registry.GROUPS
    )


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (
            "sampler=weighted loader.shuffle=true loader.batchsize=1 loader.num_workers=many",
            "3 faults",
        ),
        ("-m sampler=auto,weighted loader.shuffle=true", "sampler=weighted decides the order"),
        ("loader.batch_size=32,64", "--multirun"),
    ],
)
def test_faults_end_with_a_message_and_status_2(arguments, words, train):
    assert words in train(*arguments.split(), status=2)
    assert not Path("multirun").exists()


def test_a_fault_that_needs_the_data_ends_without_a_traceback():
    output = run(TRAIN, "split.val=5000", status=2)
    assert "training split empty" in output and "Traceback" not in output


@pytest.mark.parametrize("route", [["--config-dir", "mine"], ["hydra.searchpath=[file://mine]"]])
def test_users_own_config_files_and_hydras_interpolations_are_checked(route, train):
    Path("mine/experiment").mkdir(parents=True)
    Path("mine/experiment/e.yaml").write_text("# @package _global_\nloader: {shuffle: true}")
    overrides = ["+experiment=e", "sampler=weighted", "ckpt_path=${hydra:runtime.cwd}/x"]
    assert train(*overrides, *route, status=2).startswith("Conflicting settings")


MINE = """
import lightning, numpy as np, torch
from datamod.datasets.ready.digits import load_digits

class Noisy:
    def __init__(self):
        self.digits = load_digits()
    def __len__(self):
        return 300
    def __getitem__(self, index):
        image, label = self.digits[index]
        return image + np.random.rand(8, 8).astype("f") + torch.rand(1).item(), label

class KillAt(lightning.Callback):
    def __init__(self, step):
        self.step = step
    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.step:
            import os, signal
            os.kill(os.getpid(), signal.SIGKILL)
"""


def test_a_killed_run_resumes_to_identical_weights_with_another_worker_count():
    Path("mine.py").write_text(MINE)
    job = [
        TRAIN,
        "dataset=custom",
        "dataset.source._target_=mine.Noisy",
        "sampler=weighted",
        "trainer.max_epochs=3",
        "checkpoint_every=3",
    ]
    run(*job, "hydra.run.dir=whole")
    run(
        *job,
        "hydra.run.dir=killed",
        "loader.num_workers=2",
        "trainer.callbacks=[{_target_:mine.KillAt,step:14}]",
        status=-9,
    )
    assert torch.load("killed/checkpoints/last.ckpt", weights_only=True)["global_step"] == 12
    run(
        *job,
        "hydra.run.dir=resumed",
        "loader.num_workers=1",
        "ckpt_path=killed/checkpoints/last.ckpt",
    )
    whole, resumed = (
        torch.load(f"{name}/checkpoints/last.ckpt", weights_only=True)
        for name in ("whole", "resumed")
    )
    assert whole["global_step"] == resumed["global_step"] == 24
    torch.testing.assert_close(resumed["state_dict"], whole["state_dict"], rtol=0, atol=0)


def test_two_devices_need_no_other_flag_and_give_the_same_metrics():
    untrained = [
        "lr=0",
        "trainer.max_epochs=1",
        "split.test=101",
        "sampler=weighted",
        "trainer.accelerator=cpu",
    ]
    untrained.append("hydra.run.dir=outputs/${now:today}/noon")  # as if in the same second
    run(TRAIN, *untrained)
    for strategy in ([], ["trainer.strategy=ddp_spawn"]):
        run("-m", "datamod", "train", *untrained, "trainer.devices=2", *strategy)
    folders = sorted(Path("outputs").glob("*/*"))
    assert [folder.name for folder in folders] == ["noon", "noon_2", "noon_3"]
    assert all("train/loss" in (each / "logs/metrics.csv").read_text() for each in folders[1:])
    one, *twos = ({k: v for k, v in metrics(name).items() if k != "train/loss"} for name in folders)
    assert twos == [pytest.approx(one, rel=1e-5)] * 2 and len(one) == 6


@pytest.mark.parametrize("how", ["wheel", "git"])
def test_the_installed_package_works_from_any_folder(how, tmp_path):
    source = tmp_path / "source"
    for name in ("datamod", "conf", "hydra_plugins"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, source)
    if how == "wheel":
        run("-m", "build", "--no-isolation", "--outdir", "dist", source)
        (requirement,) = Path("dist").glob("*.whl")
    else:
        git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.com"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *step], check=True)
        requirement = f"git+{source.as_uri()}"
    run(
        "-m", "pip", "install", "--no-deps", "--no-build-isolation", "--target", "site", requirement
    )
    shutil.rmtree(source)
    env = environment(PYTHONPATH=str(tmp_path / "site"))
    assert Path("site/datamod/py.typed").exists()
    where = run(
        "-c", "from datamod.config.hydra.compose import conf_dir; print(conf_dir())", env=env
    )
    assert Path(where.strip()) == tmp_path / "site/datamod/conf"
    command = ["site/bin/datamod"] if how == "wheel" else ["-m", "datamod"]
    run(*command, "train", "sampler=weighted", "trainer.max_epochs=2", "hydra.run.dir=run", env=env)
    assert metrics("run")["val/acc"] > 0.8


@pytest.mark.skipif(sys.platform == "win32", reason="a closed pipe raises another error there")
def test_a_command_ends_quietly_when_its_reader_has_gone():
    reading, writing = os.pipe()
    os.close(reading)
    with open(writing, "wb") as pipe:
        command = [sys.executable, "-m", "datamod", "--help"]
        ended = subprocess.run(command, stdout=pipe, stderr=subprocess.PIPE, env=environment())
    assert (ended.returncode, ended.stderr) == (141, b"")
