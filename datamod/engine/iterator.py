"""One pass over a loader."""

import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, repeat
from time import perf_counter
from typing import Any

from torch.utils.data import IterDataPipe

from datamod.engine.fetch import datapipes
from datamod.engine.fetch.ahead import TasksAhead
from datamod.engine.fetch.streams import StreamTracker
from datamod.engine.lifetime import WorkerSet
from datamod.engine.messages import BatchReport, EpochSetup, Executor, Nothing
from datamod.engine.options import PassOptions
from datamod.engine.resume import dataset_state
from datamod.engine.workers.executors import ENDED_WORKERS
from datamod.engine.workers.main import base_seed_for
from datamod.epoch.position import Bookmark, Task, detail_rank
from datamod.epoch.replay import only_another_ranks
from datamod.errors import DataWarning, WorkerError
from datamod.indices import length_of
from datamod.randomness.seeding import derive, draw_seed
from datamod.sources.views import untransformed
from datamod.sources.wrappers import name_of

_ENDED, _EMPTIED = Nothing.ENDED, Nothing.EMPTIED  # an enum's members are slow to look up


class LoaderIterator:
    """The iterator of a `DataLoader`.

    `_begin` asks the cursor where the pass starts, and `_open` gives the tasks from there to an
    executor. `__next__` takes the executor's batches and records the resume position after each.
    """

    def __init__(self, options: PassOptions, worker_set: WorkerSet) -> None:
        self.worker_set = worker_set
        self.restart(options)

    def __iter__(self) -> "LoaderIterator":
        return self

    def __len__(self) -> int:
        return self._options.length()

    def __getstate__(self) -> Any:
        raise NotImplementedError("An iterator cannot be pickled; use the loader's state_dict().")

    def __next__(self) -> Any:
        began = perf_counter()
        if not self._begun:
            self._begin()
        while not self._finished:
            if self.worker_set.serves is not self._progress:
                self._open()  # another iterator has used the persistent workers meanwhile
            try:
                delivery = self._executor.next()
            except StopIteration as stop:
                self._report_early_end(stop)
                delivery = None
            if delivery is None:
                self._end()
                continue
            mark, batch, report = delivery
            if report is not None:
                mark = self._read(report, mark, batch)
            if batch is _ENDED:
                continue
            if self._tracker and self._tracker.to_discard:
                self._tracker.to_discard -= 1
                continue
            self._progress.marks.append(mark)
            if self._drawn is not None:
                self._keep_keys(self._drawn.pop(mark.step), batch, report)
            if batch is not _EMPTIED:
                self._options.memory.waited += perf_counter() - began
                return batch
        raise StopIteration

    def restart(self, options: PassOptions) -> None:
        """Prepare a new pass. Without a seed, it draws random numbers exactly when torch does."""
        self._options, self._begun, self._finished = options, False, False
        self._tracker: StreamTracker | None = None
        self._ahead: TasksAhead | None = None
        self._drawn: dict[int, Any] | None = None  # step -> keys, for batches not yet delivered
        self._pipe_seed: int | None = None
        spec, plan, worker_set = options.spec, options.plan, self.worker_set
        if spec.seed is not None:
            return  # a host may announce the epoch after iter(), so wait for next()
        if isinstance(spec.dataset, IterDataPipe):
            self._pipe_seed = datapipes.shared_seed(options.generator)
        host = options.memory.cursor.host
        announces_late = plan is not None and plan.wants_epoch and host.announces_after_iter()
        waits = options.memory.cursor.loaded is not None or announces_late
        if worker_set.base_seed is None and (waits or options.workers):
            if plan is not None and plan.batch_size is None and not waits:
                # torch calls iter() on the sampler once more before it starts workers
                iter(plan.source)
            worker_set.base_seed = draw_seed(options.generator)
            if self._pipe_seed is not None and options.workers:
                # torch draws a second shared seed, which it never uses
                draw_seed(options.generator)
        if not waits:
            self._begin()

    def end_before_last_batch(self, count_up_to: int) -> int:
        """End the epoch as if the latest batch had not been delivered.

        Returns the number of batches left out, including that one, up to `count_up_to`.
        """
        marks = self._progress.marks
        kept = list(marks)[:-1]
        left = 1 + sum(1 for _ in islice(self, count_up_to - 1))
        marks.clear()
        marks.extend(kept)
        self._finish()
        return left

    @property
    def epoch(self) -> int:
        """The epoch of the latest batch."""
        return self._progress.start.epoch

    def leave_resumed_epoch(self, count_up_to: int) -> bool:
        """Skip the rest of a resumed epoch, to join ranks that have started the next one.

        Returns False, and does nothing, unless the pass was resumed in mid-epoch and may move on.
        """
        if not (self._progress.start.position and self._opening.may_move_on):
            return False
        with suppress(StopIteration):  # read as far as an uninterrupted epoch would have
            for _ in range(count_up_to - 1):
                if self._executor.next() is None:
                    break
        self._move_on()
        return True

    def _shutdown_workers(self) -> None:
        """End the workers. The name is private in torch, but programs call it."""
        self.worker_set.close()

    def _begin(self) -> None:
        """Find the epoch and position to start from, restore any state, and start the executor."""
        options = self._options
        plan, memory, seeded = options.plan, options.memory, options.spec.seed is not None
        cursor = memory.cursor
        if plan is not None and seeded:
            for was, now in zip(memory.sampler_epochs, plan.sampler_epochs()):
                if now != was and isinstance(now, int):
                    cursor.announce(now)  # the user called set_epoch on their own sampler
        self._tells_epoch = (seeded or cursor.was_asked) and not options.evaluates
        if options.evaluates and not cursor.was_asked and cursor.loaded is None:
            cursor.set_epoch(0)
        if (opening := cursor.begin()) is None:
            self._begun = self._finished = True
            return
        self._opening, self._progress, left = opening, opening.progress, opening.left
        if opening.is_a_look:
            self._tells_epoch = False
        elif plan is None and cursor.unread_stream is None:
            states = dataset_state.snapshots(options.spec.dataset)
            cursor.unread_stream = self._progress.start.epoch, states
        if plan is not None and plan.regroups:
            plan.is_frozen = opening.repeats_batches
        self._needs_spares = options.spec.skips and opening.must_be_full
        # If the last epoch was left early, prefetching has advanced the sampler too far.
        has_run_ahead = left is not None and plan is not None and seeded and not left.over
        if left is not None and (opening.is_restored or has_run_ahead):
            self._settle(left)
        elif plan is None and (earlier := StreamTracker.left_before(self._progress.start)):
            self._settle(earlier)
        self._left = left
        self._open()
        self._begun = True

    def _settle(self, left: Bookmark) -> None:
        """Restore a stateful sampler or stream to `left`, where the last epoch stopped."""
        options, spec = self._options, self._options.spec
        if options.plan is not None:
            options.plan.settle(left)
            return
        is_inline = options.backend == "inline"
        offsets = StreamTracker.offsets_at(left) if left.detail else []
        # Workers that do not persist begin each epoch with a new copy of the stream.
        if all(offset.own is None for offset in offsets) or not (is_inline or options.persistent):
            return
        if not dataset_state.outlasts_a_pass(untransformed(spec.dataset)):
            return
        if left.detail["rank"] != detail_rank(spec.world_size):
            only_another_ranks(name_of(spec.dataset), left, True, spec.seed is not None)
            return
        if is_inline:
            options = replace(options, spec=replace(spec, collate=len, transform=None), workers=0)
        reader = self._executor_for(options)
        reader.start(EpochSetup(left.epoch, offsets=offsets), repeat((None, left)))
        while left.over and reader.next():
            pass

    def _open(self) -> None:
        """Start an executor on the tasks that follow the last delivered batch."""
        options, start, worker_set = self._options, self._progress.last, self.worker_set
        spec, memory = options.spec, options.memory
        if worker_set.is_closed:
            raise WorkerError(ENDED_WORKERS)
        epochs = worker_set.pass_epoch(options, start.epoch if self._tells_epoch else None)
        setup, tasks = self._work(EpochSetup(start.epoch, epochs), start)
        if spec.skips:
            memory.skips.begin_epoch((length_of(self) or 0) * (spec.batch_size or 1))
        self._executor = self._executor_for(options)
        self._executor.start(setup, tasks, self._tracker.turn if self._tracker else 0)
        worker_set.serves = self._progress

    def _executor_for(self, options: PassOptions) -> Executor:
        worker_set = self.worker_set
        if worker_set.base_seed is None:
            if options.spec.seed is None:
                worker_set.base_seed = draw_seed(options.generator)
            else:
                worker_set.base_seed = base_seed_for(options.spec, self._progress.last.epoch)
        return worker_set.executor(options)

    def _work(self, setup: EpochSetup, start: Bookmark) -> tuple[EpochSetup, Iterator[Task]]:
        """The workers' setup and the tasks from `start` on. A stream's tasks have no indices."""
        options = self._options
        spec, plan, memory = options.spec, options.plan, options.memory
        if plan is None:
            workers = 0 if options.backend == "inline" else options.workers
            memory.diagnostics.begin_epoch(
                workers, length_of(spec.dataset) if workers > 1 else None
            )
            left = self._left if options.persistent else None
            self._tracker = tracker = StreamTracker(spec, workers, start, left)
            offsets = list(tracker.offsets) if tracker.mark.step else []
            seed = self._pipe_seed if spec.seed is None else derive(spec.seed, "pipes", start.epoch)
            is_alone = "alone" in (start.detail or ())
            setup = setup._replace(offsets=offsets, pipe_seed=seed, is_alone=is_alone)
            return setup, repeat((None, start))
        if start.position and not start.over and not options.in_order:
            message = "With in_order=False a resumed epoch may repeat or lose a few batches."
            warnings.warn(f"{message}\nGive the loader a seed.", DataWarning, stacklevel=5)
        if self._needs_spares or (spec.skips and plan.training and plan.replicas > 1):
            tasks, spares = plan.with_spares(start)
        else:
            tasks, spares = plan.tasks(start), []
        memory.sampler_epochs = plan.sampler_epochs()
        if memory.cursor.keeps_keys:
            self._drawn = {}
            tasks = _noted(tasks, self._drawn)
        self._ahead = TasksAhead.of(spec.dataset, plan, tasks, self._progress.marks)
        return setup._replace(spares=spares), self._ahead or tasks

    def _keep_keys(self, drawn: Any, batch: Any, report: BatchReport | None) -> None:
        if batch is not _EMPTIED:
            self._progress.keys.append(drawn if not report or report.kept is None else report.kept)

    def _report_early_end(self, stop: StopIteration) -> None:
        """Handle a dataset's StopIteration: raise with a seed, else warn and let the epoch end."""
        where = " ".join(getattr(stop, "__notes__", []))
        if self._options.spec.seed is not None:
            raise RuntimeError(
                f"StopIteration from the dataset would lose the rest of the epoch. {where}\n"
                "Let __len__ count only the rows that it has, or use an IterableDataset."
            ) from stop
        message = f"StopIteration from the dataset ended the epoch early. {where}"
        self._options.memory.diagnostics.warn("stop", message)

    def _end(self) -> None:
        """Finish the pass, or start the next epoch if the resumed one had no batches left."""
        progress = self._progress
        resumed_at_end = progress.last is progress.start and progress.start.position > 0
        if resumed_at_end and self._opening.may_move_on and not self._others_may_go_on():
            self._move_on()  # the state was saved after the epoch's last batch
        else:
            self._finish()

    def _move_on(self) -> None:
        self._left = self._progress.last._replace(over=True)
        self._progress = self._options.memory.cursor.move_on(self._progress)

    def _others_may_go_on(self) -> bool:
        """Whether other ranks may still have batches in this epoch, which happens in evaluation."""
        spec = self._options.spec
        if spec.training or spec.world_size == 1:
            return False
        if self._tracker is None:
            return not self._progress.start.over
        return self._tracker.has_had_rows and not spec.drop_last

    def _finish(self) -> None:
        progress, memory = self._progress, self._options.memory
        progress.marks[-1], self._finished = progress.last._replace(over=True), True
        memory.skips.end_epoch()
        if self._ahead is not None:
            self._ahead.close()
        if not self._options.persistent:
            self.worker_set.close()

    def _read(self, report: BatchReport, mark: Bookmark, batch: Any) -> Bookmark:
        """Check a report, count its skips, and return the position after its batch."""
        memory, delivered = self._options.memory, batch is not Nothing.ENDED
        memory.diagnostics.check_report(report, delivered)
        memory.skips.count(report)
        self._progress.samples = report.tried - len(report.skipped)
        return self._tracker.advance(report, delivered) if self._tracker else mark


def _noted(tasks: Iterator[Task], drawn: dict[int, Any]) -> Iterator[Task]:
    """Yield the tasks, and record the keys of each in `drawn` under its step."""
    for keys, mark in tasks:
        drawn[mark.step] = keys
        yield keys, mark
