"""The access to a loader's private state that the rest of this package needs."""

import copy
from dataclasses import replace
from typing import Any

from datamod.compat.torch import set_past_guard
from datamod.engine.core import LoaderCore, core_of
from datamod.engine.resume.cursor import Cursor
from datamod.engine.routing import Routing


class LoaderParts:
    """A `DataLoader`, with its extra arguments and its cursor."""

    def __init__(self, loader: Any) -> None:  # importing `DataLoader` would be a cycle
        self.loader, self._core = loader, core_of(loader)
        self.extras, self.cursor = self._core.extras, self._core.memory.cursor

    def routing(self) -> Routing:
        """Return the decisions that follow from the loader's current attributes."""
        return self._core.routing(self.loader)

    def changed(self, batch_size: int | None = None, **changes: Any) -> "LoaderParts":
        """Return a fresh copy of the loader, with another batch size or other extra arguments."""
        loader, core = self.loader, self._core
        twin, source = copy.copy(loader), core.unwrapped_source(loader)
        if batch_size is not None:
            source = copy.copy(source)
            source.batch_size = batch_size
            set_past_guard(twin, "batch_size", batch_size)
        if core.handle is not None and loader.sampler is core.handle:
            set_past_guard(twin, "sampler", core.handle.sampler)
        set_past_guard(twin, "sampler" if loader.batch_sampler is None else "batch_sampler", source)
        for name, value in changes.items():
            if name in vars(loader) and vars(loader)[name] is getattr(self.extras, name):
                vars(twin)[name] = value  # otherwise a subclass has that name for its own use
        extras = replace(self.extras, **changes)
        cursor = self.cursor if core.shares_cursor else Cursor(self.cursor.host)
        twin_core = LoaderCore(twin, extras, cursor, core.shares_cursor, core.batches_itself)
        vars(twin).update(_datamod=twin_core)
        return LoaderParts(twin)
