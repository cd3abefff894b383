"""The private part of Python's `atexit` that a sweep's job needs."""

import atexit


def run_exit_functions() -> None:
    """Run the `atexit` functions, which a forked process skips. Loggers upload files in them."""
    atexit._run_exitfuncs()
