"""Building the dataset, its splits and their loaders from checked settings."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data

from datamod.config import rules, schema
from datamod.config.collating import Collating
from datamod.config.sampling import Sampling
from datamod.config.settings import Settings
from datamod.config.splitting import make_split
from datamod.config.targets import build, build_callable
from datamod.datasets.digits import load_digits
from datamod.datasets.fields import Fields
from datamod.datasets.labels import Classes, find_classes
from datamod.datasets.views import OnField, split_view
from datamod.engine.loader import DataLoader
from datamod.engine.state import length_of
from datamod.errors import ConfigError, Faults, conflict
from datamod.samplers import SequentialSampler
from datamod.splits import PARTS, Parts

_WORKER_KEYS = (
    "prefetch_factor",
    "persistent_workers",
    "timeout",
    "multiprocessing_context",
    "backend",
)
_SHARED_KEYS = ("num_workers", "in_order", "on_error", "pin_memory", "pin_memory_device")


class Factory:
    """Reads the data and checks the settings against it, all in its constructor."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.sources = _load(settings.dataset)
        self.is_stream = isinstance(self.sources["train"], data.IterableDataset)
        faults = Faults()
        rules.check(settings, faults, self.is_stream)
        faults.raise_if_any()
        parts = list(self.sources.values())
        self.dataset = parts[0] if self.is_stream or len(parts) == 1 else data.ConcatDataset(parts)
        self._init = build_callable("loader.worker_init_fn", settings.loader.worker_init_fn)
        self.fields = self._fields_of(self.dataset)
        # Per-row settings are about the source, unless split=given may take rows from any part.
        is_whole = len(parts) == 1 or self.is_stream or settings.split.name == "given"
        self._source_fields = self.fields if is_whole else self._fields_of(parts[0])
        self._transforms = {kind: self._transform(kind) for kind in ("train", "eval")}
        self._views: dict[str, Any] = {}
        self._collatings: dict[Any, Collating] = {}
        self.rows: Parts = {}
        if not self.is_stream:
            rows = make_split(
                settings.split, self._own_parts(), self._source_fields, lambda: self.classes
            )
            self.rows = {part: np.sort(each) for part, each in rows.items()}
            self.rows["predict"] = np.arange(len(self.dataset))
        self._check_first_epoch()

    @cached_property
    def classes(self) -> Classes | None:
        if self.is_stream:
            return None
        fields, option = self.fields, self.settings.dataset
        if not isinstance(option.label, str | int | None):
            fields = self._source_fields
        elif "test" in self.sources:
            # A test part often has no labels, or stand-ins such as -1.
            fields = self._fields_of(data.ConcatDataset(list(self.sources.values())[:-1]))
        return find_classes(fields, option.label, option.num_classes)

    @property
    def seed(self) -> int:
        own = self.settings.loader.seed
        return self.settings.seed if own is None else own

    def has(self, split: str) -> bool:
        return split == "predict" or (
            split in self.sources if self.is_stream else bool(len(self.rows[split]))
        )

    def view(self, split: str) -> Any:
        if split not in self._views:
            source = self.sources.get(split, self.dataset) if self.is_stream else self.dataset
            self._views[split] = split_view(source, self.rows.get(split), self._transform_of(split))
        return self._views[split]

    def collating(self, split: str) -> Collating:
        transform = self._transform_of(split)
        if (key := None if transform is None else split == "train") not in self._collatings:
            seen = (
                self._fields_of(split_view(self.dataset, None, transform))
                if transform
                else self.fields
            )
            self._collatings[key] = Collating(self.settings, self.fields, seen)
        return self._collatings[key]

    def loader(self, split: str, rank: int, world_size: int) -> DataLoader[Any]:
        option, training = self.settings.loader, split == "train"
        if option.rank is not None and option.world_size is not None:
            rank, world_size = option.rank, option.world_size
        arguments = {key: getattr(option, key) for key in _SHARED_KEYS}
        arguments |= self._worker_arguments() | (
            self._training_order() if training else self._eval_order(split)
        )
        if world_size > 1 and self._shards():
            arguments |= {"rank": rank, "world_size": world_size}
        batched = (
            arguments.get("batch_size", 1) is not None or self.settings.collate.name == "custom"
        )
        return DataLoader(
            self.view(split),
            collate_fn=self.collating(split).collate if batched else None,
            seed=self.seed,
            training=training,
            **arguments,
        )

    def rebatch(self) -> None:
        """Take up a changed batch size."""
        self.__dict__.pop("_batch_sampler", None)

    def _fields_of(self, dataset: Any) -> Fields:
        option = self.settings.loader
        return Fields(
            dataset,
            num_workers=option.num_workers,
            on_error=option.on_error,
            **self._worker_arguments(),
        )

    def _transform_of(self, split: str) -> Callable[[Any], Any] | None:
        return self._transforms["train" if split == "train" else "eval"]

    def _worker_arguments(self) -> dict[str, Any]:
        # With no workers these are dropped, not refused, so that a sweep over num_workers runs.
        option = self.settings.loader
        if not option.num_workers:
            return {}
        return {key: getattr(option, key) for key in _WORKER_KEYS} | {"worker_init_fn": self._init}

    def _shards(self) -> bool:
        if self.is_stream and self.settings.dataset.shard is None:
            raise ConfigError(
                "On several ranks, an IterableDataset must be sharded exactly once, and only you "
                "know if it does that itself.\nSet dataset.shard=true if every rank would read the "
                "same samples, or dataset.shard=false if it splits itself by rank."
            )
        return not self.is_stream or bool(self.settings.dataset.shard)

    def _own_parts(self) -> Parts:
        sizes = [len(self.sources.get(part, ())) for part in PARTS]
        return dict(zip(PARTS, np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])))

    def _sampling(self, split: str) -> Sampling:
        view, source = self.view(split), self.sources["train"]
        fields = self._source_fields if split == "train" else self.fields
        return Sampling(self.rows[split], view, source, fields, lambda: self.classes, self.seed)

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
        return order if self.is_stream else order | {"sampler": self._sampler}

    def _eval_order(self, split: str) -> dict[str, Any]:
        option = self.settings.batch_sampler
        if option.name != "token_budget":
            return {"batch_size": batch_size_of(self.settings)}
        in_order = SequentialSampler(self.rows[split])
        batches = self._sampling(split).token_budget(
            option, in_order, self.collating(split), False, shuffle=False
        )
        return {"batch_sampler": batches}

    def _check_first_epoch(self) -> None:
        if length_of(self.loader("train", 0, 1)) == 0:
            size = batch_size_of(self.settings)
            clash = (
                f"drop_last=true leaves the epoch empty: it has fewer rows than batch_size={size}"
            )
            raise ConfigError(conflict(clash, "Lower the batch size, or remove drop_last"))
        if self.settings.batch_sampler.name == "token_budget":
            for split in filter(self.has, ("val", "test")):
                self._eval_order(split)

    def _transform(self, kind: str) -> Callable[[Any], Any] | None:
        option = self.settings.transform
        function = build_callable(f"transform.{kind}", getattr(option, kind))
        return (
            OnField(option.field, function) if function and option.field is not None else function
        )


