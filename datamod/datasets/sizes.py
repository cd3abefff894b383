"""Refusing work that could not fit in this machine's memory, before it starts."""

import os

from datamod.errors import ConfigError


def require_memory(nbytes: int, what: object, way_out: str) -> None:
    if not hasattr(os, "sysconf"):  # Windows refuses such an allocation by itself
        return
    memory = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if nbytes > memory:
        raise ConfigError(
            f"{what} would take {nbytes / 2**30:,.1f} GiB of memory, and this machine has "
            f"{memory / 2**30:,.1f} GiB.\n{way_out}"
        )
