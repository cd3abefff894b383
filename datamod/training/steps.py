"""Callbacks that seed and count a run's steps."""

import logging

import torch
from lightning import Callback, LightningModule, Trainer

from datamod.compat.lightning import batches_trained
from datamod.errors import ConfigError
from datamod.randomness.seeding import derive, seed_globals

log = logging.getLogger("datamod")


class SeedEachStep(Callback):
    """Seeds the global generators before each batch, so that a resume repeats dropout exactly.

    No generator state needs to be saved.
    """

    def __init__(self, seed: int) -> None:
        self.seed, self._rank = seed, 0

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        # Tensor-parallel peers work on one batch, and so need the same random numbers.
        self._rank = (trainer.distributed_sampler_kwargs or {}).get("rank", trainer.global_rank)

    def on_train_batch_start(self, trainer: Trainer, module: LightningModule, *_: object) -> None:
        key = derive(self.seed, "model", self._rank, batches_trained(trainer))
        seed_globals(key)
        if module.device.type == "cuda":
            torch.cuda.manual_seed_all(key)  # torch.manual_seed also prepares every other backend
        elif module.device.type != "cpu":
            torch.manual_seed(key)


class FinalStep(Callback):
    """Adds the metrics `_steps` and `_validated` (whether the final weights were validated).

    Metrics are used because Lightning returns them from spawned processes to their parent.
    """

    validated_at: int | None = None

    def on_validation_end(self, trainer: Trainer, module: LightningModule) -> None:
        if not trainer.sanity_checking:
            self.validated_at = trainer.global_step

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        step = trainer.global_step
        trainer.callback_metrics.update(
            _steps=torch.tensor(step), _validated=torch.tensor(self.validated_at == step)
        )


class RequireSteps(Callback):
    """Refuses a fit whose data gives no batch, and warns if a limit allowed no step.

    Lightning would call a fit without batches a success, or with `max_steps` never end it.
    """

    def __init__(self) -> None:
        self._has_trained, self._epochs = False, 0

    def on_train_batch_start(self, *_: object) -> None:
        self._has_trained = True

    def on_train_epoch_end(self, trainer: Trainer, module: LightningModule) -> None:
        self._epochs += 1
        # The epoch that a run resumes in may have no batches left.
        if not self._has_trained and self._epochs > bool(trainer.ckpt_path):
            raise _no_batches()

    def on_fit_end(self, trainer: Trainer, module: LightningModule) -> None:
        if self._has_trained:
            return
        if trainer.should_stop:
            limit = "early_stopping"
        elif 0 <= trainer.max_steps <= trainer.global_step:
            limit = f"trainer.max_steps={trainer.max_steps}"
        elif trainer.max_epochs in range(trainer.current_epoch + 1):
            limit = f"trainer.max_epochs={trainer.max_epochs}"
        elif trainer.limit_train_batches == 0:
            limit = "trainer.limit_train_batches=0"
        else:
            raise _no_batches()
        if trainer.is_global_zero:
            log.warning("No step was taken: %s is reached. Raise it to train.", limit)


def _no_batches() -> ConfigError:
    return ConfigError(
        "Training took no step, as the training data gave no batch.\nCheck that it has samples "
        "for every rank, and with drop_last a whole batch for each. `datamod inspect` counts them."
    )
