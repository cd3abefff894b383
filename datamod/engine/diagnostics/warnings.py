"""Warnings for set-ups that run without an error and still give the wrong data, or waste memory."""

import sys
import warnings
from itertools import islice

from torch.utils.data import IterDataPipe

from datamod.engine.messages import BatchReport, FetchSpec
from datamod.errors import DataWarning
from datamod.randomness.held_generators import HeldGenerators
from datamod.randomness.object_walk import walk
from datamod.sources.views import untransformed

_HUGE_BYTES = 32 << 20  # a container of Python objects above this size gets a warning
_SAMPLED = 200  # the items from which a container's size is estimated
_WATCHED_BATCHES = 100  # `CloneWatch` stops checking after this many batches


class CloneWatch:
    """Detects, in worker 0, random generators whose draws repeat across workers or epochs.

    Those are the generators that a worker copies from its parent and uses without reseeding.
    """

    def __init__(self, spec: FetchSpec, worker: int, workers: int, persistent: bool) -> None:
        if spec.stream:  # DataPipes are seeded alike on purpose
            repeats = workers > 1 and not isinstance(spec.dataset, IterDataPipe)
        else:
            repeats = spec.seed is None and (workers > 1 or not persistent)
        owners: dict[str, object]
        if not repeats or worker != 0:
            owners = {}
        elif spec.seed is None:
            owners = {
                "dataset": spec.dataset,
                "collate_fn": spec.collate,
                "batch_transform": spec.transform,
            }
        else:  # a transform's generators are seeded for each batch
            owners = {"dataset": untransformed(spec.dataset)}
        self._held, self._is_stream, self._batches = HeldGenerators(**owners), spec.stream, 0
        self._copies = self._held.copies()

    def after_init(self) -> None:
        """Stop watching the generators that worker_init_fn has changed."""
        self._held.keep_unchanged(self._copies)

    def after_batch(self) -> list[str]:
        """The attribute paths of the generators found to repeat. They are reported only once."""
        self._batches += 1
        if not self._held.by_path or self._batches > _WATCHED_BATCHES:
            return []
        if self._is_stream and self._batches == 1:
            # Workers may make the same first draws on purpose, to shuffle before they shard.
            self._copies = self._held.copies()
        elif self._held.any_moved(self._copies):
            self._batches = _WATCHED_BATCHES
            return self._held.drawn_on_from(self._copies)
        return []


class Diagnostics:
    """The checks of one loader. Each kind of warning is given only once."""

    def __init__(self) -> None:
        self._given: set[str] = set()
        self.begin_epoch(0, None)

    def warn(self, kind: str, message: str) -> None:
        """Warn, unless a warning of this `kind` has been given."""
        if kind not in self._given:
            self._given.add(kind)
            warnings.warn(message, DataWarning, stacklevel=4)

    def check_size(self, dataset: object) -> None:
        """Warn of a large container of Python objects, which each worker would copy."""
        if "size" in self._given:
            return
        for path, value in walk(dataset, "dataset"):
            if (nbytes := _object_bytes(value)) > _HUGE_BYTES:
                self.warn(
                    "size",
                    f"{path} holds {len(value):,} Python objects (about {nbytes >> 20} MiB), and "
                    "each worker ends up with its own copy of those it reads.\nKeep them in "
                    "datamod.sources.PackedList or a NumPy array.",
                )
        self._given.add("size")  # or the search would be repeated for each epoch's new workers

    def check_generators(self, spec: FetchSpec) -> None:
        """Warn of a random generator that the loader's seed does not reach."""
        if "search" in self._given:
            return
        held = HeldGenerators(
            dataset=spec.dataset, collate_fn=spec.collate, batch_transform=spec.transform
        )
        if path := held.missed():
            self.warn(
                "search",
                f"{path} is or holds a random generator that the seed does not reach, as the "
                f"search was cut short with {len(held.by_path):,} found. Its draws can repeat "
                "across workers and epochs.\nLet the parts share one generator that is kept "
                "outside long lists, or draw from the global ones.",
            )
        self._given.add("search")  # the search reads all the data, so do it only once

    def check_changes(self, paths: list[str]) -> None:
        """Warn that these attributes have changed since persistent workers copied them."""
        if paths:
            self.warn(
                "stale",
                f"{', '.join(paths[:5])} changed, but with persistent_workers=True the workers "
                "keep the dataset as it was when they started.\nMake the change in a "
                "set_epoch(epoch) method of the dataset, call loader.close() after it, or set "
                "persistent_workers=False.",
            )

    def check_stop(self, stop: StopIteration, spec: FetchSpec) -> None:
        """Handle a map-style dataset's StopIteration: raise with a seed, and else only warn."""
        where = " ".join(getattr(stop, "__notes__", []))
        if spec.seed is not None:
            raise RuntimeError(
                f"StopIteration from the dataset would lose the rest of the epoch. {where}\n"
                "Let __len__ count only the rows that it has, or use an IterableDataset."
            ) from stop
        self.warn("stop", f"StopIteration from the dataset ended the epoch early. {where}")

    def begin_epoch(self, workers: int, stream_length: int | None) -> None:
        """Start to watch a pass over a stream, for samples that its workers duplicate."""
        self._workers, self._stream_length = workers, stream_length
        self._digests: list[bytes] = []
        self._streamed = 0

    def check_report(self, report: BatchReport, delivered: bool) -> None:
        """Warn of an inexact replay, copied generators, or a stream that workers duplicate."""
        if report.doubt:
            self.warn("replay", report.doubt)
        if report.cloned_generators:
            or_seed = ", or give the loader a seed" if report.offset is None else ""
            self.warn(
                "generator",
                f"{', '.join(report.cloned_generators)} is a random generator that every worker "
                "starts from a copy of, so the same draws repeat across workers and epochs.\n"
                f"Reseed it in worker_init_fn{or_seed}.",
            )
        if report.offset is None or self._workers < 2 or report.asked_worker_id or not delivered:
            return
        self._streamed += report.tried
        too_long = self._stream_length is not None and self._streamed > self._stream_length
        if too_long or report.digest in self._digests:
            sign = "more samples than its length" if too_long else "the same batch from two workers"
            self.warn(
                "stream",
                f"The stream gave {sign}: each of the {self._workers} workers reads all of it, "
                "so samples are duplicated.\nWrap it in datamod.sources.ShardedStream, split "
                "it by torch.utils.data.get_worker_info(), or use at most one worker.",
            )
        if report.digest:
            self._digests.append(report.digest)


def _object_bytes(value: object) -> int:
    """Roughly what the items of a container take, judged from the first few."""
    if not isinstance(value, list | tuple | dict | set) or len(value) < 10_000:
        return 0
    items = list(islice(value.items() if isinstance(value, dict) else value, _SAMPLED))
    parts = {id(item): item for item in items}
    for item in items:
        if isinstance(item, list | tuple | dict):
            inner = item.values() if isinstance(item, dict) else item
            parts |= {id(part): part for part in islice(inner, _SAMPLED)}
    return sum(map(sys.getsizeof, parts.values())) * len(value) // len(items)
