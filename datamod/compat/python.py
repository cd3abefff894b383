"""The private parts of Python and NumPy that datamod relies on."""

import sys
import threading
from multiprocessing.reduction import ForkingPickler
from types import FrameType
from typing import Any

import numpy as np

# How to pickle the types that were registered with multiprocessing. It is the live table.
MULTIPROCESSING_REDUCERS: dict[type, Any] = ForkingPickler._extra_reducers  # type: ignore[attr-defined]


def forkserver_preloads() -> list[str]:
    """The modules that a fork server would import if it started now."""
    from multiprocessing import forkserver

    return list(forkserver._forkserver._preload_modules)  # type: ignore[attr-defined]


def current_frame(thread: threading.Thread) -> FrameType | None:
    return sys._current_frames().get(thread.ident or 0)


def bit_generator(generator: np.random.Generator | np.random.RandomState) -> np.random.BitGenerator:
    if isinstance(generator, np.random.Generator):
        return generator.bit_generator
    return generator._bit_generator
