"""The parts of a loader that the Accelerate code needs, as it cannot import the loader."""

from collections.abc import Callable
from typing import Any, NamedTuple

from datamod.engine.arguments import ExtraArguments
from datamod.engine.resume.cursor import Cursor
from datamod.engine.routing import Routing


class LoaderParts(NamedTuple):
    """A loader, with access to its private state."""

    loader: Any
    extras: ExtraArguments
    cursor: Cursor
    routing: Callable[[], Routing]
    changed: Callable[..., "LoaderParts"]  # makes a copy with another batch size or other extras
