"""The loss and metrics around a plain network."""

import math
import warnings
from dataclasses import asdict
from typing import Any, Self

import lightning
import torch
from torch import nn

from datamod.collate import Padded
from datamod.config.info import Info
from datamod.config.targets import build, open_parameters
from datamod.errors import ConfigError, DataWarning
from datamod.integrations.lightning.datamodule import DataModule
from datamod.nested import map_leaves
from datamod.training.metrics import Scores, set_names
from datamod.training.networks import call_network, field_of, widened
from datamod.training.optimization import TaskModule
from datamod.training.segmentation import PixelScores, pixel_logits, pixel_loss
from datamod.training.several_labels import SeveralScores, scaled_error

INFO_KEY = "datamod_info"
_MAX_OUTPUTS, _MAX_COPIED = 1000, 1 << 24


class Supervised(TaskModule):
    """Classification if the labels are classes, otherwise regression."""

    label_mean: torch.Tensor
    label_std: torch.Tensor

    def __init__(
        self, network: nn.Module, info: Info, lr: float, quantities: torch.Tensor | None = None
    ) -> None:
        """`quantities` are the training rows' labels, for regression."""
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
        self._codes = (
            None if labels == list(range(len(labels))) else {v: n for n, v in enumerate(labels)}
        )
        self._classes = (info.vocab_size or 0) if info.kind == "windows" else len(labels)
        self._has_spare_outputs = False
        mean = None if quantities is None else quantities.mean(0).flatten().float()
        self.scores: Any = Scores(self._classes, mean)
        if info.ignore_index is not None:
            self.scores = PixelScores(self._classes, info.ignore_index)
        if names := info.classes if info.multilabel else info.targets:
            self.scores = SeveralScores(names, info.multilabel, mean)
        self._scores_by_set: dict[str, Scores] = {}
        self._rescales = info.kind is not None and not self._classes
        if self._rescales:  # so that prices and minutes are learnt as fast as labels near 0
            size = math.prod(info.shapes[info.label])  # type: ignore[arg-type]
            spread = None if quantities is None else quantities.std(0, correction=0).flatten()
            self.register_buffer("label_mean", torch.zeros(size) if mean is None else mean)
            self.register_buffer(
                "label_std", torch.ones(size) if spread is None else spread.float()
            )

    def to(self, *arguments: Any, **keywords: Any) -> Self:
        """Only the network takes another dtype: 16 bits hold neither sums nor the labels' scale."""
        self.network.to(*arguments, **keywords)
        return super().to(torch.empty(0, device=self.device).to(*arguments, **keywords).device)

    def setup(self, stage: str) -> None:
        # Lightning would round the labels along with the input, so `_input_of` converts that.
        precision: Any = self.trainer.precision_plugin
        precision.convert_input = _unchanged

    def transfer_batch_to_device(self, batch: Any, device: torch.device, loader_index: int) -> Any:
        if device.type == "mps":  # which has no float64
            batch = map_leaves(
                batch, "float", lambda t: t.float() if t.dtype == torch.double else t
            )
        return super().transfer_batch_to_device(batch, device, loader_index)

    def _input_of(self, batch: Any) -> Any:
        precision = self.trainer.precision_plugin
        return type(precision).convert_input(precision, field_of(batch, self.info.input))

    def forward(self, inputs: Any) -> Any:
        if self.info.kind == "segmentation":
            return pixel_logits(self.network, inputs, self._classes)[0]
        outputs = widened(call_network(self.network, inputs, self.info))
        if self._classes and outputs.shape[-1] != self._classes:
            outputs = self._one_for_each_class(outputs)
        return outputs * self.label_std + self.label_mean if self._rescales else outputs

    def on_save_checkpoint(self, checkpoint: dict[str, Any]) -> None:
        checkpoint[INFO_KEY] = asdict(self.info)

    def predict_step(self, batch: Any, batch_index: int) -> Any:
        return self(self._input_of(batch))

    def training_step(self, batch: Any, batch_index: int) -> torch.Tensor:
        loss, _, targets = self._score(batch)
        self.log("train/loss", loss, prog_bar=True, batch_size=len(targets))
        if self.info.ignore_index is None:
            count = torch.full((), len(targets), device=self.device)
        else:
            count = (targets != self.info.ignore_index).sum()
        return self.weighted(loss, count, batch_index)

    def on_validation_epoch_start(self) -> None:
        self._scores_by_set = {name: self.scores.clone() for name in set_names(self.trainer)}

    on_test_epoch_start = on_validation_epoch_start

    def validation_step(self, batch: Any, batch_index: int, dataloader_idx: int = 0) -> None:
        loss, outputs, targets = self._score(batch)
        data = self.trainer.datamodule  # type: ignore[attr-defined]
        if isinstance(data, DataModule) and data.is_filler(batch_index, dataloader_idx):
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
        clash = f"The model has {outputs.shape[-1]:,} outputs for {self._classes:,} classes"
        way_out = f"Set its argument for that, such as model.num_classes={self._classes}."
        if outputs.shape[-1] < self._classes:
            raise ConfigError(f"{clash}.\n{way_out}")
        if not self._has_spare_outputs:
            self._has_spare_outputs = True
            message = f"{clash}, so the others are not used.\n{way_out}"
            warnings.warn(message, DataWarning, stacklevel=2)
        return outputs[..., : self._classes]

    def _score(self, batch: Any) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        inputs, targets = self._input_of(batch), field_of(batch, self.info.label)
        if self.info.ignore_index is not None:
            heads = pixel_logits(self.network, inputs, self._classes)
            loss = pixel_loss(
                heads if self.training else heads[:1], targets, self.info.ignore_index
            )
            return loss, heads[0], targets
        outputs = self(inputs)
        targets = targets.values if isinstance(targets, Padded) else targets
        if self.info.multilabel:
            loss = nn.functional.binary_cross_entropy_with_logits(
                outputs, targets.to(outputs.dtype)
            )
            return loss, outputs, targets
        if not self._classes:
            targets = targets.to(outputs.dtype).reshape(outputs.shape)
            if self.info.targets:
                return scaled_error(outputs, targets, self.label_std), outputs, targets
            return nn.functional.mse_loss(outputs, targets), outputs, targets
        if self.training and getattr(targets, "shape", None) == outputs.shape and self._classes > 1:
            return nn.functional.cross_entropy(outputs, targets), outputs, targets  # as from MixUp
        if self._codes is not None:
            labels = targets.flatten().tolist() if torch.is_tensor(targets) else targets
            targets = torch.tensor([self._codes[label] for label in labels], device=self.device)
        outputs, targets = outputs.flatten(0, -2), targets.flatten().long()
        return nn.functional.cross_entropy(outputs, targets), outputs, targets

    def _report(self, split: str) -> None:
        of_sets = {f"{split}/{name}": scores for name, scores in self._scores_by_set.items()}
        for prefix, scores in {split: self.scores, **of_sets}.items():
            for name, value in scores.compute().items():
                # Equal on all ranks already; "max" says so to Lightning without rounding it.
                self.log(
                    f"{prefix}/{name}",
                    value,
                    prog_bar=prefix == split and name != "balanced_acc",
                    sync_dist=True,
                    reduce_fx="max",
                )
        self.scores.reset()


