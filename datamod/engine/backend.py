"""Choosing a loader's backend: inline (in the calling thread), worker threads or processes.

The choice depends on whether batches can be gathered, that is, read from arrays with one indexing
call for each column.
"""

from collections.abc import Callable
from typing import NamedTuple

from datamod.compat.lightning import only_seeds
from datamod.engine.fetch.gather import compile_gather
from datamod.engine.messages import FetchSpec
from datamod.errors import ConfigError
from datamod.sources.columns import NotArrays

# Below this size, gathering a batch costs the main process less than receiving it from a worker.
_INLINE_GATHER_BYTES = 1 << 20
_USUAL_BATCH = 64  # assumed where the batch size is unknown


class Backend(NamedTuple):
    """Where batches are made, and the reason for that choice."""

    name: str  # "inline", "thread", "process" or "tuned"
    why: str
    obstacle: str | None  # why batches cannot be gathered from arrays; None if they can


def choose_backend(
    spec: FetchSpec, backend: str, workers: int, init: Callable[[int], object] | None
) -> Backend:
    """Resolve the `backend` argument for a fixed number of workers. `init` is worker_init_fn."""
    try:
        gather, obstacle = compile_gather(spec), None
    except (NotArrays, ConfigError) as reason:
        gather, obstacle = None, str(reason)
    if not workers:
        return Backend("inline", "num_workers=0", obstacle)
    if backend != "auto":
        return Backend(backend, f"backend={backend}", obstacle)
    if gather is None:
        return Backend("process", f"num_workers={workers}", obstacle)
    if spec.transform is not None:
        return Backend("process", "the batch transform can run ahead", obstacle)
    # Lightning's own function only seeds generators, and a gather draws from none.
    if init is not None and not only_seeds(init):
        return Backend("process", "worker_init_fn must run", obstacle)
    if gather.on_disk:
        return Backend("process", "memory-mapped data may have to wait for the disk", obstacle)
    if gather.row_bytes * (spec.batch_size or _USUAL_BATCH) > _INLINE_GATHER_BYTES:
        return Backend("process", "batches are large enough to be worth gathering ahead", obstacle)
    return Backend("inline", "gathering a batch this small is faster than any hand-over", obstacle)


def tuned_backend(fixed: Backend, can_start: bool) -> Backend:
    """The backend for `num_workers="auto"`: "tuned" in place of "process", if workers can start."""
    if fixed.name != "process":
        return fixed
    if not can_start:
        why = "num_workers=auto starts workers on this system only with multiprocessing_context"
        return Backend("inline", why, fixed.obstacle)
    return Backend("tuned", "num_workers=auto", fixed.obstacle)
