"""Each row's plain loss in a batch, whatever weights or smoothing the training's loss has."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch.nn import functional

from datamod.collate.padding_values import IGNORED

_MOST_HELD = 4096  # outputs of a batch that is scored later


class RowScores(NamedTuple):
    """A number for each row of a batch, on the model's device. Classes are given by number."""

    loss: torch.Tensor
    label: torch.Tensor | None = None
    likeliest: torch.Tensor | None = None
    is_mixed: bool = False  # as by MixUp; `label` is then the class with the largest share


Scorer = Callable[[torch.Tensor, torch.Tensor], RowScores]  # of outputs and targets


class Unscored(NamedTuple):
    """A small batch. Scoring many of them at once costs little more than scoring one."""

    outputs: torch.Tensor
    targets: torch.Tensor
    scorer: Scorer


def now_or_later(
    scorer: Scorer, outputs: torch.Tensor, targets: torch.Tensor
) -> RowScores | Unscored:
    """Neither holds on to the batch's memory, nor to the model's."""
    outputs, targets = outputs.detach(), targets.clone()
    if outputs.numel() > _MOST_HELD:
        return scorer(outputs, targets)
    return Unscored(outputs.clone(), targets, scorer)


def all_scored(batches: list[RowScores | Unscored]) -> Iterator[RowScores]:
    """In their order, with neighbours of one kind and shape joined."""

    def kind(batch: RowScores | Unscored) -> object:
        if isinstance(batch, RowScores):
            return None
        return batch.scorer, batch.outputs.shape[1:], batch.targets.shape[1:]

    for key, alike in groupby(batches, kind):
        if key is None:
            yield from alike  # type: ignore[misc]
        else:
            outputs, targets, scorers = zip(*alike)
            yield scorers[0](torch.cat(outputs), torch.cat(targets))


def class_scores(logits: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """Of logits [rows, classes], and each row's class or its share of each."""
    is_mixed = targets.ndim > 1
    labels = targets.argmax(1) if is_mixed else targets
    losses = functional.cross_entropy(logits.float(), labels, reduction="none")
    return RowScores(losses, labels, logits.argmax(1), is_mixed)


def token_scores(logits: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """The mean over each row's labelled tokens, of logits [rows, tokens, classes]."""
    losses = functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
    return mean_scores(losses, (targets != IGNORED).reshape(len(logits), -1))


def pixel_scores(logits: torch.Tensor, masks: torch.Tensor, ignore: int) -> RowScores:
    losses = functional.cross_entropy(logits, masks, ignore_index=ignore, reduction="none")
    return mean_scores(losses, masks != ignore)


def mean_scores(losses: torch.Tensor, is_counted: torch.Tensor) -> RowScores:
    """The mean over each row's tokens or pixels. Those that do not count must have a loss of 0."""
    sums = losses.reshape(len(is_counted), -1).float().sum(1)
    return RowScores(sums / is_counted.flatten(1).sum(1))


def quantity_scores(outputs: torch.Tensor, targets: torch.Tensor) -> RowScores:
    outputs, targets = (each.reshape(len(each), -1) for each in (outputs, targets))
    losses = (outputs - targets).square().mean(1)
    if outputs.shape[1] > 1:
        return RowScores(losses)
    return RowScores(losses, targets[:, 0], outputs[:, 0])


def multilabel_scores(logits: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """`likeliest` is the class that is most likely to be missing or too many."""
    targets = targets.to(logits.dtype)
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return RowScores(losses.mean(1), None, losses.argmax(1))
