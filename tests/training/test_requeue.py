"""Slurm is its variables here, and an scontrol that only notes its arguments."""

import os
import signal
from pathlib import Path

import lightning
import pytest
import torch

import datamod
from datamod.training.run import fit
from tests.ranks import on_ranks
from tests.support import Apply

pytestmark = pytest.mark.slow
HERE = "tests.training.test_requeue"
STEPS = 15  # three epochs


def rows():
    return Apply(60, lambda n: (torch.tensor([n / 60, n % 7]), n % 2))


class Ended(Exception):
    pass


class Slurm(lightning.Callback):
    """Signals the last rank in mid-step, and ends the job once it has asked for that."""

    first_step = None

    def __init__(self, signal_at=None, kill_at=None):
        self.signal_at, self.kill_at = signal_at, kill_at

    def on_train_start(self, trainer, module):
        Slurm.first_step = trainer.global_step

    def on_before_backward(self, trainer, *_):
        if trainer.global_step == self.signal_at and trainer.global_rank == trainer.world_size - 1:
            signal.raise_signal(signal.SIGUSR1)

    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == self.kill_at:
            raise Ended
        self.on_fit_end(trainer)

    def on_fit_end(self, trainer, *_):
        if self.signal_at is not None and any(Path(trainer.default_root_dir).glob("hpc*")):
            raise Ended


def job(*overrides, folder="run", **events):
    """The metrics but the training loss; None if it was ended."""
    config = datamod.compose(
        f"dataset=custom dataset.source._target_={HERE}.rows split.val=10 split.test=10 "
        "loader.batch_size=8 trainer.max_epochs=3 trainer.enable_progress_bar=false "
        "trainer.log_every_n_steps=1 trainer.accelerator=cpu".split()
        + [f"trainer.callbacks.slurm._target_={HERE}.Slurm", *overrides]
        + [f"trainer.callbacks.slurm.{name}={step}" for name, step in events.items()]
    )
    try:
        return {k: v for k, v in fit(config, Path(folder)).items() if k != "train/loss"}
    except Ended:
        return None


def weights(folder):
    return torch.load(f"{folder}/checkpoints/last.ckpt")["state_dict"]


@pytest.fixture(autouse=True)
def slurm(in_scratch_folder, monkeypatch):
    Path("scontrol").write_text('#!/bin/sh\necho "$@" >> asked\n')
    Path("scontrol").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    for name, value in {"NTASKS": 1, "PROCID": 0, "LOCALID": 0, "NODEID": 0, "JOB_ID": 7}.items():
        monkeypatch.setenv(f"SLURM_{name}", str(value))


@pytest.mark.parametrize(
    ("step", "saved", "more"),
    [(6, 7, []), (4, 5, []), (STEPS - 1, STEPS, []), (3, 4, ["trainer.accumulate_grad_batches=2"])],
)
def test_a_requeued_run_ends_as_one_that_never_stopped(step, saved, more, monkeypatch):
    whole = job(*more, folder="whole")
    assert job(*more, signal_at=step) is None
    assert Path("asked").read_text() == "requeue 7\n"
    assert torch.load("run/hpc_ckpt_1.ckpt")["global_step"] == saved
    logged = Path("run/logs/metrics.csv").read_text()
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    assert job(*more) == whole and "test/loss" in whole
    torch.testing.assert_close(weights("run"), weights("whole"), rtol=0, atol=0)
    assert Path("run/logs/metrics.csv").read_text() == logged


def test_a_requeue_takes_the_jobs_newest_checkpoint_and_no_other_runs(monkeypatch, caplog):
    job("trainer.max_epochs=1", folder="start")
    job()
    given = "ckpt_path=start/checkpoints/last.ckpt"
    monkeypatch.setenv("SLURM_JOB_ID", "8")
    job(given, kill_at=6)
    monkeypatch.setenv("SLURM_RESTART_COUNT", "1")
    job(given, signal_at=6)
    assert Slurm.first_step == 5 and "starts over" in caplog.text
    job(given, kill_at=12)
    assert Slurm.first_step == 7
    job(given)
    assert Slurm.first_step == 10


def test_a_new_job_takes_up_an_interrupted_run_but_not_one_that_has_ended(monkeypatch):
    job(signal_at=1)
    for number, first_step in ((8, 2), (9, 0)):
        monkeypatch.setenv("SLURM_JOB_ID", str(number))
        job()
        assert Slurm.first_step == first_step


def as_two_tasks(folder):
    os.chdir(folder)
    rank = os.environ["RANK"]
    os.environ.update(
        SLURM_NTASKS="2", SLURM_NTASKS_PER_NODE="2", SLURM_PROCID=rank, SLURM_LOCALID=rank
    )
    two = "trainer.devices=2", "loader.batch_size=4"
    whole = job(*two, folder="whole")
    return job(*two, signal_at=6), job(*two) == whole, Slurm.first_step


def test_ranks_save_together_though_the_signal_reaches_one():
    assert [result for result, _ in on_ranks(2, as_two_tasks, Path.cwd())] == [(None, True, 7)] * 2
    assert Path("asked").read_text() == "requeue 7\n"
