"""Tracks the config's `metric` through a run, to keep the best checkpoint and to stop early."""

import json
import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from itertools import count
from pathlib import Path

from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.aliases import Config, State
from datamod.errors import ConfigError
from datamod.integrations.lightning.datamodule import pipeline_of
from datamod.state_codec import require_version
from datamod.system.atomic_write import write_atomically
from datamod.training.checkpoints.saving import copy_checkpoint
from datamod.training.goal import Goal
from datamod.training.optimization import plateau_schedulers
from datamod.training.tasks.base import TaskModule

VERSION = 1
log = logging.getLogger("datamod")


class BestCheckpoint:
    """A folder's best.ckpt, and best.json with its score. Rank 0's files decide for all ranks."""

    def __init__(self, folder: Path, goal: Goal) -> None:
        self.path, self._note, self._goal = folder / "best.ckpt", folder / "best.json", goal

    def read(self) -> State | None:
        """Returns best.json's content, or None if there is no best checkpoint for this metric."""
        with suppress(OSError, ValueError, KeyError, TypeError):
            note: State = json.loads(self._note.read_bytes())
            is_alike = (note["version"], note["metric"]) == (VERSION, self._goal.metric)
            return note if is_alike and self.path.exists() else None
        return None

    def is_beaten_by(self, value: float) -> bool:
        """Returns whether `value` is better than the best checkpoint's score."""
        return self._goal.prefers(value, (self.read() or {}).get("value"))

    def note(self, value: float, step: int) -> None:
        """Writes best.json."""
        content = {"version": VERSION, "metric": self._goal.metric, "value": value, "step": step}
        write_atomically(self._note, (json.dumps(content, indent=2) + "\n").encode())

    def take(self, checkpoint: Path, value: float, step: int) -> None:
        """Copies `checkpoint` to best.ckpt, and records its score."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        copy_checkpoint(checkpoint, self.path)
        self.note(value, step)

    def continue_from(self, checkpoint: Path | None, step: int) -> None:
        """Keeps the resumed run's best checkpoint, and renames a best.ckpt of any other run."""
        earlier = None
        if checkpoint is not None and checkpoint.name.startswith("hpc_ckpt_"):
            earlier = BestCheckpoint(checkpoint.parent / "checkpoints", self._goal)
        elif checkpoint is not None and checkpoint.name in ("last.ckpt", "best.ckpt"):
            earlier = BestCheckpoint(checkpoint.parent, self._goal)
        note = earlier.read() if earlier else None
        if earlier and note and earlier.path.resolve() == self.path.resolve():
            return
        self._note.unlink(missing_ok=True)
        if self.path.exists():
            names = (self.path.with_name(f"earlier_best_{number}.ckpt") for number in count(1))
            self.path.rename(next(name for name in names if not name.exists()))
        if earlier and note and note["step"] <= step:
            self.take(earlier.path, note["value"], note["step"])


