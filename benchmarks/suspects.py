"""How many wrong labels `datamod suspects` finds, beside cleanlab, and what the keeping costs.

    python benchmarks/suspects.py FOLDER [--rows 20000] [--epochs 5] [--folds 5] [--cost-epochs 20]

FOLDER has Fashion-MNIST's files. 5% of the labels are changed at random, and each tool lists as
many rows as were changed. datamod takes one run of train.py. cleanlab takes each row's
probabilities from a run that did not train on it, so one run for each fold. All runs have the
same model and settings. Times are of the CPU, on one thread.
"""

import argparse
import csv
import gzip
import logging
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import loops

import datamod
from datamod.cli.commands import suspects
from datamod.training.row_losses.keeping import KeepRowLosses
from datamod.training.run import fit

WRONG, CLASSES, BATCH = 0.05, 10, 64


def network() -> torch.nn.Module:
    layers = torch.nn.Linear(784, 128), torch.nn.ReLU(), torch.nn.Linear(128, CLASSES)
    return torch.nn.Sequential(*layers)


def planted(folder: Path, rows: int, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The images, their true labels, and the labels with some changed."""

    def read(name: str, header: int) -> np.ndarray:
        return np.frombuffer(gzip.decompress((folder / name).read_bytes()), np.uint8, offset=header)

    images = read("train-images-idx3-ubyte.gz", 16).reshape(-1, 784)[:rows] / np.float32(255)
    true = read("train-labels-idx1-ubyte.gz", 8)[:rows].astype(np.int64)
    rng, labels = np.random.default_rng(seed), true.copy()
    changed = rng.choice(len(true), round(WRONG * len(true)), replace=False)
    labels[changed] = (true[changed] + rng.integers(1, CLASSES, len(changed))) % CLASSES
    return images, true, labels


def train(folder: Path, images: np.ndarray, labels: np.ndarray, epochs: int, *more: str) -> None:
    folder.mkdir()
    np.savez(folder / "data.npz", x=images, label=labels)
    overrides = (
        f"dataset=arrays split.val=0 split.test=0 model._target_=__main__.network "
        f"loader.batch_size={BATCH} loader.num_workers=0 trainer.max_epochs={epochs} "
        "trainer.accelerator=cpu trainer.enable_progress_bar=false"
    )
    path = f"dataset.path='{folder / 'data.npz'}'"
    fit(datamod.compose([*overrides.split(), path, *more]), folder / "run")


def with_datamod(folder: Path, images: np.ndarray, labels: np.ndarray, epochs: int) -> list[Any]:
    """Each listed row, with its suggested label."""
    train(folder, images, labels, epochs)
    suspects.main([str(folder / "run"), "--top", f"{WRONG:.0%}"])
    with open(folder / "run" / "suspects.csv", newline="") as file:
        return [(int(line["row"]), int(line["suggested"])) for line in csv.DictReader(file)]


def report_cost(
    folder: Path, images: np.ndarray, labels: np.ndarray, epochs: int, *more: str
) -> None:
    """One run keeps losses in every other ten steps, so that any drift touches both alike."""
    loop: Any = loops._TrainingEpochLoop  # noqa: SLF001
    advance, hooks = loop.advance, {}
    seconds: dict[bool, list[float]] = {True: [], False: []}
    at_ends: list[float] = []

    def timed_step(self: Any, fetcher: Any) -> None:
        trainer, is_on = self.trainer, self.global_step // 10 % 2 == 0
        module, callbacks = trainer.lightning_module, trainer.callbacks
        scores = module.row_scores
        if not is_on:
            trainer.callbacks = [each for each in callbacks if not isinstance(each, KeepRowLosses)]
            module.row_scores = None
        began = time.thread_time()
        advance(self, fetcher)
        seconds[is_on].append(time.thread_time() - began)
        trainer.callbacks, module.row_scores = callbacks, scores
        trainer.datamodule.pipeline.cursor.progress.keys.clear()

    def timed_hook(name: str, *arguments: Any) -> None:
        began = time.thread_time()
        hooks[name](*arguments)
        at_ends.append(time.thread_time() - began)

    for name in ("on_train_epoch_end", "on_save_checkpoint"):
        hooks[name] = getattr(KeepRowLosses, name)
        setattr(KeepRowLosses, name, lambda *given, name=name: timed_hook(name, *given))
    loop.advance = timed_step
    train(folder / "cost", images, labels, epochs, *more)
    bare, count = np.mean(seconds[False]), len(seconds[True])
    added = np.mean(seconds[True]) - bare
    error = np.hypot(np.std(seconds[True]), np.std(seconds[False])) / count**0.5
    print(f"a step takes {bare * 1e6:.0f} us; keeping adds {added / bare:.1%} ± {error / bare:.1%}")
    print(f"the epochs' ends and checkpoints add {sum(at_ends) / (2 * count * bare):.1%}")


def with_cleanlab(
    folder: Path, images: np.ndarray, labels: np.ndarray, epochs: int, folds: int
) -> dict[str, list[Any]]:
    """The same for each of its rankings."""
    from cleanlab.rank import get_label_quality_scores

    chances, fold_of = np.zeros((len(labels), CLASSES)), np.arange(len(labels)) % folds
    for fold in range(folds):
        run, is_held = folder / f"fold_{fold}", fold_of == fold
        train(run, images[~is_held], labels[~is_held], epochs, "row_losses=false")
        weights = torch.load(run / "run" / "checkpoints" / "last.ckpt")["state_dict"]
        model = torch.nn.ModuleDict({"network": network()})
        model.load_state_dict(weights)
        with torch.no_grad():
            chances[is_held] = model["network"](torch.from_numpy(images[is_held])).softmax(1)
    found = {}
    for method in ("self_confidence", "normalized_margin", "confidence_weighted_entropy"):
        rows = get_label_quality_scores(labels, chances, method=method).argsort()
        rows = rows[: round(WRONG * len(labels))]
        found[f"cleanlab, {method}"] = list(zip(rows, chances[rows].argmax(1)))
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--rows", type=int, default=20_000)
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--folds", type=int, default=5, help="0 leaves cleanlab out")
    parser.add_argument("--cost-epochs", type=int, default=20, help="0 leaves the cost out")
    parser.add_argument("--cnn", action="store_true", help="the cost with the default CNN")
    parser.add_argument("--seed", type=int, default=0, help="of the changed labels")
    given = parser.parse_args()
    torch.set_num_threads(1)
    logging.disable(logging.WARNING)
    warnings.filterwarnings("ignore", "Total length of")  # of the empty validation split
    images, true, labels = planted(given.folder, given.rows, given.seed)

    def report(name: str, listed: list[Any], seconds: float) -> None:
        rows, suggested = np.array(listed).T
        is_wrong = labels[rows] != true[rows]
        mended = (suggested == true[rows])[is_wrong].mean()
        print(f"{name:40}{is_wrong.mean():8.1%} changed{mended:8.1%} mended{seconds:8.1f} s")

    with tempfile.TemporaryDirectory() as scratch:
        train(Path(scratch, "warm"), images[:256], labels[:256], 1)  # the imports are not timed
        began = time.process_time()
        listed = with_datamod(Path(scratch, "ours"), images, labels, given.epochs)
        report("datamod suspects", listed, time.process_time() - began)
        if given.folds:
            import cleanlab  # noqa: F401

            began = time.process_time()
            found = with_cleanlab(Path(scratch), images, labels, given.epochs, given.folds)
            for name, listed in found.items():
                report(name, listed, time.process_time() - began)
        if given.cost_epochs:
            model = ["model._target_=datamod.models.CNN", "model.channels=1"] if given.cnn else []
            images = images.reshape(-1, 1, 28, 28) if given.cnn else images
            report_cost(Path(scratch), images, labels, given.cost_epochs, *model)


if __name__ == "__main__":
    main()
