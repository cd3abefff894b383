"""The loss, metrics and optimizer around a plain network."""

import math
from typing import Any

import lightning
import torch
from torch import nn

from datamod.collate.structure import keys_of, part_of
from datamod.config.info import Info
from datamod.config.targets import build, open_parameters
from datamod.datamodule import DataModule
from datamod.errors import ConfigError
from datamod.training.scores import Scores


class Supervised(lightning.LightningModule):
    """Classification if the labels are classes, otherwise regression."""

    def __init__(self, network: nn.Module, info: Info, lr: float) -> None:
        super().__init__()
        if info.input is None or info.label is None:
            raise ConfigError(
                f"Training needs an input and a label, but the samples' fields are "
                f"{list(info.shapes)}.\nName one of them with dataset.label, or give a "
                "LightningModule as model._target_."
            )
        self.network, self.info, self.lr = network, info, lr
        labels = info.labels or []
        self._codes = (
            None if labels == list(range(len(labels))) else {v: n for n, v in enumerate(labels)}
        )
        self.scores = Scores(len(labels))

    def forward(self, inputs: Any) -> Any:
        return self.network(inputs)

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        loss, _, targets = self._score(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(targets))
        return loss

    def validation_step(self, batch: Any, batch_index: int) -> None:
        self.scores.update(*self._score(batch))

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
        for name, value in self.scores.compute().items():
            # Equal on all ranks already; "max" says so to Lightning without rounding it.
            self.log(
                f"{split}/{name}",
                value,
                prog_bar=name != "balanced_acc",
                sync_dist=True,
                reduce_fx="max",
            )
        self.scores.reset()


def _field(batch: Any, name: str | None) -> Any:
    for key in str(name).split(".") if name else ():
        batch = part_of(batch, next(each for each in keys_of(batch) or () if str(each) == key))
    return batch


def build_model(spec: dict[str, Any], data: DataModule, lr: float) -> lightning.LightningModule:
    """The model gets whichever facts about the data its constructor names."""
    info = data.info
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
    if isinstance(model, lightning.LightningModule):
        return model
    if data._factory.is_stream and data._settings.dataset.num_classes is None:
        raise ConfigError(
            "A stream cannot be scanned for its classes.\nSet dataset.num_classes, or to 0 for "
            "regression."
        )
    return Supervised(model, info, lr)
