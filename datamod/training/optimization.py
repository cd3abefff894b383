"""The base of datamod's LightningModules, and the building of optimizers and schedulers."""

import logging
import math
import sys
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import lightning
import torch
from lightning.pytorch.strategies import DDPStrategy, SingleDeviceStrategy
from lightning.pytorch.utilities.rank_zero import rank_zero_only
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from datamod.config.info import Info
from datamod.config.parse import defaults_of, with_defaults
from datamod.config.schema.run import OPTIMIZER_KEYS, OptimizerOptions, reaches_nothing
from datamod.config.targets import build, open_parameters
from datamod.errors import ConfigError
from datamod.training.goal import Goal
from datamod.training.row_losses.scores import RowScores, Scorer, Unscored, now_or_later
from datamod.training.token_batches import has_images

_LENGTHS = ("total_steps", "num_training_steps")  # what schedulers call the run's length
log = logging.getLogger("datamod")


class TaskModule(lightning.LightningModule):
    """The base class of datamod's LightningModules, with their optimizer and loss weighting."""

    info: Info
    lr: float
    row_scores: deque[RowScores | Unscored] | None = None  # set and emptied by `KeepRowLosses`

    def __init__(self) -> None:
        super().__init__()
        # Both count rows or tokens, averaged over ranks: `_step_count` over the step's batches so
        # far, and `_unit` in its first batch that had any.
        self._step_count = self._unit = torch.zeros(())
        self.batch_sums = torch.zeros(2)  # the latest batch's loss sum and count, over all ranks

    def configure_optimizers(self) -> Any:
        return Optimization(self.lr).configure(self)

    @property
    def is_whole(self) -> bool:
        """Whether each rank has all the weights. If not, all must make the same forward passes."""
        strategy = self.trainer.strategy
        is_plain = isinstance(strategy, SingleDeviceStrategy | DDPStrategy)
        return is_plain and not getattr(strategy, "zero_stage_3", False)

    def score_rows(self, scorer: Scorer, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        """Records each row's loss for `KeepRowLosses`, if that is active and this is training."""
        if self.row_scores is not None and self.training:
            self.row_scores.append(now_or_later(scorer, outputs, targets))

    def weighted(self, loss: torch.Tensor, count: torch.Tensor, batch_index: int) -> torch.Tensor:
        """Returns the loss for `training_step`, given a mean `loss` over `count` rows or tokens.

        It is scaled so that the step's gradient equals that of one large batch, made of all ranks'
        accumulated batches.
        """
        sums = torch.stack([loss.detach().float() * count, count.float()])
        if self.trainer.world_size > 1 and torch.distributed.is_initialized():
            torch.distributed.all_reduce(sums)  # the strategy's `reduce` first waits at a barrier
        else:
            sums = self.trainer.strategy.reduce(sums, reduce_op="sum")
        self.batch_sums = sums
        if self.trainer.world_size == self._batches_in_step == 1:
            return loss
        if self.trainer.world_size > 1 and self.is_whole and has_images(self.info):
            # DDP waits for every weight's gradient, also if this rank's rows have no image.
            loss = loss + 0 * sum(each.flatten()[0] for each in self.parameters())
        mean_count = self.batch_sums[1] / self.trainer.world_size
        if batch_index % self._batches_in_step == 0:
            self._step_count = self._unit = torch.zeros_like(mean_count)
        # The step's count is known only at its end. Until then, this keeps gradients in range.
        self._unit = torch.where(self._unit > 0, self._unit, mean_count)
        self._step_count = self._step_count + mean_count
        return loss * (count / torch.where(self._unit > 0, self._unit, 1))

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Rescales the accumulated gradients to a mean over the step's rows or tokens.

        Lightning has divided by `accumulate_grad_batches`, even in an epoch's short last step.
        """
        if self._batches_in_step > 1:
            factor = self._batches_in_step * self._unit / self._step_count
            factor = torch.where(self._step_count > 0, factor, 1)  # an `if` would wait for a GPU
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


def has_own_optimizer(kind: Any) -> bool:
    """Returns whether a model class builds its own optimizer, ignoring the config's."""
    method = getattr(kind, "configure_optimizers", TaskModule.configure_optimizers)
    return method not in (
        TaskModule.configure_optimizers,
        lightning.LightningModule.configure_optimizers,
    )


@dataclass
class Optimization:
    """The config's `lr`, `optimizer` and `scheduler`, and the goal for a plateau scheduler."""

    lr: float
    optimizer: dict[str, Any] = field(default_factory=lambda: defaults_of("optimizer", "adamw"))
    scheduler: dict[str, Any] = field(default_factory=lambda: defaults_of("scheduler", "none"))
    goal: Goal | None = None

    def configure(self, module: lightning.LightningModule) -> Any:
        """Builds the optimizer and any scheduler, as `configure_optimizers` returns them."""
        lr = module.lr if isinstance(module, TaskModule) else self.lr  # a tuner may change it
        spec = {"_target_": OptimizerOptions._target_, "lr": lr} | _set(self.optimizer)
        optimizer = _built("optimizer", spec, module.parameters())
        if self.scheduler.get("_target_") is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self._schedule(optimizer, module.trainer)}

    def _schedule(self, optimizer: Any, trainer: lightning.Trainer) -> dict[str, Any]:
        spec = _set(self.scheduler)
        interval, wanted = spec.pop("interval", None), open_parameters("scheduler", spec)
        counts_steps = any(name in wanted or name in spec for name in _LENGTHS)
        if "steps_per_epoch" not in spec:  # OneCycleLR's alternative to total_steps
            spec |= {name: _total_steps(name, trainer) for name in _LENGTHS if name in wanted}
        if self.goal and getattr(wanted.get("mode"), "default", None) == "min":
            spec["mode"] = self.goal.direction[:3]
        scheduler = _built("scheduler", spec, optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):
            # `FollowMetric` steps it. Lightning would do so after the epoch's checkpoint, and a
            # resume would miss that step.
            return {"scheduler": scheduler, "monitor": "", "frequency": sys.maxsize}
        default = "step" if counts_steps else "epoch"
        return {"scheduler": scheduler, "interval": interval or default}


