"""The points at which a loader meets Lightning and Accelerate, so that `loader.py` names neither.

Neither framework has a protocol for other loaders. Lightning is found on the call stack, and some
of Accelerate's functions are patched once the program has imported Accelerate.
"""

from contextlib import suppress
from typing import Any

from datamod.compat import accelerate
from datamod.engine.core import core_of
from datamod.engine.hosts.accelerate.handover import Handover
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.engine.hosts.base import Host
from datamod.engine.hosts.lightning import LightningHost, join_set_up
from datamod.engine.resume.dataset_state import stateful_parts
from datamod.errors import StateError


class FrameworkHooks:
    """A base class of `DataLoader`, with the attributes that Accelerate's `prepare` reaches."""

    _is_accelerate_prepared = accelerate.NotPrepared()

    def _datamod_handover(self) -> Handover:
        return Handover(LoaderParts(self))


def default_host() -> Host:
    """Return the host of a new loader, which acts as a plain loop unless a Trainer reads it."""
    return LightningHost()


def after_init() -> None:
    """Called when a loader has been built."""
    accelerate.connect()


def before_len() -> None:
    """Called by `len(loader)`, which is the first thing that a framework asks."""
    accelerate.connect()  # Accelerate may have been imported since the loader was built
    join_set_up(_gave_filler, is_opening=False)


def before_iter(loader: Any) -> None:
    """Called by `iter(loader)`. It loads any state that Lightning has restored but withheld."""
    for owner, state in join_set_up(_gave_filler, is_opening=True):
        if owner is loader and _needs_state(loader):
            with suppress(StateError):  # between epochs, Lightning lets a run go on with other data
                loader.load_state_dict(state)


def _needs_state(loader: Any) -> bool:
    """Whether a loader's next epoch depends on saved state that nothing has given it yet."""
    core = core_of(loader)
    plan = core.plan(loader)
    has_state = next(stateful_parts(loader.dataset), None) is not None
    has_state |= plan is not None and plan.stateful_sampler() is not None
    return core.memory.cursor.loaded is None and (has_state or core.extras.seed is not None)


def _gave_filler(loader: object, step: int) -> bool:
    """Like `DataLoader.is_filler`, but it takes any loader, and does not silence the warning."""
    return isinstance(loader, FrameworkHooks) and step in core_of(loader).memory.fillers.steps
