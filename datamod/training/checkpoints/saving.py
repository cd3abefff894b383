"""Reads checkpoints, and saves them so that a kill at any moment leaves a complete one."""

import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch
from lightning import Trainer
from lightning.pytorch.plugins import TorchCheckpointIO

from datamod.aliases import State
from datamod.errors import ConfigError
from datamod.integrations.lightning.datamodule import DataModule
from datamod.training.checkpoints.paths import beside


class SafeTrainer(Trainer):
    """A Trainer that writes each checkpoint under a temporary name, and then renames it.

    Lightning copies a file over the old one if TMPDIR is on another file system, and rewrites a
    folder of shards in place.
    """

    seconds_saving = 0.0

    def save_checkpoint(self, filepath: str | Path, *arguments: Any, **keywords: Any) -> None:
        began = time.perf_counter()
        self._save(filepath, *arguments, **keywords)
        self.seconds_saving += time.perf_counter() - began

    def _save(self, filepath: str | Path, *arguments: Any, **keywords: Any) -> None:
        # Another CheckpointIO plugin may write asynchronously, or to another place.
        if "://" in str(filepath) or type(self.strategy.checkpoint_io) is not TorchCheckpointIO:
            super().save_checkpoint(filepath, *arguments, **keywords)
            return
        path = Path(filepath)
        if self.is_global_zero:
            _remove(beside(path, "draft"))  # left by an interrupted save
        self.strategy.barrier()
        super().save_checkpoint(beside(path, "draft"), *arguments, **keywords)
        if self.is_global_zero:
            _put_in_place(path)
        self.strategy.barrier()


def read_checkpoint(checkpoint: Path) -> State:
    """Loads a checkpoint on the CPU, and refuses one without weights or the data's state."""
    try:
        saved = dict(torch.load(checkpoint, "cpu", weights_only=True, mmap=True))
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:300]
        raise ConfigError(
            f"Cannot read {checkpoint} ({cause}).\nCopy it again, or train the run anew."
        ) from None
    if not {"state_dict", DataModule.__name__} <= saved.keys():
        raise ConfigError(
            f"{checkpoint} lacks the weights, or how the data was read.\nGive a whole checkpoint "
            "of train.py."
        )
    return saved


def copy_checkpoint(source: Path, path: Path) -> None:
    """Copies a checkpoint file or folder, replacing `path` only once the copy is complete."""
    _remove(draft := beside(path, "draft"))
    (shutil.copytree if source.is_dir() else shutil.copy2)(source, draft)
    _put_in_place(path)


def _put_in_place(path: Path) -> None:
    draft, old = beside(path, "draft"), beside(path, "old")
    for file in filter(Path.is_file, [draft, *draft.rglob("*")]):
        with file.open("r+b") as opened:
            os.fsync(opened.fileno())
    if path.exists() and (path.is_dir() or draft.is_dir()):
        _remove(old)
        path.rename(old)
    draft.replace(path)
    _remove(old)


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
