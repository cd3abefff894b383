"""`datamod resume`: carry on a run in its own folder, with its own settings."""

import os
from pathlib import Path
from typing import Any

from hydra.core.hydra_config import HydraConfig
from omegaconf import OmegaConf

from datamod.aliases import Config
from datamod.cli.saved_runs import SavedRun, parser_for
from datamod.config.hydra.compose import Composer
from datamod.config.hydra.jobs import enter_hydra
from datamod.config.rules import check_run_config
from datamod.errors import ConfigError


def main(arguments: list[str]) -> None:
    given = parser_for("resume", __doc__, "trainer.max_epochs=30").parse_intermixed_args(arguments)
    overrides = given.overrides
    if "LOCAL_RANK" in os.environ:  # Lightning adds these when it starts the other ranks
        overrides = [each for each in overrides if not each.startswith("hydra.")]
    run = SavedRun(given.run)
    run.trained["ckpt_path"] = None
    config = run.config_with(overrides)
    check_run_config(config)

    from datamod.training.checkpoints.resuming import newest_checkpoint
    from datamod.training.run import fit

    config["ckpt_path"] = config["ckpt_path"] or newest_checkpoint(config, run.folder)
    if config["ckpt_path"] is None:
        raise ConfigError(
            f"{run.folder} has no checkpoints/last.ckpt of its latest run.\nStart that run again; "
            "or if it saved elsewhere, add ckpt_path."
        )
    enter_hydra(config, _hydra_in(run.folder))
    fit(config, run.folder)


def _hydra_in(folder: Path) -> Config:
    """Returns Hydra's own settings, such that the log goes on in the run's train.log."""
    Composer().compose([], as_a_job=True)
    own: Any = OmegaConf.to_container(HydraConfig.get())
    own["runtime"]["output_dir"] = str(folder.absolute())
    return own
