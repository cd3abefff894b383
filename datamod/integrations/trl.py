"""Adapts a pipeline to TRL's SFTTrainer and DPOTrainer, for `TrainerMixin`."""

import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING

import torch
from torch.nn.functional import pad

from datamod.aliases import Batch
from datamod.collate import Padded
from datamod.collate.padding_values import IGNORED
from datamod.errors import ConfigError, conflict
from datamod.pipeline.collate import require_known_padding
from datamod.pipeline.data.dataset import CountsTokens
from datamod.pipeline.pipeline import DataPipeline

if TYPE_CHECKING:
    import datasets
    from transformers import TrainingArguments

SFT, DPO = "SFTTrainer", "DPOTrainer"


def trl_base(trainer: object) -> str | None:
    """Returns SFT or DPO for a trainer of TRL's, and None for any other."""
    names = [kind.__name__ for kind in type(trainer).__mro__ if kind.__module__.startswith("trl.")]
    if names and names[0] not in (SFT, DPO):
        raise ConfigError(
            f"Of TRL's trainers, {SFT} and {DPO} take a pipeline, but {names[0]} does not.\n"
            "Give it a train_dataset in place of the pipeline."
        )
    return names[0] if names else None


def require_suitable(base: str, pipeline: DataPipeline) -> None:
    """Refuses a pipeline whose samples the TRL trainer named `base` cannot learn from."""
    info = pipeline.info
    if base == DPO and not info.has_pairs:
        raise ConfigError(
            f"{DPO} needs preference pairs, but the samples' fields are {list(info.shapes)}.\n"
            "Use dataset=chat, and name the columns with dataset.chosen and dataset.rejected."
        )
    if base == SFT:
        info.refuse_pairs(SFT)
        if info.kind != "windows" and not info.shapes.get("labels"):
            raise ConfigError(
                f"{SFT} needs a label for each token, but the samples' fields are "
                f"{list(info.shapes)}.\nUse dataset=chat, or dataset=text with dataset.window or "
                "dataset.pack."
            )
    require_known_padding(pipeline.settings.collate)


@contextmanager
def stand_in(base: str, pipeline: DataPipeline) -> Iterator["datasets.Dataset"]:
    """Yields a Dataset of one row, since TRL's constructors take no other kind of dataset."""
    import datasets

    row: dict[str, Batch] = {"prompt": "a", "chosen": " b", "rejected": " c"}
    if base == SFT:
        row = {"input_ids": [0, 0], "labels": [0, 0]}
        # If TRL sees messages, it adds the end-of-turn token to those that stop generation.
        if _has_conversations(pipeline):
            row["messages"] = [{"role": "user", "content": "a"}]
    was_quiet = datasets.are_progress_bars_disabled()
    datasets.disable_progress_bars()
    try:
        yield datasets.Dataset.from_list([row])
    finally:
        if not was_quiet:
            datasets.enable_progress_bars()


def _has_conversations(pipeline: DataPipeline) -> bool:
    """Whether the dataset, or any part of a mixture, has a field of the kind chat."""
    parts = pipeline.factory().data.members_or_self
    declared = (getattr(part.reader, "declared", {}) for part in parts)
    return any(keys.kind == "chat" for fields in declared for keys in fields.values())


class TrlBatches:
    """Lays a pipeline's batches out as TRL's collators do, under the trainer's arguments."""

    def __init__(self, pipeline: DataPipeline, args: "TrainingArguments") -> None:
        self._pad_id, self._max_length = pipeline.info.pad_id or 0, args.max_length
        self._multiple = args.pad_to_multiple_of or 1
        self._keeps_others = not args.remove_unused_columns
        data = pipeline.factory().data.regrouped  # the packs, if the samples are packed
        if isinstance(data.reader, CountsTokens) and (tokens := data.reader.tokens) is not None:
            for rows in data.rows.values():  # fail now, rather than hours into the run
                self._require_within(int(tokens[rows].max(initial=0)))

    def sft_batch(self, arguments: dict[str, Batch]) -> dict[str, Batch]:
        """Returns SFTTrainer's batch, given the model's arguments."""
        ids = arguments["input_ids"]
        if "cu_seq_lens_q" in arguments:  # packs take no mask, and no padding outside their bounds
            if ids.shape[1] % self._multiple:
                clash = f"dataset.pack={ids.shape[1]}, but pad_to_multiple_of={self._multiple}"
                raise ConfigError(conflict(clash, "Use a multiple, or pad_to_multiple_of=None"))
            return arguments
        if not arguments.keys() & {"attention_mask", "position_ids"}:
            arguments = arguments | {"attention_mask": self._mask(ids, arguments["labels"])}
        return self._padded(arguments, ids.shape[1])

    def dpo_batch(self, batch: Mapping[str, Batch]) -> dict[str, Batch]:
        """Returns DPOTrainer's batch: all the chosen rows, and then all the rejected ones."""
        others, sides = dict(batch), []
        for name in ("chosen", "rejected"):
            ids, labels = others.pop(f"{name}_input_ids"), others.pop(f"{name}_labels")
            mask = ids.mask if isinstance(ids, Padded) else None
            ids, labels = (v.values if isinstance(v, Padded) else v for v in (ids, labels))
            mask = self._mask(ids, labels) if mask is None else mask.long()
            scored = (labels != IGNORED).long()
            sides.append({"input_ids": ids, "attention_mask": mask, "completion_mask": scored})
        width = max(side["input_ids"].shape[1] for side in sides)
        chosen, rejected = (self._padded(side, width) for side in sides)
        joined = {name: torch.cat([chosen[name], rejected[name]]) for name in chosen}
        return joined | others if self._keeps_others else joined

    def _mask(self, ids: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        """Returns 1 up to each row's last real token. Padding and EOS may share an id."""
        is_real = (ids != self._pad_id) | (labels != IGNORED)
        return (is_real.flip(1).cumsum(1) > 0).flip(1).long()

    def _padded(self, arguments: dict[str, Batch], width: int) -> dict[str, Batch]:
        if "attention_mask" in arguments:
            self._require_within(int(arguments["attention_mask"].sum(1).max()))
        shape = arguments["input_ids"].shape
        padded_width = math.ceil(width / self._multiple) * self._multiple
        if not (more := padded_width - shape[1]):
            return arguments
        fills = {"input_ids": self._pad_id, "labels": IGNORED, "shift_labels": IGNORED}
        return arguments | {
            name: pad(values, (0, more), value=fills.get(name, 0))
            for name, values in arguments.items()
            if name.endswith(("_ids", "_mask", "labels")) and values.shape == shape
        }

    def _require_within(self, longest: int) -> None:
        if self._max_length is not None and longest > self._max_length:
            raise ConfigError(
                f"The trainer has max_length={self._max_length}, but the pipeline has a row of "
                f"{longest:,} tokens.\nCut the rows with dataset.max_length={self._max_length}, or "
                "give the trainer max_length=None."
            )
