"""The loss and metrics that `Supervised` uses for semantic segmentation."""

from collections.abc import Mapping

import torch
import torchmetrics
from torch import nn

from datamod.errors import ConfigError
from datamod.training.metrics import plus
from datamod.training.networks import widened

AUXILIARY_WEIGHT = 0.5  # of auxiliary heads' losses, as in torchvision's training recipes


def pixel_logits(network: nn.Module, images: torch.Tensor, classes: int) -> list[torch.Tensor]:
    """Returns the main and any auxiliary logits, resized to the images: [B, classes, H, W]."""
    outputs = network(images / 255 if images.dtype == torch.uint8 else images)
    outputs = getattr(outputs, "logits", outputs)
    heads = [outputs]
    if isinstance(outputs, Mapping) and "out" in outputs:
        heads = [outputs[key] for key in ("out", "aux") if key in outputs]
    if getattr(first := heads[0], "ndim", None) != 4 or first.shape[1] != classes:
        given = list(first.shape) if torch.is_tensor(first) else f"a {type(first).__name__}"
        raise ConfigError(
            f"Masks need outputs of [batch, {classes}, height, width], but the model gives {given}."
            f"\nUse model=auto, or a segmentation network that is set to {classes} classes."
        )
    size = images.shape[-2:]
    return [
        head if head.shape[-2:] == size else nn.functional.interpolate(head, size, mode="bilinear")
        for head in heads
    ]


def pixel_loss(heads: list[torch.Tensor], masks: torch.Tensor, ignore: int) -> torch.Tensor:
    """Returns the mean cross-entropy of the pixels that are not ignored, or 0 if all are."""
    main, *others = (
        nn.functional.cross_entropy(widened(head), masks, ignore_index=ignore, reduction="none")
        for head in heads
    )
    total = main.float().sum() + AUXILIARY_WEIGHT * sum(each.float().sum() for each in others)
    return total / (masks != ignore).sum().clamp(min=1)


class PixelScores(torchmetrics.Metric):
    """Loss, accuracy and mean IoU, from sums over all pixels, so that batching changes nothing."""

    loss_sum: torch.Tensor
    counts: torch.Tensor  # [3, classes]: labelled pixels, predicted pixels, true positives

    def __init__(self, classes: int, ignore: int) -> None:
        super().__init__()
        self.classes, self.ignore = classes, ignore
        self.add_state("loss_sum", torch.zeros(2), dist_reduce_fx="sum")
        self.add_state("counts", torch.zeros(3, classes, dtype=torch.long), dist_reduce_fx="sum")

    def update(self, mean_loss: torch.Tensor, outputs: torch.Tensor, masks: torch.Tensor) -> None:
        counted = masks != self.ignore
        true, predicted = masks[counted], outputs.max(1).indices[counted]
        each = true, predicted, true[true == predicted]
        # Not in place: under ddp_spawn the metric's states start out in memory that all ranks
        # share.
        self.counts = self.counts + torch.stack([p.bincount(minlength=self.classes) for p in each])
        self.loss_sum = plus(self.loss_sum, mean_loss * len(true))

    def compute(self) -> dict[str, torch.Tensor]:
        true, predicted, both = self.counts
        either = true + predicted - both
        # A class that is neither labelled nor predicted has no IoU, and nor has an ignored one.
        has_iou = (either > 0) & (torch.arange(self.classes, device=true.device) != self.ignore)
        return {
            "loss": self.loss_sum[0] / true.sum(),
            "acc": both.sum() / true.sum(),
            "miou": (both / either)[has_iou].mean(),
        }
