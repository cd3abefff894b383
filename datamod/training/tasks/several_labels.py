"""The metrics that `Supervised` reports for multi-label classes and for several targets."""

import torch

from datamod.training.metrics import MeanLoss


class MultiLabelScores(MeanLoss):
    """The loss, exact-match accuracy and F1 of multi-label classification."""

    matches: torch.Tensor  # the rows whose classes are all right
    counts: torch.Tensor  # [3, classes]: the true rows, the predicted ones, and those in both

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.add_state("matches", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().update(mean_loss, outputs, targets)
        true, predicted = targets > 0.5, outputs > 0
        self.matches = self.matches + (true == predicted).all(1).sum()
        self.counts = self.counts + torch.stack([true, predicted, true & predicted]).sum(1)

    def compute(self) -> dict[str, torch.Tensor]:
        either, both = self.counts[:2].sum(0), self.counts[2]
        # A class that is neither there nor predicted has no F1.
        macro = (2 * both / either.clamp(min=1)).sum() / (either > 0).sum().clamp(min=1)
        micro = 2 * both.sum() / either.sum().clamp(min=1)
        accuracy = self.matches / self.rows.sum()
        return super().compute() | {"acc": accuracy, "f1": micro, "macro_f1": macro}


class MultiTargetScores(MeanLoss):
    """The loss and each named target's RMSE, beside that of always predicting `baseline`."""

    squares: torch.Tensor  # [2, targets]: the summed squared errors of the model and the baseline

    def __init__(self, names: list[str], baseline: torch.Tensor | None) -> None:
        super().__init__()
        self.names, self.baseline = names, baseline
        self.add_state("squares", torch.zeros(2, len(names)), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().update(mean_loss, outputs, targets)
        baseline = 0 if self.baseline is None else self.baseline.to(targets.device)
        errors = torch.stack([outputs - targets, targets - baseline])
        self.squares = self.squares + errors.square().float().sum(1)

    def compute(self) -> dict[str, torch.Tensor]:
        scores = super().compute()
        for name, (error, baseline) in zip(self.names, (self.squares / self.rows).sqrt().T):
            scores[f"{name}/rmse"] = error
            if self.baseline is not None:
                scores[f"{name}/baseline_rmse"] = baseline
        return scores
