"""Measures how long training waits for data, and gives advice if that is too long."""

import logging
import time

from lightning import Callback, LightningModule, Trainer

from datamod.engine.loader import DataLoader
from datamod.inspection.speed_advice import speed_advice
from datamod.integrations.lightning.datamodule import pipeline_of

log = logging.getLogger("datamod")

_HIGH = 0.2  # the share of waiting above which advice is given


class DataWait(Callback):
    """Logs the share of the training time that is spent waiting for data.

    The total is wall time without validation and saving. Timing the steps themselves would be wrong
    on a GPU, where a step only queues its work.
    """

    def __init__(self) -> None:
        self._waited = self._elapsed = 0.0  # in the epochs that have ended
        self._waited_before = self._epoch_began = 0.0
        self._validated = self._validation_began = 0.0
        self._has_advised = False

    def _clock(self, trainer: Trainer) -> float:
        """Returns the seconds on a clock that stops during validation and saving."""
        return time.perf_counter() - self._validated - getattr(trainer, "seconds_saving", 0.0)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._validation_began = self._clock(trainer)

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._validated += self._clock(trainer) - self._validation_began

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._waited_before = _seconds_waited(trainer.train_dataloader)
        self._epoch_began = self._clock(trainer)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self.on_train_epoch_start(trainer, module)  # Lightning skips that on a mid-epoch resume

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        waited = _seconds_waited(trainer.train_dataloader) - self._waited_before
        elapsed = self._clock(trainer) - self._epoch_began
        self._waited += waited
        self._elapsed += elapsed
        if not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            logger.log_metrics({"train/data_wait": waited / elapsed}, trainer.global_step)
        if self._waited > 60:  # seconds; a long run gets its advice before it ends
            self._advise(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._elapsed and trainer.is_global_zero:
            log.info("waited:  %.0f%% of the training time for data", 100 * self._share)
            self._advise(trainer)

    @property
    def _share(self) -> float:
        return self._waited / self._elapsed

    def _advise(self, trainer: Trainer) -> None:
        loader = trainer.train_dataloader
        if self._share > _HIGH and not self._has_advised and loader is not None:
            self._has_advised = True
            for line in speed_advice(pipeline_of(trainer).factory(), loader):
                log.warning("faster:  %s", line)


def _seconds_waited(loader: object) -> float:
    return loader.stats().waited if isinstance(loader, DataLoader) else 0.0
