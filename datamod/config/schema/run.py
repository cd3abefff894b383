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
    name = key.rpartition(".")[2]
    return (
        f"{key} reaches nothing, as {module} builds its own optimizer.\nPass it on as an argument, "
        f"such as 'model.{name}=${{{key}}}', or remove the module's configure_optimizers."
    )


@dataclass
class ModelOptions(OpenOptions):
    """A network or a LightningModule; other keys are its arguments."""

    _target_: str = "datamod.models.auto"


@dataclass
class LossOptions(OpenOptions):
    """What training minimises; other keys are the arguments of `_target_`."""

    _target_: str | None = None  # by default cross-entropy, or squared error for quantities
    label_smoothing: Share = 0.0
    class_weights: Literal["balanced"] | list[NonNegative] | dict[str, NonNegative] | None = None
    row_weights: str | int | None = None  # a field

    def faults(self, key: str) -> Iterable[str]:
        for name in self.extras if self._target_ is None else ():
            known = ["label_smoothing", "class_weights", "row_weights", "_target_"]
            yield f"Unknown key: {key}.{name}.\n{suggest(name, known, f'{key}.')}"


@dataclass
class OptimizerOptions(OpenOptions):
    """An optimizer; other keys are its arguments, and the root key lr is its learning rate."""

    _target_: str = "torch.optim.AdamW"
    weight_decay: NonNegative | None = None  # the optimizer's own: 0.01 for AdamW, 0 for SGD


@dataclass
class SchedulerOptions(OpenOptions):
    """A scheduler of the learning rate; other keys are its arguments."""

    _target_: str | None = None
    interval: Literal["step", "epoch"] | None = None  # step, if it takes the number of steps

    def faults(self, key: str) -> Iterable[str]:
        if self._target_ is None:
            for name in [*self.extras, *(["interval"] if self.interval else [])]:
                yield (
                    f"{key}.{name} has no effect, as there is no scheduler.\n"
                    f"Add {key}=cosine, or name one with {key}._target_."
                )


@dataclass
class CosineOptions(SchedulerOptions):
    """A linear warm-up, and then half a cosine."""

    _target_: str | None = "datamod.training.optimization.cosine"
    warmup: Whole | Share = 0.05  # a share of the steps, or their number
    floor: Share = 0.0  # the share of lr that is left at the end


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
    init_from: str | None = None  # a run or a checkpoint, whose weights this one starts from
    freeze: str | list[str] | None = None  # patterns of the parameters that are not trained
    lr: NonNegative = 0.003
    checkpoint_every: Count | None = None
    row_losses: bool = True  # keep each training row's mean loss, for `datamod suspects`
    skip_steps: list[StepRange] | None = None  # unset, those of the checkpoint
    early_stopping: Count | None = None  # validations without a better metric
    metric: str | None = None  # decides the best checkpoint and a sweep's order; val/loss if unset
    direction: Literal["minimize", "maximize"] | None = None  # for a metric of the user's own
