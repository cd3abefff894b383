"""One pass over a loader's plan: what `iter(loader)` returns.

1. `_begin` asks the `Cursor` at which epoch and step the pass starts.
2. `_work` gets the tasks from the `Plan`. A task is a batch's indices and a `Bookmark` (position).
3. `_start_executor` gives the tasks to an executor, which makes the batches here or on workers.
4. `__next__` takes each batch from the executor, and keeps its bookmark for `state_dict()`.

A stream (an IterableDataset) has no plan; `stream_iterator.py` overrides what differs.
"""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from time import perf_counter
from typing import NoReturn, Self

from datamod.aliases import Batch
from datamod.engine import parity
from datamod.engine.fetch.ahead import TasksAhead
from datamod.engine.lifetime import WorkerSet
from datamod.engine.messages import BatchReport, EpochSetup, Nothing
from datamod.engine.options import PassOptions
from datamod.engine.resume.cursor import NewPass
from datamod.epoch.plan import Plan
from datamod.epoch.position import Bookmark, Task
from datamod.errors import DataWarning
from datamod.indices import length_of

_ENDED, _EMPTIED = Nothing.ENDED, Nothing.EMPTIED  # an enum's members are slow to look up
PassWork = tuple[EpochSetup, Iterator[Task], int]  # the arguments of `Executor.start`


