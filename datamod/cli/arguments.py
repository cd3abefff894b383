"""The arguments of the commands that compose one config without starting Hydra."""

import argparse
from pathlib import Path

from datamod.cli.experiments import add_from_flag, with_experiment
from datamod.config.hydra.compose import Composer
from datamod.errors import ConfigError


def add_config_flags(parser: argparse.ArgumentParser) -> None:
    """Adds --from, and Hydra's flags for finding configs."""
    add = add_from_flag(parser).add_argument
    add("--config-dir", "-cd", metavar="FOLDER", help="a further folder of configs")
    add("--config-path", "-cp", type=Path, metavar="FOLDER", help="in place of datamod's conf/")
    add("--config-name", "-cn", default="config", metavar="NAME", help="the config to start from")
    add("--multirun", "-m", action="store_true", help=argparse.SUPPRESS)


def composer_for(command: str, parsed: argparse.Namespace) -> Composer:
    """Returns the `Composer` for the flags, adds --from to `parsed.overrides`, refuses a sweep."""
    if parsed.config_dir is not None and not Path(parsed.config_dir).is_dir():
        raise ConfigError(f"--config-dir {parsed.config_dir} is not a folder.\nCheck its path.")
    folder = parsed.config_path.resolve() if parsed.config_path else None
    composer = Composer(parsed.config_name, folder, parsed.config_dir)
    parsed.overrides = with_experiment(parsed.experiment, parsed.overrides, composer)
    swept = [
        each.input_line for each in composer.parse(parsed.overrides) if each.is_sweep_override()
    ]
    if parsed.multirun or swept:
        raise ConfigError(
            f"{'--multirun' if parsed.multirun else swept[0]} asks for a sweep, but datamod "
            f"{command} takes one point.\nGive each key one value, and {command} the points one "
            "by one."
        )
    return composer
