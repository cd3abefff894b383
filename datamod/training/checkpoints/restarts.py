"""Resumes a run when Slurm or torchrun restarts its command."""

import logging
import os
from pathlib import Path
from urllib.parse import quote

import torch
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.aliases import Config
from datamod.errors import ConfigError
from datamod.system import torchrun
from datamod.training.checkpoints.paths import newest_saved, requeue_checkpoints, saved_at

log = logging.getLogger("datamod")


def checkpoint_to_resume(config: Config, folder: Path) -> str | None:
    """Returns the newest checkpoint of an interrupted job, or else the config's `ckpt_path`."""
    given: str | None = config["ckpt_path"]
    if (job := _job()) is None:
        return given
    at_signals, newest = requeue_checkpoints(config, folder), newest_saved(config, folder)
    began = folder / f".{job}"  # a marker, whose mtime tells this job's checkpoints from older ones
    is_restarted = torchrun.is_restarted() or os.environ.get("SLURM_RESTART_COUNT", "0") != "0"
    is_own = is_restarted and 0 < saved_at(began) < saved_at(newest)
    if not (is_restarted and began.exists()):
        folder.mkdir(parents=True, exist_ok=True)
        rank_zero_only(began.touch)()
    # As in Lightning, any Slurm job resumes a requeue checkpoint, but not once its run has ended.
    is_left = any(saved_at(each) > saved_at(folder / "metrics.json") for each in at_signals)
    if is_own or (is_left and given is None and SLURMEnvironment.detect()):
        rank_zero_only(log.info)("resume:  %s, as this run was interrupted", newest)
        return str(newest)
    if is_restarted:
        rank_zero_only(log.warning)(
            "This job was restarted, but %s holds no checkpoint of it, so it starts over.\n"
            "Set checkpoint_every, and give it a folder that stays the same, such as "
            "hydra.run.dir=outputs/$SLURM_JOB_ID.",
            folder,
        )
    return given


def _job() -> str | None:
    """Returns a name shared by all attempts of a Slurm or torchrun job, or None outside one."""
    for launcher, variable in (("slurm", "SLURM_JOB_ID"), ("torchrun", "TORCHELASTIC_RUN_ID")):
        if variable in os.environ:
            return f"{launcher}_job_{quote(os.environ[variable], safe='')}"
    return None


class RequireOneStart(Callback):
    """Refuses ranks that start at different steps, because nodes found different checkpoints."""

    def on_train_start(self, trainer: Trainer, module: LightningModule) -> None:
        own = torch.tensor(trainer.global_step, device=module.device)
        steps = trainer.strategy.all_gather(own).unique().tolist()
        if len(steps) > 1:
            raise ConfigError(
                f"The ranks would start from different steps: {steps}.\nSet hydra.run.dir to one "
                "folder that all nodes see, and resume with the same ckpt_path on each."
            )
