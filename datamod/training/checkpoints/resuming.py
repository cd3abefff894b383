"""Finds and checks the checkpoint to resume, and keeps a new run from overwriting an old one's."""

import copy
import filecmp
import logging
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict
from itertools import count
from pathlib import Path

import torch
import yaml
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.aliases import Config, State
from datamod.compat.lightning import unsharded_part
from datamod.config.info import Info
from datamod.config.registry import GROUPS
from datamod.config.schema.run import CosineOptions, OptimizerOptions
from datamod.errors import ConfigError, show
from datamod.integrations.lightning.datamodule import DataModule
from datamod.state_codec import require_version
from datamod.training.checkpoints.paths import last_checkpoint, newest_saved, saved_at, surviving
from datamod.training.checkpoints.saving import copy_checkpoint
from datamod.training.optimization import Optimization
from datamod.training.supervised import INFO_KEY

log = logging.getLogger("datamod")

# The config groups in which a resume warns of changes. The loader's keys either cannot change the
# batches, or are checked against the loader's saved state.
_COMPARED = [group for group in GROUPS if group not in ("loader", "trainer", "prepare")]
RUN_KEY, RUN_VERSION = "datamod_run", 1


class RunRecord(Callback):
    """Stores in each checkpoint what is needed to rebuild its model and check its optimizer."""

    def __init__(self) -> None:
        self._entries: State = {}

    def keep(self, sizes: dict[str, int], info: Info, optimization: Optimization | None) -> None:
        """Sets what is stored.

        `sizes` are the size arguments of the model's factory, and `optimization` is None if the
        model builds its own optimizer.
        """
        targets = optimization and {
            "optimizer": optimization.optimizer.get("_target_", OptimizerOptions._target_),
            "scheduler": optimization.scheduler.get("_target_"),
        }
        self._entries[RUN_KEY] = {"version": RUN_VERSION, "sizes": sizes, "targets": targets}
        if info.kind is not None:  # a user's own classes may be objects that would not load
            self._entries[INFO_KEY] = asdict(info)

    def on_save_checkpoint(
        self, trainer: Trainer, module: LightningModule, checkpoint: State
    ) -> None:
        checkpoint.update(self._entries)


def run_record(saved: State) -> State:
    """Returns what `RunRecord` stored in a checkpoint.

    Earlier releases stored nothing; they passed no sizes, and used AdamW without a scheduler.
    """
    targets = {"optimizer": OptimizerOptions._target_, "scheduler": None}
    earlier = {"version": 1, "sizes": {}, "targets": targets if INFO_KEY in saved else None}
    require_version(record := saved.get(RUN_KEY, earlier), RUN_VERSION, "run")
    return record  # type: ignore[no-any-return]


def newest_checkpoint(config: Config, folder: Path) -> str | None:
    """Returns the newest checkpoint of the folder's latest run, or None if it has saved none.

    Until that run saves, last.ckpt may belong to an earlier run.
    """
    newest = newest_saved(config, folder)
    is_earlier = newest == last_checkpoint(folder) and newest.exists() and _is_copied(newest)
    return str(newest) if newest.exists() and not is_earlier else None


def _is_copied(last: Path) -> bool:
    """Returns whether `keep_earlier_checkpoint` has copied this very last.ckpt."""
    copies = last.parent.glob("earlier_[0-9]*")
    # Compare the times too, since a repeated run may save the very same bytes.
    twins = (each for each in copies if saved_at(each) == saved_at(last))
    return any(last.is_dir() or filecmp.cmp(last, each, shallow=False) for each in twins)


