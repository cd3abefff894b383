"""Turns a model's outputs into the table of predictions that `datamod predict` writes."""

import json
from collections.abc import Callable, Mapping
from functools import partial
from itertools import chain
from typing import Any

import numpy as np
import torch

from datamod.aliases import Batch, Cell
from datamod.config.info import Info
from datamod.datasets.file_labels import Labels
from datamod.errors import ConfigError
from datamod.pipeline.data.dataset import SplitData
from datamod.training.applying.texts import predicted_tags, predicted_texts
from datamod.training.networks import has_tags, has_target_text, logits_of, widened
from datamod.training.row_losses.scores import class_scores, multilabel_scores

OutputColumns = dict[str, list[Cell]]
_BETWEEN_CLASSES = "|"  # separates a multi-label row's classes in one cell


def prediction_columns(
    batches: list[Batch],
    info: Info,
    data: SplitData,
    rows: np.ndarray | None,
    every_class: bool,
    are_logits: bool,
) -> tuple[OutputColumns, str | None]:
    """Returns the table's columns as Python values, and the score as text if there are labels.

    Args:
        batches: each batch's output from `predict_step`.
        rows: the numbers of the rows that were predicted; None for a stream.
        every_class: whether to add a probability column for each class.
        are_logits: False for a user's module, whose outputs may already be probabilities.
    """
    are_lists = are_logits and (has_tags(info) or has_target_text(info))
    outputs: Any = list(chain(*batches)) if are_lists else _joined(batches)
    rows = np.arange(len(outputs)) if rows is None else np.asarray(rows)
    if len(rows) != len(outputs):
        raise ConfigError(
            f"The model gives {len(outputs):,} outputs for {len(rows):,} rows.\nReturn one for "
            "each row of the batch from predict_step."
        )
    columns: OutputColumns = {"row": rows.tolist()}
    columns |= {
        name: [each[row] for row in columns["row"]] for name, each in data.reader.places().items()
    }
    if not are_lists:
        _require_numbers(outputs, columns)
    probabilities = None if are_lists else _probabilities(outputs, info, are_logits)
    if every_class and probabilities is None:
        raise ConfigError(
            "--probabilities needs an output for each class, and this model has none.\nRemove it."
        )
    if are_lists and has_tags(info):
        return columns | {"prediction": predicted_tags(outputs, rows, info, data)}, None
    if are_lists:
        return columns | {"prediction": predicted_texts(outputs, data)}, None
    if probabilities is not None and info.multilabel:
        predicted = (probabilities > 0.5).numpy()
    elif probabilities is not None:
        predicted = probabilities.argmax(1).numpy()
    else:
        predicted = _class_numbers(outputs, info)
    columns |= cells("prediction", predicted, info)
    if probabilities is not None and not info.multilabel:
        columns["probability"] = probabilities.amax(1).tolist()
    if probabilities is not None and every_class:
        for name, column in zip(info.classes or (), probabilities.T.tolist()):
            columns[f"probability_{name}"] = column
    losses = partial(_losses, outputs, probabilities, info)
    labelled, score = _label_columns(predicted, _labels(data, rows, info), rows, info, losses)
    return columns | labelled, score


def as_written(columns: OutputColumns, info: Info) -> OutputColumns:
    """Returns the columns with lists, floats and None formatted as the cells of a file."""

    def text(name: str, value: Cell) -> Cell:
        if isinstance(value, list) and info.multilabel:
            return _BETWEEN_CLASSES.join(value)
        if isinstance(value, list):
            return json.dumps(value, ensure_ascii=False)
        if not isinstance(value, float):
            return "" if value is None else value
        if name.startswith("probability"):
            return format(value, ".4f" if name == "probability" else ".6g")
        is_class = name != "loss" and value in (info.classes or ())
        return value if is_class else f"{value:.7g}"

    return {name: [text(name, value) for value in each] for name, each in columns.items()}


def _joined(batches: list[Batch]) -> torch.Tensor:
    """Concatenates the batches' outputs into one tensor of [rows, outputs]."""
    outputs = [logits_of(batch) for batch in batches or [None]]
    if not all(torch.is_tensor(each) and each.ndim for each in outputs):
        first = outputs[0]
        keys = f" of {list(first)}" if isinstance(first, Mapping) else ""
        raise ConfigError(
            f"The model's prediction is a {type(first).__name__}{keys}.\nReturn a tensor with a "
            "row for each sample from predict_step, or a dict with such logits."
        )
    return widened(torch.cat([each.reshape(len(each), -1) for each in outputs]))


