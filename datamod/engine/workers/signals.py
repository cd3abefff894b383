"""Making workers ignore signals sent to a whole job, as by Slurm, so the parent handles them."""

import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager


def _named(names: str) -> set[int]:
    return {getattr(signal, name) for name in names.split() if hasattr(signal, name)}


_NOTICES = _named("SIGUSR1 SIGUSR2")  # Slurm's requeue signals; the parent may set a handler later
_FATAL = _named("SIGSEGV SIGBUS SIGFPE SIGILL")
_TIMERS = _named("SIGALRM SIGVTALRM SIGPROF")  # only the worker's own timers raise these


def handled_signals() -> set[int]:
    """The signals that this process handles, and that its workers must therefore ignore."""
    handled = {number for number in signal.valid_signals() if callable(signal.getsignal(number))}
    return (handled | _NOTICES) - _TIMERS


@contextmanager
def held_back(numbers: set[int]) -> Iterator[None]:
    """Block these signals. A process started meanwhile unblocks them in `leave_to_parent`."""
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
    """In a worker, ignore the signals that the parent handles.

    Handlers inherited from a trainer would checkpoint the worker's stale copy of the model. And a
    parent that handles SIGTERM may need further batches before it can save and stop.
    """
    signal.set_wakeup_fd(-1)  # or an event loop in the parent would receive the worker's signals
    for number in numbers | handled_signals():
        # Not SIG_IGN, which the programs that a dataset runs would inherit.
        signal.signal(number, signal.SIG_DFL if number in _FATAL else lambda *_: None)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if sys.platform != "win32":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, numbers)
