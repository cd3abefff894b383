"""The metrics of `Supervised` for multi-label classification and multi-target regression."""

import torch

from datamod.training.metrics import MeanLoss, plus


class MultiLabelScores(MeanLoss):
    """The loss, exact-match accuracy and F1 of multi-label classification."""

    matches: torch.Tensor  # the rows whose classes are all right
    counts: torch.Tensor  # [3, classes]: actual, predicted and true positives

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.add_state("matches", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().update(mean_loss, outputs, targets)
        actual, predicted = targets > 0.5, outputs > 0  # the outputs are logits
        self.matches = self.matches + (actual == predicted).all(1).sum()
        self.counts = self.counts + torch.stack([actual, predicted, actual & predicted]).sum(1)

    def compute(self) -> dict[str, torch.Tensor]:
        positives, true_positives = self.counts[:2].sum(0), self.counts[2]  # actual plus predicted
        class_f1 = 2 * true_positives / positives.clamp(min=1)
        # A class that never occurs and is never predicted has no F1, so the mean leaves it out.
        macro = class_f1.sum() / (positives > 0).sum().clamp(min=1)
        micro = 2 * true_positives.sum() / positives.sum().clamp(min=1)
        accuracy = self.matches / self.rows.sum()
        return super().compute() | {"acc": accuracy, "f1": micro, "macro_f1": macro}


class MultiTargetScores(MeanLoss):
    """The loss and each target's RMSE. With `baseline`, also the RMSE of always predicting it."""

    squares: torch.Tensor  # a total for `plus`: the model's and the baseline's squared errors

    def __init__(self, names: list[str], baseline: torch.Tensor | None) -> None:
        super().__init__()
        self.names, self.baseline = names, baseline
        self.add_state("squares", torch.zeros(2, 2, len(names)), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().update(mean_loss, outputs, targets)
        baseline = 0 if self.baseline is None else self.baseline.to(targets.device)
        errors = torch.stack([outputs - targets, targets - baseline])
        self.squares = plus(self.squares, errors.square().float().sum(1))

    def compute(self) -> dict[str, torch.Tensor]:
        scores, rmses = super().compute(), (self.squares[0] / self.rows).sqrt()
        for name, (model_rmse, baseline_rmse) in zip(self.names, rmses.T):
            scores[f"{name}/rmse"] = model_rmse
            if self.baseline is not None:
                scores[f"{name}/baseline_rmse"] = baseline_rmse
        return scores
