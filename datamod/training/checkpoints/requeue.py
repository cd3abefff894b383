"""Carrying a run across a Slurm requeue, which repeats its command."""

import logging
import os
import signal
import threading
from pathlib import Path
from typing import Any

import lightning
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.compat.lightning import requeue_signal
from datamod.training.checkpoints.saving import surviving

log = logging.getLogger("datamod")


def checkpoint_to_resume(config: dict[str, Any], folder: Path) -> str | None:
    """The newest checkpoint of a run that Slurm has interrupted, or else `ckpt_path`."""
    given: str | None = config["ckpt_path"]
    if (job := os.environ.get("SLURM_JOB_ID")) is None:
        return given
    root = Path(config["trainer"].get("default_root_dir") or folder)
    at_signals = list(root.glob("hpc_ckpt_*.ckpt"))
    newest = max([*at_signals, surviving(folder / "checkpoints" / "last.ckpt")], key=_saved_at)

    began = folder / f".slurm_job_{job}"  # its time tells this job's checkpoints from older ones
    is_requeued = os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    is_own = is_requeued and 0 < _saved_at(began) < _saved_at(newest)
    if not (is_requeued and began.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        rank_zero_only(began.touch)()
    # As in Lightning, any job takes up what a signal has saved; but not once that run has ended.
    is_left = any(_saved_at(each) > _saved_at(folder / "metrics.json") for each in at_signals)
    if is_own or (is_left and given is None and SLURMEnvironment.detect()):
        rank_zero_only(log.info)("resume:  %s, as Slurm has interrupted this run", newest)
        return str(newest)
    if is_requeued:
        rank_zero_only(log.warning)(
            "Slurm has requeued this job, but %s holds no checkpoint of it, so it starts over.\n"
            "Give it a folder that stays the same, such as hydra.run.dir=outputs/$SLURM_JOB_ID, "
            "and set checkpoint_every.",
            folder,
        )
    return given


def _saved_at(path: Path) -> int:
    return path.stat().st_mtime_ns if path.exists() else 0


class RequeueBetweenSteps(lightning.Callback):
    """Puts off Lightning's answer to the requeue signal until all ranks have ended a step.

    It would save at once: with half of the weights updated, or while the ranks exchange gradients.
    """

    def __init__(self) -> None:
        self._signal: int | None = None
        self._handler: Any = None
        self._is_asked, self._step = False, 0

    def on_train_start(self, trainer: Any, module: Any) -> None:
        if threading.current_thread() is threading.main_thread():
            self._signal = requeue_signal(trainer)
        if self._signal is not None:
            self._handler = signal.signal(self._signal, self._note)

    def _note(self, *_: Any) -> None:
        self._is_asked = True

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._answer(trainer)

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        # Accumulated gradients are not saved. An epoch that is over first validates and saves.
        is_over = trainer.is_last_batch or trainer.global_step == trainer.max_steps
        self._answer(trainer, is_ready=trainer.global_step != self._step and not is_over)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        self._answer(trainer)  # Lightning's teardown then puts back the handler that it found

    def _answer(self, trainer: Any, is_ready: bool = True) -> None:
        if self._signal is None or not callable(self._handler):
            return
        if trainer.strategy.reduce_boolean_decision(self._is_asked and is_ready, all=False):
            self._handler(self._signal, None)
            self._is_asked = False
