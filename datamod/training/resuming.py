"""What a run does about an earlier one's checkpoint."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import torch
import yaml
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.compat.lightning import unsharded_part
from datamod.config.registry import DATA_GROUPS
from datamod.errors import ConfigError, show
from datamod.integrations.lightning.datamodule import DataModule
from datamod.training.saving import copy_checkpoint, surviving
from datamod.training.supervised import INFO_KEY

log = logging.getLogger("datamod")

# The loader's keys either cannot change the batches, or are checked against its state.
_COMPARED = [*(group for group in DATA_GROUPS if group != "loader"), "model"]


def check_checkpoint(config: dict[str, Any]) -> dict[str, Any] | None:
    """Returns its DataModule's state. Lightning would fail only once the data is read."""
    if (given := config["ckpt_path"]) is None or "://" in given:
        return None
    path, way_out = Path(given), "A run keeps its own in checkpoints/last.ckpt."
    if (path / "latest").is_file():
        return None  # DeepSpeed's, which only it can read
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
    kept = optimizers[0]["param_groups"][0]["lr"] if optimizers and INFO_KEY in saved else None
    if kept not in (None, config["lr"]):
        rank_zero_only(log.warning)(
            "lr=%s has no effect: a resumed run goes on with its checkpoint's lr=%s.",
            config["lr"],
            kept,
        )
    if path.name == "last.ckpt":  # the folder's config need not be that of any other
        _warn_of_changes(path.absolute().parent.parent / "config.yaml", config)
    elif path.name.startswith("hpc_ckpt_"):
        _warn_of_changes(path.with_name("config.yaml"), config)
    return saved.get(DataModule.__name__)  # type: ignore[no-any-return]


@rank_zero_only
def _warn_of_changes(file: Path, config: dict[str, Any]) -> None:
    """Resuming means typing every override again, and one is easily forgotten."""
    with suppress(OSError, ValueError, yaml.YAMLError):
        then = yaml.safe_load(file.read_bytes())
        if changes := list(_changes(then, config)) if isinstance(then, dict) else []:
            log.warning(
                "The resumed run had other settings: %s.\nIf that is not meant, repeat its "
                "overrides; they are in %s.",
                "; ".join(changes),
                file,
            )


def _changes(then: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for group in _COMPARED:
        old, new = then.get(group), now[group]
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
    """A new run in a used folder would overwrite it. It is copied, as this run may yet read it."""
    if (last := surviving(folder / "checkpoints" / "last.ckpt")).exists():
        names = (last.with_name(f"earlier_{number}.ckpt") for number in count(1))
        kept = next(name for name in names if not name.exists())
        copy_checkpoint(last, kept)
        log.warning(
            "%s holds another run, and this one starts afresh. To resume that one instead, "
            "add ckpt_path=%s, a copy of its checkpoint.",
            folder,
            kept,
        )
