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
    """The rows in each rank's batch, or `none` for no batching. Unset, 32."""
    shuffle: bool | None = None
    """Whether `sampler=auto` shuffles. Unset, it does."""
    drop_last: bool | None = None
    """Leave out a short last batch in training."""
    num_workers: Whole | Literal["auto"] = "auto"
    """A number, or `auto` to start workers if they help."""
    worker_safe: bool | None = None
    """`true` promises that your dataset, transforms and collate may be copied into the workers of
    `auto`; `false` starts none. Unset, each one's `worker_safe` attribute decides."""
    prefetch_factor: Count | None = None
    """The batches that each worker reads ahead."""
    persistent_workers: bool = True
    """Keep the workers between epochs."""
    timeout: NonNegative = 0
    """Seconds to wait for a worker's batch before an error; 0 for no limit."""
    worker_init_fn: Callback = None
    """A callable, given each worker's number as it starts."""
    multiprocessing_context: Any = None
    """How workers are started: `fork`, `forkserver` or `spawn`."""
    in_order: bool = True
    """Accepted, but batches always come in order."""
    backend: Literal["auto", "inline", "thread", "process"] = "auto"
    """What reads the samples: `auto`, `inline`, `thread` or `process`. Random draws in threads are
    not reproducible."""
    on_error: Literal["raise", "skip"] = "raise"
    """`raise`, or `skip` samples that raise or are None, until an epoch has lost both over 100 and
    over 5%."""
    pin_memory: bool | None = None
    """Copy batches to pinned memory. Unset, true under a Trainer on CUDA."""
    pin_memory_device: str = ""
    """As in torch."""
    device: Any = None
    """Deliver batches on this device, one ahead, and run batch transforms there. `auto` is the
    Trainer's."""
    resident: bool = False
    """Copy a dataset of arrays to `device` once, and gather from that copy."""
    seed: int | None = None
    """Seeds the order and the augmentation. Unset, the root key."""
    rank: Whole | None = None
    """This process's rank. Set it with `world_size`, or leave both to the Trainer."""
    world_size: Count | None = None
    """The number of ranks that share each epoch."""
    equal_steps: bool | None = None
    """Keep the ranks at one step where their data ends at different ones, with fillers in
    evaluation. Unset, the Trainer's strategy decides."""
    eval_batch_size: Count | None = None
    """The batch size for validation, the test and prediction. Unset, training's."""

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
