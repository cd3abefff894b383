"""Computes the loss of each row in a batch, without class weights or label smoothing."""

from collections.abc import Callable, Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from torch.nn import functional

from datamod.collate.padding_values import IGNORED

_MOST_HELD = 4096  # a batch with more outputs than this is scored immediately


class RowScores(NamedTuple):
    """Each row's loss, label and prediction, on the model's device. Classes are numbers."""

    loss: torch.Tensor
    label: torch.Tensor | None = None
    likeliest: torch.Tensor | None = None
    is_mixed: bool = False  # as by MixUp; `label` is then the class with the largest share


Scorer = Callable[[torch.Tensor, torch.Tensor], RowScores]  # takes outputs, targets


class Unscored(NamedTuple):
    """A small batch to be scored later: scoring many at once costs little more than scoring one."""

    outputs: torch.Tensor
    targets: torch.Tensor
    scorer: Scorer


def now_or_later(
    scorer: Scorer, outputs: torch.Tensor, targets: torch.Tensor
) -> RowScores | Unscored:
    """Scores a large batch now, or copies a small one to be scored later.

    The result shares no memory with the batch or the model.
    """
    outputs, targets = outputs.detach(), targets.clone()
    if outputs.numel() > _MOST_HELD:
        return scorer(outputs, targets)
    return Unscored(outputs.clone(), targets, scorer)


def all_scored(batches: list[RowScores | Unscored]) -> Iterator[RowScores]:
    """Yields the batches' scores in order, scoring similar neighbours in one call."""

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
    """Scores logits of [rows, classes] against class numbers or soft labels."""
    is_mixed = targets.ndim > 1
    labels = targets.argmax(1) if is_mixed else targets
    losses = functional.cross_entropy(logits.float(), labels, reduction="none")
    return RowScores(losses, labels, logits.argmax(1), is_mixed)


def token_scores(logits: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """Scores logits of [rows, tokens, classes] by the mean loss of each row's labelled tokens."""
    losses = functional.cross_entropy(logits.flatten(0, -2), targets.flatten(), reduction="none")
    return mean_scores(losses, (targets != IGNORED).reshape(len(logits), -1))


def pixel_scores(logits: torch.Tensor, masks: torch.Tensor, ignore: int) -> RowScores:
    """Scores each image by the mean loss of its pixels whose class is not `ignore`."""
    losses = functional.cross_entropy(logits, masks, ignore_index=ignore, reduction="none")
    return mean_scores(losses, masks != ignore)


def mean_scores(losses: torch.Tensor, is_counted: torch.Tensor) -> RowScores:
    """Averages each row's losses over its counted tokens or pixels. Uncounted losses must be 0."""
    sums = losses.reshape(len(is_counted), -1).float().sum(1)
    return RowScores(sums / is_counted.flatten(1).sum(1))


def quantity_scores(outputs: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """Scores a regression by each row's mean squared error."""
    outputs, targets = (each.reshape(len(each), -1) for each in (outputs, targets))
    losses = (outputs - targets).square().mean(1)
    if outputs.shape[1] > 1:
        return RowScores(losses)
    return RowScores(losses, targets[:, 0], outputs[:, 0])


def multilabel_scores(logits: torch.Tensor, targets: torch.Tensor) -> RowScores:
    """Scores multi-label logits by binary cross-entropy.

    `likeliest` is the class with the highest loss, and so the one most likely to be mislabelled.
    """
    targets = targets.to(logits.dtype)
    losses = functional.binary_cross_entropy_with_logits(logits, targets, reduction="none")
    return RowScores(losses.mean(1), None, losses.argmax(1))
