"""Reading and collating one batch of a map-style dataset.

Every inline executor and worker has a `Fetcher`. `MapFetcher.collated` and what it calls run for
each batch, and a small batch takes only 50 µs, so lookups are done once an epoch where possible.
"""

from collections.abc import Iterator, MutableSequence, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import groupby
from operator import call
from typing import Literal

import numpy as np
import torch
from torch.utils import data

from datamod import batch_memory
from datamod import collate as collates
from datamod.aliases import Batch, Sample
from datamod.batch_memory import RECYCLED_BYTES
from datamod.collate import leaves
from datamod.engine.fetch.gather import compile_gather, only_stacks
from datamod.engine.fetch.staging import Stage, stage_for
from datamod.engine.messages import (
    BatchReport,
    Delivery,
    EpochSetup,
    Fetched,
    FetchSpec,
    Nothing,
)
from datamod.epoch.position import Keys, Task
from datamod.errors import ConfigError, SkipLimitError, StorageError, annotate
from datamod.indices import Indices, as_indices
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.seeding import derive, derive_each
from datamod.sources.columns import Guard, NotArrays, subset_guard
from datamod.sources.views import PackedRows, UserDataset
from datamod.sources.wrappers import name_of, reads_like

NO_SAMPLE = -1  # in `Fetcher.note`: no sample is being read
_LISTED = 64  # the most keys that an error message lists
_INT64 = np.dtype(np.int64)
Place = Literal["inline", "thread", "process"]  # where batches are made


class BatchTransform:
    """Applies the user's batch transform, with its generators seeded for each batch.

    The seed is separate from the dataset's, so the draws are the same in a worker and on a device.
    """

    def __init__(
        self, spec: FetchSpec, place: Place, epoch: int, generator: torch.Generator | None = None
    ) -> None:
        """`generator` is the global generator of the device on which the transform runs."""
        self._spec, self._place, self._epoch = spec, place, epoch
        is_seeded = spec.transform is not None and spec.seed is not None and place != "thread"
        self._generators = HeldGenerators(batch_transform=spec.transform) if is_seeded else None
        if self._generators and generator is not None:
            self._generators.by_path["device"] = generator

    def __call__(self, batch: Batch, position: int, report: BatchReport | None) -> Batch:
        spec = self._spec
        if spec.transform is None or isinstance(batch, Nothing):
            return batch
        step = (report.worker, report.offset.batches) if report and report.offset else (position,)
        key = derive(spec.seed or 0, "transform", self._epoch, spec.seed_rank, *step)
        held = self._generators
        try:
            with held.seeded(key, restore=self._place == "inline") if held else nullcontext():
                return spec.transform(batch)
        except Exception as error:
            annotate(error, "Raised by the batch transform.")
            raise


class Fetcher:
    """The base of the classes that read, collate and transform one batch at a time.

    `note[0]` holds the index, within the batch, of the sample being read, so that the parent
    process can name that sample after a crash or a stall.
    """

    def __init__(
        self, spec: FetchSpec, place: Place, note: MutableSequence[int] | None = None
    ) -> None:
        self.spec, self.place = spec, place
        self.note = [NO_SAMPLE] if note is None else note
        self.collate = collates.default if spec.collate is data.default_collate else spec.collate
        self._scratch = batch_memory.Recycler().allocate

    def begin(self, setup: EpochSetup) -> None:
        """Prepare for an epoch."""
        self.setup = setup
        self.transform = BatchTransform(self.spec, self.place, setup.epoch)
        self._epoch_key = self.spec.seed or 0, "batch", setup.epoch, self.spec.seed_rank
        self.generators = None
        if self.spec.seed is not None and self.place != "thread":  # threads share the generators
            self.generators = HeldGenerators(dataset=self._augmenter(), collate_fn=self.collate)

    def _augmenter(self) -> object:
        """The part of the dataset whose generators are seeded for each batch."""
        return self.spec.dataset

    def fetch(self, indices: Keys, position: int) -> Fetched:
        """The transformed batch and its report. The plan's `position` seeds the random draws."""
        if self.spec.transform is None:
            return self.collated(indices, position)
        with batch_memory.built_in(self._scratch):  # only the transform's result is handed over
            batch, report = self.collated(indices, position)
        return self.transform(batch, position, report), report

    def collated(self, indices: Keys, position: int) -> Fetched:
        """The batch before the batch transform, and its report."""
        raise NotImplementedError

    def randomness(self, *place: int) -> AbstractContextManager[None]:
        """A context that seeds the generators for this place in the epoch, if there is a seed."""
        if self.generators is None:
            return nullcontext()
        key = derive(*self._epoch_key, *place)
        return self.generators.seeded(key, restore=self.place == "inline")


