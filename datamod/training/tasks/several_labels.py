"""The metrics of multi-label classification, and of regression with several targets."""

import torch
import torchmetrics


class SeveralScores(torchmetrics.Metric):
    """The loss with F1 and exact-match accuracy, or for regression with each target's RMSE.

    `names` are the classes or targets. `mean` is the mean training label, for the baseline RMSE.
    """

    totals: torch.Tensor  # the row count, the loss sum, and the count of exact matches
    sums: torch.Tensor  # [3, labels]: true, predicted, both; or model and baseline squared error

    def __init__(self, names: list[str], multilabel: bool, mean: torch.Tensor | None) -> None:
        super().__init__()
        self.names, self.multilabel, self.mean = names, multilabel, mean
        self.add_state("totals", torch.zeros(3), dist_reduce_fx="sum")
        self.add_state("sums", torch.zeros(3, len(names)), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        true, predicted = targets > 0.5, outputs > 0
        each = [true, predicted, true & predicted]
        if not self.multilabel:
            mean = 0 if self.mean is None else self.mean.to(targets.device)
            errors = outputs.float() - targets, targets.float() - mean
            each = [*map(torch.square, errors), torch.zeros_like(targets)]
        right = (true == predicted).all(1).sum()
        totals = [right.new_tensor(len(targets)), mean_loss.float() * len(targets), right]
        # Not in place: under ddp_spawn these start out in memory that all ranks share.
        self.totals = self.totals + torch.stack(totals)
        self.sums = self.sums + torch.stack([part.float().sum(0) for part in each])

    def compute(self) -> dict[str, torch.Tensor]:
        rows, loss, right = self.totals
        scores = {"loss": loss / rows}
        if self.multilabel:
            either, both = self.sums[:2].sum(0), self.sums[2]
            # A class that is neither there nor predicted has no F1.
            macro = (2 * both / either.clamp(min=1)).sum() / (either > 0).sum().clamp(min=1)
            micro = 2 * both.sum() / either.sum().clamp(min=1)
            return scores | {"acc": right / rows, "f1": micro, "macro_f1": macro}
        for name, (error, baseline, _) in zip(self.names, (self.sums / rows).sqrt().T):
            scores[f"{name}/rmse"] = error
            if self.mean is not None:
                scores[f"{name}/baseline_rmse"] = baseline
        return scores
