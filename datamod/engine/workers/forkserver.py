"""Makes a fork server ignore SIGTERM and reseed its children. Only the server imports it, last."""

import os
import signal

import numpy as np
import torch

_SERVER = os.getpid()
# If a SIGTERM to the whole job ended the server, its workers would seem dead. The server still
# exits when its parent does.
_ON_SIGTERM = signal.signal(signal.SIGTERM, signal.SIG_IGN)


def _reseed() -> None:
    """Reseed a child of the server, which may be a user's process and must not share draws."""
    if os.getppid() == _SERVER:
        signal.signal(signal.SIGTERM, _ON_SIGTERM)
        np.random.seed()
        torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