class MapFetcher(Fetcher):
    """Reads batches of a map-style dataset: straight from its arrays, or else sample by sample."""

    def begin(self, setup: EpochSetup) -> None:
        super().begin(setup)
        self._key_at, self._restores = derive_each(*self._epoch_key), self.place == "inline"
        self._compile()
        stacks = only_stacks(self.collate)
        self._may_stage = stacks and self.spec.batched and leaves.stacks_as_usual()

    def _compile(self) -> None:
        """Decide how to read the dataset. The decision holds while all `guards` are true."""
        dataset = self.spec.dataset
        # With batching off, a key may be a list, which only the Subset itself reads correctly.
        self._source, self._subsets = (
            unwrap_subsets(dataset) if self.spec.batched else (dataset, [])
        )
        self._reads_many = self.spec.batched and bool(getattr(self._source, "__getitems__", None))
        self._split = None if self._reads_many else _split_rows(self.spec, self._subsets)
        self.gather = self._run = None
        self.guards: list[Guard] = []
        for _ in self._subsets:
            self.guards.append(subset_guard(dataset))
            dataset = dataset.dataset
        with suppress(NotArrays, ConfigError):  # the collate will raise any ConfigError again
            resident = self.spec.resident
            is_current = resident and all(map(call, resident.guards))
            compiled = resident if is_current else compile_gather(self.spec)
            self.gather, self._run, self.guards = compiled.batch, compiled.run, compiled.guards
            self._gather_may_draw = compiled.may_draw
            is_large = compiled.row_bytes * (self.spec.batch_size or 1) >= RECYCLED_BYTES
            if is_large:  # for large batches, reusing memory beats `in_a_run`
                self._run = None

    def in_a_run(self, tasks: list[Task]) -> Iterator[Delivery]:
        """Yield the batches of as many leading tasks as can be gathered together.

        It stops at any error or failed guard, and leaves that task to `collated`.
        """
        is_plain = self.spec.transform is None and type(tasks[0][0]) is np.ndarray
        if self._run is None or not is_plain:
            return
        rows = [indices for indices, _ in tasks]
        count = len(list(next(groupby(map(len, rows)))[1]))  # leading batches of equal size
        with suppress(Exception):
            batches, guards = self._run(np.array(rows[:count])), self.guards
            for _, mark in tasks[:count]:
                for holds in guards:
                    if not holds():
                        return
                yield mark, next(batches), None

    def collated(self, indices: Keys, position: int) -> Fetched:
        for holds in self.guards:
            if not holds():
                self._compile()
                break
        if self.gather is not None:
            exact = type(indices) is np.ndarray and indices.dtype is _INT64
            rows = indices if exact else as_indices(indices)
            if rows is not None and len(rows):
                try:
                    if not self._gather_may_draw:
                        return self.gather(rows), None
                    with self.randomness(position):
                        return self.gather(rows), None
                except Exception:
                    pass  # reading sample by sample, below, finds and names the bad sample
        if self.generators is None:
            return self._load_or_replace(indices, position)
        with self.generators.seeded(self._key_at(position), self._restores):
            return self._load_or_replace(indices, position)

    def _load_or_replace(self, indices: Keys, position: int) -> Fetched:
        if not self.spec.skips:
            return self._load(indices, None), None
        report = BatchReport()
        batch = self._load(indices, report)
        if batch is Nothing.EMPTIED and self.setup.spares:
            batch = self._stand_in(position, report)
        return batch, report

    def _load(self, indices: Keys, report: BatchReport | None) -> Batch:
        """Read and collate a batch. With a `report`, bad samples are skipped and listed in it."""
        spec = self.spec
        if not spec.batched:
            keys = [indices]
        elif type(indices) is np.ndarray and spec.plain_keys and self._split is None:
            keys = indices.tolist()
        else:
            keys = indices if hasattr(indices, "__len__") else list(indices)
        try:
            if report is not None:
                keys, samples, stage = self._read_skipping(keys, report)
                if not len(keys):
                    return Nothing.EMPTIED
            elif self._reads_many:
                samples, stage = self._read_many(keys), None
            else:
                samples, stage = self._read_each(keys)
        finally:
            self.note[0] = NO_SAMPLE
        try:
            if stage is not None:
                return stage.collate(samples, self.collate)
            return self.collate(samples if spec.batched else samples[0])
        except Exception as error:
            # A user's collate may have reordered the samples before calling our collate.
            if hasattr(error, "batch_positions") and _is_our_collate(self.collate):
                keys = [keys[at] for at in error.batch_positions]
            annotate(error, f"Raised while collating {describe(spec.dataset, keys)}.")
            raise

    def _read_many(self, keys: Keys) -> Sample:
        """What the dataset's `__getitems__` returns, which need not be a list."""
        try:
            return self.spec.dataset.__getitems__(keys)
        except Exception as error:
            annotate(error, f"Raised while loading {describe(self.spec.dataset, keys)}.")
            raise

    def _read_each(self, keys: Keys) -> tuple[list[Sample], Stage | None]:
        """The samples, and the `Stage` into which their large fields were copied, if any."""
        source, rows = self._source, keys
        try:
            if self._split is not None and type(keys) is np.ndarray:
                rows = self._split[keys].tolist()
            else:
                for indices in self._subsets:
                    rows = [indices[row] for row in rows]
        except (IndexError, TypeError):
            source, rows = self.spec.dataset, keys  # to raise again below, at the bad key
        samples: list[Sample] = []
        note, stage, unread = self.note, None, enumerate(rows)
        try:
            if self._may_stage and len(rows):
                note[0], row = next(unread)
                samples.append(source[row])
                stage = stage_for(samples[0], len(rows))
            if stage is not None:
                samples[0] = stage.put(samples[0])
                for note[0], row in unread:
                    samples.append(stage.put(source[row]))
            else:
                for note[0], row in unread:
                    samples.append(source[row])
        except Exception as error:
            where = describe(self.spec.dataset, [list(keys)[note[0]]])
            annotate(error, f"Raised while loading {where}.")
            raise
        return samples, stage

    def _read_skipping(self, keys: Keys, report: BatchReport) -> tuple[Keys, Sample, Stage | None]:
        """Like `_read_each`, but it skips bad samples, and also returns the keys that it kept."""
        report.tried += len(keys)
        dataset, source = self.spec.dataset, self._source
        if self._reads_many:
            with suppress(Exception):
                samples = dataset.__getitems__(keys)
                if not (isinstance(samples, list) and any(each is None for each in samples)):
                    return keys, samples, None
        has_only_many = self._reads_many and not _has_getitem(source)
        kept: list[Keys] = []
        samples, stage = [], None
        for self.note[0], key in enumerate(keys):
            try:
                row = key
                for indices in self._subsets:
                    row = indices[row]
                sample = source.__getitems__([row])[0] if has_only_many else source[row]
            except StorageError as error:
                annotate(error, f"Raised while loading {describe(dataset, [key])}.")
                raise
            except Exception as error:
                where = describe(dataset, [key])
                report.skipped.append(f"{where}: {type(error).__name__}: {error}")
                continue
            if sample is None:
                report.skipped.append(f"{describe(dataset, [key])}: it is None")
                continue
            if self._may_stage and not kept:
                stage = stage_for(sample, len(keys))
            if stage is not None:
                sample = stage.put(sample)  # frees the sample's memory for the next sample
            kept.append(key)
            samples.append(sample)
        if report.skipped:
            report.kept = kept
        return kept, samples, stage

    def _stand_in(self, position: int, report: BatchReport) -> Batch:
        """A spare batch, in place of one whose samples were all skipped."""
        spares = self.setup.spares
        first = derive("spare", self.setup.epoch, self.spec.seed_rank, position)
        for attempt in range(len(spares)):
            trial, spare = BatchReport(), spares[(first + attempt) % len(spares)]
            batch = self._load(spare, trial)
            if batch is not Nothing.EMPTIED:
                report.replaced = trial.tried - len(trial.skipped)
                report.kept = trial.kept or spare
                return batch
        raise SkipLimitError(
            f"Every sample of a batch was bad, and so were those of {len(spares)} other batches "
            f"tried in its place. The first was {report.skipped[0]}\n"
            "Use on_error=raise to see the traceback."
        )


