"""Noticing that Lightning's Trainer is the consumer.

Lightning tells a loader nothing, yet it skips validation after a short epoch, reads one batch
ahead of a loader with no length, and does not always continue the epoch that it restores.
"""

import sys
from types import FrameType
from typing import Any


def fit_loop() -> Any:
    """Lightning's fit loop, if the caller is being run by it for training; otherwise None."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        package, _, module = frame.f_globals.get("__name__", "").rpartition(".loops.")
        if package in ("lightning.pytorch", "pytorch_lightning"):
            if module == "evaluation_loop":
                return None
            if module == "fit_loop":
                return frame.f_locals.get("self")
        frame = frame.f_back
    return None
