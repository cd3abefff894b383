"""The private part of Python's `atexit` that a sweep's job needs."""

import atexit


def run_exit_functions() -> None:
    """A forked process would end without them, and loggers upload their files in them."""
    atexit._run_exitfuncs()
