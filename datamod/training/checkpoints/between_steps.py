"""Saves checkpoints within an epoch: every so many steps, after validations, and on signals."""

import logging
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from lightning import Callback, LightningModule, Trainer
from torch.multiprocessing import ProcessExitedException

from datamod.aliases import State
from datamod.compat.lightning import (
    let_ranks_end,
    replace_sigterm_handler,
    requeue_signal,
    resume_with_validation,
    validation_is_due,
)
from datamod.integrations.lightning.ranks import is_sharded_model
from datamod.training.tasks.base import TaskModule

log = logging.getLogger("datamod")
TERMINATED = 128 + signal.SIGTERM  # the exit code after SIGTERM; Lightning's would be 0


class SaveBetweenSteps(Callback):
    """Saves checkpoints only when all ranks have ended an optimizer step, so a resume is exact.

    At any other moment the weights may be half updated, or accumulated gradients be lost.

    Args:
        path: where to save. With None, only Slurm's requeue signal leads to a save.
        every: the number of steps between saves.
        after_validation: whether to save after each validation too.
    """

    def __init__(self, path: Path | None, every: int | None, after_validation: bool) -> None:
        self._path, self._every, self._after_validation = path, every, after_validation
        self._step = 0  # the global step at the start of the batch
        self._is_training = False
        self._is_between_steps = True
        self._is_validating = False  # if saved as True, a resume repeats the validation
        self._is_save_due = False
        self._signals: set[int] = set()  # received, and not yet handled
        self._requeue: tuple[int, object] | None = None  # Slurm's signal, and Lightning's handler

    def state_dict(self) -> State:
        return {"is_validating": True} if self._is_validating else {}

    def load_state_dict(self, state_dict: State) -> None:
        self._is_validating = state_dict["is_validating"]

    def setup(self, trainer: Trainer, module: LightningModule, stage: str) -> None:
        self._is_training = False
        replace_sigterm_handler(trainer, partial(self._on_sigterm, trainer))

    def _on_sigterm(self, trainer: Trainer, *_: object) -> None:
        if trainer.strategy.launcher:  # pass it on to the ranks that this one has started
            trainer.strategy.launcher.kill(signal.SIGTERM)
        if not self._is_training:
            raise SystemExit(TERMINATED)
        self._signals.add(signal.SIGTERM)

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_training = True
        if self._is_validating:
            resume_with_validation(trainer)
            self._is_validating = False
        # Lightning's teardown puts back the handlers that it found.
        if _can_handle_signals() and (number := requeue_signal(trainer)) is not None:
            self._requeue = number, signal.signal(number, lambda *_: self._signals.add(number))

    def on_train_epoch_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_save_due = False  # the previous epoch has saved a checkpoint at its end
        self._answer_signals(trainer)

    def on_train_batch_start(self, trainer: Trainer, *_: object) -> None:
        self._step = trainer.global_step

    def on_train_batch_end(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        step = trainer.global_step
        self._is_between_steps = step != self._step or not module.automatic_optimization
        if not self._is_between_steps:
            return
        if self._every and step // self._every > self._step // self._every:
            self._is_save_due = True
        # A resume from here would skip the validation or the end of the epoch.
        if not (validation_is_due(trainer) or trainer.is_last_batch or step == trainer.max_steps):
            self._save_if_due(trainer)
            self._answer_signals(trainer)

    def on_validation_start(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_validating = self._is_training and self._is_between_steps
        if self._is_validating:
            self._save_if_due(trainer)

    def on_validation_batch_end(
        self, trainer: Trainer, module: LightningModule, *_: object
    ) -> None:
        # Cut validation short, because SIGKILL may soon follow SIGTERM. Sharded models and users'
        # modules may sync their ranks in every batch, so their validation has to finish.
        is_free = trainer.world_size == 1 or (
            isinstance(module, TaskModule) and not is_sharded_model(trainer)
        )
        if self._is_validating and is_free and signal.SIGTERM in self._signals:
            raise StopIteration

    def on_validation_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        # This runs before the module would log the metrics of a partial validation.
        if self._is_validating and self._any_rank_has(signal.SIGTERM, trainer):
            self._save_and_stop(trainer)
        self._is_validating = False

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_save_due |= self._is_training and self._after_validation
        if self._is_training and self._is_between_steps and not trainer.is_last_batch:
            self._save_if_due(trainer)
            self._answer_signals(trainer)

    def on_train_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._is_training = False
        self._answer_signals(trainer)

    def _save_if_due(self, trainer: Trainer) -> None:
        if self._is_save_due and self._path:
            trainer.save_checkpoint(self._path, weights_only=False)
        self._is_save_due = False

    def _answer_signals(self, trainer: Trainer) -> None:
        if self._requeue and self._any_rank_has(self._requeue[0], trainer):
            number, handler = self._requeue
            if callable(handler):
                handler(number, None)
            self._signals.discard(number)
        if self._any_rank_has(signal.SIGTERM, trainer):
            self._save_and_stop(trainer)

    def _any_rank_has(self, number: int, trainer: Trainer) -> bool:
        return bool(trainer.strategy.reduce_boolean_decision(number in self._signals, all=False))

    def _save_and_stop(self, trainer: Trainer) -> NoReturn:
        self._is_training = self._is_save_due = True  # a second SIGTERM must not end the saving
        let_ranks_end(trainer)
        self._save_if_due(trainer)
        if trainer.is_global_zero:
            saved = f"saved in {self._path}" if self._path else "not saved"
            log.warning("stopped: by SIGTERM after step %d, %s", trainer.global_step, saved)
        raise SystemExit(TERMINATED)


@contextmanager
def waiting_for_spawned_ranks(trainer: Trainer) -> Iterator[None]:
    """Under ddp_spawn, passes SIGTERM on to the ranks and waits for them to save.

    If this process exited at once, the ranks would die with it.
    """
    launcher: Any = trainer.strategy.launcher
    spawns = hasattr(launcher, "get_extra_results")  # only launchers that spawn have it
    if not (spawns and _can_handle_signals()):
        yield
        return

    def on_sigterm(*_: object) -> None:
        if not launcher.procs:  # the ranks are still starting
            raise SystemExit(TERMINATED)
        launcher.kill(signal.SIGTERM)

    before = signal.signal(signal.SIGTERM, on_sigterm)
    try:
        yield
    except ProcessExitedException as error:
        if error.exit_code in (TERMINATED, -signal.SIGTERM):
            raise SystemExit(TERMINATED) from None
        raise
    finally:
        signal.signal(signal.SIGTERM, before)


def _can_handle_signals() -> bool:
    return threading.current_thread() is threading.main_thread()
