"""Callbacks that log a run's settings and each epoch's mean loss."""

import logging

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.types import STEP_OUTPUT

from datamod.aliases import Config, State
from datamod.config.urls import publishable
from datamod.training.tasks.base import TaskModule

log = logging.getLogger("datamod")
_LONGEST = 250  # characters of a setting, as Lightning cuts them for MLflow


class LogSettings(Callback):
    """Gives the loggers the config as hyperparameters, under its dotted keys."""

    def __init__(self, config: Config) -> None:
        # A logger's arguments may hold its credentials, and a resume must log the same settings.
        others = config | {"trainer": config["trainer"] | {"logger": None}, "ckpt_path": None}
        self._settings = _flat(publishable(others))

    def on_fit_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Lightning next logs `module.hparams`, and MLflow refuses a second value for a name.
        # Lightning then saves the loggers, which is the only time that TensorBoardLogger writes
        # hparams.yaml.
        settings = {key: v for key, v in self._settings.items() if key not in module.hparams}
        for logger in trainer.loggers:
            try:
                logger.log_hyperparams(settings)
            except Exception as error:  # such as a setting changed on resume; training goes on
                log.warning("%s has not taken the settings: %s", type(logger).__name__, error)


def _flat(settings: Config, prefix: str = "") -> dict[str, float | str]:
    """Flattens to dotted keys, without None values.

    A dict whose keys are not all identifiers, such as column names, stays one value.
    """
    flat: dict[str, float | str] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and all(str(name).isidentifier() for name in value):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, int | float) else str(value)[:_LONGEST]
    return flat


class EpochLoss(Callback):
    """Logs train/epoch_loss: the epoch's mean loss over all ranks, also across a resume."""

    def __init__(self) -> None:
        self._epoch, self._step = 0, 0
        # Both hold the loss's sum and count. An unfinished step is kept apart, because a resume
        # repeats its batches.
        self._of_epoch = torch.zeros(2, dtype=torch.float64)
        self._of_step: torch.Tensor | int = 0

    def state_dict(self) -> State:
        return {"version": 1, "epoch": self._epoch, "sums": self._of_epoch.tolist()}

    def load_state_dict(self, state_dict: State) -> None:
        self._epoch = state_dict["epoch"]
        self._of_epoch = torch.tensor(state_dict["sums"], dtype=torch.float64)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        dtype = torch.float32 if module.device.type == "mps" else torch.float64
        self._of_epoch, self._step = self._of_epoch.to(module.device, dtype), trainer.global_step

    def on_train_batch_end(
        self, trainer: Trainer, module: LightningModule, outputs: STEP_OUTPUT, *_: object
    ) -> None:
        if not (outputs and isinstance(module, TaskModule)):  # a skipped step has no outputs
            self._step = trainer.global_step
            return
        if self._epoch != trainer.current_epoch:
            self._epoch, self._of_epoch = trainer.current_epoch, torch.zeros_like(self._of_epoch)
        self._of_step = self._of_step + module.batch_sums
        if self._step != trainer.global_step:
            self._of_epoch = self._of_epoch + self._of_step
            self._step, self._of_step = trainer.global_step, 0

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        total, count = self._of_epoch.tolist()
        if count and self._epoch == trainer.current_epoch:
            metrics = {"train/epoch_loss": total / count, "epoch": self._epoch}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)
