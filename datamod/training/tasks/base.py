"""The base class of datamod's LightningModules, and how a module gets the config's optimizer."""

import logging
from collections import deque
from collections.abc import Sequence
from functools import partial

import torch
from lightning import LightningModule
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from lightning.pytorch.utilities.types import OptimizerLRScheduler

from datamod.aliases import Config
from datamod.config.info import Info
from datamod.config.parse import with_defaults
from datamod.config.schema.run import OPTIMIZER_KEYS, reaches_nothing
from datamod.errors import ConfigError
from datamod.integrations.lightning.ranks import is_sharded_model
from datamod.training.goal import Goal
from datamod.training.optimization import Optimization
from datamod.training.row_losses.scores import RowScores, Scorer, Unscored, now_or_later
from datamod.training.token_batches import has_images

log = logging.getLogger("datamod")


class TaskModule(LightningModule):
    """The base class of datamod's LightningModules, with their optimizer and loss weighting."""

    info: Info
    lr: float
    row_scores: deque[RowScores | Unscored] | None = None  # set and emptied by `KeepRowLosses`

    def __init__(self) -> None:
        super().__init__()
        # `_step_count` is the number of rows or tokens in the step's batches so far, and `_unit`
        # the number in the step's first non-empty batch. Both are averaged over the ranks.
        self._step_count = self._unit = torch.zeros(())
        self.batch_sums = torch.zeros(2)  # the latest batch's loss sum and count, over all ranks

    def configure_optimizers(self) -> OptimizerLRScheduler:
        return Optimization().configure(self, self.lr)

    def score_rows(self, scorer: Scorer, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        """Records each row's loss for `KeepRowLosses`, if that is active and this is training."""
        if self.row_scores is not None and self.training:
            self.row_scores.append(now_or_later(scorer, outputs, targets))

    def weighted(self, loss: torch.Tensor, count: torch.Tensor, batch_index: int) -> torch.Tensor:
        """Returns the loss for `training_step`, given a mean `loss` over `count` rows or tokens.

        The loss is scaled so that the step's gradient equals that of one large batch, made of all
        ranks' accumulated batches.
        """
        sums = torch.stack([loss.detach().float() * count, count.float()])
        if self.trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)  # the strategy's `reduce` first waits at a barrier
        else:
            sums = self.trainer.strategy.reduce(sums, reduce_op="sum")
        self.batch_sums = sums
        if self.trainer.world_size == self._batches_in_step == 1:
            return loss
        if (
            self.trainer.world_size > 1
            and has_images(self.info)
            and not is_sharded_model(self.trainer)
        ):
            # DDP waits for every weight's gradient, even if this rank's rows have no image.
            loss = loss + 0 * sum(each.flatten()[0] for each in self.parameters())
        mean_count = self.batch_sums[1] / self.trainer.world_size
        if batch_index % self._batches_in_step == 0:
            self._step_count = self._unit = torch.zeros_like(mean_count)
        # The step's total count is known only at its end. Until then, dividing by `_unit` keeps the
        # gradients in range.
        self._unit = torch.where(self._unit > 0, self._unit, mean_count)
        self._step_count = self._step_count + mean_count
        return loss * (count / torch.where(self._unit > 0, self._unit, 1))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Rescales the accumulated gradients to a mean over the step's rows or tokens.

        Lightning has divided by `accumulate_grad_batches`, even in an epoch's short last step.
        """
        if self._batches_in_step > 1:
            factor = self._batches_in_step * self._unit / self._step_count
            factor = torch.where(self._step_count > 0, factor, 1)  # an `if` would sync the GPU
            for parameter in self.parameters():
                if parameter.grad is not None:
                    parameter.grad.mul_(factor)

    @property
    def _batches_in_step(self) -> int:
        """The batches accumulated in a step; 1 under DeepSpeed, which accumulates internally."""
        trainer = self.trainer
        is_hidden = trainer.strategy.handles_gradient_accumulation
        return 1 if is_hidden else trainer.accumulate_grad_batches

    def export(self) -> None:
        """Saves the weights in the run's folder in their library's own format, if it has one."""


def has_own_optimizer(kind: type) -> bool:
    """Returns whether a model class builds its own optimizer, ignoring the config's."""
    method = getattr(kind, "configure_optimizers", TaskModule.configure_optimizers)
    return method not in (
        TaskModule.configure_optimizers,
        LightningModule.configure_optimizers,
    )


def attach_optimizer(
    module: LightningModule,
    config: Config,
    goal: Goal | None,
    swept: Sequence[str] = (),
) -> Optimization | None:
    """Gives the module the config's optimizer and returns its settings, or None if it has its own.

    With a module's own optimizer, the config's optimizer keys have no effect: keys in `swept` are
    refused, and others get a warning.
    """
    if not has_own_optimizer(type(module)):
        optimization = Optimization(config["optimizer"], config["scheduler"], goal)
        module.configure_optimizers = partial(_configure, optimization, module, config["lr"])  # type: ignore
        return optimization
    if swept:
        raise ConfigError(reaches_nothing(swept[0], type(module).__name__))
    usual, passed_on = with_defaults({}), list(config["model"].values())
    for key in OPTIMIZER_KEYS:
        if config[key] != usual[key] and config[key] not in passed_on:
            rank_zero_only(log.warning)("%s", reaches_nothing(key, type(module).__name__))
    return None


def _configure(
    optimization: Optimization, module: LightningModule, lr: float
) -> OptimizerLRScheduler:
    # Lightning's tuner may have changed a TaskModule's `lr`.
    return optimization.configure(module, module.lr if isinstance(module, TaskModule) else lr)
