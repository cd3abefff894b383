"""The command line: `datamod train`, `python -m datamod train` and `train.py`."""

import os
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from datamod.errors import ConfigError, StateError, suggest

_USAGE = """usage: datamod COMMAND [--help]

  train      fit a model on the configured data; `datamod train --help` lists the groups
  inspect    show what a config will feed the model, and check it, without training
  predict    write a finished run's predictions for another file
  cache      list or clear what dataset.cache=true has stored
"""
_COMMANDS = {
    "train": "datamod.cli.commands.train:main",
    "inspect": "datamod.cli.commands.inspect:main",
    "predict": "datamod.cli.commands.predict:main",
    "cache": "datamod.cli.commands.cache:main",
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


def train(arguments: list[str]) -> None:
    """What train.py runs."""
    with _as_a_command():
        pkgutil.resolve_name(_COMMANDS["train"])(arguments)
