"""Building the dataset, its splits and their loaders from checked settings."""

from collections.abc import Callable
from dataclasses import asdict, replace
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data

from datamod import collate
from datamod.config import rules, schema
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
from datamod.orders import Indices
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
        reading = self._worker_arguments() | {"on_error": settings.loader.on_error}
        self.fields = Fields(self.dataset, num_workers=settings.loader.num_workers, **reading)
        self._transforms = {kind: self._transform(kind) for kind in ("train", "eval")}
        self.rows: Parts = {}
        if not self.is_stream:
            self.rows = make_split(
                settings.split, self._own_parts(), self.fields, lambda: self.classes
            )
            self.rows = {part: np.sort(rows) for part, rows in self.rows.items()}
            self.rows["predict"] = np.arange(len(self.dataset))
        self._views: dict[str, Any] = {}
        with faults.collect():
            self.collate = self._collate()
            self._check_first_epoch()
        faults.raise_if_any()

    @cached_property
    def classes(self) -> Classes | None:
        return None if self.is_stream else find_classes(self.fields, self.settings.dataset.label)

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
            transform = self._transforms["train" if split == "train" else "eval"]
            source = self.sources.get(split, self.dataset) if self.is_stream else self.dataset
            self._views[split] = split_view(source, self.rows.get(split), transform)
        return self._views[split]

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
            collate_fn=self.collate if batched else None,
            seed=self.seed,
            training=training,
            **arguments,
        )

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
        return Sampling(
            self.rows[split], view, source, self.fields, lambda: self.classes, self.seed
        )

    @cached_property
    def _sampler(self) -> Any:
        shuffle = self.settings.loader.shuffle is not False
        return self._sampling("train").sampler("sampler", self.settings.sampler, shuffle)

    @cached_property
    def _batch_sampler(self) -> Any:
        shuffle = self.settings.loader.shuffle is not False
        return self._sampling("train").batch_sampler(
            self.settings.batch_sampler, self._padded, shuffle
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
            option, in_order, self._padded, False, shuffle=False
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

    def _collate(self) -> Callable[[Any], Any]:
        option, batching = self.settings.collate, self.settings.batch_sampler
        truncates = getattr(batching, "truncate", False)
        if option.name == "auto" and (
            self.fields.ragged or batching.name in ("bucket", "token_budget")
        ):
            option = schema.Pad(fields=[*self.fields.ragged] or None)
            option.name = "pad"
        if truncates:
            if not isinstance(option, schema.Pack):
                clash = (
                    "batch_sampler.truncate=true needs a collate that can cut, but "
                    f"collate={option.name} cannot"
                )
                raise ConfigError(conflict(clash, "Use collate=pad or collate=pack"))
            option = replace(
                option,
                max_length=min(option.max_length or batching.max_tokens, batching.max_tokens),
            )
        if isinstance(option, schema.Pack):
            return (collate.Pad if isinstance(option, schema.Pad) else collate.Pack)(
                **asdict(option)
            )
        if option.name == "list":
            return collate.AsList(option.fields)
        if option.name == "custom":
            return build_callable("collate.source", option.source)  # type: ignore[no-any-return]
        return collate.auto if option.name == "auto" else collate.default

    def _padded(self, lengths: Indices) -> Indices:
        multiple = self.collate.multiple_of if isinstance(self.collate, collate.Pad) else 1
        cuts = isinstance(self.collate, collate.Pad | collate.Pack) and self.collate.max_length
        rounded = -(-lengths // multiple) * multiple
        return np.minimum(rounded, cuts) if cuts else rounded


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
