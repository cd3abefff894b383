"""The keys of the loader group."""

import multiprocessing
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal

from datamod.config.schema.base import Count, NonNegative, Options, Whole
from datamod.config.value_types import Callback
from datamod.errors import conflict, show, suggest


@dataclass
class LoaderOptions(Options):
    """Times the first batches, and starts workers only where they help."""

    batch_size: Count | Literal["none"] | None = None
    shuffle: bool | None = None
    drop_last: bool | None = None
    num_workers: Whole | Literal["auto"] = "auto"
    worker_safe: bool | None = None
    prefetch_factor: Count | None = None
    persistent_workers: bool = True
    timeout: NonNegative = 0
    worker_init_fn: Callback = None
    multiprocessing_context: Any = None
    in_order: bool = True
    backend: Literal["auto", "inline", "thread", "process"] = "auto"
    on_error: Literal["raise", "skip"] = "raise"
    pin_memory: bool | None = None  # unset, it is true under a Trainer on CUDA
    pin_memory_device: str = ""
    device: Any = None
    resident: bool = False
    seed: int | None = None
    rank: Whole | None = None
    world_size: Count | None = None
    equal_steps: bool | None = None
    eval_batch_size: Count | None = None

    def faults(self, key: str) -> Iterator[str]:
        is_half_set = (self.rank is None) != (self.world_size is None)
        if is_half_set or (self.rank or 0) >= (self.world_size or 1):
            yield conflict(
                f"loader.rank={show(self.rank)} does not fit "
                f"loader.world_size={show(self.world_size)}",
                "Set both, with the rank below the world size, or leave both to the Trainer",
            )
        if self.batch_size == "none" and self.eval_batch_size is not None:
            yield conflict(
                "loader.batch_size=none turns batching off, but "
                f"loader.eval_batch_size={self.eval_batch_size} needs batches",
                "Remove one of them",
            )
        context, methods = self.multiprocessing_context, multiprocessing.get_all_start_methods()
        if context not in (None, *methods) and not hasattr(context, "Process"):
            yield (
                f"Wrong value: loader.multiprocessing_context={show(context)}.\n"
                f"{suggest(context, methods)}"
            )
