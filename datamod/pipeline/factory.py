"""Builds each split's dataset and loader from checked settings, for `DataPipeline`."""

import copy
from collections.abc import Iterable
from functools import cached_property
from typing import Any

import numpy as np
import torch

from datamod.aliases import Batch, State
from datamod.config import rules
from datamod.config.mixtures import drawing_sampler
from datamod.config.parse import Settings
from datamod.config.registry import builder_of
from datamod.config.schema.base import keys_of
from datamod.config.schema.loader import LoaderOptions
from datamod.config.schema.samplers import DEFAULT_BATCH_SIZE
from datamod.config.targets import build_callable
from datamod.engine.loader import DataLoader
from datamod.errors import ConfigError, Faults, conflict
from datamod.indices import Indices, length_of
from datamod.pipeline.batch_samplers import (
    DrawnRows,
    build_token_budget,
    grouped_for_evaluation,
    grouped_in_row_order,
)
from datamod.pipeline.blocks import (
    StretchSampler,
    has_large_shards,
    refuse_refetching,
    warn_of_scattered_rows,
)
from datamod.pipeline.collate import CollateContext
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.steps import Opener, read_data
from datamod.pipeline.mixture.reading import read_mixture
from datamod.pipeline.rows import SamplerRows
from datamod.pipeline.transforms import Stages, TransformPlan
from datamod.samplers import SequentialSampler
from datamod.sources.views import split_view
from datamod.transforms.aspects import Aspects

# Of the loader's keys, these differ between splits or ranks; the others are passed on as they are.
_DECIDED_HERE = (
    "batch_size",
    "shuffle",
    "drop_last",
    "pin_memory",
    "device",
    "seed",
    "rank",
    "world_size",
    "equal_steps",
    "eval_batch_size",
)
# Without workers these keys are ignored, not refused, so that a sweep over num_workers runs.
_FOR_WORKERS = (
    "prefetch_factor",
    "persistent_workers",
    "timeout",
    "worker_init_fn",
    "multiprocessing_context",
    "backend",
)
_FOR_TRAINING = ("in_order", "pin_memory_device", "resident")  # left out when samples are scanned


Device = torch.device | str | int | None


