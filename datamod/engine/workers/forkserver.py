"""Imported only by a fork server, after the libraries that it preloads."""

import os

import numpy as np
import torch

_SERVER = os.getpid()


def _reseed() -> None:
    """The server may also start the user's own processes, which must not share their draws."""
    if os.getppid() == _SERVER:
        np.random.seed()
        torch.default_generator.seed()


os.register_at_fork(after_in_child=_reseed)