class LoaderIterator:
    """The iterator of a `DataLoader` over a map-style dataset."""

    def __init__(self, options: PassOptions, worker_set: WorkerSet) -> None:
        self.worker_set = worker_set
        self.restart(options)

    def restart(self, options: PassOptions) -> None:
        """Prepare a new pass. With a seed it begins at `next()`, so `set_epoch` may still come."""
        self._options = options
        self._begun = self._finished = False
        self._ahead: TasksAhead | None = None
        if options.spec.seed is None and parity.draw_at_iter(options, self.worker_set):
            self._begin()

    def _begin(self) -> None:
        """Find the epoch and step to start from, restore any state, and start the executor."""
        options, cursor = self._options, self._options.memory.cursor
        is_seeded = options.spec.seed is not None
        if is_seeded and options.plan is not None:
            options.memory.follow_samplers(options.plan)
        self._tells_epoch = (is_seeded or cursor.was_asked) and not options.evaluates
        if options.evaluates and not cursor.was_asked and cursor.loaded is None:
            cursor.set_epoch(0)
        if (new_pass := cursor.begin()) is None:  # the framework wants an empty pass
            self._begun = self._finished = True
            return
        self._pass, self._progress = new_pass, new_pass.progress
        self._previous_end = new_pass.previous_end
        self._tells_epoch &= not new_pass.is_a_look
        self._prepare_source(new_pass)
        self._start_executor()
        self._begun = True

    def _prepare_source(self, new_pass: NewPass) -> None:
        """Put the sampler into the state in which this pass must find it."""
        plan, previous_end = self._plan, new_pass.previous_end
        if plan.regroups:
            plan.is_frozen = new_pass.repeats_batches
        cursor = self._options.memory.cursor
        if cursor.host.needs_last_step:
            plan.may_peek = plan.seed is not None
        if previous_end is None:
            return
        if plan.stateful_sampler() is None:
            is_elsewhere = new_pass.is_restored and not cursor.stood_at(previous_end)
        else:  # if the last epoch was left early, prefetching has advanced the sampler too far
            is_elsewhere = new_pass.is_restored or (plan.seed is not None and not previous_end.over)
        if is_elsewhere:
            plan.restore_sampler(previous_end)

    def _start_executor(self) -> None:
        """Start an executor on the tasks that follow the last delivered batch."""
        options, start, worker_set = self._options, self._progress.last, self.worker_set
        worker_set.require_open()
        epochs = worker_set.pass_epoch(options, start.epoch if self._tells_epoch else None)
        work = self._work(EpochSetup(start.epoch, epochs), start)
        if options.spec.skips:
            expected_samples = (length_of(self) or 0) * (options.spec.batch_size or 1)
            options.memory.skips.begin_epoch(expected_samples)
        self._executor = worker_set.executor(options, start.epoch)
        self._executor.start(*work)
        worker_set.serves = self._progress

    def _work(self, setup: EpochSetup, start: Bookmark) -> PassWork:
        """Return the workers' setup, the tasks from `start` on, and the first task's worker."""
        options, plan, progress = self._options, self._plan, self._progress
        if start.position and not start.over and not options.in_order:
            message = "With in_order=False a resumed epoch may repeat or lose a few batches."
            warnings.warn(f"{message}\nGive the loader a seed.", DataWarning, stacklevel=5)
        needs_every_step = self._pass.must_be_full or (plan.training and plan.replicas > 1)
        if options.spec.skips and needs_every_step:
            tasks, spares = plan.with_spares(start)
        else:
            tasks, spares = plan.tasks(start), []
        options.memory.sampler_epochs = plan.sampler_epochs()
        if options.memory.cursor.keeps_keys:
            tasks = progress.noting_keys(tasks)
        self._ahead = TasksAhead.of(options.spec.dataset, plan, tasks, progress.marks)
        return setup._replace(spares=spares), self._ahead or tasks, 0

    def __next__(self) -> Batch:
        began, memory = perf_counter(), self._options.memory
        if not self._begun:
            self._begin()
        while not self._finished:
            progress = self._progress
            if self.worker_set.serves is not progress:
                self._start_executor()  # another iterator has used the persistent workers
            try:
                delivery = self._executor.next()
            except StopIteration as stop:
                memory.diagnostics.check_stop(stop, self._options.spec)
                delivery = None
            if delivery is None:
                self._end()
                continue
            mark, batch, report = delivery
            if report is not None:
                has_batch = batch is not _ENDED
                memory.diagnostics.check_report(report, has_batch)
                memory.skips.count(report)
                if (reported := self._bookmark(mark, report, has_batch)) is None:
                    continue
                mark = reported
            progress.marks.append(mark)
            if batch is _EMPTIED:  # on_error="skip" has left out all of its samples
                continue
            if progress.drawn is not None:
                progress.keep_keys(mark.step, report and report.kept)
            memory.waited += perf_counter() - began
            return batch
        raise StopIteration

    def _bookmark(self, planned: Bookmark, report: BatchReport, has_batch: bool) -> Bookmark | None:
        """Return the position after a batch that has a report, or None to drop the batch."""
        return planned

    def _end(self) -> None:
        """Finish the pass, or start the next epoch if the resumed epoch had no batches left."""
        progress, spec = self._progress, self._options.spec
        resumed_at_end = progress.last is progress.start and progress.start.position > 0
        ranks_may_differ = spec.world_size > 1 and not spec.training
        others_go_on = ranks_may_differ and self._others_may_have_batches()
        if resumed_at_end and self._pass.may_move_on and not others_go_on:
            self._move_on()
        else:
            self._finish()

    def _others_may_have_batches(self) -> bool:
        """Whether the resumed epoch may have batches for other ranks, though none for this one."""
        return not self._progress.start.over

    def _move_on(self) -> None:
        self._previous_end = self._progress.last._replace(over=True)
        self._progress = self._options.memory.cursor.move_on(self._progress)

    def _finish(self) -> None:
        self._progress.marks[-1] = self._progress.last._replace(over=True)
        self._finished = True
        self._options.memory.skips.end_epoch()
        if self._ahead is not None:
            self._ahead.close()
        if not self._options.persistent:
            self.worker_set.close()

    @property
    def _plan(self) -> Plan:
        assert self._options.plan is not None
        return self._options.plan

    # `InStep` uses the next three members to keep the ranks at the same step.

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch."""
        return self._progress.start.epoch

    def end_before_last_batch(self, count_up_to: int) -> int:
        """End the epoch as if the latest batch had not been delivered.

        Returns the number of batches left out, including the latest, up to `count_up_to`.
        """
        marks = self._progress.marks
        kept = list(marks)[:-1]
        left_out = 1 + sum(1 for _ in islice(self, count_up_to - 1))
        marks.clear()
        marks.extend(kept)
        self._finish()
        return left_out

    def leave_resumed_epoch(self, count_up_to: int) -> bool:
        """Skip the rest of a resumed epoch, to join ranks that have started the next one.

        Returns False, and does nothing, unless the pass was resumed in mid-epoch and may move on.
        """
        if not (self._progress.start.position and self._pass.may_move_on):
            return False
        with suppress(StopIteration):  # read as far as an uninterrupted epoch would have
            for _ in range(count_up_to - 1):
                if self._executor.next() is None:
                    break
        self._move_on()
        return True

    # The remaining methods mirror torch's iterators.

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return self._options.length()

    def __getstate__(self) -> NoReturn:
        raise NotImplementedError("An iterator cannot be pickled; use the loader's state_dict().")

    def _shutdown_workers(self) -> None:
        """End the workers. The name is private in torch, but programs call it."""
        self.worker_set.close()