class Factory:
    """Reads the data once, and builds each split's dataset, sampler, collate and loader.

    `saved` is a checkpoint's record of the dataset. `predicts` says that the data is only predicted
    on, so its labels may be unusable and it is never split.
    """

    def __init__(
        self, settings: Settings, saved: State | None = None, predicts: bool = False
    ) -> None:
        self.settings = settings
        self._arguments = _loader_arguments(settings.loader)
        transforms = TransformPlan(settings.transform, settings.reads_files, aspects_of(settings))
        read = read_mixture if settings.parts else read_data
        self.data: SplitData = read(settings, saved, self._opener(transforms, predicts))
        if self.data.is_stream:  # the config checks cannot tell that a function returns a stream
            Faults(rules.stream_conflicts(settings)).raise_if_any()
        is_batched, has_one_size = batch_size_of(settings) is not None, self.data.has_one_size
        self._stages = {
            kind: transforms.stages(kind, is_batched, has_one_size, self.data.fields)
            for kind in ("train", "eval")
        }
        self._predicted: Indices | None = None  # the rows to predict; None means all
        self._views: dict[str, Any] = {}
        self._collatings: dict[tuple[SplitData, bool], CollateContext] = {}

    @property
    def seed(self) -> int:
        own = self.settings.loader.seed
        return self.settings.seed if own is None else own

    def rows(self, split: str) -> Indices:
        """The split's row numbers in the dataset."""
        if split != "predict":
            return self.data.rows_of(split)
        return np.arange(self.data.size) if self._predicted is None else self._predicted

    def assign(self, split: str, rows: Indices) -> None:
        """Have "val", "test" or "predict" load these rows, for a model that is trained already."""
        if split == "predict":
            self._predicted = rows
        else:
            self.data.assign(split, rows)
        self._views.clear()

    def drawn(self, split: str) -> SplitData:
        """The data behind the split's loader. Any packing applies to all splits but "predict"."""
        return self.data if split == "predict" else self.data.regrouped

    def numbers(self, split: str) -> Indices:
        """The split's row numbers in `drawn(split)`."""
        return self.rows(split) if split == "predict" else self.data.regrouped.rows_of(split)

    def has(self, split: str) -> bool:
        if split == "predict":
            return True
        return split in self.data.parts if self.data.is_stream else len(self.rows(split)) > 0

    def stages(self, split: str) -> Stages:
        return self._stages["train" if split == "train" else "eval"]

    def view(self, split: str) -> Any:
        """The dataset of the split's rows alone, with its per-sample transform."""
        if split not in self._views:
            data, transform = self.drawn(split), self.stages(split).sample
            if data.is_stream:
                view = split_view(data.parts.get(split, data.dataset), None, transform)
            else:
                view = split_view(data.dataset, self.numbers(split), transform)
            self._views[split] = view
        return self._views[split]

    def collating(self, split: str) -> CollateContext:
        data, transform = self.drawn(split), self.stages(split).sample
        key = data, transform is not None and split == "train"  # so that splits share their scans
        if key not in self._collatings:
            self._collatings[key] = CollateContext(self.settings, data, transform)
        return self._collatings[key]

    def loader(
        self,
        split: str,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "auto",
        **more: Any,
    ) -> DataLoader[Batch]:
        """A new loader. `device` is used if loader.device=auto; `more` goes to `DataLoader`."""
        option = self.settings.loader
        if option.rank is not None and option.world_size is not None:
            rank, world_size = option.rank, option.world_size
        if split == "train":
            arguments = self._training_order()
        elif split == "predict":
            arguments = self._prediction_arguments()
        else:
            arguments = self._eval_order(split, self.settings.batch_sampler)
        if world_size is not None and self._shards(world_size):
            arguments |= {"rank": rank or 0, "world_size": world_size}
            # Transformers' Trainer passes batch_sampler too, and expects round-robin sharding.
            if "batch_sampler" not in arguments | more and self._reads_stretches(split, world_size):
                arguments["sampler"] = StretchSampler(len(self.view(split)), world_size)
        is_batched = arguments.get("batch_size", 1) is not None
        is_for_cuda = getattr(device, "type", None) == "cuda"
        return DataLoader(
            self.view(split),
            **self.collating(split).steps(self.stages(split).batch, is_batched),
            pin_memory=is_for_cuda if option.pin_memory is None else option.pin_memory,
            device=device if option.device == "auto" else option.device,
            seed=self.seed,
            training=split == "train",
            **(self._arguments | arguments | more),
        )

    def check_first_epoch(self) -> None:
        """Raises the first epoch's errors early: no batch, a row over budget, or refetching."""
        self.require_a_step(loader := self.loader("train"))
        group = "sampler" if self.settings.batch_sampler.name == "none" else "batch_sampler"
        refuse_refetching(loader, f"{group}={getattr(self.settings, group).name}")
        for split in filter(self.has, ("val", "test")):
            self._eval_order(split, self.settings.batch_sampler)  # refuses rows over a budget
        if self.has("val"):
            warn_of_scattered_rows(self.view("val"))

    def require_a_step(self, training_loader: DataLoader[Batch], world_size: int = 1) -> None:
        if length_of(training_loader) == 0:
            needed = f"batch_size={batch_size_of(self.settings)}"
            if world_size > 1:
                needed += f" on each of {world_size} ranks"
            clash = f"drop_last=true leaves the epoch empty: it has fewer rows than {needed}"
            raise ConfigError(conflict(clash, "Lower the batch size, or remove drop_last"))

    def rebatch(self) -> None:
        """Forgets the batch sampler, so that the next loader takes a changed batch size."""
        self.__dict__.pop("_batch_sampler", None)

    def _opener(self, transforms: TransformPlan, predicts: bool) -> Opener:
        skips = self.settings.loader.on_error == "skip" and not predicts
        scanning = {key: v for key, v in self._arguments.items() if key not in _FOR_TRAINING}
        return Opener(transforms.context(predicts, skips), scanning)

    def _reads_stretches(self, split: str, world_size: int) -> bool:
        """Whether each rank validates on a contiguous range, so that it fetches fewer blocks."""
        if world_size == 1 or not split.startswith("val"):
            return False
        return getattr(self.settings.split, "blocks", False) or has_large_shards(self.view(split))

    def _shards(self, world_size: int) -> bool:
        if not self.data.is_stream:
            return True
        shard = getattr(self.settings.dataset, "shard", True)
        if shard is None and world_size > 1:
            raise ConfigError(
                "On several ranks, an IterableDataset must be sharded exactly once, and only you "
                "know if it does that itself.\nSet dataset.shard=true if every rank would read the "
                "same samples, or dataset.shard=false if it splits itself by rank."
            )
        return bool(shard)

    def _drawn_rows(self, split: str, sampler: Iterable[int]) -> DrawnRows:
        return DrawnRows(
            self.numbers(split),
            "batch_sampler",
            self.drawn(split).source,
            self.seed,
            built=self.drawn(split),
            view=self.view(split),
            sampler=sampler,
            collating=self.collating(split),
        )

    @cached_property
    def _sampler(self) -> Iterable[int]:
        """The training sampler. `rebatch` keeps it, because a mixture's sampler has state."""
        key, option = drawing_sampler(self.settings)
        shuffle = self.settings.loader.shuffle is not False
        data, view = self.drawn("train"), self.view("train")
        rows = SamplerRows(
            self.numbers("train"), key, data.source, self.seed, shuffle, view, built=data
        )
        return builder_of("sampler", option.name)(option, rows)

    @cached_property
    def _batch_sampler(self) -> Iterable[list[int]]:
        option, rows = self.settings.batch_sampler, self._drawn_rows("train", self._sampler)
        return builder_of("batch_sampler", option.name)(option, rows)

    def _training_order(self) -> dict[str, Any]:
        if self.settings.batch_sampler.name != "none":
            return {"batch_sampler": self._batch_sampler}
        order = {
            "batch_size": batch_size_of(self.settings),
            "drop_last": bool(self.settings.loader.drop_last),
        }
        return order if self.data.is_stream else order | {"sampler": self._sampler}

    def _prediction_arguments(self) -> dict[str, Any]:
        """Loader arguments under which every row is predicted, even one over the token budget."""
        option = self.settings.batch_sampler
        if option.name == "token_budget":
            option, longest = copy.copy(option), self.collating("predict").padded_lengths().max()
            option.max_tokens = max(option.max_tokens, int(longest))
        arguments = self._eval_order("predict", option)
        self.data.reader.require_every_row()
        if self.data.fields:  # a reader's samples have no id that would reveal a skipped row
            arguments["on_error"] = "raise"
        return arguments

    def _eval_order(self, split: str, option: Any) -> dict[str, Any]:
        size = self.settings.loader.eval_batch_size
        if option.name == "grouped":
            data, numbers = self.drawn(split), self.numbers(split)
            build = grouped_in_row_order if split == "predict" else grouped_for_evaluation
            return {"batch_sampler": build(option, data, numbers, size or option.batch_size)}
        if size or option.name != "token_budget":
            return {"batch_size": size or batch_size_of(self.settings)}
        rows = self._drawn_rows(split, SequentialSampler(self.numbers(split)))
        return {"batch_sampler": build_token_budget(option, rows, training=False)}


def batch_size_of(settings: Settings) -> int | None:
    """Rows in a batch, or None if batching is off. Evaluation uses it under any batch sampler."""
    batching = settings.batch_sampler
    if batching.name == "per_class":
        return int(batching.classes * batching.rows)
    size = getattr(batching, "batch_size", None) or settings.loader.batch_size
    return None if size == "none" else size or DEFAULT_BATCH_SIZE


def aspects_of(settings: Settings) -> Aspects | None:
    """The settings of batching by aspect ratio, or None if that is off."""
    batching = settings.batch_sampler
    is_wanted = batching.name == "grouped" and batching.is_by_aspect
    return Aspects(batching.multiple_of) if is_wanted else None


def _loader_arguments(option: LoaderOptions) -> dict[str, Any]:
    left_out = _DECIDED_HERE if option.num_workers else (*_DECIDED_HERE, *_FOR_WORKERS)
    values = vars(option) | {
        "worker_init_fn": build_callable("loader.worker_init_fn", option.worker_init_fn)
    }
    return {key: values[key] for key in keys_of(LoaderOptions) if key not in left_out}
