"""The points at which a loader meets Lightning and Accelerate, so that `loader.py` names neither.

Neither framework has a protocol for other loaders. Lightning is found on the call stack, and some
of Accelerate's functions are patched once the program has imported Accelerate.
"""

from datamod.compat import accelerate
from datamod.engine.core import core_of
from datamod.engine.hosts.accelerate.handover import Handover
from datamod.engine.hosts.accelerate.parts import LoaderParts
from datamod.engine.hosts.base import Host
from datamod.engine.hosts.lightning import LightningHost, join_set_up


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


def before_iter() -> None:
    """Called by `iter(loader)`."""
    join_set_up(_gave_filler, is_opening=True)


def _gave_filler(loader: object, step: int) -> bool:
    """Like `DataLoader.is_filler`, but it takes any loader, and does not silence the warning."""
    return isinstance(loader, FrameworkHooks) and step in core_of(loader).memory.fillers.steps
