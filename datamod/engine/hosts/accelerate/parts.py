"""What Accelerate's side is given of a loader, which it must not import."""

from collections.abc import Callable
from typing import Any, NamedTuple

from datamod.engine.arguments import ExtraArguments
from datamod.engine.resume.cursor import Cursor
from datamod.engine.routing import Routing


class LoaderParts(NamedTuple):
    loader: Any
    extras: ExtraArguments
    cursor: Cursor
    routing: Callable[[], Routing]
    changed: Callable[..., "LoaderParts"]  # of a copy with another batch size, or other extras
