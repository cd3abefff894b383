"""Imported only by a fork server, after the libraries that it preloads."""

import os
import signal

import numpy as np
import torch

_SERVER = os.getpid()
# If a signal to the whole job ended it, its workers would pass for dead. It ends with its parent.
_ON_SIGTERM = signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _reseed() -> None:
    """The server may also start the user's own processes, which must not share their draws."""
    if os.getppid() == _SERVER:
        signal.signal(signal.SIGTERM, _ON_SIGTERM)
        np.random.seed()
        torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
