"""The paths of a run's checkpoints. The CLI imports this module, so it must not import torch."""

from pathlib import Path

from datamod.aliases import Config


def default_checkpoint(config: Config, folder: Path) -> Path:
    """Returns the checkpoint of a run's result: the best under early stopping, else the last."""
    last, best = (folder / "checkpoints" / f"{name}.ckpt" for name in ("last", "best"))
    return best if config.get("early_stopping") and best.exists() else last


def last_checkpoint(folder: Path) -> Path:
    """Returns the run's last.ckpt, or its backup after an interrupted save. It may not exist."""
    return surviving(folder / "checkpoints" / "last.ckpt")


def requeue_checkpoints(config: Config, folder: Path) -> list[Path]:
    """Returns the checkpoints that Lightning has saved at Slurm's requeue signals."""
    return list(Path(config["trainer"].get("default_root_dir") or folder).glob("hpc_ckpt_*.ckpt"))


def newest_saved(config: Config, folder: Path) -> Path:
    """Returns the newest of last.ckpt and the requeue checkpoints. It may not exist."""
    return max([*requeue_checkpoints(config, folder), last_checkpoint(folder)], key=saved_at)


def saved_at(path: Path) -> int:
    """Returns a file's modification time in nanoseconds, or 0 if there is no such file."""
    return path.stat().st_mtime_ns if path.exists() else 0


def surviving(path: Path) -> Path:
    """Returns `path`, or its "old" backup if a kill interrupted replacing a folder of shards."""
    return beside(path, "old") if not path.exists() and beside(path, "old").exists() else path


def beside(path: Path, role: str) -> Path:
    """Returns the hidden path of a checkpoint's "draft" or "old" version."""
    # Lightning takes any name that contains "ckpt_" for a requeue's checkpoint.
    return path.parent / f".{path.name.replace('ckpt_', 'ckpt-')}.{role}"