def check_checkpoint(config: Config) -> State | None:
    """Checks that `ckpt_path` can be resumed, and returns datamod's entries in it.

    Lightning would fail only after the data is read. Returns None if there is no checkpoint, or it
    is remote or DeepSpeed's.
    """
    if (given := config["ckpt_path"]) is None or "://" in given:
        return None
    path, way_out = Path(given), "A run keeps its own in checkpoints/last.ckpt."
    if (path / "latest").is_file():
        return None  # a DeepSpeed checkpoint, which only DeepSpeed can read
    if not unsharded_part(path).is_file():
        if surviving(path) != path:
            way_out = f"A kill interrupted its saving. Use ckpt_path={surviving(path)}."
        raise ConfigError(f"ckpt_path={path} is not a file, nor a folder of shards.\n{way_out}")
    try:
        saved = torch.load(unsharded_part(path), "cpu", weights_only=True, mmap=True)
        optimizers = [] if path.is_dir() else saved["optimizer_states"]
    except Exception as error:
        cause = f"{type(error).__name__}: {error}"[:600]
        raise ConfigError(
            f"ckpt_path={path} is not a checkpoint to resume ({cause}).\n{way_out}"
        ) from None
    if targets := run_record(saved)["targets"]:
        _check_optimization(config, targets, optimizers[0]["param_groups"] if optimizers else [])
    if path.name == "last.ckpt":  # other checkpoints may not match the folder's config
        _warn_of_changes(path.absolute().parent.parent / "config.yaml", config)
    elif path.name.startswith("hpc_ckpt_"):
        _warn_of_changes(path.with_name("config.yaml"), config)
    # Copy the entries, because Windows cannot replace the file while any tensor is mapped from it.
    ours = saved.keys() & {RUN_KEY, INFO_KEY, DataModule.__name__}
    return {key: copy.deepcopy(saved[key]) for key in ours}


def _check_optimization(config: Config, then: State, groups: list[State]) -> None:
    """Refuses a changed optimizer or scheduler, and warns of a changed lr or weight decay.

    A resume takes the lr and the weight decay from the checkpoint.
    """
    for group in ("optimizer", "scheduler"):
        if then[group] != (now := config[group].get("_target_")):
            raise ConfigError(
                f"The checkpoint was trained with {group}._target_={show(then[group])}, and "
                f"cannot go on with {show(now)}.\nKeep its {group}; `datamod resume RUN` repeats "
                "all of a run's settings."
            )
    wishes = {"optimizer.weight_decay": config["optimizer"].get("weight_decay")}
    if then["scheduler"] in (None, CosineOptions._target_):  # other schedulers may set any lr
        own = config["optimizer"].get("lr")
        wishes |= {"lr": config["model"].get("lr", config["lr"]) if own is None else own}
    for key, wish in wishes.items() if groups else ():
        name = key.rpartition(".")[2]
        kept = groups[0].get(f"initial_{name}", groups[0].get(name))
        if None not in (kept, wish) and kept != wish:
            message = "%s=%s has no effect: a resumed run goes on with its checkpoint's %s=%s."
            rank_zero_only(log.warning)(message, key, wish, key, kept)


@rank_zero_only
def _warn_of_changes(file: Path, config: Config) -> None:
    """Warns of settings that differ from the resumed run's: an override is easily forgotten."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        then = yaml.safe_load(file.read_bytes())
        if changes := list(_changes(then, config)) if isinstance(then, dict) else []:
            log.warning(
                "The resumed run had other settings: %s.\nIf that is not meant, use `datamod "
                "resume %s`, which repeats them all.",
                "; ".join(changes),
                file.parent,
            )


def _changes(then: Config, now: Config) -> Iterator[str]:
    if then.get("freeze") != now["freeze"]:
        yield f"freeze={show(then.get('freeze'))}, now {show(now['freeze'])}"
    for group in _COMPARED:
        old, new = then.get(group), now.get(group)
        if not isinstance(old, dict) or not isinstance(new, dict):
            continue
        if old.get("name") != new.get("name"):
            yield f"{group}={show(old.get('name'))}, now {show(new.get('name'))}"
            continue
        for key in new:
            if key in old and repr(old[key]) != repr(new[key]):  # NaN is not equal to itself
                yield f"{group}.{key}={show(old[key])}, now {show(new[key])}"


@rank_zero_only
def keep_earlier_checkpoint(folder: Path) -> None:
    """Copies an earlier run's last.ckpt to earlier_N.ckpt before a new run overwrites it.

    The file is not moved, because the new run may still read it.
    """
    if (last := last_checkpoint(folder)).exists():
        names = (last.with_name(f"earlier_{number}.ckpt") for number in count(1))
        kept = next(name for name in names if not name.exists())
        copy_checkpoint(last, kept)
        log.warning(
            "%s holds another run, and this one starts afresh. To resume that one instead, "
            "add ckpt_path=%s, a copy of its checkpoint.",
            folder,
            kept,
        )
