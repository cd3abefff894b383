"""Keeping `self.log(..., sync_dist=True)` right when the ranks evaluate unequal numbers of rows.

Lightning averages each rank's row count as an integer, so 5 rows on 2 ranks count as 4 and the
mean comes out too high. Padding would hide that by counting rows twice; we average in floats.
"""

from typing import Any

import torch


class _FloatMeans:
    def __init__(self, reduce: Any) -> None:
        self.reduce = reduce

    def __call__(self, tensor: Any, group: Any = None, reduce_op: Any = "mean") -> Any:
        is_count = torch.is_tensor(tensor) and tensor.dtype == torch.int64 and not tensor.ndim
        if is_count and reduce_op in ("mean", "avg"):
            tensor = tensor.float()
        return self.reduce(tensor, group=group, reduce_op=reduce_op)


def use_exact_means(strategy: Any) -> None:
    if not isinstance(strategy.reduce, _FloatMeans):
        strategy.reduce = _FloatMeans(strategy.reduce)
