"""Building each split's view of the data, and its loader, from checked settings."""

import copy
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from typing import Any

import numpy as np

from datamod.config import rules
from datamod.config.parse import Settings
from datamod.config.schema.samplers import DEFAULT_BATCH_SIZE
from datamod.config.targets import build_callable
from datamod.datasets.scan import FieldScanner
from datamod.engine.loader import DataLoader
from datamod.engine.resume.cursor import Cursor
from datamod.errors import ConfigError, Faults, conflict
from datamod.indices import Indices, length_of
from datamod.pipeline.collate import Collating
from datamod.pipeline.dataset import FileData
from datamod.pipeline.given_data import Data, GivenData
from datamod.pipeline.samplers import Sampling
from datamod.pipeline.transforms import Stages, Transforming
from datamod.samplers import SequentialSampler
from datamod.sources.columns import NotArrays, columns_of
from datamod.sources.views import split_view

_WORKER_KEYS = (
    "prefetch_factor",
    "persistent_workers",
    "timeout",
    "multiprocessing_context",
    "backend",
)
_SHARED_KEYS = (
    "num_workers",
    "in_order",
    "on_error",
    "pin_memory",
    "pin_memory_device",
    "resident",
)


class Factory:
    """Reads the data. `fitted` is what an earlier run fitted to a built-in dataset."""

    def __init__(
        self, settings: Settings, fitted: Mapping[str, Any] | None = None, predicts: bool = False
    ) -> None:
        self.settings = settings
        self._init = build_callable("loader.worker_init_fn", settings.loader.worker_init_fn)
        transforming = Transforming(settings.transform, settings.reads_files)
        keys = ("num_workers", "on_error")
        reading = {key: getattr(settings.loader, key) for key in keys} | self._worker_arguments()
        self._fields_of: Callable[[Any], FieldScanner] = partial(FieldScanner, **reading)
        self.data: Data = (
            FileData(settings, self._fields_of, transforming, fitted, predicts)
            if settings.reads_files
            else GivenData(settings, self._fields_of)
        )
        if self.data.is_stream:  # of a function's result, the rules could not know that
            Faults(rules.stream_conflicts(settings)).raise_if_any()
        batched = batch_size_of(settings) is not None
        one_size = (self.files is not None and not self.files.source.mixed_sizes) or self.has_arrays
        self._stages = {
            kind: transforming.stages(kind, batched, one_size) for kind in ("train", "eval")
        }
        self._views: dict[str, Any] = {}
        self._collatings: dict[Any, Collating] = {}

    @property
    def files(self) -> FileData | None:
        return self.data if isinstance(self.data, FileData) else None

    @property
    def has_arrays(self) -> bool:
        with suppress(NotArrays):
            return columns_of(self.data.dataset) is not None
        return False

    @property
    def seed(self) -> int:
        own = self.settings.loader.seed
        return self.settings.seed if own is None else own

    def rows(self, split: str) -> Indices:
        return np.arange(len(self.data.dataset)) if split == "predict" else self.data.rows[split]

    def has(self, split: str) -> bool:
        return split == "predict" or (
            split in self.data.parts if self.data.is_stream else bool(len(self.rows(split)))
        )

    def stages(self, split: str) -> Stages:
        return self._stages["train" if split == "train" else "eval"]

    def view(self, split: str) -> Any:
        if split not in self._views:
            data, transform = self.data, self.stages(split).sample
            if data.is_stream:
                view = split_view(data.parts.get(split, data.dataset), None, transform)
            else:
                view = split_view(data.dataset, self.rows(split), transform)
            self._views[split] = view
        return self._views[split]

    def collating(self, split: str) -> Collating:
        transform, raw = self.stages(split).sample, self.data.fields
        key = None if transform is None else split == "train"  # so that splits share their scans
        if key not in self._collatings:
            view = split_view(self.data.dataset, None, transform)
            files = self.files
            pad_id = files.facts.pad_id if files and files.source.kind == "text" else 0
            seen = self._fields_of(view) if transform else raw
            self._collatings[key] = Collating(self.settings, raw, seen, pad_id, self.data.column)
        return self._collatings[key]

    def loader(
        self,
        split: str,
        rank: int = 0,
        world_size: int = 1,
        device: Any = "auto",
        cursor: Cursor | None = None,
    ) -> DataLoader[Any]:
        """`device` is the Trainer's, which loader.device=auto stands for."""
        option, training = self.settings.loader, split == "train"
        if option.rank is not None and option.world_size is not None:
            rank, world_size = option.rank, option.world_size
        arguments = {key: getattr(option, key) for key in _SHARED_KEYS}
        arguments |= self._worker_arguments()
        if training:
            arguments |= self._training_order()
        elif split == "predict":
            arguments |= self._prediction_arguments()
        else:
            arguments |= self._eval_order(split, self.settings.batch_sampler)
        if world_size > 1 and self._shards():
            arguments |= {"rank": rank, "world_size": world_size}
        batched = (
            arguments.get("batch_size", 1) is not None or self.settings.collate.name == "custom"
        )
        return DataLoader(
            self.view(split),
            collate_fn=self.collating(split).collate if batched else None,
            batch_transform=self.stages(split).batch,
            device=device if option.device == "auto" else option.device,
            seed=self.seed,
            training=training,
            resume_cursor=cursor,
            **arguments,
        )

    def check_first_epoch(self) -> None:
        if length_of(self.loader("train")) == 0:
            size = batch_size_of(self.settings)
            clash = (
                f"drop_last=true leaves the epoch empty: it has fewer rows than batch_size={size}"
            )
            raise ConfigError(conflict(clash, "Lower the batch size, or remove drop_last"))
        if self.settings.batch_sampler.name == "token_budget":
            for split in filter(self.has, ("val", "test")):
                self._eval_order(split, self.settings.batch_sampler)  # refuses rows over it

    def rebatch(self) -> None:
        """Take up a changed batch size."""
        self.__dict__.pop("_batch_sampler", None)

    def _worker_arguments(self) -> dict[str, Any]:
        # With no workers these are dropped, not refused, so that a sweep over num_workers runs.
        option = self.settings.loader
        if not option.num_workers:
            return {}
        return {key: getattr(option, key) for key in _WORKER_KEYS} | {"worker_init_fn": self._init}

    def _shards(self) -> bool:
        if self.data.is_stream and self.settings.dataset.shard is None:
            raise ConfigError(
                "On several ranks, an IterableDataset must be sharded exactly once, and only you "
                "know if it does that itself.\nSet dataset.shard=true if every rank would read the "
                "same samples, or dataset.shard=false if it splits itself by rank."
            )
        return not self.data.is_stream or bool(self.settings.dataset.shard)

    def _sampling(self, split: str) -> Sampling:
        data = self.data
        fields = data.own_fields if split == "train" else data.fields
        rows, view = self.rows(split), self.view(split)
        return Sampling(
            rows,
            view,
            data.parts["train"],
            fields,
            lambda: data.classes,
            data.is_quantity,
            self.seed,
        )

    @cached_property
    def _sampler(self) -> Any:
        shuffle = self.settings.loader.shuffle is not False
        return self._sampling("train").sampler("sampler", self.settings.sampler, shuffle)

    @cached_property
    def _batch_sampler(self) -> Any:
        shuffle = self.settings.loader.shuffle is not False
        return self._sampling("train").batch_sampler(
            self.settings.batch_sampler, self.collating("train"), shuffle
        )

    def _training_order(self) -> dict[str, Any]:
        if self.settings.batch_sampler.name != "none":
            return {"batch_sampler": self._batch_sampler}
        order = {
            "batch_size": batch_size_of(self.settings),
            "drop_last": bool(self.settings.loader.drop_last),
        }
        return order if self.data.is_stream else order | {"sampler": self._sampler}

    def _prediction_arguments(self) -> dict[str, Any]:
        """Every row gets a prediction, however long it is."""
        option = self.settings.batch_sampler
        if option.name == "token_budget":
            option, longest = copy.copy(option), self.collating("predict").padded_lengths().max()
            option.max_tokens = max(option.max_tokens, int(longest))
        arguments = self._eval_order("predict", option)
        if self.files:  # unlike a user's samples, ours have no id that would show what was skipped
            arguments["on_error"] = "raise"
            self.files.source.require_every_row()
        return arguments

    def _eval_order(self, split: str, option: Any) -> dict[str, Any]:
        if option.name != "token_budget":
            return {"batch_size": batch_size_of(self.settings)}
        in_order = SequentialSampler(self.rows(split))
        batches = self._sampling(split).token_budget(
            option, in_order, self.collating(split), drop_last=False, shuffle=False
        )
        return {"batch_sampler": batches}


def batch_size_of(settings: Settings) -> int | None:
    """Rows in a batch, or None if batching is off. Evaluation uses it under any batch sampler."""
    batching = settings.batch_sampler
    if batching.name == "per_class":
        return int(batching.classes * batching.rows)
    size = getattr(batching, "batch_size", None) or settings.loader.batch_size
    return None if size == "none" else size or DEFAULT_BATCH_SIZE
