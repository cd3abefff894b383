"""The collate for packed rows, which each hold several samples."""

from collections.abc import Sequence

import torch

from datamod.aliases import Batch, Sample
from datamod.collate.stacking import auto


def stack_packs(rows: Sequence[Sample]) -> dict[str, Batch]:
    """Stacks the rows, and adds what a transformers model needs to keep their samples apart.

    The model finds the samples by `position_ids`, but only with no attention mask and no KV cache,
    and most models make a cache by default. FlashAttention concatenates the rows, and takes the
    samples' bounds in that concatenation.
    """
    batch = auto(rows)
    return {**batch, **sample_bounds(batch["position_ids"]), "use_cache": False}


def sample_bounds(position_ids: torch.Tensor) -> dict[str, Batch]:
    """FlashAttention's arguments that say where each sample begins and ends."""
    positions = position_ids.flatten()
    starts = torch.nonzero(positions == 0).flatten()
    bounds = torch.cat([starts, starts.new_tensor([len(positions)])]).int()
    longest = int(bounds.diff().max())
    return {
        "cu_seq_lens_q": bounds,
        "cu_seq_lens_k": bounds.clone(),
        "max_length_q": longest,
        "max_length_k": longest,
    }