def optimize(
    module: lightning.LightningModule,
    config: dict[str, Any],
    goal: Goal | None,
    swept: Sequence[str] = (),
) -> Optimization | None:
    """Gives the module the config's optimizer and returns its settings; None if it has its own.

    Optimizer keys then have no effect: those in `swept` are refused, and others get a warning.
    """
    if not has_own_optimizer(type(module)):
        optimization = Optimization(config["lr"], config["optimizer"], config["scheduler"], goal)
        module.configure_optimizers = partial(optimization.configure, module)  # type: ignore
        return optimization
    if swept:
        raise ConfigError(reaches_nothing(swept[0], type(module).__name__))
    usual, passed_on = with_defaults({}), list(config["model"].values())
    for key in OPTIMIZER_KEYS:
        if config[key] != usual[key] and config[key] not in passed_on:
            rank_zero_only(log.warning)("%s", reaches_nothing(key, type(module).__name__))
    return None


def plateau_schedulers(trainer: lightning.Trainer) -> list[Any]:
    """Returns the ReduceLROnPlateau schedulers that `FollowMetric` steps after each validation."""
    return [c.scheduler for c in trainer.lr_scheduler_configs if c.frequency == sys.maxsize]


def cosine(optimizer: Any, total_steps: int, warmup: float = 0, floor: float = 0) -> LambdaLR:
    """Returns a scheduler with a linear warmup and then a cosine decay.

    Args:
        optimizer: the optimizer whose learning rate it sets.
        total_steps: the number of steps in the run, warmup included.
        warmup: the number of warmup steps or, if below 1, their share of `total_steps`.
        floor: the final learning rate, as a share of the optimizer's.
    """
    rising = warmup if warmup >= 1 else round(warmup * total_steps)

    def factor(step: int) -> float:
        if step < rising:
            return (step + 1) / rising
        done = min((step - rising) / max(total_steps - rising, 1), 1)
        return floor + (1 - floor) * (1 + math.cos(math.pi * done)) / 2

    return LambdaLR(optimizer, factor)


def _set(spec: Mapping[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in spec.items() if value is not None}


def _built(group: str, spec: dict[str, Any], subject: Any) -> Any:
    """Builds the group's target, passing `subject` as its `optimizer` or else first argument."""
    make = build(group, spec | {"_partial_": True})
    try:
        is_named = "optimizer" in open_parameters(group, spec)
        built = make(optimizer=subject) if is_named else make(subject)
    except (TypeError, ValueError) as error:
        raise ConfigError(
            f"Cannot build {group}._target_={spec['_target_']}: {error}\nGive each of its "
            f"arguments as {group}.NAME=VALUE."
        ) from error
    if group == "optimizer" and not isinstance(built, torch.optim.Optimizer):
        raise ConfigError(
            f"optimizer._target_={spec['_target_']} gives a {type(built).__name__}.\n"
            "Name an optimizer, such as torch.optim.Adam."
        )
    return built


def _total_steps(name: str, trainer: lightning.Trainer) -> int:
    if not 0 <= (steps := trainer.estimated_stepping_batches) < math.inf:
        raise ConfigError(
            "The scheduler needs the number of steps, but the run or its data has no known end.\n"
            f"Set trainer.max_steps, or scheduler.{name}."
        )
    return int(steps)
