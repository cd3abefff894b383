"""`datamod train`: check the arguments, then have Hydra start one run or a sweep."""

import argparse
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from datamod.cli.run_folders import claim_folder
from datamod.config.hydra.compose import Composer, conf_dir
from datamod.errors import Faults
from datamod.sweeps.plan import check_job, plan_sweep, resolving, shared_config
from datamod.sweeps.plugins import naming_missing_plugins


def main(arguments: list[str]) -> None:
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Hydra would print our errors as tracebacks
    if sys.version_info >= (3, 14):  # its check of help texts refuses one of Hydra 1.3's
        argparse.ArgumentParser._check_help = lambda *_: None
    parsed: Any = get_args_parser().parse_intermixed_args(arguments)
    path = Path(parsed.config_path).resolve() if parsed.config_path else None
    flags = [each for each in arguments if each not in parsed.overrides]
    flags += [f"--config-path={path}"] if path else []
    composer, faults = Composer(parsed.config_name or "config", path, parsed.config_dir), Faults()
    if parsed.shell_completion or parsed.hydra_help:
        return _start_hydra(arguments)
    with naming_missing_plugins(), resolving():
        overrides = composer.accept(parsed.overrides, faults)
        if parsed.help or parsed.cfg or parsed.info:
            faults.raise_if_any()
            return _start_hydra([*overrides, *flags])
        with faults.collect():
            config = shared_config(composer, overrides)
            sweeps = parsed.multirun or config.hydra.mode is RunMode.MULTIRUN
            if sweeps:
                plan = plan_sweep(composer, overrides, faults)
                config = shared_config(composer, overrides := plan.overrides)
            else:
                check_job(composer, overrides, faults)
        faults.raise_if_any()
        folder, pinned = claim_folder(config, "hydra.sweep.dir" if sweeps else "hydra.run.dir")
    arguments = [*overrides, *pinned, *flags]
    if not sweeps:
        return _start_hydra(arguments)
    from datamod.sweeps.sweep import run_sweep

    sys.exit(run_sweep(plan, folder, lambda job: _start_hydra(arguments, job)))


def _start_hydra(arguments: list[str], job: Callable[[DictConfig], Any] | None = None) -> None:
    typed = sys.argv

    def single_run(config: DictConfig) -> None:
        from datamod.training.run import fit  # only now, as it imports torch

        sys.argv = typed  # Lightning starts the other ranks by repeating the command
        fit(config, Path(HydraConfig.get().runtime.output_dir))

    try:
        sys.argv = [typed[0], *arguments]
        hydra.main(str(conf_dir()), "config", version_base="1.3")(job or single_run)()
    finally:
        sys.argv = typed
