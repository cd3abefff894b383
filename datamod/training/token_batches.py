"""Converts padded, packed or windowed batches of tokens to `CausalLM`'s model arguments."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import torch
from torch.nn.functional import pad

from datamod.aliases import Batch
from datamod.collate import Packed, Padded
from datamod.collate.packs import sample_bounds
from datamod.collate.padding_values import IGNORED
from datamod.config.info import Info
from datamod.datasets.reader import Kind
from datamod.errors import ConfigError
from datamod.nested import map_leaves


class TokenBatch(NamedTuple):
    """The inputs and next-token targets of a causal model. Each tensor is [rows, length]."""

    ids: torch.Tensor
    targets: torch.Tensor  # the token that follows each position, or IGNORED
    mask: torch.Tensor | None = None  # 1 for real tokens; right padding needs no mask
    # Position ids of packed rows. They stay on the CPU, so finding sample bounds needs no sync.
    positions: torch.Tensor | None = None
    # A processor's other model arguments, such as pixels. Such a batch is never sliced.
    processed: Mapping[str, Batch] | None = None

    def arguments(self) -> dict[str, Batch]:
        """Returns the model's keyword arguments.

        The key-value cache is off, because it would make the model ignore where packed samples
        start.
        """
        arguments = {"input_ids": self.ids, "use_cache": False}
        if self.processed is not None:
            return arguments | {**self.processed}
        if self.positions is not None:
            packing = {"position_ids": self.positions, **sample_bounds(self.positions)}
            send = partial(torch.Tensor.to, device=self.ids.device, non_blocking=self.ids.is_cuda)
            return arguments | map_leaves(packing, "to", send)
        if self.mask is not None:
            positions = (self.mask.cumsum(1) - 1).clamp(min=0)
            return arguments | {"attention_mask": self.mask, "position_ids": positions}
        return arguments

    def slices(self, tokens: int | None) -> Iterator["TokenBatch"]:
        """Yields slices of whole rows, of at most `tokens` tokens unless one row has more."""
        if not tokens or self.processed is not None:
            yield self
            return
        step = max(tokens // self.ids.shape[1], 1)
        for start in range(0, len(self.ids), step):
            rows = slice(start, start + step)
            mask, positions = (t if t is None else t[rows] for t in (self.mask, self.positions))
            yield TokenBatch(self.ids[rows], self.targets[rows], mask, positions)


def require_tokens(info: Info) -> None:
    """Refuses data that a causal language model cannot be trained on."""
    info.refuse_pairs("model=causal_lm")
    if info.kind != "windows" and not {"input_ids", "labels"} <= info.shapes.keys():
        raise ConfigError(
            f"model=causal_lm needs input_ids and labels, but the samples' fields are "
            f"{list(info.shapes)}.\nUse dataset=chat, or dataset=text with dataset.window or "
            "dataset.pack."
        )


def has_images(info: Info) -> bool:
    """Returns whether the samples are conversations with images."""
    return any(field.kind == Kind.CHAT_IMAGES for field in (info.fields or {}).values())


def token_batch(batch: Mapping[str, Batch], info: Info) -> TokenBatch:
    """Returns a loader's batch as a `TokenBatch`, with the labels shifted by one token."""
    if "labels" not in batch:  # windows, whose label is shifted already
        return TokenBatch(_values(batch[str(info.input)]), _values(batch[str(info.label)]))
    ids, labels = batch["input_ids"], _values(batch["labels"])
    mask, positions = batch.get("attention_mask"), batch.get("position_ids")
    processed = None
    if has_images(info):
        known = {"input_ids", "labels", *(info.fields or ())} - {"position_ids"}
        processed = {name: value for name, value in batch.items() if name not in known}
        positions = positions[0] if positions is not None and positions.ndim == 3 else positions
    if isinstance(ids, Packed):
        mask, positions = None, ids.position_ids[None]
    elif isinstance(ids, Padded) and ids.mask is not None:
        mask = ids.mask
    if mask is not None:  # a row's first token must not be predicted from padding
        mask, positions = _values(mask), None
        labels = labels.masked_fill((mask == 0) | (mask.cumsum(1) == 1), IGNORED)
    if positions is not None:  # nor a packed sample's first token from the previous sample
        positions = _values(positions).cpu()
        starts = (positions == 0).to(labels.device, non_blocking=labels.is_cuda)
        labels = labels.masked_fill(starts, IGNORED)
    targets = pad(labels[:, 1:], (0, 1), value=IGNORED)
    return TokenBatch(_values(ids), targets, mask, positions, processed)


def _values(field: torch.Tensor | Padded | Packed) -> torch.Tensor:
    if isinstance(field, Packed):
        return field.values[None].long()
    return (field.values if isinstance(field, Padded) else field).long()
