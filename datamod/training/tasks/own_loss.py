"""Trains a model that computes its own loss, as transformers' models do."""

from typing import Any

import torch
from torch import nn

from datamod.aliases import Batch
from datamod.collate.padding_values import IGNORED
from datamod.config.info import Info
from datamod.errors import ConfigError
from datamod.integrations.lightning.datamodule import datamodule_of
from datamod.integrations.packed_models import require_samples_apart
from datamod.pipeline.collate import require_known_padding
from datamod.training.metrics import MeanLoss
from datamod.training.networks import (
    MAX_GENERATED_TOKENS,
    field_of,
    has_tags,
    has_target_text,
    is_causal,
    logits_of,
    model_arguments,
    widened,
)
from datamod.training.row_losses.scores import class_scores, token_scores
from datamod.training.supervised import Supervised, no_token_outputs_error


class OwnLoss(Supervised):
    """Trains a network that returns its own loss from `network(**batch)`.

    The loss must be a mean over the labels that are not -100.
    """

    learns_quantities = False

    def __init__(self, network: nn.Module, info: Info, lr: float) -> None:
        super().__init__(network, info, lr)
        if not self._classes:
            self.scores = MeanLoss()
        config, name = getattr(network, "config", None), type(network).__name__
        self._translates = getattr(config, "is_encoder_decoder", False) and not self._classes
        self._is_causal = is_causal(network)
        self._keeps_samples_apart = False  # True once a packed batch has been checked
        self._require_outputs(self._classes)
        if has_tags(info) and name.endswith("ForSequenceClassification"):
            raise no_token_outputs_error()
        if config is not None and has_target_text(info) and not self._translates:
            raise ConfigError(
                f"The labels are a text of their own, but {name} has no encoder and decoder.\nName "
                "a model such as T5. For a causal one, use dataset=chat with prompt and completion."
            )

    def _require_outputs(self, classes: int) -> None:
        outputs = getattr(getattr(self.network, "config", None), "num_labels", classes)
        if outputs < classes:
            raise ConfigError(
                f"The model has {outputs:,} outputs, but the labels need {classes:,}.\n"
                "Set model.num_labels to the number of classes."
            )

    def setup(self, stage: str) -> None:
        super().setup(stage)
        data = datamodule_of(self.trainer)
        lacks_mask = self._is_causal and "attention_mask" not in self.info.shapes
        if lacks_mask and data:
            require_known_padding(data.pipeline.settings.collate)

    def predict_step(self, batch: Batch, batch_index: int) -> torch.Tensor | list[list[int]]:
        if not self._translates:
            return super().predict_step(batch, batch_index)
        network: Any = self.network
        limits = network.generation_config
        limit = (
            {}
            if limits.max_length or limits.max_new_tokens
            else {"max_length": MAX_GENERATED_TOKENS}
        )
        return network.generate(**self._input_of(batch), **limit).tolist()

    def _score(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        labels = field_of(batch, "labels")
        are_soft = torch.is_tensor(labels) and labels.is_floating_point()  # as from MixUp
        if self._codes is not None or are_soft:
            return super()._score(batch)
        arguments = self._cast(model_arguments(self.network, batch, self.info))
        if "cu_seq_lens_q" in arguments and not self._keeps_samples_apart:
            name, positions = type(self.network).__name__, arguments.get("position_ids")
            require_samples_apart(self.network, self.device, name, positions)
            self._keeps_samples_apart = True
        labels = arguments["labels"]
        if not self._classes and type(self.network).__name__.endswith("ForTokenClassification"):
            self._require_outputs(int(labels.max()) + 1)  # pretokenised data has no classes
        outputs = self.network(**arguments)
        loss = outputs.get("loss") if isinstance(outputs, dict) else getattr(outputs, "loss", None)
        if loss is None:
            raise ConfigError(
                f"{type(self.network).__name__} takes labels, but returns no loss.\nReturn a dict "
                "with the loss and the logits."
            )
        if self._is_causal:  # nothing predicts the first token
            labels = labels[:, 1:]
        has_label, logits = labels != IGNORED, logits_of(outputs)
        shape = logits.shape[:-1] if torch.is_tensor(logits) else None
        if self._is_causal and shape == arguments["labels"].shape:
            self.score_rows(token_scores, logits, nn.functional.pad(labels, (0, 1), value=IGNORED))
        elif (self._classes or self._translates) and shape == labels.shape:
            score = token_scores if labels.ndim > 1 else class_scores
            self.score_rows(score, logits[..., : self._classes or None], labels)
        targets = labels[has_label]
        if not len(targets):  # the mean loss of no targets is NaN
            loss = logits.sum() * 0
        if not self._classes:
            return widened(loss), targets, targets
        return widened(loss), self._one_for_each_class(logits[has_label]), targets
