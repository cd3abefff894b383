"""The command line: `datamod train`, `python -m datamod train` and `train.py`."""

import argparse
import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import hydra
from hydra._internal.utils import get_args_parser
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig

from datamod.config.composition import Composer, conf_dir, register_defaults
from datamod.config.rules import check_run_config
from datamod.config.settings import to_plain
from datamod.errors import ConfigError, Faults, StateError, suggest

_USAGE = """usage: datamod COMMAND [--help]

  train      fit a model on the configured data; `datamod train --help` lists the groups
  inspect    show what a config will feed the model, and check it, without training
  predict    write a finished run's predictions for another file
  cache      list or clear what dataset.cache=true has stored
"""
_COMMANDS = {
    "train": "datamod.cli:train",
    "inspect": "datamod.inspection.command:main",
    "predict": "datamod.training.predict:main",
    "cache": "datamod.datasets.cache.command:main",
}


def main() -> None:
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(_USAGE)
    elif command in _COMMANDS:
        with _as_a_command():
            pkgutil.resolve_name(_COMMANDS[command])(sys.argv[2:])
    else:
        sys.exit(f"{command!r} is not a command. {suggest(command, _COMMANDS)}\n\n{_USAGE}")


@contextmanager
def _as_a_command() -> Iterator[None]:
    """A fault in the settings ends it with a message and status 2."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # for users' own modules
    try:
        yield
    except (ConfigError, StateError) as error:
        print(error, *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2)


@_as_a_command()
def train(arguments: list[str]) -> None:
    """Compose, check, and fit."""
    os.environ.setdefault("HYDRA_FULL_ERROR", "1")  # Hydra would print our errors as tracebacks
    if sys.version_info >= (3, 14):  # its check of help texts refuses one of Hydra 1.3's
        argparse.ArgumentParser._check_help = lambda *_: None
    typed = sys.argv

    def job(config: DictConfig) -> None:
        from datamod.training.run import fit  # only now, as it imports torch

        sys.argv = typed  # Lightning starts the other ranks by repeating the command
        fit(config, Path(HydraConfig.get().runtime.output_dir))

    try:
        register_defaults()
        sys.argv = [typed[0], *_checked(arguments)]
        hydra.main(str(conf_dir()), "config", version_base="1.3")(job)()
    finally:
        sys.argv = typed


def _checked(arguments: list[str]) -> list[str]:
    """The arguments to give Hydra, once every job that they describe has passed the checks."""
    parsed: Any = get_args_parser().parse_intermixed_args(arguments)
    if parsed.shell_completion or parsed.hydra_help:
        return arguments
    folder = Path(parsed.config_path).resolve() if parsed.config_path else None
    composer, faults = Composer(parsed.config_name or "config", folder, parsed.config_dir), Faults()
    overrides = composer.accept(parsed.overrides, faults)
    if not (parsed.help or parsed.cfg or parsed.info):
        sweeps = parsed.multirun or any(each.lower() == "hydra.mode=multirun" for each in overrides)
        for point in composer.points(overrides) if sweeps else [overrides]:
            with faults.collect():
                check_run_config(to_plain(composer.compose(point, as_a_job=True)))
    faults.raise_if_any()
    flags = [each for each in arguments if each not in parsed.overrides]
    return [*overrides, *flags, *([f"--config-path={folder}"] if folder else [])]
