"""Signals that are sent to a whole job, as by Slurm or a terminal, are the parent's to handle."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def _named(names: str) -> set[int]:
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}


_NOTICES = _named("SIGUSR1 SIGUSR2")  # of a requeue; the parent may set its handler only later
_FATAL = _named("SIGSEGV SIGBUS SIGFPE SIGILL")
_TIMERS = _named("SIGALRM SIGVTALRM SIGPROF")  # only the worker's own code sets these off


def handled_signals() -> set[int]:
    """Those that a worker of this process must leave to it."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    return (handled | _NOTICES) - _TIMERS


@contextmanager
def held_back(numbers: set[int]) -> Iterator[None]:
    """A process that starts meanwhile gets them only once it calls `leave_to_parent`."""
    if sys.platform == "win32":
        yield
        return
    before = signal.pthread_sigmask(signal.SIG_BLOCK, [])
    try:
        signal.pthread_sigmask(signal.SIG_BLOCK, numbers)
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def leave_to_parent(numbers: set[int]) -> None:
    """A forked trainer's handlers would save its stale copy of the model.

    A parent that handles SIGTERM may need further batches before it can save and stop.
    """
    signal.set_wakeup_fd(-1)  # through which an event loop in the parent would hear them
    for number in numbers | handled_signals():
        # Not SIG_IGN, which the programs that a dataset runs would inherit.
        signal.signal(number, signal.SIG_DFL if number in _FATAL else lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
