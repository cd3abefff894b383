"""Builds the network that `model` names, and the LightningModule that trains it."""

import math
from typing import Any

import torch
from lightning import LightningModule
from torch import nn

from datamod.aliases import Config
from datamod.config.info import Info
from datamod.config.parse import defaults_of, fill
from datamod.config.schema.run import LossOptions
from datamod.config.targets import build, open_parameters
from datamod.errors import ConfigError, Faults
from datamod.integrations.lightning.datamodule import DataModule
from datamod.pipeline.data.dataset import SplitData
from datamod.training.networks import element_count, ignored_inputs, takes_batch
from datamod.training.supervised import Supervised
from datamod.training.tasks.own_loss import OwnLoss

# Limits on the regression labels that scale the outputs: the values in one label, and the values
# that are copied from overlapping windows.
_MAX_OUTPUTS, _MAX_COPIED = 1000, 1 << 24


def build_model(spec: Config, data: DataModule, lr: float) -> LightningModule:
    """Returns the LightningModule that `spec` names, or its plain network wrapped in one."""
    model = build_network(spec, data.info)
    if isinstance(model, LightningModule):
        return model
    read = data.pipeline.factory().data
    if read.is_stream and data.pipeline.settings.dataset.num_classes is None:
        raise ConfigError(
            "A stream cannot be scanned for its classes.\nSet dataset.num_classes, or to 0 for "
            "regression."
        )
    _require_all_inputs(model, data.info, read)
    return task_for(model, data.info, lr, _regression_labels(data))


def choose_loss(model: LightningModule, config: Config, data: DataModule) -> None:
    """Applies the config's `loss` group to the module, if any of its keys is set."""
    given, usual = config.get("loss") or {}, defaults_of("loss", "default")
    if not (changed := [key for key, value in given.items() if value != usual.get(key)]):
        return
    if not isinstance(model, Supervised) or (isinstance(model, OwnLoss) and not data.info.classes):
        name = type(getattr(model, "network", model)).__name__
        raise ConfigError(
            f"loss.{changed[0]} has no effect, as {name} computes its own loss.\nRemove it. The "
            "arguments of a module of your own go under model."
        )
    model.use_loss(fill(LossOptions, "loss", given, Faults()), data.pipeline.factory())


def task_for(
    network: nn.Module, info: Info, lr: float, quantities: torch.Tensor | None = None
) -> Supervised:
    """Returns the module that trains a network: `OwnLoss` or `Supervised`.

    A regression always gets `Supervised`, which rescales its outputs.
    """
    info.refuse_pairs(type(network).__name__)
    target = (info.fields or {}).get("labels")
    are_tokens = target is not None and target.kind in ("token_labels", "tokens")
    are_classes = bool(info.classes) and not info.multilabel
    if info.label == "labels" and takes_batch(network, info, "labels"):
        is_ready = info.fields is None and not info.classes and info.input == "input_ids"
        if are_tokens or are_classes or (is_ready and info.shapes["labels"]):
            return OwnLoss(network, info, lr)
    if are_tokens and info.label == "labels" and not are_classes:
        raise ConfigError(
            f"The labels are a sequence of ids, for which {type(network).__name__} has no loss.\n"
            f"Name a model whose forward takes {info.input} and labels, and returns the loss. For "
            "those of transformers, the input's field must be named input_ids."
        )
    return Supervised(network, info, lr, quantities)


def _require_all_inputs(network: nn.Module, info: Info, data: SplitData) -> None:
    """Refuses declared input fields that the network would never be given."""
    for part in data.members_or_self:
        inputs = [name for name, spec in part.fields.items() if spec.role == "input"]
        if part.declared and part.option.fields and ignored_inputs(network, info, inputs):
            raise ConfigError(
                f"dataset.fields has the inputs {', '.join(inputs)}, but a plain network takes "
                "one.\nName a LightningModule with model._target_, or a model of transformers "
                "whose arguments have those names, or remove the other fields."
            )


def _regression_labels(data: DataModule) -> torch.Tensor | None:
    """Returns a regression's training labels, if they are known without reading every sample."""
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


def _facts(info: Info) -> dict[str, object]:
    """Returns the facts about the data that a model's constructor may ask for by name."""
    shape = info.shapes[f"{info.input}.numeric"] if info.kind == "table" else info.input_shape
    is_image = info.kind in ("image", "segmentation", "detection")
    outputs = info.vocab_size if info.kind == "windows" else info.num_classes
    return {
        "info": info,
        "input_shape": info.input_shape,
        "num_classes": info.num_classes,
        "in_features": element_count(shape),
        "out_features": outputs or element_count(info.shapes.get(info.label or "", ())),
    } | ({} if info.kind is None else {
        "categories": info.categories,
        "channels": shape[0] if shape and is_image else None,
        "ignore_index": info.ignore_index,
        "vocab_size": info.vocab_size,
        "pad_id": info.pad_id,
    })  # fmt: skip


def build_network(spec: Config, info: Info) -> nn.Module:
    """Builds `model._target_`, passing it the facts about the data that its constructor names."""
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
