"""The command line: `datamod train`, `python -m datamod train` and `train.py`."""

import os
import pkgutil
import re
import select
import shlex
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from datamod.config.urls import require_no_typed_secrets
from datamod.errors import ConfigError, StateError, suggest
from datamod.version import __version__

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
_COMMANDS = re.findall(r"^  (\w+)", _USAGE, re.MULTILINE)  # each is a module in commands/
_BROKEN_PIPE = 141  # the exit code that a shell reports for a command killed by SIGPIPE
_MEANT = {"fit": "train", "eval": "test", "evaluate": "test", "validate": "test"}  # suggestions


def main() -> None:
    """Runs the command that sys.argv names."""
    with _as_a_command():
        require_no_typed_secrets(sys.argv[1:])
        _dispatch(sys.argv[1] if len(sys.argv) > 1 else "--help")


def _dispatch(command: str) -> None:
    if command in ("-h", "--help"):
        print(_USAGE)
    elif command == "--version":
        print(f"datamod {__version__}")
    elif command in _COMMANDS:
        pkgutil.resolve_name(f"datamod.cli.commands.{command}:main")(sys.argv[2:])
    else:
        advice = suggest(_MEANT.get(command, command), _COMMANDS)
        if "=" in command or command == "-m":
            advice = f"Did you mean datamod train {shlex.join(sys.argv[1:])}?"
        print(f"{command!r} is not a command. {advice}\n\n{_USAGE}", file=sys.stderr)
        sys.exit(2)


@contextmanager
def _as_a_command() -> Iterator[None]:
    """Exits with a message and code 2 on a config or state error; quietly on a closed stdout."""
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())  # so that users' own modules can be imported
    try:
        yield
        sys.stdout.flush()
    except BrokenPipeError:
        if not _has_lost_its_reader():  # then it is another pipe, such as a worker's
            raise
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # stdout is flushed at exit
        sys.exit(_BROKEN_PIPE)
    except (ConfigError, StateError) as error:
        print(error, *getattr(error, "__notes__", []), sep="\n", file=sys.stderr)
        sys.exit(2)


def _has_lost_its_reader() -> bool:
    """Returns whether stdout is a pipe whose other end is closed, as after `| head`."""
    if sys.platform == "win32":
        return False
    (poll := select.poll()).register(1, select.POLLERR)
    return bool(poll.poll(0))


def train(arguments: list[str]) -> None:
    """Runs `datamod train` for train.py."""
    with _as_a_command():
        require_no_typed_secrets(arguments)
        if arguments and arguments[0] in _COMMANDS:
            raise ConfigError(f"train.py only trains.\nRun: datamod {shlex.join(arguments)}")
        pkgutil.resolve_name("datamod.cli.commands.train:main")(arguments)
