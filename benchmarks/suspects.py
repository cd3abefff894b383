"""How many wrong labels `datamod suspects` finds, beside cleanlab, and what the keeping costs.

    python benchmarks/suspects.py FOLDER [--rows 20000] [--epochs 5] [--folds 5] [--rounds 7]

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
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import torch
from lightning.pytorch import loops

import datamod
from datamod.cli.commands import suspects
from datamod.engine import iterator
from datamod.training.optimization import TaskModule
from datamod.training.row_losses import KeepRowLosses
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


class Stopwatch:
    """Adds up the time in some functions, which may call each other."""

    def __init__(self) -> None:
        self.seconds, self._is_running = 0.0, False

    def watch(self, owner: Any, name: str) -> None:
        function: Callable[..., Any] = getattr(owner, name)

        def timed(*arguments: Any) -> Any:
            if self._is_running:
                return function(*arguments)
            self._is_running, began = True, time.thread_time()
            try:
                return function(*arguments)
            finally:
                self.seconds += time.thread_time() - began
                self._is_running = False

        setattr(owner, name, timed)


def with_datamod(folder: Path, images: np.ndarray, labels: np.ndarray, epochs: int) -> list[Any]:
    """Each listed row, with its suggested label."""
    train(folder, images, labels, epochs)
    suspects.main([str(folder / "run"), "--top", f"{WRONG:.0%}"])
    with open(folder / "run" / "suspects.csv", newline="") as file:
        return [(int(line["row"]), int(line["suggested"])) for line in csv.DictReader(file)]


def report_cost(folder: Path, images: np.ndarray, labels: np.ndarray, rounds: int) -> None:
    """Timed directly, and as the difference of alternating epochs, which is noisier but has all."""
    keeping, steps = Stopwatch(), Stopwatch()
    for hook in ("on_train_batch_end", "on_train_epoch_end", "on_save_checkpoint"):
        keeping.watch(KeepRowLosses, hook)
    keeping.watch(TaskModule, "score_rows")
    keeping.watch(iterator.LoaderIterator, "_keep_keys")
    steps.watch(loops._TrainingEpochLoop, "run")  # noqa: SLF001
    seconds = np.zeros((rounds, 2, 2))  # with and without it: of the steps, and of the keeping
    for number, is_off in np.ndindex(rounds, 2):
        steps.seconds = keeping.seconds = 0
        train(folder / f"{number}_{is_off}", images, labels, 1, f"row_losses={not is_off}")
        seconds[number, is_off] = steps.seconds, keeping.seconds
    (step, own), (bare, _) = np.median(seconds, 0) / -(-len(labels) // BATCH) * 1e6
    print(f"keeping: {own:.0f} us of a step of {step:.0f} us, or {own / step:.1%}")
    print(f"without: {bare:.0f} us, so a step with it is {step / bare - 1:+.1%}")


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
    parser.add_argument("--rounds", type=int, default=7, help="pairs of epochs, for the cost")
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
        if given.rounds:
            report_cost(Path(scratch), images, labels, given.rounds)


if __name__ == "__main__":
    main()
