"""Builds the optimizer and the scheduler that a config names."""

import math
import sys
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning import LightningModule, Trainer
from lightning.pytorch.utilities.types import LRSchedulerConfigType, OptimizerLRScheduler
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LambdaLR, ReduceLROnPlateau

from datamod.aliases import Config
from datamod.config.parse import defaults_of
from datamod.config.schema.run import OptimizerOptions
from datamod.config.targets import build, open_parameters
from datamod.errors import ConfigError
from datamod.training.goal import Goal

_LENGTHS = ("total_steps", "num_training_steps")  # what schedulers call the run's length


@dataclass
class Optimization:
    """The config's `optimizer` and `scheduler`, and the goal for a plateau scheduler."""

    optimizer: Config = field(default_factory=lambda: defaults_of("optimizer", "adamw"))
    scheduler: Config = field(default_factory=lambda: defaults_of("scheduler", "none"))
    goal: Goal | None = None

    def configure(self, module: LightningModule, lr: float) -> OptimizerLRScheduler:
        """Builds the optimizer and any scheduler, as `configure_optimizers` returns them."""
        spec = {"_target_": OptimizerOptions._target_, "lr": lr} | _without_nones(self.optimizer)
        optimizer = _built("optimizer", spec, module.parameters())
        if self.scheduler.get("_target_") is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": self._schedule(optimizer, module.trainer)}

    def _schedule(self, optimizer: Optimizer, trainer: Trainer) -> LRSchedulerConfigType:
        spec = _without_nones(self.scheduler)
        interval, wanted = spec.pop("interval", None), open_parameters("scheduler", spec)
        counts_steps = any(name in wanted or name in spec for name in _LENGTHS)
        if "steps_per_epoch" not in spec:  # OneCycleLR's alternative to total_steps
            spec |= {name: _total_steps(name, trainer) for name in _LENGTHS if name in wanted}
        if self.goal and getattr(wanted.get("mode"), "default", None) == "min":
            spec["mode"] = self.goal.direction[:3]
        scheduler = _built("scheduler", spec, optimizer)
        if isinstance(scheduler, ReduceLROnPlateau):
            # `FollowMetric` steps this scheduler, and the huge frequency keeps Lightning from doing
            # so. Lightning would step it after the epoch's checkpoint, and a resume would miss that
            # step.
            return {"scheduler": scheduler, "monitor": "", "frequency": sys.maxsize}
        default = "step" if counts_steps else "epoch"
        return {"scheduler": scheduler, "interval": interval or default}


def plateau_schedulers(trainer: Trainer) -> list[ReduceLROnPlateau]:
    """Returns the ReduceLROnPlateau schedulers that `FollowMetric` steps after each validation."""
    ours = (c.scheduler for c in trainer.lr_scheduler_configs if c.frequency == sys.maxsize)
    return [each for each in ours if isinstance(each, ReduceLROnPlateau)]


def cosine(optimizer: Optimizer, total_steps: int, warmup: float = 0, floor: float = 0) -> LambdaLR:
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


def _without_nones(spec: Config) -> Config:
    return {key: value for key, value in spec.items() if value is not None}


def _built(group: str, spec: Config, subject: object) -> Any:
    """Builds the group's `_target_`, passing `subject` as `optimizer` or as the first argument."""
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


def _total_steps(name: str, trainer: Trainer) -> int:
    if not 0 <= (steps := trainer.estimated_stepping_batches) < math.inf:
        raise ConfigError(
            "The scheduler needs the number of steps, but the run or its data has no known end.\n"
            f"Set trainer.max_steps, or scheduler.{name}."
        )
    return int(steps)