class FollowMetric(Callback):
    """After each validation: saves the best checkpoint, steps ReduceLROnPlateau, may stop early.

    Lightning's own callbacks forget the best when a run's folder moves, and train on for an epoch
    when a run that has stopped is resumed.
    """

    def __init__(self, goal: Goal, patience: int | None, best: BestCheckpoint | None) -> None:
        self.goal, self.patience, self.best = goal, patience, best
        self._value: float | None = None  # the best so far
        self._waited = 0  # validations since the best
        self._has_begun = self._has_warned = self._exports = False

    def state_dict(self) -> State:
        state = {"metric": self.goal.metric, "value": self._value, "waited": self._waited}
        return {"version": VERSION, **state}

    def load_state_dict(self, state_dict: State) -> None:
        require_version(state_dict, VERSION, "early stopping")
        if state_dict["metric"] == self.goal.metric:
            self._value, self._waited = state_dict["value"], state_dict["waited"]

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        trainer.should_stop |= self._is_out_of_patience
        validates = trainer.enable_validation and pipeline_of(trainer).has("val")
        if (user := self._needed_by(trainer)) and not validates:
            raise ConfigError(
                f"{user} needs validation, and this run has none.\nGive it validation rows with "
                "split.val, and a LightningModule of your own a validation_step."
            )

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Move files only now, when the resume has been accepted and any checkpoint that the config
        # names has been read.
        if self.best and trainer.is_global_zero and not self._has_begun:
            resumed = Path(trainer.ckpt_path) if trainer.ckpt_path else None
            self.best.continue_from(resumed, trainer.global_step)
        self._has_begun = True

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_start(trainer, module)  # Lightning skips that hook if no step is left

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._exports and isinstance(module, TaskModule):
            module.export()
        if trainer.sanity_checking or trainer.state.fn != TrainerFn.FITTING:
            return
        if (value := self._measured(trainer)) is None:
            return
        for scheduler in plateau_schedulers(trainer):
            scheduler.step(value)
        is_better = self.goal.prefers(value, self._value)
        self._value, self._waited = (value, 0) if is_better else (self._value, self._waited + 1)
        if self._is_out_of_patience and not trainer.should_stop:
            trainer.should_stop = True
            if trainer.is_global_zero:
                message = "stopped: %s has not improved in %d validations"
                log.info(message, self.goal.metric, self._waited)
        if self.best and trainer.strategy.broadcast(self.best.is_beaten_by(value)):
            trainer.save_checkpoint(self.best.path, weights_only=False)
            if trainer.is_global_zero:
                self.best.note(value, trainer.global_step)

    def offer_last(self, trainer: Trainer, metrics: Mapping[str, float], step: int) -> None:
        """Copies last.ckpt to best.ckpt if it scored better in a validation after the fit."""
        value = float(metrics.get(self.goal.metric, math.nan))
        if self.best and trainer.is_global_zero and self.best.is_beaten_by(value):
            with suppress(FileNotFoundError):  # no step was taken
                self.best.take(self.best.path.with_name("last.ckpt"), value, step)

    def switch_to_best(self, trainer: Trainer, step: int) -> str | None:
        """Makes best.ckpt the run's result if early stopping asks for it, and returns its path.

        The module is then exported again at the end of the next validation.
        """
        if not (self.best and self.patience):
            return None
        note = trainer.strategy.broadcast(self.best.read())
        self._exports = note is not None and note["step"] != step
        return str(self.best.path) if self._exports else None

    def report(self, trainer: Trainer) -> None:
        """Logs the best checkpoint's score and step."""
        if trainer.is_global_zero and self.best and (note := self.best.read()):
            role = ", which the result is of" if self.patience else ""
            message = "best:    %s %.4f at step %d, in best.ckpt%s"
            log.info(message, self.goal.metric, note["value"], note["step"], role)

    @property
    def _is_out_of_patience(self) -> bool:
        return self.patience is not None and self._waited >= self.patience

    def _needed_by(self, trainer: Trainer) -> str | None:
        """Returns the setting that cannot work without the metric, if any."""
        if self.patience:
            return f"early_stopping={self.patience}"
        return "ReduceLROnPlateau" if plateau_schedulers(trainer) else None

    def _measured(self, trainer: Trainer) -> float | None:
        """Returns rank 0's value of the metric, so that all ranks decide alike."""
        logged = trainer.callback_metrics
        if self.goal.metric in logged:
            return float(trainer.strategy.broadcast(float(logged[self.goal.metric])))
        lack = f"validation logs no {self.goal.metric}"
        way_out = f"Name one with metric and direction. It logs: {', '.join(logged) or 'nothing'}."
        if user := self._needed_by(trainer):
            raise ConfigError(f"{user} needs a metric, but {lack}.\n{way_out}")
        if self.best and trainer.is_global_zero and not self._has_warned:
            log.warning("No best checkpoint is kept, as %s.\n%s", lack, way_out)
        self._has_warned = True
        return None


def follow_metric(config: Config, folder: Path, saves: bool) -> FollowMetric | None:
    """Returns the `FollowMetric` callback for a config.

    It is None if the metric's direction is unknown and neither early stopping nor a scheduler is
    set.
    """
    try:
        goal = Goal.of(config, is_search=False).on_validation()
    except ConfigError as error:
        if config["early_stopping"] or config["scheduler"].get("_target_"):
            raise
        rank_zero_only(log.warning)("No best checkpoint is kept: %s", error)
        return None
    best = BestCheckpoint(folder / "checkpoints", goal) if saves else None
    return FollowMetric(goal, config["early_stopping"], best)
