"""Paths that have yet to prove themselves on a GPU. Any of them may go, so none has a key."""

import os

from datamod.errors import ConfigError, suggest

VARIABLE = "DATAMOD_EXPERIMENTS"
NAMES = ("copy_thread", "locked_slots", "resident_runs", "timed_steps", "one_kernel", "gpu_jpeg")


def is_on(name: str) -> bool:
    listed = os.environ.get(VARIABLE, "").replace(",", " ").split()
    for each in listed:
        if each not in NAMES:
            raise ConfigError(f"{VARIABLE} has the unknown name {each!r}.\n{suggest(each, NAMES)}")
    return name in listed
