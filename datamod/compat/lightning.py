"""All that the engine knows of Lightning's Trainer, which it finds on the call stack.

Lightning tells a loader next to nothing, yet it skips validation after a short epoch, reads ahead
of a loader with no length, throws iterators away, and does not always continue the epoch that it
restores. The tests resume a real Trainer from every kind of checkpoint to hold this file true.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

_TRAINERS = ("lightning.pytorch.", "pytorch_lightning.")
_FABRICS = ("lightning.fabric.", "lightning_fabric.")


class Caller(NamedTuple):
    in_trainer: bool = False
    in_fabric: bool = False
    loop: Any = None  # the fit loop, unless it is validating
    fetches: bool = False  # it reads for training, as opposed to a callback that takes a look
    sets_up: bool = False  # its counters may not be restored yet


def caller() -> Caller:
    frame: FrameType | None = sys._getframe(1)
    in_trainer = in_fabric = validates = fetches = False
    while frame is not None:
        module = str(frame.f_globals.get("__name__"))
        in_fabric |= module.startswith(_FABRICS)
        if module.startswith(_TRAINERS):
            in_trainer = True
            validates |= module.endswith("evaluation_loop")
            fetches |= module.endswith("utilities.combined_loader")
            if module.endswith("loops.fit_loop") and not validates:
                sets_up = frame.f_code.co_name == "setup_data"
                return Caller(True, in_fabric, frame.f_locals["self"], fetches, sets_up)
        frame = frame.f_back
    return Caller(in_trainer, in_fabric)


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


def has_one_loader(loop: Any) -> bool:
    return len(loop._combined_loader.flattened) == 1


def lets_loaders_run_out(loop: Any) -> bool:
    return bool(loop._combined_loader._mode == "max_size") and not has_one_loader(loop)


def shift_step(loop: Any, change: int) -> None:
    if trained_in_epoch(loop):
        current = loop.epoch_loop.batch_progress.current
        for counter in ("ready", "started", "processed", "completed"):
            setattr(current, counter, getattr(current, counter) + change)


def mend_counters(loop: Any) -> None:
    """At the start of a resumed epoch, put right two counts that would each cost an epoch."""
    epochs = loop.epoch_progress
    # After a last-batch checkpoint it begins an epoch without counting it, which spoils the next
    # checkpoint.
    if loop.restarted_mid_epoch and epochs.total.started == epochs.total.processed:
        epochs.increment_ready()
        epochs.increment_started()
    # A checkpoint from an epoch's very start still has the batch count of the epoch before.
    if loop.restarted_on_epoch_start and epochs.total.started == epochs.total.processed:
        loop.epoch_loop.batch_progress.reset_on_run()


def withheld_state(loop: Any, is_mine: Callable[[Any], bool]) -> Any:
    """A loader's state in a checkpoint from an epoch's end, which Lightning never hands over."""
    states = loop._combined_loader_states_to_load if loop.is_resuming else []
    loaders = [each for each in loop._combined_loader.flattened if hasattr(each, "state_dict")]
    return next((state for loader, state in zip(loaders, states) if is_mine(loader)), None)
