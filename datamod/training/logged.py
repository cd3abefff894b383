"""Callbacks that log a run's settings and each epoch's mean loss."""

import logging
from typing import Any

import lightning
import torch

from datamod.config.urls import publishable
from datamod.training.optimization import TaskModule

log = logging.getLogger("datamod")
_LONGEST = 250  # characters of a setting, as Lightning cuts them for MLflow


class LogSettings(lightning.Callback):
    """Gives the loggers the config as hyperparameters, under its dotted keys."""

    def __init__(self, config: dict[str, Any]) -> None:
        # A logger's arguments may hold its credentials, and a resume must log the same settings.
        others = config | {"trainer": config["trainer"] | {"logger": None}, "ckpt_path": None}
        self._settings = _flat(publishable(others))

    def on_fit_start(self, trainer: Any, module: Any) -> None:
        # Lightning next logs `module.hparams`, and MLflow refuses a second value for a name. Then
        # it saves the loggers, which is the only time that TensorBoard's writes hparams.yaml.
        settings = {key: v for key, v in self._settings.items() if key not in module.hparams}
        for logger in trainer.loggers:
            try:
                logger.log_hyperparams(settings)
            except Exception as error:  # such as a setting changed on resume; training goes on
                log.warning("%s has not taken the settings: %s", type(logger).__name__, error)


def _flat(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens to dotted keys, without None values.

    A dict whose keys are not all identifiers, such as column names, stays one value.
    """
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        if isinstance(value, dict) and all(str(name).isidentifier() for name in value):
            flat |= _flat(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = value if isinstance(value, int | float) else str(value)[:_LONGEST]
    return flat


class EpochLoss(lightning.Callback):
    """Logs train/epoch_loss: the epoch's mean loss over all ranks, also across a resume."""

    def __init__(self) -> None:
        self._epoch, self._step = 0, 0
        # Each holds the loss's sum and count. An unfinished step is kept apart, as a resume repeats
        # its batches.
        self._of_epoch: Any = torch.zeros(2, dtype=torch.float64)
        self._of_step: Any = 0

    def state_dict(self) -> dict[str, Any]:
        return {"version": 1, "epoch": self._epoch, "sums": self._of_epoch.tolist()}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._epoch = state_dict["epoch"]
        self._of_epoch = torch.tensor(state_dict["sums"], dtype=torch.float64)

    def on_train_start(self, trainer: Any, module: Any) -> None:
        dtype = torch.float32 if module.device.type == "mps" else torch.float64
        self._of_epoch, self._step = self._of_epoch.to(module.device, dtype), trainer.global_step

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, *_: Any) -> None:
        if not (outputs and isinstance(module, TaskModule)):  # a skipped step has no outputs
            self._step = trainer.global_step
            return
        if self._epoch != trainer.current_epoch:
            self._epoch, self._of_epoch = trainer.current_epoch, torch.zeros_like(self._of_epoch)
        self._of_step = self._of_step + module.batch_sums
        if self._step != trainer.global_step:
            self._of_epoch = self._of_epoch + self._of_step
            self._step, self._of_step = trainer.global_step, 0

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        total, count = self._of_epoch.tolist()
        if count and self._epoch == trainer.current_epoch:
            metrics = {"train/epoch_loss": total / count, "epoch": self._epoch}
            for logger in trainer.loggers:
                logger.log_metrics(metrics, trainer.global_step)
