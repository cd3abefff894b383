"""The padding of attention masks and token labels, which must differ from that of the input."""

import numpy as np
import torch

from datamod.sources.ragged import ArrayOrTensor

IGNORED = -100  # the default `ignore_index` of torch's losses
TOKEN_MASKS = {  # Hugging Face's names, and what stands for padding in each
    "attention_mask": 0,
    "decoder_attention_mask": 0,
    "assistant_masks": 0,
    "completion_mask": 0,
    "loss_mask": 0,
    "special_tokens_mask": 1,
    "token_type_ids": 0,
}
_LOOKED_AT = 1 << 14  # the most items to inspect, because `values` may be a whole column


def holds_ignored(values: ArrayOrTensor) -> bool:
    """Whether `values` look like labels with -100. Other negative values mean that they are not."""
    if not (_are_signed_integers(values) and len(values)):
        return False
    head = values[:_LOOKED_AT]
    return bool(head.min() == IGNORED and ((head >= 0) | (head == IGNORED)).all())


def safe_fill(field: str, values: ArrayOrTensor, fill: float) -> float:
    """`fill`, unless a model would attend to it or a loss would take it for a label."""
    key = field.rpartition(".")[2]
    if key.endswith("attention_mask"):
        return 0
    if fill >= 0 and ((key == "labels" and _are_signed_integers(values)) or holds_ignored(values)):
        return IGNORED
    return fill


def _are_signed_integers(values: ArrayOrTensor) -> bool:
    """Whether `values` is a 1-D CPU array of signed ints. Reading GPU values would force a sync."""
    if isinstance(values, torch.Tensor):
        is_signed = values.is_cpu and values.dtype in (torch.int16, torch.int32, torch.int64)
    else:
        is_signed = isinstance(values, np.ndarray) and values.dtype.kind == "i"
    return is_signed and values.ndim == 1
