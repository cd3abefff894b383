"""Lets a process that torchrun has restarted recover values from its first attempt."""

import hashlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

from filelock import FileLock


def from_first_attempt(name: str, make: Callable[[], str]) -> str:
    """Returns what `make` gave when any rank of this node and command first asked for `name`."""
    if not (error_file := os.environ.get("TORCHELASTIC_ERROR_FILE")):
        return make()
    agent_folder = Path(error_file).parents[2]  # holds attempt_N/RANK/error.json
    command = hashlib.sha256(repr(sys.argv).encode()).hexdigest()[:16]
    note = agent_folder / f"datamod_{command}_{name}"
    with FileLock(f"{note}.lock"):
        if not note.exists():
            note.write_text(make(), "utf-8")
        return note.read_text("utf-8")


def is_restarted() -> bool:
    """Returns whether torchrun has started this rank before.

    TORCHELASTIC_RESTART_COUNT stays 0 on a node that restarts because another one has failed.
    """
    pid = str(os.getpid())
    return from_first_attempt(f"pid_{os.environ.get('LOCAL_RANK')}", lambda: pid) != pid
