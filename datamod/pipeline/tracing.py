"""Recomputes any training batch from its step and epoch, for `rows_at` and `batch_at`."""

from collections import deque
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from datamod.aliases import Batch
from datamod.engine.dataset_epoch import epoch_aware
from datamod.engine.fetch.samples import MapFetcher
from datamod.engine.loader import fetch_spec
from datamod.engine.messages import EpochSetup, Fetched
from datamod.epoch.position import Bookmark, Task
from datamod.errors import ConfigError, StateError
from datamod.indices import Indices, as_indices
from datamod.pipeline.factory import Factory
from datamod.randomness.rewinder import Rewinder

NO_PLAN = (
    "The dataset is a stream, whose samples have no row numbers and come in an order that only "
    "reading it can tell.\nTo trace steps, give it __getitem__ and __len__, or use dataset=shards."
)


class Tracer:
    """Recomputes one rank's training batches, without disturbing the samplers or the run.

    `known` is a position that the run has reached. A sampler whose order cannot be computed is
    replayed from the first epoch and checked against `known`. `resumed` is the last resume's start.
    """

    def __init__(
        self,
        factory: Factory,
        rank: int,
        world_size: int,
        known: Bookmark | None,
        resumed: Bookmark | None,
    ) -> None:
        self._factory, self._known, self._resumed = factory, known, resumed
        self._loader = factory.loader("train", rank, world_size, device=None)
        if (plan := self._loader.plan()) is None:
            raise ConfigError(NO_PLAN)
        if plan.presharded and plan.seed_rank != rank:
            raise ConfigError(
                f"The sampler shards itself, and gives only the rows of rank {plan.seed_rank}.\n"
                "Use one that draws from all rows, and the loader shares them out."
            )
        self.plan = plan.for_rank(rank)

    def start_of(self, step: int, epoch: int) -> Bookmark:
        """The position before a step. In a resumed epoch, batches count from the resume point."""
        plan, resumed = self.plan, self._resumed
        position = step * plan.width
        if resumed and resumed.epoch == epoch and resumed.position % plan.width:
            first = max(len(plan) - plan.steps_in(len(plan.source) - resumed.position), 0)
            if step >= first:
                position = resumed.position + (step - first) * plan.width
            elif not resumed.over:
                raise ConfigError(
                    f"Step {step} of epoch {epoch} was before a resume that changed the batch size "
                    "or the world size.\nAsk a new pipeline that has the earlier settings."
                )
        return Bookmark(epoch, step, position)

    def task(self, start: Bookmark) -> Task:
        """The next batch's indices among the split's rows, and the position after that batch."""
        rewinder = Rewinder(sampler=self.plan.source)
        try:
            if self._known and self._known.detail and self._known.position:
                self._require_same_order(self._known)
                self._known = None
                rewinder.rewind()
            task = next(self._tasks(start), None)
        except StateError:
            raise ConfigError(
                f"{type(self.plan.source).__name__} does not give the run's order again, or ends "
                f"before step {start.step}.\nMake its order follow from set_epoch alone."
            ) from None
        finally:
            rewinder.rewind()
        if task is None:
            raise ConfigError(
                f"Epoch {start.epoch} ends before step {start.step}.\nSteps count from 0 in each."
            )
        return task

    def drawn(self, task: Task) -> Indices:
        """The batch's rows among those that the loader draws, which may be packs."""
        keys = task[0]
        if self._factory.settings.loader.on_error == "skip":  # only a fetch shows the skipped rows
            report = self._fetched(task)[1]
            keys = keys if report is None or report.kept is None else report.kept
        indices = as_indices(keys if self.plan.batched else [keys])
        if indices is None:
            raise ConfigError("The sampler's keys are not row numbers.\nLook at the batch itself.")
        return np.asarray(self._factory.numbers("train")[indices])

    def rows(self, task: Task) -> Indices:
        """The batch's rows in the dataset. A pack stands for the rows of its samples."""
        drawn = self.drawn(task)
        if (groups := self._factory.drawn("train").groups) is None:
            return drawn
        return np.concatenate([groups.rows_in(row) for row in drawn.tolist()])

    def batch(self, task: Task) -> Batch:
        """The batch itself, with the random draws that the run made for it."""
        return self._fetched(task)[0]

    def _fetched(self, task: Task) -> Fetched:
        indices, after = task
        spec = replace(fetch_spec(self._loader), seed_rank=self.plan.seed_rank)
        datasets = list(epoch_aware(spec.dataset))
        rewinder = Rewinder(sampler=self.plan.source, datasets=datasets)
        try:
            for dataset in datasets:
                dataset.set_epoch(after.epoch)
            resumed = self._resumed
            began = resumed if resumed and resumed.epoch == after.epoch else Bookmark(after.epoch)
            spares = self.plan.with_spares(began)[1] if spec.skips else []
            fetcher = MapFetcher(spec, "inline")
            fetcher.begin(EpochSetup(after.epoch, spares=spares))
            return fetcher.fetch(indices, after.position)
        finally:
            rewinder.rewind()

    def _tasks(self, start: Bookmark) -> Iterator[Task]:
        if not (self.plan.seeks or self.plan.regroups):
            for epoch in range(start.epoch):  # the sampler's order may depend on earlier epochs
                deque(self.plan.tasks(Bookmark(epoch)), maxlen=0)
        return self.plan.tasks(start)

    def _require_same_order(self, known: Bookmark) -> None:
        """Raises StateError unless the replayed draws up to `known` match its saved checksum."""
        next(self._tasks(known.without_state()), None)
