"""All that the engine knows of Lightning's Trainer, which it finds on the call stack.

Lightning tells a loader next to nothing, yet it skips validation after a short epoch, reads ahead
of a loader with no length, throws iterators away, and does not always continue the epoch that it
restores. The tests resume a real Trainer from every kind of checkpoint to hold this file true.
"""

import sys
from types import FrameType
from typing import Any, NamedTuple

_PACKAGES = ("lightning.pytorch.", "pytorch_lightning.")


class Caller(NamedTuple):
    in_trainer: bool = False
    loop: Any = None  # the fit loop, unless it is validating
    fetches: bool = False  # it reads for training, as opposed to a callback that takes a look
    sets_up: bool = False  # its counters may not be restored yet


def caller() -> Caller:
    frame: FrameType | None = sys._getframe(1)
    found, validates = Caller(), False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        if module.startswith(_PACKAGES):
            found = found._replace(in_trainer=True)
            validates |= module.endswith("evaluation_loop")
            if module.endswith("utilities.combined_loader"):
                found = found._replace(fetches=True)
            if module.endswith("loops.fit_loop") and not validates:
                sets_up = frame.f_code.co_name == "setup_data"
                return found._replace(loop=frame.f_locals["self"], sets_up=sets_up)
        frame = frame.f_back
    return Caller(found.in_trainer)


def epoch_number(loop: Any) -> int:
    return int(loop.epoch_progress.current.processed)


def trained_in_all(loop: Any) -> int:
    return int(loop.epoch_loop.batch_progress.total.processed)


def trained_in_epoch(loop: Any) -> int:
    return int(loop.epoch_loop.batch_progress.current.processed)


def epoch_limit(loop: Any) -> float:
    """The most batches that Lightning takes from one pass."""
    limit = loop.trainer.limit_train_batches
    return float(limit if isinstance(limit, int) else loop.max_batches)


def move_to_step(loop: Any, step: int) -> None:
    current, change = loop.epoch_loop.batch_progress.current, step - trained_in_epoch(loop)
    for counter in ("ready", "started", "processed", "completed"):
        setattr(current, counter, getattr(current, counter) + change)


def withheld_state(loop: Any) -> Any:
    """The loader's state in a checkpoint from an epoch's end, which Lightning never hands over."""
    states = getattr(loop, "_combined_loader_states_to_load", [])
    return states[0] if len(states) == 1 and getattr(loop, "is_resuming", False) else None
