"""`datamod train`: check the arguments, then have Hydra start one run or a sweep."""

import argparse
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from hydra.core.hydra_config import HydraConfig
from hydra.types import RunMode
from omegaconf import DictConfig

from datamod.cli.experiments import add_from_flag, with_experiment
from datamod.cli.help import help_text
from datamod.cli.run_folders import claim_folder
from datamod.compat.hydra import parse_arguments, run_app
from datamod.config.hydra.compose import Composer, conf_dir
from datamod.config.hydra.jobs import check_job, shared_config
from datamod.config.hydra.sources import offering_options
from datamod.config.parse import resolving
from datamod.errors import Faults

_SET_IT = "Set it on the command line."  # advice if a Hydra key's interpolation fails


def main(arguments: list[str]) -> None:
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Hydra would print our errors as tracebacks
    own_flags = add_from_flag(argparse.ArgumentParser(add_help=False, allow_abbrev=False))
    own, arguments = own_flags.parse_known_args(arguments)
    parsed = parse_arguments(arguments)
    if parsed.shell_completion or parsed.hydra_help:
        return _start_hydra(arguments)
    flags = [each for each in arguments if each not in parsed.overrides]
    path = Path(parsed.config_path).resolve() if parsed.config_path else None
    if path:
        flags.append(f"--config-path={path}")
    composer, faults = Composer(parsed.config_name or "config", path, parsed.config_dir), Faults()
    with resolving(_SET_IT):
        given = with_experiment(own.experiment, parsed.overrides, composer)
        overrides = composer.accept(given, faults)
        if parsed.help:
            faults.raise_if_any()
            print(help_text(composer, overrides))
            sys.exit(0)
        if parsed.cfg or parsed.info:
            faults.raise_if_any()
            return _start_hydra([*overrides, *flags])
        is_sweep = False
        with faults.collect():
            config = shared_config(composer, overrides)
            is_sweep = parsed.multirun or config.hydra.mode is RunMode.MULTIRUN
            if not is_sweep:
                check_job(composer, overrides, faults)
    if is_sweep:
        sys.exit(_sweep(composer, overrides, flags, faults))
    faults.raise_if_any()
    with resolving(_SET_IT):
        _, pinned = claim_folder(config, "hydra.run.dir")
    return _start_hydra([*overrides, *pinned, *flags])


def _sweep(composer: Composer, overrides: list[str], flags: list[str], faults: Faults) -> int:
    """Plans and runs a sweep, and returns the exit status."""
    from datamod.sweeps.plan import plan_sweep
    from datamod.sweeps.sweep import run_sweep

    with resolving(_SET_IT):
        plan = plan_sweep(composer, overrides, faults)
        folder, pinned = claim_folder(shared_config(composer, plan.overrides), "hydra.sweep.dir")
    # Hydra 1.4 no longer takes the mode from a group's file, such as those of conf/sweep/.
    arguments = [*plan.overrides, *pinned, *flags, "--multirun"]
    return run_sweep(plan, folder, lambda job: _start_hydra(arguments, job))


def _start_hydra(arguments: list[str], job: Callable[[DictConfig], object] | None = None) -> None:
    with ExitStack() as undo:

        def single_run(config: DictConfig) -> None:
            undo.close()  # Lightning starts the other ranks by repeating sys.argv
            from datamod.training.run import fit  # imported late: it imports torch

            fit(config, Path(HydraConfig.get().runtime.output_dir))

        undo.enter_context(offering_options())
        undo.callback(setattr, sys, "argv", sys.argv)
        sys.argv = [sys.argv[0], *arguments]  # hydra.main reads only sys.argv
        run_app(str(conf_dir()), "config", job or single_run)
