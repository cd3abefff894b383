"""The command line: `datamod train`, `python -m datamod train` and `train.py`."""

import os
import pkgutil
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from datamod import __version__
from datamod.config.urls import require_no_typed_secrets
from datamod.errors import ConfigError, StateError, suggest

_USAGE = """usage: datamod COMMAND [--help]
       datamod --version

  train      fit a model on the configured data; `datamod train --help` lists the groups
  inspect    show what a config will feed the model, and check it, without training
  prepare    index shards and fill the cache before training, here or on a cluster
  resume     carry on a run in its own folder, with its own settings
  test       score a run's model on one of its splits, or on new files
  predict    write a run's predictions for one of its splits, or for new files
  trace      list the rows that one of a run's steps was trained on, and show its batch
  suspects   list a run's training rows whose labels may be wrong
  cache      list or clear what dataset.cache=true has stored
"""
_COMMANDS = {
    "train": "datamod.cli.commands.train:main",
    "inspect": "datamod.cli.commands.inspect:main",
    "prepare": "datamod.cli.commands.prepare:main",
    "resume": "datamod.cli.commands.resume:main",
    "test": "datamod.cli.commands.test:main",
    "predict": "datamod.cli.commands.predict:main",
    "trace": "datamod.cli.commands.trace:main",
    "suspects": "datamod.cli.commands.suspects:main",
    "cache": "datamod.cli.commands.cache:main",
}
_MEANT = {"fit": "train", "eval": "test", "evaluate": "test", "validate": "test"}


def main() -> None:
    with _as_a_command():
        require_no_typed_secrets(sys.argv[1:])
    command = sys.argv[1] if len(sys.argv) > 1 else "--help"
    if command in ("-h", "--help"):
        print(_USAGE)
    elif command == "--version":
        print(f"datamod {__version__}")
    elif command in _COMMANDS:
        with _as_a_command():
            pkgutil.resolve_name(_COMMANDS[command])(sys.argv[2:])
    else:
        advice = suggest(_MEANT.get(command, command), _COMMANDS)
        if "=" in command or command == "-m":
            advice = f"Did you mean datamod train {shlex.join(sys.argv[1:])}?"
        print(f"{command!r} is not a command. {advice}\n\n{_USAGE}", file=sys.stderr)
        sys.exit(2)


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
        require_no_typed_secrets(arguments)
    if arguments and arguments[0] in _COMMANDS:
        print(f"train.py only trains.\nRun: datamod {shlex.join(arguments)}", file=sys.stderr)
        sys.exit(2)
    with _as_a_command():
        pkgutil.resolve_name(_COMMANDS["train"])(arguments)
