"""One pass over an IterableDataset, where it differs from the pass over a plan in `iterator.py`.

A stream decides its own order, so every task only says "the next batch". Each batch comes with a
report of its worker's offset, from which a `StreamTracker` makes the bookmark.
"""

from dataclasses import replace
from functools import partial
from itertools import repeat

from torch.utils.data import IterDataPipe

from datamod.engine.fetch import datapipes
from datamod.engine.iterator import LoaderIterator, PassWork
from datamod.engine.messages import BatchReport, EpochSetup
from datamod.engine.options import PassOptions
from datamod.engine.resume import dataset_state
from datamod.engine.resume.cursor import NewPass
from datamod.engine.resume.stream_tracker import StreamTracker, offsets_at, previous_end_in
from datamod.epoch.position import Bookmark
from datamod.epoch.replay import report_unchecked_replay
from datamod.indices import length_of
from datamod.randomness.seeding import derive
from datamod.sources.views import untransformed
from datamod.sources.wrappers import name_of
from datamod.state_codec import begins_anew


class StreamIterator(LoaderIterator):
    """The iterator of a `DataLoader` over a stream."""

    def restart(self, options: PassOptions) -> None:
        self._pipe_seed: int | None = None
        if options.spec.seed is None and isinstance(options.spec.dataset, IterDataPipe):
            self._pipe_seed = datapipes.shared_seed(options.generator)  # torch's first draw
        super().restart(options)

    def _prepare_source(self, new_pass: NewPass) -> None:
        cursor, start = self._options.memory.cursor, new_pass.progress.start
        if cursor.unread_stream is None and not new_pass.is_a_look:
            cursor.unread_stream = start.epoch, dataset_state.snapshots(self._options.spec.dataset)
        restored_end = new_pass.previous_end if new_pass.is_restored else None
        if previous_end := restored_end or previous_end_in(start):
            self._restore_stream(previous_end)

    def _restore_stream(self, previous_end: Bookmark) -> None:
        """Bring a stream whose state outlasts a pass to where the previous epoch stopped."""
        options, spec, offsets = self._options, self._options.spec, offsets_at(previous_end)
        is_inline = options.backend == "inline"
        if all(offset.own is None for offset in offsets):
            return
        if not (is_inline or options.persistent):
            return  # each epoch's workers begin with a new copy of the stream
        if not dataset_state.outlasts_a_pass(untransformed(spec.dataset)):
            return
        if previous_end.is_another_ranks(spec.world_size):
            name, is_seeded = name_of(spec.dataset), spec.seed is not None
            report_unchecked_replay(name, previous_end, has_state=True, is_seeded=is_seeded)
            return
        if is_inline:  # these batches are thrown away, so they need no collate
            options = replace(options, spec=replace(spec, collate=len, transform=None), workers=0)
        reader = self.worker_set.executor(options, self._progress.last.epoch)
        top, tasks = EpochSetup(previous_end.epoch), repeat((None, previous_end))
        reader.start(saved := top._replace(offsets=offsets), tasks)
        while previous_end.over and reader.next():
            pass

        def read_a_step() -> None:
            reader.next()
            reader.start(top, tasks)

        # The stream may hold its place for one pass only. Workers use that up as they prefetch.
        state = partial(dataset_state.snapshots, spec.dataset)
        if is_inline and not previous_end.over and not begins_anew(read_a_step, state):
            reader.start(saved, tasks)

    def _work(self, setup: EpochSetup, start: Bookmark) -> PassWork:
        options, spec = self._options, self._options.spec
        workers = 0 if options.backend == "inline" else options.workers
        length = length_of(spec.dataset) if workers > 1 else None
        options.memory.diagnostics.begin_epoch(workers, length)
        previous_end = self._previous_end if options.persistent else None
        self._tracker = tracker = StreamTracker(spec, workers, start, previous_end)
        seed = self._pipe_seed if spec.seed is None else derive(spec.seed, "pipes", start.epoch)
        offsets = list(tracker.offsets) if tracker.mark.step else []
        setup = setup._replace(offsets=offsets, pipe_seed=seed, is_alone=start.is_alone)
        if start.step and not start.detail:  # the epoch was finished with another worker count
            return setup, iter(()), 0
        return setup, repeat((None, start)), tracker.turn

    def _bookmark(self, planned: Bookmark, report: BatchReport, has_batch: bool) -> Bookmark | None:
        self._progress.samples = report.tried - len(report.skipped)
        return self._tracker.advance(report, has_batch)

    def _others_may_have_batches(self) -> bool:
        return self._tracker.has_had_rows and not self._options.spec.drop_last
