"""How much of a training run goes on waiting for data, and what to change if that is much."""

import logging
import time
from typing import Any

import lightning

from datamod.engine.loader import DataLoader
from datamod.inspection.speed_advice import speed_advice

log = logging.getLogger("datamod")

_HIGH = 0.2


class DataWait(lightning.Callback):
    """Validation and checkpoints count neither as waiting nor as training."""

    def __init__(self) -> None:
        self._waited = self._trained = self._began = 0.0
        self._waited_before = self._trained_before = 0.0  # this epoch
        self._has_advised = False

    def on_train_batch_start(self, trainer: Any, *_: Any) -> None:
        self._began = time.perf_counter()

    def on_train_batch_end(self, trainer: Any, *_: Any) -> None:
        self._trained += time.perf_counter() - self._began

    def on_train_epoch_start(self, trainer: Any, module: Any) -> None:
        self._waited_before = _seconds_waited(trainer.train_dataloader)

    def on_train_epoch_end(self, trainer: Any, module: Any) -> None:
        waited = _seconds_waited(trainer.train_dataloader) - self._waited_before
        trained, self._trained_before = self._trained - self._trained_before, self._trained
        self._waited += waited
        if not trained or not trainer.is_global_zero:
            return
        for logger in trainer.loggers:
            logger.log_metrics(
                {"train/data_wait": waited / (waited + trained)}, trainer.global_step
            )
        if self._waited > 60:  # a long run should not have to end before it is told
            self._advise(trainer)

    def on_train_end(self, trainer: Any, module: Any) -> None:
        if self._trained and trainer.is_global_zero:
            log.info("waited:  %.0f%% of the training time for data", 100 * self._share)
            self._advise(trainer)

    @property
    def _share(self) -> float:
        return self._waited / (self._waited + self._trained)

    def _advise(self, trainer: Any) -> None:
        if self._share > _HIGH and not self._has_advised:
            self._has_advised = True
            for line in speed_advice(
                trainer.datamodule.pipeline.factory(), trainer.train_dataloader
            ):
                log.warning("faster:  %s", line)


def _seconds_waited(loader: Any) -> float:
    return loader.stats().waited if isinstance(loader, DataLoader) else 0.0