def _unchanged(batch: Any) -> Any:
    return batch


def build_model(spec: dict[str, Any], data: DataModule, lr: float) -> lightning.LightningModule:
    model = build_network(spec, data.info)
    if isinstance(model, lightning.LightningModule):
        return model
    if (
        data.pipeline.factory().data.is_stream
        and data.pipeline.settings.dataset.num_classes is None
    ):
        raise ConfigError(
            "A stream cannot be scanned for its classes.\nSet dataset.num_classes, or to 0 for "
            "regression."
        )
    return Supervised(model, data.info, lr, _quantities(data))


def _quantities(data: DataModule) -> torch.Tensor | None:
    """The training labels of a regression, where they can be had without reading every sample."""
    info, factory = data.info, data.pipeline.factory()
    if info.classes or info.label is None or info.kind == "windows" or factory.data.is_stream:
        return None
    if factory.data.reader.labels:
        labels: Any = factory.data.reader.labels.values
    else:
        labels = None if factory.stages("eval").sample else factory.data.samples.at_hand(info.label)
    if labels is None or labels.dtype.kind not in "biuf" or labels[0].size > _MAX_OUTPUTS:
        return None
    rows = factory.rows("train")
    if not labels.flags.forc:  # overlapping windows, of which a copy may not fit in memory
        rows = rows[:: math.ceil(len(rows) * labels[0].size / _MAX_COPIED)]
    return torch.from_numpy(labels[rows].astype(float))


def _facts(info: Info) -> dict[str, Any]:
    shape: Any = info.shapes.get("features.numeric") if info.kind == "table" else info.input_shape
    label_shape: Any = info.shapes.get(info.label or "", ())
    outputs = info.vocab_size if info.kind == "windows" else info.num_classes
    return {
        "info": info,
        "input_shape": info.input_shape,
        "num_classes": info.num_classes,
        "in_features": None if shape is None or None in shape else math.prod(shape),
        "out_features": outputs or (None if None in label_shape else math.prod(label_shape)),
    } | ({} if info.kind is None else {
        "categories": info.categories,
        "channels": shape[0] if info.kind in ("image", "segmentation", "detection") else None,
        "ignore_index": info.ignore_index,
        "vocab_size": info.vocab_size,
        "pad_id": info.pad_id,
    })  # fmt: skip


def build_network(spec: dict[str, Any], info: Info) -> nn.Module:
    """It gets whichever facts about the data its constructor names."""
    wanted, facts = open_parameters("model", spec), _facts(info)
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
    return model
