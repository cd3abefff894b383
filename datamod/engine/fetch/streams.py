"""Reading batches from an IterableDataset, and restoring its position on resume.

Each worker has a `StreamFetcher`, and so has the inline executor.
"""

import weakref
from collections.abc import Iterator, MutableSequence
from itertools import islice

from torch.utils.data import IterDataPipe

from datamod import state_codec
from datamod.aliases import Sample
from datamod.compat import huggingface
from datamod.engine.fetch import datapipes
from datamod.engine.fetch.samples import Fetcher, Place
from datamod.engine.fetch.trail import EARLY_BATCHES, Likeness, Trail
from datamod.engine.messages import (
    BatchReport,
    EpochSetup,
    Fetched,
    FetchSpec,
    Nothing,
    StreamOffset,
)
from datamod.engine.resume import dataset_state
from datamod.epoch.plan import even_out, share_of_step
from datamod.epoch.replay import ALONE, opened
from datamod.errors import StateError, annotate
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.seeding import derive
from datamod.sources.views import Transformed, untransformed
from datamod.sources.wrappers import name_of

# Resumed Hugging Face streams, whose loaded state must be cleared before their next pass.
_RESUMED: weakref.WeakSet[object] = weakref.WeakSet()


class StreamFetcher(Fetcher):
    """Reads batches from one worker's copy of a stream.

    `offset` is the current position. To resume, the fetcher loads any saved state of the stream,
    and then reads and discards batches up to `target`, the saved position.
    """

    def __init__(
        self,
        spec: FetchSpec,
        place: Place,
        note: MutableSequence[int] | None = None,
        worker: int = 0,
    ) -> None:
        super().__init__(spec, place, note)
        self.worker, self.width = worker, spec.stream_width
        self._stream = untransformed(spec.dataset)
        self._held = HeldGenerators(dataset=self._stream)
        self._before_init = self._held.copies() if spec.seed is not None else None

    def _augmenter(self) -> object:
        return self.spec.dataset.transform if isinstance(self.spec.dataset, Transformed) else None

    def _seed_held_generators(self, epoch: int) -> None:
        """Seed the stream's generators once an epoch, alike in all workers.

        The workers must agree, because a stream may shuffle with these generators before sharding.
        """
        if self._before_init is not None:  # leave alone the generators that worker_init_fn seeded
            self._held.keep_unchanged(self._before_init)
            self._before_init = None
        if self.spec.seed is not None:
            self._held.seed(derive(self.spec.seed, "stream", epoch))

    def begin(self, setup: EpochSetup) -> None:
        super().begin(setup)
        self.target = setup.offsets[self.worker] if setup.offsets else StreamOffset()
        self.stateful, self._is_unread = state_codec.is_stateful(self._stream), True
        if self.target.own is not None and not dataset_state.is_exact(self._stream):
            self.target = StreamOffset(self.target.batches, self.target.ended)
        for stream in dataset_state.hugging_face_streams(self._stream) if _RESUMED else ():
            if stream in _RESUMED:
                _RESUMED.remove(stream)
                huggingface.forget_loaded_state(stream)
        self._open()

    def _open(self) -> None:
        dataset, setup = self.spec.dataset, self.setup
        self._seed_held_generators(setup.epoch)
        if isinstance(dataset, IterDataPipe) and setup.pipe_seed is not None:
            datapipes.seed(dataset, setup.pipe_seed)
        self.offset = self.target._replace(batches=self.target.at, ended=False, trail=None)
        self._held.restore(state_codec.decode(self.target.generators or {}))
        if self.target.own is not None:
            self._stream.load_state_dict(state_codec.decode(self.target.own))
        with self.randomness(self.worker):
            self.samples: Iterator[Sample] = opened(dataset)

    def collated(self, indices: None, position: int) -> Fetched:
        report = BatchReport(worker=self.worker)
        if self.offset.batches < self.target.batches and not self.offset.ended:
            report.doubt = self._find_the_place()
        with self.randomness(self.worker, self.offset.batches):
            samples = self._read(report)
            report.offset = self.offset
            if not samples:
                return Nothing.ENDED, report
            try:
                return self.collate(samples if self.spec.batched else samples[0]), report
            except Exception as error:
                annotate(error, f"Raised while collating {self._where(self.offset.batches - 1)}.")
                raise

    def _find_the_place(self) -> str | None:
        """Read up to the saved position. Returns a warning, or raises, if the samples differ.

        A stream may count its own passes, as WebDataset does. So if the samples differ, it is
        opened again, once for each missed epoch and twice more in case the framework peeked at a
        batch.
        """
        reopenings = self.setup.epoch + 2 if self.setup.epoch and not self.setup.is_alone else 0
        while (likeness := self._read_again(may_give_up=reopenings > 0)) == "other" and reopenings:
            reopenings -= 1
            self._open()
        name, count = name_of(self._stream), self.target.batches
        if likeness == "same":
            return None
        if likeness == "partly":
            return (
                f"{name} was read again to resume, and only some fields of its samples are as "
                "before.\nThe resume is exact if the others hold no more than paths or noise."
            )
        problem = (
            f"{name} did not give the same first {count} batches as before the restart, so rows "
            "would be repeated or lost in this epoch.\n"
        )
        if self.setup.is_alone:
            problem += ALONE
        if self.spec.seed is None:
            return f"{problem}Give the loader a seed, or the stream state_dict and load_state_dict."
        raise StateError(
            f"{problem}Make its samples follow set_epoch and the global generators, or give it "
            "state_dict and load_state_dict. Or resume from the end of an epoch."
        )

    def _read_again(self, may_give_up: bool) -> Likeness:
        """Replay the stream up to `target`, and compare its samples with the saved checksums."""
        saved = self.target.trail
        while self.offset.batches < self.target.batches and not self.offset.ended:
            with self.randomness(self.worker, self.offset.batches):
                self._read(BatchReport())
            trail = self.offset.trail
            is_due = may_give_up and self.offset.batches == EARLY_BATCHES
            if is_due and saved and trail and trail.likeness(saved, early=True) == "other":
                return "other"
        if self.offset.batches < self.target.batches and self.target.own is None:
            return "other"
        return self.offset.trail.likeness(saved) if saved and self.offset.trail else "same"

    def _read(self, report: BatchReport) -> list[Sample]:
        """This rank's samples for the next batch. Each rank reads all ranks' samples, to agree."""
        spec, offset = self.spec, self.offset
        if offset.ended:
            return []
        try:
            samples = self._usable(report) if spec.skips else self.samples
            group = list(islice(samples, self.width))
        except Exception as error:
            annotate(error, f"Raised while loading {self._where(offset.batches)}.")
            raise
        if self._is_unread:
            self._after_first_read()
        report.tried = len(group) + len(report.skipped)
        ended = len(group) < self.width
        batches, trail = offset.batches + bool(group), offset.trail
        if group and offset.own is None:
            trail = (trail or Trail.beginning_with(group[0])).after(group[-1], batches)
        self.offset = StreamOffset(batches, ended, offset.own, offset.at, offset.generators, trail)
        # At its end a stream may rewind itself, so the state from before that is the one to keep.
        if self.stateful and not ended and (own := state_codec.snapshot(self._stream)) is not None:
            held = state_codec.encode(self._held.states()) if spec.seed is not None else None
            self.offset = StreamOffset(batches, ended, own, batches, held)
        if ended and spec.drop_last:
            return []
        if ended and spec.training:
            group = even_out(group, [], self.width if spec.in_blocks else spec.world_size)
        return group[share_of_step(spec.rank, spec.world_size, self.width, spec.in_blocks)]

    def _after_first_read(self) -> None:
        """Check again that the state is exact: a wrapper may create its inner stream lazily."""
        self._is_unread = False
        self.stateful = self.stateful and dataset_state.is_exact(self._stream)
        if self.target.own is not None:
            _RESUMED.update(dataset_state.hugging_face_streams(self._stream))

    def _usable(self, report: BatchReport) -> Iterator[Sample]:
        # Only None can be skipped: a generator that has raised cannot go on.
        for sample in self.samples:
            if sample is None:
                report.skipped.append(f"a sample in {self._where(self.offset.batches)}: it is None")
            else:
                yield sample

    def _where(self, batch: int) -> str:
        return f"batch {batch} of the stream {name_of(self._stream)}"
