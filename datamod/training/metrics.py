"""Evaluation metrics from sums over rows, so that they are the same on any number of ranks."""

import json
import math
from collections.abc import Iterable, Mapping

import torch
import torchmetrics
from lightning import Trainer


def loader_names(trainer: Trainer) -> list[str]:
    """Returns the evaluated loaders' names, by `dataloader_idx`; [] for a single loader."""
    loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
    if isinstance(loaders, list | tuple):
        return [str(number) for number in range(len(loaders))]
    return list(map(str, loaders)) if isinstance(loaders, Mapping) else []


def plus(total: torch.Tensor, value: torch.Tensor) -> torch.Tensor:
    """Adds `value` to a running sum, `total[0]`, whose rounding error is carried in `total[1]`.

    This is Kahan's summation. A plain float32 sum drifts over many batches, and MPS has no float64.
    """
    value = value + total[1]
    summed = total[0] + value
    return torch.stack([summed, (value - (summed - total[0])).nan_to_num(0, 0, 0)])


class Scores(torchmetrics.Metric):
    """The loss, with accuracy and balanced accuracy for classes, or with RMSE for regression.

    Args:
        classes: the number of classes, or 0 for regression.
        mean: the mean training label. baseline_rmse is the error of always predicting it.
    """

    loss_sum: torch.Tensor
    rows: torch.Tensor  # the number of rows of each class
    hits: torch.Tensor  # the true positives of each class
    baseline_sum: torch.Tensor

    def __init__(self, classes: int, mean: torch.Tensor | None = None) -> None:
        super().__init__()
        self.classes, self.mean = classes, mean
        for name in ("loss_sum", "baseline_sum"):
            self.add_state(name, torch.zeros(2), dist_reduce_fx="sum")
        for name in ("rows", "hits"):
            self.add_state(name, torch.zeros(classes or 1, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        # Not in place: under ddp_spawn the metric's states start out in memory that all ranks
        # share.
        self.loss_sum = plus(self.loss_sum, mean_loss * len(targets))
        if self.classes:
            self.rows = self.rows + targets.bincount(minlength=self.classes)
            correct = targets[outputs.argmax(dim=1) == targets]
            self.hits = self.hits + correct.bincount(minlength=self.classes)
        else:
            self.rows = self.rows + len(targets)
        if self.mean is not None:
            errors = targets.float() - self.mean.to(targets.device)
            self.baseline_sum = plus(self.baseline_sum, errors.square().sum() / self.mean.numel())

    def compute(self) -> dict[str, torch.Tensor]:
        loss = self.loss_sum[0] / self.rows.sum()
        if not self.classes:
            scores = {"loss": loss, "rmse": loss.sqrt()}
            if self.mean is not None:
                scores["baseline_rmse"] = (self.baseline_sum[0] / self.rows.sum()).sqrt()
            return scores
        recalls = (self.hits / self.rows)[self.rows > 0]
        accuracy = self.hits.sum() / self.rows.sum()
        return {"loss": loss, "acc": accuracy, "balanced_acc": recalls.mean()}


class MeanLoss(Scores):
    """The mean loss alone: for labels that are tokens, and as a base for other scores."""

    def __init__(self) -> None:
        super().__init__(0)

    def compute(self) -> dict[str, torch.Tensor]:
        return {"loss": self.loss_sum[0] / self.rows.sum()}


def merged_results(results: Iterable[Mapping[str, float]]) -> dict[str, float]:
    """Returns as one dict the metrics that `Trainer.validate` or `test` gives for each loader."""
    return {name: value for of_loader in results for name, value in of_loader.items()}


def metrics_json(metrics: Mapping[str, float]) -> bytes:
    """Returns the metrics as JSON, with null for NaN and infinity, which strict readers refuse."""
    finite = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
    return (json.dumps(finite, indent=2) + "\n").encode()