def _split_rows(spec: FetchSpec, subsets: list[Keys]) -> Indices | None:
    """A view of the rows of a `split_view`, in which a whole batch is looked up at once."""
    is_split = len(subsets) == 1 and type(subsets[0]) is PackedRows
    return np.asarray(subsets[0]) if is_split and spec.plain_keys and not spec.skips else None


def _is_our_collate(collate: object) -> bool:
    return getattr(collate, "__module__", "").startswith(collates.__name__)


def _has_getitem(dataset: object) -> bool:
    return getattr(type(dataset), "__getitem__", None) not in (None, data.Dataset.__getitem__)


def unwrap_subsets(dataset: UserDataset) -> tuple[UserDataset, list[Keys]]:
    """The dataset under any Subsets, and their indices, outermost first."""
    subsets = []
    while reads_like(dataset, data.Subset):
        subsets.append(dataset.indices)
        dataset = dataset.dataset
    return dataset, subsets


def describe(dataset: UserDataset, keys: Sequence[Keys]) -> str:
    """Name samples for a message, by their indices in the dataset under any Subsets."""
    source, subsets = unwrap_subsets(dataset)
    shown = list(keys)[:_LISTED]
    rows = shown
    try:
        for indices in subsets:
            rows = [indices[row] for row in rows]
    except (IndexError, TypeError):
        source, subsets, rows = dataset, [], shown
    noun = "sample" if len(shown) == 1 else "samples"
    more = ", ..." if len(keys) > _LISTED else ""
    text = f"{noun} {_spell(rows)}{more} of {name_of(source)}"
    return f"{text} (at {_spell(shown)}{more} in its subset)" if subsets else text


def _spell(keys: list[Keys]) -> str:
    return ", ".join(repr(key.tolist() if hasattr(key, "tolist") else key) for key in keys)
