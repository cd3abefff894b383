"""The config's `loss` group: a weighted, smoothed or custom loss for training."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn

from datamod.aliases import Batch
from datamod.collate import Padded
from datamod.collate.padding_values import IGNORED
from datamod.config.info import Info
from datamod.config.schema.run import LossOptions
from datamod.config.targets import build_callable, open_parameters
from datamod.datasets.column_names import folded
from datamod.errors import ConfigError, conflict, suggest
from datamod.pipeline.factory import Factory
from datamod.training.networks import field_of
from datamod.training.tasks.segmentation import AUXILIARY_WEIGHT


class Loss:
    """The training loss that the `loss` group describes: a weighted mean over a batch's labels.

    It is not an nn.Module, so checkpoints do not hold it.
    """

    def __init__(self, options: LossOptions, info: Info, classes: int, factory: Factory) -> None:
        self._info, self._row_weights = info, options.row_weights
        _require_an_effect(options, info, classes)
        if options.row_weights is not None:
            _require_no_input(str(options.row_weights), factory)
        self._class_weights = _class_weights(options.class_weights, info, factory)
        # torch has label smoothing only for exclusive classes, so multi-label is smoothed here.
        self._tag_smoothing = options.label_smoothing if info.multilabel else 0
        usual = "BCEWithLogitsLoss" if info.multilabel else "CrossEntropyLoss"
        target = options._target_ or f"torch.nn.{usual if classes else 'MSELoss'}"
        spec = {"_target_": target, **options.extras}
        usually_ignored = IGNORED if info.ignore_index is None else info.ignore_index
        self._ignored = options.extras.get("ignore_index", usually_ignored)
        offered: dict[str, object] = {"ignore_index": info.ignore_index}
        if options.row_weights is not None or options.class_weights is not None:
            offered["reduction"] = "none"
        taken = open_parameters("loss", spec)
        self._weight_argument = "pos_weight" if info.multilabel else "weight"
        needed = {
            self._weight_argument: self._class_weights,
            "label_smoothing": (options.label_smoothing - self._tag_smoothing) or None,
        }
        for name, value in (offered | needed).items():
            if value is not None and name in taken:
                spec[name] = value
            elif value is not None and name in needed:
                key = name if name == "label_smoothing" else "class_weights"
                clash = f"loss.{key} is set, but {options._target_} takes no argument {name}"
                raise ConfigError(conflict(clash, f"Remove loss.{key}"))
        self._function = build_callable("loss", spec)
        if isinstance(self._function, nn.Module) and list(self._function.parameters()):
            raise ConfigError(
                f"loss._target_={options._target_} has parameters, which would not be trained.\n"
                "Use it in a LightningModule of your own."
            )

    def __call__(
        self, heads: list[torch.Tensor], targets: torch.Tensor, batch: Batch
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the mean loss and its total weight. `heads` after the first are auxiliary."""
        if not len(targets):  # the mean loss of no targets would be NaN
            return heads[0].sum(), heads[0].new_zeros(())
        self._move_to(heads[0])
        if self._tag_smoothing:
            targets = targets * (1 - self._tag_smoothing) + self._tag_smoothing / 2
        main, *others = (self._function(head, targets) for head in heads)
        losses = main + AUXILIARY_WEIGHT * sum(others)
        rows, shares = self._rows(batch, targets), self._shares(targets)
        count = (rows * shares.sum(1)).sum()
        if losses.ndim == 0 and self._row_weights is None:
            return torch.where(count > 0, losses, 0), count
        if losses.shape[:1] != targets.shape[:1]:
            raise ConfigError(
                f"The loss has the shape {list(losses.shape)} for {len(targets)} rows.\nHave "
                "loss._target_ return a loss for each row, or without loss.row_weights their mean."
            )
        total = (rows * losses.reshape(len(targets), -1).mean(1)).sum() * shares.shape[1]
        return total / torch.where(count > 0, count, torch.inf), count

    def _move_to(self, outputs: torch.Tensor) -> None:
        """Gives the loss's weights the outputs' device and dtype."""
        if isinstance(self._function, nn.Module):
            self._function.to(outputs)
        if self._class_weights is not None:
            self._class_weights = self._class_weights.to(outputs)
            if isinstance(self._function, partial):
                self._function.keywords[self._weight_argument] = self._class_weights

    def _shares(self, targets: torch.Tensor) -> torch.Tensor:
        """Returns each label's weight in the divisor of torch's mean, as [rows, pixels or 1]."""
        if targets.is_floating_point():
            return torch.ones(len(targets), 1, device=targets.device)
        labels = targets.reshape(len(targets), -1)
        counted = labels != self._ignored
        if self._class_weights is None:
            return counted.float()
        return self._class_weights[labels * counted] * counted

    def _rows(self, batch: Batch, targets: torch.Tensor) -> torch.Tensor | int:
        """Returns the row weight of each target, or 1 without `row_weights`."""
        if self._row_weights is None:
            return 1
        weights = torch.as_tensor(field_of(batch, str(self._row_weights))).float()
        if len(wrong := weights[~weights.isfinite() | (weights < 0)]):
            raise ConfigError(
                f"loss.row_weights={self._row_weights} is {wrong[0]:g} in a training row.\n"
                "Give every row a weight of 0 or more."
            )
        labels = field_of(batch, self._info.label)
        labels = labels.values if isinstance(labels, Padded) else labels
        if self._info.classes and targets.is_floating_point() and labels.frac().any():
            clash = f"loss.row_weights={self._row_weights} weighs rows, but a transform blends them"
            raise ConfigError(conflict(clash, "Remove one, or draw rows by sampler.weights"))
        are_tokens = not targets.is_floating_point() and getattr(labels, "ndim", 1) > targets.ndim
        if are_tokens:  # the targets are all rows' tokens, concatenated
            return weights.repeat_interleave((labels != IGNORED).flatten(1).sum(1))
        return weights