def batch_size_of(settings: Settings) -> int | None:
    """Rows in a batch, or None if batching is off. Evaluation uses it under any batch sampler."""
    batching = settings.batch_sampler
    if batching.name == "per_class":
        return int(batching.classes * batching.rows)
    size = getattr(batching, "batch_size", None) or settings.loader.batch_size
    return None if size == "none" else size or schema.DEFAULT_BATCH_SIZE


def _load(option: Any) -> dict[str, Any]:
    """The dataset, and the held-out parts that come with it."""
    if option.name == "digits":
        return {"train": load_digits()}
    keys = {"train": "source", "val": "val_source", "test": "test_source"}
    sources = {
        part: build(f"dataset.{key}", getattr(option, key))
        for part, key in keys.items()
        if getattr(option, key) is not None
    }
    streams = isinstance(sources["train"], data.IterableDataset)
    for part, source in sources.items():
        what = f"dataset.{keys[part]} is a {type(source).__name__}"
        if isinstance(source, tuple) and len(source) == 2 and getattr(source[0], "shape", None):
            raise ConfigError(
                f"{what} of arrays, which would each be one sample.\nIf they are columns, use "
                "datamod.sources.ArrayDataset(x, y)."
            )
        if isinstance(source, data.IterableDataset) != streams:
            raise ConfigError(f"{what}, unlike dataset.source.\nMake all parts streams, or none.")
        if not streams and (not hasattr(source, "__getitem__") or length_of(source) is None):
            raise ConfigError(
                f"{what}, not a dataset.\nIt needs __len__ and __getitem__, or must be an "
                "IterableDataset."
            )
        if not streams and not len(source):
            raise ConfigError(
                f"{what} with no rows, so the {part} split is empty.\nCheck its arguments."
            )
    return sources
