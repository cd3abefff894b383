"""Keeping fillers, the batches that a rank repeats to stay in step, out of logged metrics."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch

from datamod.aliases import Batch

IsFiller = Callable[[object, int], bool]  # takes a loader, and a step of its latest pass


def discount_fillers(loop: Any, is_filler: IsFiller) -> None:
    """Patch an evaluation loop to leave out what its module logs or measures on a filler."""
    loop._evaluation_step = partial(_step, loop, is_filler)


def _step(
    loop: Any, is_filler: IsFiller, batch: Batch, step: int, loader: int, *more: object
) -> None:
    run = partial(type(loop)._evaluation_step, loop, batch, step, loader, *more)
    if not (loop._is_sequential and is_filler(loop._combined_loader.flattened[loader], step)):
        run()
        return
    with _without_weight(loop._results), _metrics_unchanged(loop.trainer.lightning_module):
        run()


@contextmanager
def _without_weight(results: Any) -> Iterator[None]:
    """Log with weight zero in the block. Every rank must still log, to take part in reducing."""

    def update(key: str, value: torch.Tensor, batch_size: int) -> None:
        meta = results[key].meta
        if torch.is_tensor(value) and (meta.is_mean_reduction or meta.is_sum_reduction):
            value = torch.zeros_like(value)
        type(results).update_metrics(results, key, value, 0)

    results.update_metrics = update
    try:
        yield
    finally:
        del results.update_metrics


@contextmanager
def _metrics_unchanged(module: torch.nn.Module) -> Iterator[None]:
    """Undoes the updates of the module's torchmetrics."""
    kind = getattr(sys.modules.get("torchmetrics"), "Metric", ())
    metrics: list[Any] = [each for each in module.modules() if isinstance(each, kind)]
    before = [
        (metric, name, state.clone() if torch.is_tensor(state) else list(state))
        for metric in metrics
        for name, state in metric.metric_state.items()
    ]
    yield
    for metric, name, state in before:
        setattr(metric, name, state)
