"""The keys that only train.py has: the model, its training, and those at the root."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated, Literal

from datamod.config.schema.base import Count, NonNegative, OpenOptions, Options, Share, Whole
from datamod.config.value_types import Rule
from datamod.errors import suggest

DEFAULT_EPOCHS = 15  # unless max_steps is set
OPTIMIZER_KEYS = ("lr", "optimizer", "scheduler")  # a module's own optimizer ignores them
StepRange = Annotated[
    list[int],
    Rule(lambda ends: len(ends) == 2 and 0 <= ends[0] <= ends[1], "a pair [first, last] of steps"),
]


def reaches_nothing(key: str, module: str) -> str:
    """The message for an optimizer's key that a module with its own optimizer never sees."""
    name = key.rpartition(".")[2]
    return (
        f"{key} reaches nothing, as {module} builds its own optimizer.\nPass it on as an argument, "
        f"such as 'model.{name}=${{{key}}}', or remove the module's configure_optimizers."
    )


@dataclass
class ModelOptions(OpenOptions):
    """A network or a LightningModule; other keys are its arguments."""

    _target_: str = "datamod.models.auto"
    """An `nn.Module`, a LightningModule, or a function that returns one. Other keys are its
    arguments."""


@dataclass
class LossOptions(OpenOptions):
    """Cross-entropy, or squared error for quantities.

    A language model or a LightningModule has its own loss, and refuses these keys.
    """

    _target_: str | None = None
    """A class or function of the outputs and the labels, which gives their mean loss or each row's.
    Other keys are its arguments."""
    label_smoothing: Share = 0.0
    """As in torch's cross-entropy."""
    class_weights: Literal["balanced"] | list[NonNegative] | dict[str, NonNegative] | None = None
    """A list, a mapping from classes' names to weights, or `balanced`. With several tags for a row,
    they are torch's `pos_weight`."""
    row_weights: str | int | None = None
    """A field with a weight for each row. It cannot go with MixUp."""

    def faults(self, key: str) -> Iterable[str]:
        for name in self.extras if self._target_ is None else ():
            known = ["label_smoothing", "class_weights", "row_weights", "_target_"]
            yield f"Unknown key: {key}.{name}.\n{suggest(name, known, f'{key}.')}"


@dataclass
class OptimizerOptions(OpenOptions):
    """An optimizer; other keys are its arguments, and the root key lr is its learning rate."""

    _target_: str = "torch.optim.AdamW"
    """Any optimizer. Other keys are its arguments."""
    weight_decay: NonNegative | None = None
    """Unset, the optimizer's: 0.01 for AdamW, and 0 for SGD."""


@dataclass
class SchedulerOptions(OpenOptions):
    """A constant learning rate, unless `_target_` is set."""

    _target_: str | None = None
    """Any scheduler. Other keys are its arguments, and one named `total_steps` or
    `num_training_steps` gets the run's length."""
    interval: Literal["step", "epoch"] | None = None
    """When it is stepped: each `step` or `epoch`. Unset, each step if it takes the run's length."""

    def faults(self, key: str) -> Iterable[str]:
        if self._target_ is None:
            for name in [*self.extras, *(["interval"] if self.interval else [])]:
                yield (
                    f"{key}.{name} has no effect, as there is no scheduler.\n"
                    f"Add {key}=cosine, or name one with {key}._target_."
                )


@dataclass
class CosineOptions(SchedulerOptions):
    """A linear warm-up to `lr`, and then half a cosine."""

    _target_: str | None = "datamod.training.optimization.cosine"
    warmup: Whole | Share = 0.05
    """A share of the steps, or their number."""
    floor: Share = 0.0
    """The share of `lr` that is left at the end."""


@dataclass
class TrainerOptions(OpenOptions):
    """Lightning's Trainer. It takes any of its arguments, with objects given by `_target_`."""

    max_epochs: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] | None = None
    """Unset, 15, unless `max_steps` is set. -1 is no limit."""
    max_steps: Annotated[int, Rule(lambda n: n >= -1, "-1 or more")] = -1
    """The most optimizer steps; -1 is no limit."""
    accelerator: str = "auto"
    """Such as `cpu` or `gpu`."""
    devices: int | str | list[int] = 1
    """Their number on each node, a list of them, or `auto`."""


@dataclass
class RootOptions(Options):
    """The keys that belong to no group."""

    seed: int = 0
    """Seeds the order, the augmentation and the model. It does not move the split."""
    ckpt_path: str | None = None
    """A checkpoint to resume from, on a disk or at a URL. The run keeps its learning rate."""
    init_from: str | None = None
    """A run or a checkpoint whose weights a new run starts from."""
    freeze: str | list[str] | None = None
    """Names of the layers or parameters that are not trained, in which `*` stands for anything."""
    lr: NonNegative = 0.003
    """The optimizer's learning rate."""
    checkpoint_every: Count | None = None
    """Also save every so many steps, and not only after each epoch."""
    row_losses: bool = True
    """Keep each training row's mean loss, for `datamod suspects`."""
    skip_steps: list[StepRange] | None = None
    """Steps to leave out, as pairs of the first and the last: `[[1190,1260]]`. Unset, the
    checkpoint's."""
    early_stopping: Count | None = None
    """Stop after so many validations without a better `metric`. The result is then the best
    checkpoint."""
    metric: str | None = None
    """What the best checkpoint and a sweep go by. Unset, `val/loss`."""
    direction: Literal["minimize", "maximize"] | None = None
    """`minimize` or `maximize`, for a metric that your own code logs."""
