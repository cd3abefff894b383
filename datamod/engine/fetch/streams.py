"""Reading an IterableDataset, and keeping track of how far each worker's copy has come."""

import logging
import warnings
from collections.abc import Iterator, MutableSequence
from itertools import islice
from typing import Any

from torch.utils.data import IterDataPipe

from datamod import state_codec
from datamod.engine.fetch import datapipes
from datamod.engine.fetch.samples import Fetcher
from datamod.engine.messages import BatchReport, EpochSetup, Fetched, FetchSpec, Lane, Nothing
from datamod.epoch.plan import even_out
from datamod.epoch.position import Mark, detail_rank
from datamod.epoch.replay import opened
from datamod.errors import DataWarning, annotate
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.seeding import derive
from datamod.sources.views import Transformed, untransformed

log = logging.getLogger("datamod")


class StreamFetcher(Fetcher):
    def __init__(
        self, spec: FetchSpec, place: str, note: MutableSequence[int] | None = None, worker: int = 0
    ) -> None:
        super().__init__(spec, place, note)
        self.worker, self.width = worker, spec.stream_width
        self.stateful = state_codec.is_stateful(spec.dataset)
        self._held = HeldGenerators(dataset=untransformed(spec.dataset))
        self._before_init: dict[str, Any] | None = (
            self._held.copies() if spec.seed is not None else None
        )

    def _augmenter(self) -> Any:
        return self.spec.dataset.transform if isinstance(self.spec.dataset, Transformed) else None

    def _seed_held_generators(self, epoch: int) -> None:
        """Once an epoch, and alike in all workers: they may shuffle with them and then shard."""
        if self._before_init is not None:  # those that worker_init_fn has seeded are the user's
            self._held.keep_unchanged(self._before_init)
            self._before_init = None
        if self.spec.seed is not None:
            self._held.seed(derive(self.spec.seed, "stream", epoch))

    def begin(self, setup: EpochSetup) -> None:
        super().begin(setup)
        dataset = self.spec.dataset
        self._seed_held_generators(setup.epoch)
        if isinstance(dataset, IterDataPipe) and setup.pipe_seed is not None:
            datapipes.seed(dataset, setup.pipe_seed)
        self.target = setup.lanes[self.worker] if setup.lanes else Lane()
        self.lane = self.target._replace(batches=self.target.at, ended=False)
        self._held.restore(state_codec.decode(self.target.generators or {}))
        if self.target.own is not None:
            dataset.load_state_dict(state_codec.decode(self.target.own))
        with self.randomness(self.worker):
            self.samples: Iterator[Any] = opened(dataset)

    def collated(self, indices: Any, position: int) -> Fetched:
        while self.lane.batches < self.target.batches and not self.lane.ended:
            with self.randomness(self.worker, self.lane.batches):
                self._read(BatchReport())
        report = BatchReport(worker=self.worker)
        with self.randomness(self.worker, self.lane.batches):
            samples = self._read(report)
            report.lane = self.lane
            if not samples:
                return Nothing.ENDED, report
            try:
                return self.collate(samples if self.spec.batched else samples[0]), report
            except Exception as error:
                annotate(error, f"Raised while collating {self._where(self.lane.batches - 1)}.")
                raise

    def _read(self, report: BatchReport) -> list[Any]:
        """This rank's samples for the next batch. Every rank reads them all, so that all agree."""
        spec, lane = self.spec, self.lane
        if lane.ended:
            return []
        try:
            samples = self._usable(report) if spec.skips else self.samples
            group = list(islice(samples, self.width))
        except Exception as error:
            annotate(error, f"Raised while loading {self._where(lane.batches)}.")
            raise
        report.tried = len(group) + len(report.skipped)
        ended = len(group) < self.width
        self.lane = lane._replace(batches=lane.batches + 1 if group else lane.batches, ended=ended)
        # At its end a stream may rewind itself, so the state from before that is the one to keep.
        if self.stateful and not ended and (own := state_codec.snapshot(spec.dataset)) is not None:
            held = state_codec.encode(self._held.states()) if spec.seed is not None else None
            self.lane = self.lane._replace(own=own, at=self.lane.batches, generators=held)
        if ended and spec.drop_last:
            return []
        if ended and spec.training:
            group = even_out(group, [], spec.world_size)
        return group[spec.rank :: spec.world_size]

    def _usable(self, report: BatchReport) -> Iterator[Any]:
        # Only None can be skipped: a generator that has raised cannot go on.
        for sample in self.samples:
            if sample is None:
                report.skipped.append(f"a sample in {self._where(self.lane.batches)}: it is None")
            else:
                yield sample

    def _where(self, batch: int) -> str:
        return f"batch {batch} of the stream {type(self.spec.dataset).__name__}"


class StreamTracker:
    """Turns the workers' reports into marks, and a mark back into a place for each worker."""

    def __init__(self, spec: FetchSpec, workers: int, start: Mark) -> None:
        self.rank = detail_rank(spec.world_size)
        self.mark, self.lanes, self.turn = start, [Lane()] * max(workers, 1), 0
        self.to_discard = 0
        if start.step and start.detail["rank"] == self.rank:
            self.lanes, self.turn = self.lanes_at(start), start.detail["turn"]
        elif start.step:
            # Lightning hands rank 0's state to every rank; only its count of batches fits this one.
            self.mark, self.to_discard = Mark(start.epoch), start.step
            if start.epoch and state_codec.is_stateful(spec.dataset):
                warnings.warn(
                    f"The checkpoint has the state of rank 0's stream only, so rank {self.rank} "
                    "reads this epoch again from the top. That is wrong for a stream that goes on "
                    "from one epoch to the next.\nLet the loader shard it: dataset.shard=true.",
                    DataWarning,
                    stacklevel=2,
                )
        if replayed := self.to_discard or sum(lane.batches - lane.at for lane in self.lanes):
            log.log(
                logging.WARNING if replayed > len(self.lanes) else logging.DEBUG,
                "Resuming by reading %d batches of %s again. That is exact only if the stream "
                "repeats its order; state_dict and load_state_dict on it would make it a seek.",
                replayed,
                type(spec.dataset).__name__,
            )

    @staticmethod
    def lanes_at(mark: Mark) -> list[Lane]:
        return [Lane(*lane) for lane in mark.detail["lanes"]]

    def advance(self, report: BatchReport, delivered: bool) -> Mark:
        assert report.lane is not None
        self.lanes[report.worker] = report.lane
        if delivered:
            step, turn = self.mark.step + 1, (report.worker + 1) % len(self.lanes)
            detail = {"rank": self.rank, "turn": turn, "lanes": [[*lane] for lane in self.lanes]}
            self.mark = Mark(self.mark.epoch, step, step, False, detail)
        return self.mark
