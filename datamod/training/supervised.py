"""The LightningModule that adds a loss and metrics to a plain network."""

import math
import warnings
from dataclasses import asdict
from functools import partial
from typing import Any, Self

import torch
from torch import nn
from torchmetrics import Metric

from datamod.aliases import Batch, State
from datamod.collate import Padded
from datamod.collate.padding_values import IGNORED
from datamod.config.info import Info
from datamod.config.schema.run import LossOptions
from datamod.datasets.ready.scan import unchanged
from datamod.errors import ConfigError, DataWarning
from datamod.integrations.lightning.datamodule import datamodule_of
from datamod.nested import map_leaves
from datamod.pipeline.factory import Factory
from datamod.training.metrics import Scores, loader_names
from datamod.training.networks import (
    Arguments,
    call_network,
    field_of,
    has_tags,
    model_arguments,
    real_tokens,
    takes_batch,
    widened,
)
from datamod.training.row_losses import scores
from datamod.training.tasks.base import TaskModule
from datamod.training.tasks.loss import Loss
from datamod.training.tasks.segmentation import PixelScores, pixel_logits, pixel_loss
from datamod.training.tasks.several_labels import MultiLabelScores, MultiTargetScores

INFO_KEY = "datamod_info"


class Supervised(TaskModule):
    """Trains a network for classification if the labels are classes, otherwise for regression.

    Args:
        network: the network to train.
        info: the description of the data.
        lr: the learning rate.
        quantities: the training labels of a regression. Their mean and standard deviation scale the
            outputs.
    """

    learns_quantities = True  # whether labels that are not classes mean regression
    label_mean: torch.Tensor
    label_std: torch.Tensor

    def __init__(
        self, network: nn.Module, info: Info, lr: float, quantities: torch.Tensor | None = None
    ) -> None:
        super().__init__()
        if info.input is None or info.label is None:
            raise ConfigError(
                f"Training needs an input and a label, but the samples' fields are "
                f"{list(info.shapes)}.\nName one of them with dataset.label, or give a "
                "LightningModule as model._target_."
            )
        if info.kind == "detection":
            raise ConfigError(
                "A detector has a loss of its own, so a plain network cannot be trained on boxes.\n"
                "Name a LightningModule with model._target_; examples/detection.py has one."
            )
        self.network, self.info, self.lr = network, info, lr
        if hasattr(network, "main_input_name"):  # transformers loads a model with dropout off
            network.train()
        labels = info.labels or []
        # Maps each label value to its class number; None if the values are 0, 1, 2, ... already.
        self._codes = (
            None if labels == list(range(len(labels))) else {v: n for n, v in enumerate(labels)}
        )
        self._classes = (info.vocab_size or 0) if info.kind == "windows" else len(labels)
        self._has_spare_outputs = False
        self._takes_batch = takes_batch(network, info)
        mean = None if quantities is None else quantities.mean(0).flatten().float()
        self.scores: Metric = Scores(self._classes, mean)
        if info.ignore_index is not None:
            self.scores = PixelScores(self._classes, info.ignore_index)
        if info.multilabel and info.classes:
            self.scores = MultiLabelScores(len(info.classes))
        elif info.targets:
            self.scores = MultiTargetScores(info.targets, mean)
        self.loss: Loss | None = None  # replaces the plain loss, in training only
        self._scores_by_set: dict[str, Metric] = {}
        self._rescales = self.learns_quantities and info.kind is not None and not self._classes
        if self._rescales:  # so that prices and minutes are learnt as fast as labels near 0
            size = math.prod(info.shapes[info.label])  # type: ignore[arg-type]
            spread = None if quantities is None else quantities.std(0, correction=0).flatten()
            self.register_buffer("label_mean", torch.zeros(size) if mean is None else mean)
            self.register_buffer(
                "label_std", torch.ones(size) if spread is None else spread.float()
            )

    def use_loss(self, options: LossOptions, factory: Factory) -> None:
        """Makes training use the loss that the config's `loss` group describes."""
        self.loss = Loss(options, self.info, self._classes, factory)

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """Moves the module, but changes only the network's dtype.

        16 bits are too few for the metrics' sums and the labels' scale.
        """
        self.network.to(*arguments, **keywords)
        return super().to(torch.empty(0, device=self.device).to(*arguments, **keywords).device)

    def setup(self, stage: str) -> None:
        # Lightning would cast the labels along with the input, so `_input_of` casts instead.
        precision: Any = self.trainer.precision_plugin
        precision.convert_input = unchanged

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, loader_index: int
    ) -> Batch:
        if device.type == "mps":  # MPS has no float64
            batch = map_leaves(
                batch, "float", lambda t: t.float() if t.dtype == torch.double else t
            )
        return super().transfer_batch_to_device(batch, device, loader_index)

    def _input_of(self, batch: Batch) -> Batch:
        """Returns what the network is called with: the input field, or all its `Arguments`."""
        inputs = field_of(batch, self.info.input)
        if not self._takes_batch:
            return self._cast(inputs)
        unlabelled = {name: value for name, value in batch.items() if name != self.info.label}
        return Arguments(self._cast(model_arguments(self.network, unlabelled, self.info)))

    def _cast(self, inputs: Batch) -> Batch:
        precision = self.trainer.precision_plugin
        return type(precision).convert_input(precision, inputs)

    def forward(self, inputs: Batch) -> torch.Tensor:
        if self.info.kind == "segmentation":
            return pixel_logits(self.network, inputs, self._classes)[0]
        outputs = widened(call_network(self.network, inputs, self.info))
        if self._classes:
            outputs = self._one_for_each_class(outputs)
        return outputs * self.label_std + self.label_mean if self._rescales else outputs

    def on_save_checkpoint(self, checkpoint: State) -> None:
        checkpoint[INFO_KEY] = asdict(self.info)

    def predict_step(self, batch: Batch, batch_index: int) -> torch.Tensor | list[list[int]]:
        outputs = self(self._input_of(batch))
        if not has_tags(self.info):
            return outputs
        is_real = real_tokens(batch, self.info)
        return [row[real.bool()].tolist() for row, real in zip(outputs.argmax(-1), is_real)]

    def training_step(self, batch: Batch, batch_index: int) -> torch.Tensor:
        if self.loss is not None:
            heads, targets = self._outputs_and_targets(batch)
            loss, count = self.loss([*map(self._scaled, heads)], self._scaled(targets), batch)
        else:
            loss, _, targets = self._score(batch)
            if self.info.ignore_index is None:
                count = torch.full((), len(targets), device=self.device)
            else:
                count = (targets != self.info.ignore_index).sum()
        self.log("train/loss", loss, prog_bar=True, batch_size=len(targets))
        return self.weighted(loss, count, batch_index)

    def on_validation_epoch_start(self) -> None:
        self._scores_by_set = {name: self.scores.clone() for name in loader_names(self.trainer)}

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: Batch, batch_index: int, dataloader_idx: int = 0) -> None:
        loss, outputs, targets = self._score(batch)
        data = datamodule_of(self.trainer)
        if data and data.is_filler(batch_index, dataloader_idx):
            loss, outputs, targets = torch.zeros_like(loss), outputs[:0], targets[:0]
        self.scores.update(loss, outputs, targets)
        if by_set := list(self._scores_by_set.values()):
            by_set[dataloader_idx].update(loss, outputs, targets)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def _one_for_each_class(self, outputs: torch.Tensor) -> torch.Tensor:
        if outputs.shape[-1] == self._classes:
            return outputs
        clash = f"The model has {outputs.shape[-1]:,} outputs for {self._classes:,} classes"
        way_out = f"Set its argument for that, such as model.num_classes={self._classes}."
        if outputs.shape[-1] < self._classes:
            raise ConfigError(f"{clash}.\n{way_out}")
        if not self._has_spare_outputs:
            self._has_spare_outputs = True
            message = f"{clash}, so the others are not used.\n{way_out}"
            warnings.warn(message, DataWarning, stacklevel=2)
        return outputs[..., : self._classes]

    def _score(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        """Returns the plain loss (without the `loss` group), the outputs and the targets."""
        heads, targets = self._outputs_and_targets(batch)
        outputs = heads[0]
        if self.info.ignore_index is not None:
            loss = pixel_loss(heads, targets, self.info.ignore_index)
        elif self.info.multilabel:
            loss = nn.functional.binary_cross_entropy_with_logits(outputs, targets)
        elif not self._classes:
            loss = nn.functional.mse_loss(self._scaled(outputs), self._scaled(targets))
        else:  # the mean loss of no targets would be NaN
            loss = nn.functional.cross_entropy(outputs, targets) if len(targets) else outputs.sum()
        return loss, outputs, targets

    def _outputs_and_targets(self, batch: Batch) -> tuple[list[torch.Tensor], torch.Tensor]:
        """Returns a list of the main and any auxiliary outputs, and the targets, for a loss."""
        inputs, targets = self._input_of(batch), field_of(batch, self.info.label)
        if self.info.ignore_index is not None:
            heads = pixel_logits(self.network, inputs, self._classes)
            self.score_rows(
                partial(scores.pixel_scores, ignore=self.info.ignore_index), heads[0], targets
            )
            return [*map(widened, heads if self.training else heads[:1])], targets
        outputs = self(inputs)
        targets = targets.values if isinstance(targets, Padded) else targets
        if self.info.multilabel or not self._classes:
            targets = targets.to(outputs.dtype).reshape(outputs.shape)
            score = scores.multilabel_scores if self.info.multilabel else scores.quantity_scores
            self.score_rows(score, self._scaled(outputs), self._scaled(targets))
            return [outputs], targets
        if self.training and getattr(targets, "shape", None) == outputs.shape and self._classes > 1:
            self.score_rows(scores.class_scores, outputs, targets)
            return [outputs], targets  # soft labels, as from MixUp
        if self._codes is not None:
            labels = targets.flatten().tolist() if torch.is_tensor(targets) else targets
            targets = torch.tensor([self._codes[label] for label in labels], device=self.device)
        if has_tags(self.info) and outputs.shape[:-1] != targets.shape:
            raise no_token_outputs_error()
        may_be_padded = targets.ndim > 1 and self.info.kind != "windows"
        targets = targets.flatten().long()
        self.score_rows(
            scores.token_scores if outputs.ndim > 2 else scores.class_scores, outputs, targets
        )
        outputs = outputs.flatten(0, -2)
        if may_be_padded:
            has_label = targets != IGNORED
            outputs, targets = outputs[has_label], targets[has_label]
        return [outputs], targets

    def _scaled(self, values: torch.Tensor) -> torch.Tensor:
        """Divides each of several regression targets by its standard deviation.

        Otherwise a target with large values would dominate the loss.
        """
        if not self.info.targets:
            return values
        return values / torch.where(self.label_std > 0, self.label_std, 1)

    def _report(self, split: str) -> None:
        of_sets = {f"{split}/{name}": each for name, each in self._scores_by_set.items()}
        for prefix, metric in {split: self.scores, **of_sets}.items():
            for name, value in metric.compute().items():
                # The value is already equal on all ranks, so "max" syncs it without rounding.
                self.log(
                    f"{prefix}/{name}",
                    value,
                    prog_bar=prefix == split and name != "balanced_acc",
                    sync_dist=True,
                    reduce_fx="max",
                )
        self.scores.reset()


def no_token_outputs_error() -> ConfigError:
    """Returns the error for a model with one output per row where each token needs one."""
    return ConfigError(
        "The tags need an output for each token, but the model gives one for each row.\n"
        "Name a model such as transformers.AutoModelForTokenClassification.from_pretrained."
    )
