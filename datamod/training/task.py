"""The loss, metrics and optimizer around a plain network."""

import math
from typing import Any

import lightning
import torch
import torchmetrics
from torch import nn

from datamod.config.info import Info
from datamod.config.targets import build, open_parameters
from datamod.errors import ConfigError


class Supervised(lightning.LightningModule):
    """Classification if the labels are classes, otherwise regression."""

    def __init__(self, network: nn.Module, info: Info, lr: float) -> None:
        super().__init__()
        if info.input is None or info.label is None:
            raise ConfigError(
                f"Training needs an input and a label, but the samples' fields are "
                f"{list(info.shapes)}.\nName the label with dataset.label, or give a "
                "LightningModule as model._target_."
            )
        self.network, self.info, self.lr = network, info, lr
        labels = info.labels or []
        self._codes = (
            None if labels == list(range(len(labels))) else {v: n for n, v in enumerate(labels)}
        )
        # Sums over rows, joined once at the end: the same result on any number of ranks.
        self.mean_loss = torchmetrics.MeanMetric(nan_strategy="disable")
        self.counts = ClassCounts(len(labels))

    def forward(self, inputs: Any) -> Any:
        return self.network(inputs)

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        loss, _, targets = self._score(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(targets))
        return loss

    def validation_step(self, batch: Any, batch_index: int) -> None:
        loss, outputs, targets = self._score(batch)
        self.mean_loss.update(loss, len(targets))
        if self.info.classes:
            self.counts.update(outputs.argmax(dim=1), targets)

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), self.lr)

    def _score(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        inputs, targets = (_field(batch, name) for name in (self.info.input, self.info.label))
        outputs = self(inputs)
        if not self.info.classes:
            targets = targets.to(outputs.dtype).reshape(outputs.shape)
            return nn.functional.mse_loss(outputs, targets), outputs, targets
        if self._codes is not None:
            labels = targets.flatten().tolist() if torch.is_tensor(targets) else targets
            targets = torch.tensor([self._codes[label] for label in labels], device=self.device)
        targets = targets.flatten().long()
        return nn.functional.cross_entropy(outputs, targets), outputs, targets

    def _report(self, split: str) -> None:
        loss = self.mean_loss.compute()
        metrics = {"loss": loss} | (
            self.counts.compute() if self.info.classes else {"rmse": loss.sqrt()}
        )
        for name, value in metrics.items():
            # Equal on all ranks already; "max" says so to Lightning without rounding it.
            self.log(
                f"{split}/{name}",
                value,
                prog_bar=name != "balanced_acc",
                sync_dist=True,
                reduce_fx="max",
            )
        self.mean_loss.reset()
        self.counts.reset()


class ClassCounts(torchmetrics.Metric):
    """Accuracy, and the mean recall over the classes that occur among the targets."""

    rows: torch.Tensor
    hits: torch.Tensor

    def __init__(self, classes: int) -> None:
        super().__init__()
        for name in ("rows", "hits"):
            self.add_state(name, torch.zeros(classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, predictions: torch.Tensor, targets: torch.Tensor) -> None:
        self.rows += targets.bincount(minlength=len(self.rows))
        self.hits += targets[predictions == targets].bincount(minlength=len(self.rows))

    def compute(self) -> dict[str, torch.Tensor]:
        recalls = (self.hits / self.rows)[self.rows > 0]
        return {"acc": self.hits.sum() / self.rows.sum(), "balanced_acc": recalls.mean()}


def _field(batch: Any, name: str | None) -> Any:
    for key in str(name).split("."):
        by_position = isinstance(batch, list | tuple) and key.isdigit()
        batch = (
            batch[int(key)]
            if by_position
            else batch[key]
            if hasattr(batch, "keys")
            else getattr(batch, key)
        )
    return batch


def build_model(spec: dict[str, Any], info: Info, lr: float) -> lightning.LightningModule:
    """The model gets whichever facts about the data its constructor names."""
    wanted, shape = open_parameters("model", spec), info.input_shape
    facts = {
        "info": info,
        "input_shape": shape,
        "num_classes": info.num_classes,
        "in_features": None if shape is None or None in shape else math.prod(shape),  # type: ignore[arg-type]
        "out_features": info.num_classes or math.prod(info.shapes.get(info.label or "", ())),  # type: ignore[arg-type]
    }
    for name, parameter in wanted.items():
        if name in facts and facts[name] is None and parameter.default is parameter.empty:
            raise ConfigError(
                f"model._target_={spec['_target_']} needs {name}, which the data does not give: "
                f"its fields have the shapes {info.shapes}.\nSet model.{name}, or choose another "
                "model."
            )
    known = {name: fact for name, fact in facts.items() if name in wanted and fact is not None}
    model = build("model", spec, **known)
    if not isinstance(model, nn.Module):
        raise ConfigError(
            f"model._target_={spec['_target_']} gives a {type(model).__name__}.\n"
            "Name an nn.Module or a LightningModule."
        )
    return model if isinstance(model, lightning.LightningModule) else Supervised(model, info, lr)
