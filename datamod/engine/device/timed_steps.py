"""The experiment `timed_steps`: while `num_workers="auto"` measures, each step is waited for.

The host only queues a GPU's work. By its clock the first steps look short and later ones long, so
workers, which are tried later, would seem to have slowed the run down.
"""

from collections.abc import Iterator

from datamod.engine.autotune.timing import Choice
from datamod.engine.device import cuda
from datamod.engine.messages import Delivery, EpochSetup, Executor
from datamod.epoch.position import Task

# Very quick reading is timed for thousands of batches. By this one, the GPU's queue is as full as
# it will get, and the host keeps the GPU's pace without being made to.
_INLINE_BATCHES = 64


class AfterEachStep(Executor):
    def __init__(self, tuned: Executor, choice: Choice) -> None:
        self._tuned, self._choice = tuned, choice

    def start(self, setup: EpochSetup, tasks: Iterator[Task], first_worker: int = 0) -> None:
        self._tuned.start(setup, tasks, first_worker)

    def next(self) -> Delivery | None:
        choice = self._choice
        if choice.why is None and (choice.workers or len(choice.inline.waits) < _INLINE_BATCHES):
            cuda.await_queued_work()
        return self._tuned.next()
