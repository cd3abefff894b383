"""The keys that only train.py has: the model, the trainer and those at the root."""

from dataclasses import dataclass
from typing import Annotated, Literal

from datamod.config.schema.base import Count, NonNegative, OpenOptions, Options
from datamod.config.value_types import Rule

DEFAULT_EPOCHS = 15  # unless max_steps is set


@dataclass
class ModelOptions(OpenOptions):
    """A network or a LightningModule; other keys are its arguments."""

    _target_: str = "datamod.models.auto"


@dataclass
class TrainerOptions(OpenOptions):
    """Lightning's Trainer; it takes any of its arguments."""

    max_epochs: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] | None = None
    max_steps: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] = -1
    accelerator: str = "auto"
    devices: int | str | list[int] = 1


@dataclass
class RootOptions(Options):
    """The keys that belong to no group."""

    seed: int = 0
    ckpt_path: str | None = None
    lr: NonNegative = 0.003
    checkpoint_every: Count | None = None
    metric: str | None = None  # what a sweep ranks by; val/loss by default
    direction: Literal["minimize", "maximize"] | None = None  # for a metric of the user's own