def _require_numbers(outputs: torch.Tensor, places: OutputColumns) -> None:
    # `places` are the columns that locate each row in the data.
    if len(wild := (~outputs.isfinite().all(1)).nonzero()):
        place = ", ".join(f"{name} {values[int(wild[0])]}" for name, values in places.items())
        raise ConfigError(
            f"The model's output is not a number for {len(wild):,} of {len(outputs):,} rows, first "
            f"for {place}.\nLook for NaN or infinity in the input; if it has none, training has "
            "diverged."
        )


def _probabilities(outputs: torch.Tensor, info: Info, are_logits: bool) -> torch.Tensor | None:
    """Returns the class probabilities, or None unless there is one float for each class."""
    if outputs.shape[1] != info.num_classes or not outputs.is_floating_point():
        return None
    # A user's module may return probabilities already.
    are_shares = not are_logits and bool(((outputs >= 0) & (outputs <= 1)).all())
    if info.multilabel:
        return outputs if are_shares else outputs.sigmoid()
    adds_up = bool(((outputs.sum(1) - 1).abs() < 0.01).all())
    return outputs if are_shares and adds_up else outputs.softmax(1)


def _class_numbers(outputs: torch.Tensor, info: Info) -> np.ndarray:
    """Returns the classes that a module has chosen itself, or any other outputs as floats."""
    values = outputs.numpy()
    if info.classes and not outputs.is_floating_point():
        if info.multilabel and values.shape[1] == len(info.classes):
            return values > 0
        if values.shape[1] == 1 and values.min() >= 0 and values.max() < len(info.classes):
            return values[:, 0].astype(np.int64)
    return values.astype(float)


def cells(name: str, values: np.ndarray, info: Info) -> OutputColumns:
    """Returns the table's columns for class numbers, multi-label flags or regression values."""
    classes = info.classes or []
    if values.ndim == 1:
        return {name: [classes[code] for code in values.tolist()]}
    if values.dtype == bool:
        return {name: [[classes[code] for code in row.nonzero()[0]] for row in values]}
    count = values.shape[1]
    ends = info.targets if info.targets and len(info.targets) == count else range(count)
    return {
        name if count == 1 else f"{name}_{end}": column
        for end, column in zip(ends, values.T.tolist())
    }


def _labels(data: SplitData, rows: np.ndarray, info: Info) -> Labels | None:
    """Returns the rows' labels, if they are known without a scan.

    The labels of a user's own dataset have usually been found while making the split.
    """
    if not data.source.has_found_classes or (found := data.source.classes) is None:
        return data.reader.labels
    is_usable = found.values == info.labels and rows.max() < len(found.codes)
    return Labels(found.codes, info.classes) if is_usable else None


def _label_columns(
    predicted: np.ndarray,
    labels: Labels | None,
    rows: np.ndarray,
    info: Info,
    losses: Callable[[np.ndarray], OutputColumns],
) -> tuple[OutputColumns, str | None]:
    """Returns the label and loss columns, and the score as text."""
    if labels is None or not (has := np.isin(rows, labels.missing, invert=True)).any():
        return {}, None
    true = labels.values[rows]
    if not labels.classes:
        true = true > 0 if info.multilabel else true.reshape(len(rows), -1)
    score = None
    if true.shape == predicted.shape and (true.dtype == bool) == (predicted.dtype == bool):
        score = f"{_score(predicted[has], true[has], info)} on {has.sum():,} labelled rows"
    elif not info.classes:
        return {}, None
    labelled = (cells("label", true, info) | (losses(true) if score else {})).items()
    return {name: [v if h else None for v, h in zip(each, has)] for name, each in labelled}, score


def _losses(
    outputs: torch.Tensor, probabilities: torch.Tensor | None, info: Info, true: np.ndarray
) -> OutputColumns:
    """Returns each row's cross-entropy or mean squared error; {} if the outputs are classes."""
    targets, are_probabilities = torch.tensor(true), probabilities is outputs
    if not info.classes:
        losses = (outputs.double() - targets).square().mean(1)
    elif probabilities is None:
        return {}
    elif info.multilabel:
        logits = outputs.double().logit(1e-12) if are_probabilities else outputs
        losses = multilabel_scores(logits, targets).loss
    else:
        logits = outputs.clamp(min=1e-12).log() if are_probabilities else outputs
        losses = class_scores(logits, targets.long()).loss
    return {"loss": losses.abs().tolist()}  # abs turns -0.0 into 0.0


def _score(predicted: np.ndarray, true: np.ndarray, info: Info) -> str:
    if info.multilabel:
        return f"f1 {2 * (predicted & true).sum() / max(predicted.sum() + true.sum(), 1):.4f}"
    if info.classes:
        return f"acc {np.mean(predicted == true):.4f}"
    errors = (predicted - true) ** 2
    if info.targets:
        return ", ".join(f"{n}/rmse {e**0.5:.4f}" for n, e in zip(info.targets, errors.mean(0)))
    return f"rmse {errors.mean() ** 0.5:.4f}"
