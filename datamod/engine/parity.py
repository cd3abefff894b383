"""Drawing random numbers exactly when torch's loader does, for a loader that has no seed.

A program that switches loaders then sees the same order and augmentations, and leaves torch's
generator in the same state. `LoaderIterator` calls this from `iter(loader)`.
"""

from torch.utils.data import IterDataPipe

from datamod.engine.lifetime import WorkerSet
from datamod.engine.options import PassOptions
from datamod.randomness.seeding import draw_seed


def draw_at_iter(options: PassOptions, worker_set: WorkerSet) -> bool:
    """Make the random draws of torch's `iter(loader)`, and return whether the pass begins now.

    The pass waits for `next()` if it has state to resume, or the framework has yet to set its
    epoch.
    """
    plan, cursor = options.plan, options.memory.cursor
    announces_late = plan is not None and plan.wants_epoch and cursor.host.announces_after_iter()
    waits = cursor.loaded is not None or announces_late
    # Without workers, torch calls iter(sampler) first. `WorkerSet.executor` then draws the seed.
    if worker_set.base_seed is None and (waits or options.workers):
        if plan is not None and plan.batch_size is None and not waits:
            iter(plan.source)  # torch makes an extra iter(sampler) call before it starts workers
        worker_set.base_seed = draw_seed(options.generator)
        if options.workers and isinstance(options.spec.dataset, IterDataPipe):
            draw_seed(options.generator)  # torch draws a second shared seed, and never uses it
    return not waits
