"""The row of a whole Lightning fit."""

import logging
import time
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import lightning
import torch
from torch import nn
from torch.utils import data

import datamod
from suite.checks import Checker
from suite.contenders.basic import MODULE_WORKERS, torch_settings
from suite.figures.results import BARE, LIMIT, MODULE, TORCH, Measurement, Row, workers_label
from suite.timing import settle
from suite.workloads import in_memory
from suite.workloads.workload import Workload

_BATCH, _EPOCHS, _ROUNDS = 256, 3, 3


class Classifier(lightning.LightningModule):
    def __init__(self, keeps_batches: bool) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Flatten(), nn.Linear(784, 128), nn.ReLU(), nn.Linear(128, 10)
        )
        self.seen: list[Any] | None = [] if keeps_batches else None

    def training_step(self, batch: Any, step: int) -> torch.Tensor:
        images, labels = batch
        if self.seen is not None:
            self.seen.append((images.clone(), labels.clone()))
        return nn.functional.cross_entropy(self.layers(images / 255), labels)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters())


def measure(scale: float, rounds: int | None) -> Row:
    for name in ("lightning", "lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    load = in_memory.arrays(scale)
    load.batch_size = _BATCH
    title = f"a whole Lightning fit: MLP, {len(load):,} images, batch {_BATCH}, {_EPOCHS} epochs"
    row = Row("fit", title, "s", goal=1.7, judged=[(MODULE, workers_label(0))])
    row.notes.append("Each fit makes its loader and workers anew. No logger, bar or checkpoints.")

    checker, runners, trials = Checker(load), [], []
    for entry, make in _contenders(load):
        _, model = _fit(make, epochs=1, keeps_batches=True)
        checker.equivalent(checker.read(model.seen))
        if entry.family == TORCH:
            trials.append((_fit(make, epochs=1)[0], entry, make))
        else:
            runners.append((entry, make))
    (_, *best), *slower = sorted(trials, key=lambda trial: trial[0])
    runners.insert(0, tuple(best))
    row.notes.append(f"torch was slower in a trial with: {'; '.join(t[1].setting for t in slower)}")
    for _ in range(rounds or _ROUNDS):
        for entry, make in runners:
            entry.values.append(_fit(make, _EPOCHS)[0])
    row.entries = [entry for entry, _ in runners]
    return row


def _contenders(load: Workload) -> list[tuple[Measurement, Callable[[], Any]]]:
    def loader(kind: Any, workers: int) -> Callable[[], Any]:
        return partial(kind, load.dataset, **torch_settings(load, workers))

    module = partial(datamod.DataModule, load.dataset, split={"val": 0}, batch_size=_BATCH)
    ready = _Ready(list(loader(data.DataLoader, 0)()))
    return [
        *[
            (Measurement(TORCH, workers_label(n)), loader(data.DataLoader, n))
            for n in load.torch_workers
        ],
        (Measurement(BARE, workers_label(0)), loader(datamod.DataLoader, 0)),
        *[
            (Measurement(MODULE, workers_label(n)), partial(module, num_workers=n))
            for n in MODULE_WORKERS
        ],
        (Measurement(LIMIT, "batches made beforehand"), lambda: ready),
    ]


def _fit(
    make: Callable[[], Any], epochs: int, keeps_batches: bool = False
) -> tuple[float, Classifier]:
    settle()
    began, model = time.perf_counter(), Classifier(keeps_batches)
    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    lightning.Trainer(max_epochs=epochs, accelerator="cpu", **quiet).fit(model, make())
    return time.perf_counter() - began, model


class _Ready:
    """Lightning would take a plain list for a list of loaders."""

    def __init__(self, batches: list[Any]) -> None:
        self._batches = batches

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Any:
        return iter(self._batches)
