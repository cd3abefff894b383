"""A run that is stopped or restarted ends with the weights of one that never was."""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from functools import cache
from pathlib import Path

import lightning
import pytest
import torch
from omegaconf import OmegaConf

import datamod
from datamod.config.parse import to_plain
from datamod.errors import ConfigError
from datamod.training.run import fit
from tests.ranks import on_ranks
from tests.support import ROOT, Apply, Stream, environment

pytestmark = pytest.mark.skipif(sys.platform == "win32", reason="SIGTERM kills at once there")
HERE = "tests.training.test_sigterm"
COMMON = (
    "dataset=custom trainer.max_epochs=2 trainer.enable_progress_bar=false trainer.accelerator=cpu "
    f"trainer.callbacks.stop._target_={HERE}.Stop"
)
# Five batches in an epoch, and a rate that halves at each validation, so that each one counts.
JOB = (
    f"{COMMON} dataset.source._target_={HERE}.rows split.val=20 loader.batch_size=8 "
    "scheduler._target_=torch.optim.lr_scheduler.ReduceLROnPlateau scheduler.patience=0 "
    "scheduler.factor=0.5 scheduler.threshold=0.9 trainer.val_check_interval=2"
)


def sample(n):
    return torch.tensor([n / 60, n % 7]), n % 2


def rows():
    return Apply(60, sample)


def stream():
    return Stream(200, sample)


class Stop(lightning.Callback):
    """Signals from the last rank, in the hook `at` of that step. A resumed run is left alone."""

    validated = 0

    def __init__(self, at=None, step=0, whom="rank"):
        self.at, self.step, self.whom = at, step, whom

    def _reach(self, hook, trainer):
        is_last = trainer.global_rank == trainer.world_size - 1
        if (
            (hook, trainer.global_step) == (self.at, self.step)
            and is_last
            and not trainer.ckpt_path
        ):
            self.at, Stop.validated = None, 0
            if self.whom == "crash":
                os.kill(os.getpid(), signal.SIGKILL)
            if self.whom == "kill":
                raise SystemExit(137)
            if self.whom == "group":
                os.killpg(0, signal.SIGTERM)
            signal.raise_signal(signal.SIGTERM)  # which, unlike a kill, is handled at once

    def on_before_backward(self, trainer, *_):
        self._reach("backward", trainer)

    def on_validation_batch_start(self, trainer, *_):
        self._reach("validation", trainer)
        Stop.validated += 1

    def on_train_epoch_end(self, trainer, *_):
        self._reach("end", trainer)

    def on_exception(self, *_):
        """The first rank is the last to end, which Lightning's watch over the others must allow."""
        for thread in threading.enumerate():
            if self.whom == "group" and thread.name == "child-process-observer":
                thread.join()


def stop(at, step, whom="rank"):
    given = {"at": at, "step": step, "whom": whom}
    return " ".join(f"trainer.callbacks.stop.{key}={value}" for key, value in given.items())


@cache
def composed():
    """Once, as that takes longer than a run."""
    return to_plain(datamod.compose(JOB.split()))


def job(overrides, folder="run"):
    """The exit status."""
    try:
        fit(OmegaConf.merge(composed(), OmegaConf.from_dotlist(overrides.split())), Path(folder))
    except SystemExit as end:
        return end.code
    return 0


def last(folder="run"):
    return torch.load(f"{folder}/checkpoints/last.ckpt")


@cache
def uninterrupted(overrides):
    assert job(overrides, "whole") == 0
    return last("whole")


def require_same_end(whole):
    run = last()
    assert run["global_step"] == whole["global_step"]
    assert run["lr_schedulers"] == whole["lr_schedulers"]
    torch.testing.assert_close(run["state_dict"], whole["state_dict"], rtol=0, atol=0)


def stop_and_resume(more, stopping, status, saved):
    assert job(f"{more} {stopping}") == status
    assert last()["global_step"] == saved and not Path("run/metrics.json").exists()
    validated = Stop.validated
    assert job(f"{more} ckpt_path=run/checkpoints/last.ckpt") == 0
    require_same_end(uninterrupted(more))
    return validated