def _require_an_effect(options: LossOptions, info: Info, classes: int) -> None:
    if options.label_smoothing and not classes:
        raise ConfigError("loss.label_smoothing needs labels that are classes.\nRemove it.")
    if options.class_weights is not None and not info.classes:
        raise ConfigError("loss.class_weights needs labels that are classes.\nRemove it.")
    if (name := options.row_weights) is None:
        return
    if info.shapes.get(str(name)) != ():
        raise ConfigError(
            f"loss.row_weights={name} is not a field with one number for each row. The fields are "
            f"{info.shapes}.\nFor a column of the files, add 'dataset.keep=[{name}]'."
        )


def _require_no_input(name: str, factory: Factory) -> None:
    """Refuses a weight column that is also a feature, unless the user listed it as one.

    Weights often follow from the label, and would leak the label to the model.
    """
    for data in factory.data.members_or_self:
        is_guessed = not (getattr(data.option, "columns", 0) or getattr(data.option, "fields", 0))
        features = [folded(column["name"]) for column in data.input_state.get("columns", ())]
        if is_guessed and folded(name) in features:
            raise ConfigError(
                f"loss.row_weights={name} is also a feature, and may give the label away.\n"
                f"Add dataset.drop={name}; or to learn from it, list it in dataset.columns."
            )


def _class_weights(given: Any, info: Info, factory: Factory) -> torch.Tensor | None:
    names = [str(name) for name in info.classes or ()]
    if given == "balanced":
        given = _balanced(factory, len(names))
    elif isinstance(given, Mapping):
        given = {str(name): weight for name, weight in given.items()}
        if unknown := sorted(given.keys() - names):
            way_out = suggest(unknown[0], names)
            raise ConfigError(
                f"loss.class_weights names {unknown[0]}, which is no class.\n{way_out}"
            )
        given = [given.get(name, 1) for name in names]
    elif given is not None and len(given) != len(names):
        raise ConfigError(
            f"loss.class_weights has {len(given)} weights for {len(names)} classes.\nGive one for "
            f"each, or name some, as in 'loss.class_weights={{{names[0]}:2}}'."
        )
    return None if given is None else torch.tensor(given, dtype=torch.float32)


def _balanced(factory: Factory, classes: int) -> np.ndarray:
    """Returns class weights that make all classes count equally in the training rows.

    For multi-label data they balance each class's positive and negative rows.
    """
    source = factory.data.source
    if source.multilabel is not None:
        tags = source.multilabel.values[factory.rows("train")]
        return (len(tags) - tags.sum(0)).clip(1) / tags.sum(0).clip(1)
    if source.classes is None:
        raise ConfigError(
            "loss.class_weights=balanced counts the rows of each class, which masks, tags on words "
            "and streams do not have.\nGive a list of weights."
        )
    counts = np.bincount(source.classes.codes[factory.rows("train")], minlength=classes)
    return np.where(counts, counts[counts > 0].mean() / counts.clip(1), 1)
