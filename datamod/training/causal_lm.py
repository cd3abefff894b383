"""`model=causal_lm`: training a transformers model to predict each next token."""

import shutil
from collections import defaultdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from datamod.aliases import Batch, Config
from datamod.collate.padding_values import IGNORED
from datamod.config.info import Info
from datamod.datasets.column_names import is_hub_name
from datamod.datasets.stored_paths import stored_path
from datamod.errors import ConfigError, import_extra, require_count
from datamod.integrations.lightning.datamodule import datamodule_of
from datamod.integrations.lightning.ranks import is_sharded_model
from datamod.integrations.packed_models import require_samples_apart
from datamod.pipeline.collate import require_known_padding
from datamod.training.metrics import loader_names
from datamod.training.row_losses.scores import mean_scores
from datamod.training.tasks.base import TaskModule
from datamod.training.token_batches import TokenBatch, has_images, require_tokens, token_batch
from datamod.training.tokenizer_export import save_tokenizer

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_WAY_OUT = "Give the name of a model on the Hugging Face Hub, or a folder from save_pretrained."


class CausalLM(TaskModule):
    """The LightningModule that trains a transformers model to predict each next token.

    Its losses are means over the tokens that are trained on, not over rows or batches.

    Args:
        pretrained: a model's name on the Hugging Face Hub, a folder, or a loaded model.
        info: the description of the data.
        lr: the learning rate.
        tokens_at_once: a batch with more tokens goes through the model in slices, which bounds the
            memory but repeats their forward passes. None never slices.
        loading: passed on to `from_pretrained`.
    """

    def __init__(
        self,
        pretrained: "str | Path | PreTrainedModel",
        info: Info,
        lr: float,
        tokens_at_once: int | None = 2048,
        **loading: object,
    ) -> None:
        super().__init__()
        require_tokens(info)
        if tokens_at_once is not None:
            require_count("model.tokens_at_once", tokens_at_once)
        network: PreTrainedModel = pretrained
        if not isinstance(pretrained, nn.Module):
            network = _load(pretrained, loading, has_images(info))
        self.network = network.train()
        known = self.network.get_input_embeddings().num_embeddings
        if (info.vocab_size or 0) > known:
            raise ConfigError(
                f"The data has {info.vocab_size:,} token ids, but model.pretrained knows "
                f"{known:,}.\nSet dataset.tokenizer to that model's own."
            )
        self.info, self.lr, self._tokens_at_once = info, lr, tokens_at_once
        self._keeps_samples_apart = False  # True once a packed batch has been checked
        # Loss sum and token count, for each loader.
        self._sums: dict[int, list[float]] = defaultdict(lambda: [0.0, 0])

    def forward(self, **arguments: Batch) -> Any:
        return self.network(**arguments)

    def setup(self, stage: str) -> None:
        if data := datamodule_of(self.trainer):
            require_known_padding(data.pipeline.settings.collate)

    def transfer_batch_to_device(
        self, batch: Batch, device: torch.device, loader_index: int
    ) -> Batch:
        """Moves the batch, but leaves `position_ids` on the CPU, where `token_batch` needs them."""
        moved = super().transfer_batch_to_device(batch, device, loader_index)
        if "position_ids" in batch and not has_images(self.info):
            return {**moved, "position_ids": batch["position_ids"]}
        return moved

    def training_step(self, batch: Batch, batch_index: int) -> torch.Tensor:
        total, count = self._score(batch)
        loss = total / count.clamp(min=1)
        self.log("train/loss", loss, prog_bar=True, batch_size=1)
        return self.weighted(loss, count, batch_index)

    def validation_step(self, batch: Batch, batch_index: int, dataloader_idx: int = 0) -> None:
        total, count = self._score(batch)
        data = datamodule_of(self.trainer)
        if not (data and data.is_filler(batch_index, dataloader_idx)):
            self._sums[dataloader_idx][0] += total.item()
            self._sums[dataloader_idx][1] += count.item()

    test_step = validation_step

    def on_validation_epoch_end(self) -> None:
        self._report("val")

    def on_test_epoch_end(self) -> None:
        self._report("test")

    def on_fit_end(self) -> None:
        self.export()

    def export(self) -> None:
        """Saves the model and its tokenizer in the run's model/ folder, for `from_pretrained`."""
        trainer = self.trainer
        if trainer.is_global_zero and trainer.checkpoint_callback and not is_sharded_model(trainer):
            folder = Path(trainer.default_root_dir, "model")
            draft = folder.with_name(".model")
            shutil.rmtree(draft, ignore_errors=True)
            self.network.save_pretrained(draft)
            if data := datamodule_of(trainer):
                save_tokenizer(data.pipeline, self.network.config.name_or_path, draft)
            shutil.rmtree(folder, ignore_errors=True)
            draft.rename(folder)

    def _score(self, batch: Batch) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns the summed loss, and the number of tokens that it covers."""
        tokens = token_batch(batch, self.info)
        self._require_positions_for(tokens)
        if tokens.positions is not None and not self._keeps_samples_apart:
            name = type(self.network).__name__
            require_samples_apart(self.network, self.device, name, batch.get("position_ids"))
            self._keeps_samples_apart = True
        *early, last = tokens.slices(
            None if is_sharded_model(self.trainer) else self._tokens_at_once
        )
        # Activation checkpointing: the backward pass recomputes all slices but the last.
        losses = [checkpoint(self._loss, each, use_reentrant=False) for each in early]
        of_tokens, is_trained = torch.cat([*losses, self._loss(last)]), tokens.targets != IGNORED
        self.score_rows(mean_scores, of_tokens, is_trained)
        return of_tokens.sum(), is_trained.sum()

    def _loss(self, tokens: TokenBatch) -> torch.Tensor:
        logits = self.network(**tokens.arguments()).logits.flatten(0, 1).float()
        losses = nn.functional.cross_entropy(logits, tokens.targets.flatten(), reduction="none")
        return losses.view(tokens.targets.shape)

    def _require_positions_for(self, tokens: TokenBatch) -> None:
        """Refuses a sample longer than the model's position table. Rotary models have no limit."""
        config = self.network.config
        config = config.get_text_config() if has_images(self.info) else config
        limit = getattr(config, "max_position_embeddings", None)
        if limit and tokens.ids.shape[1] > limit and not getattr(config, "rope_parameters", None):
            longest = (
                tokens.ids.shape[1] if tokens.positions is None else tokens.positions.max() + 1
            )
            if longest > limit:
                raise ConfigError(
                    f"A sample has {longest:,} tokens, but the model takes {limit:,}.\nLower "
                    "dataset.max_length, dataset.pack or dataset.window to that."
                )

    def _report(self, split: str) -> None:
        names = loader_names(self.trainer)
        count = len(names) or 1
        sums = torch.tensor([self._sums[number] for number in range(count)], device=self.device)
        sums = self.trainer.strategy.reduce(sums, reduce_op="sum")
        self._sums.clear()
        named = {f"{split}/{name}/loss": each for name, each in zip(names, sums)}
        for name, (total, tokens) in {f"{split}/loss": sums.sum(0), **named}.items():
            # The value is already equal on all ranks, so "max" syncs it without rounding.
            self.log(name, total / tokens, prog_bar=True, sync_dist=True, reduce_fx="max")


def _load(name: object, loading: Config, sees_images: bool) -> "PreTrainedModel":
    if name is None:
        raise ConfigError(f"model=causal_lm needs model.pretrained.\n{_WAY_OUT}")
    transformers = import_extra("transformers", "model=causal_lm")
    path = stored_path(str(name))
    if not (path.is_dir() or is_hub_name(name)):
        raise ConfigError(f"model.pretrained={name} is not a folder.\n{_WAY_OUT}")
    # Most models are stored in 16 bits, where small updates would be rounded away.
    loading = {"dtype": "float32", "trust_remote_code": False} | loading
    try:
        source = path if path.is_dir() else name
        kind = "AutoModelForImageTextToText" if sees_images else "AutoModelForCausalLM"
        return getattr(transformers, kind).from_pretrained(source, **loading)
    except Exception as error:  # the libraries raise many kinds
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(
            f"Cannot load model.pretrained={name}: {cause}\n{_WAY_OUT} Other keys of model are "
            "passed to from_pretrained."
        ) from None