def slow(*case):
    return pytest.param(*case, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    ("at", "step", "saved", "more"),
    [
        ("validation", 7, 7, ""),
        ("backward", 3, 4, "trainer.accumulate_grad_batches=2 trainer.val_check_interval=3"),
        slow("backward", 2, 3, ""),
        slow("backward", 3, 4, ""),
        slow("backward", 4, 5, ""),
        slow("end", 5, 5, ""),
        slow("validation", 5, 5, "trainer.val_check_interval=1.0"),
        slow("validation", 5, 5, "trainer.val_check_interval=1.0 trainer.max_steps=9"),
        slow("validation", 10, 10, "trainer.val_check_interval=1.0"),
        slow("validation", 1, 2, "trainer.accumulate_grad_batches=2 trainer.val_check_interval=3"),
    ],
)
@pytest.mark.slow
def test_sigterm_saves_the_step(at, step, saved, more):
    validated = stop_and_resume(more, stop(at, step), 143, saved)
    if at == "validation" and saved == step:
        assert validated == 1  # of three batches


@pytest.mark.slow
@pytest.mark.parametrize(
    ("step", "saved", "more"),
    [
        (7, 7, "checkpoint_every=7"),
        (5, 5, "checkpoint_every=5 trainer.val_check_interval=1.0"),
        (4, 4, "trainer.accumulate_grad_batches=2 trainer.val_check_interval=1"),
    ],
)
def test_a_kill_in_a_validation_loses_neither_it_nor_gradients(step, saved, more):
    stop_and_resume(more, stop("validation", step, "kill"), 137, saved)


def test_sigterm_before_training_ends_the_run_at_once():
    assert job(stop("validation", 0)) == 143  # in the sanity check
    assert not any(Path("run").glob("checkpoints/*"))


def as_two_ranks(folder):
    two = "trainer.devices=2 loader.batch_size=4"
    for at, step, saved in ("backward", 2, 3), ("validation", 7, 7):
        (place := folder / at).mkdir(exist_ok=True)
        os.chdir(place)
        stop_and_resume(two, stop(at, step), 143, saved)
    first = "ckpt_path=run/checkpoints/last.ckpt" if os.environ["RANK"] == "0" else ""
    with pytest.raises(ConfigError, match=r"different steps: \[0, 10\]"):
        job(f"{two} trainer.max_epochs=3 trainer.num_sanity_val_steps=0 {first}", "apart")


@pytest.mark.slow
def test_ranks_save_together_though_sigterm_reaches_one():
    on_ranks(2, as_two_ranks, Path.cwd(), seconds=280)


def command(overrides, launcher=""):
    """The exit status and the output of a job with a process group of its own."""
    arguments = [sys.executable, *launcher.split(), ROOT / "train.py", *overrides.split()]
    with open("output.log", "w") as log:
        process = subprocess.Popen(
            arguments, env=environment(), stdout=log, stderr=log, process_group=0
        )
    try:
        return process.wait(280), Path("output.log").read_text()
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)


@pytest.mark.slow
@pytest.mark.parametrize(
    "more",
    [
        "trainer.devices=2 dataset.shard=true",
        "trainer.strategy=ddp_spawn",
        "loader.multiprocessing_context=forkserver",
    ],
)
def test_a_streams_workers_outlive_a_sigterm_to_the_whole_job(more):
    """The step needs more batches than they have prepared."""
    settings = (
        f"{COMMON} dataset.source._target_={HERE}.stream dataset.num_classes=2 "
        "loader.batch_size=2 loader.num_workers=1 trainer.accumulate_grad_batches=9"
    )
    status, output = command(f"{settings} {more} {stop('backward', 1, 'group')} hydra.run.dir=run")
    assert status == 143 and "Traceback" not in output, output
    assert last()["global_step"] == 2


@pytest.mark.slow
def test_a_job_that_torchrun_restarts_goes_on_from_its_checkpoint():
    # The ranks of both attempts are forked, and so share the slow imports.
    Path("torchrun.py").write_text(
        "import torch._dynamo, torch.distributed.run, torchmetrics\ntorch.distributed.run.main()"
    )
    launcher = (
        "torchrun.py --standalone --local-addr=127.0.0.1 --max-restarts=1 --start-method=fork "
        "--run-path"
    )
    two = "trainer.devices=2 loader.batch_size=4"
    on_ranks(2, job, two, Path("whole").absolute(), seconds=280)
    crash = stop("backward", 7, "crash")
    status, output = command(f"{JOB} {two} {crash}", f"{launcher} --nproc-per-node=2")
    assert status == 0 and "as this run was interrupted" in output, output
    (folder,) = [each.parent for each in Path("outputs").rglob("train.log")]
    folder.rename("run")
    require_same_end(last("whole"))
