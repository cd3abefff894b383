"""`datamod.DataPipeline`, the public way from settings to loaders. `Factory` builds them."""

import copy
import logging
import operator
import warnings
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any, Self, TypeVar

import numpy as np

from datamod.aliases import Batch, State
from datamod.config import registry
from datamod.config.info import Info
from datamod.config.parse import data_groups, to_plain
from datamod.config.rules import check_data_config, misspelt_groups
from datamod.config.schema.base import keys_of
from datamod.config.schema.loader import LoaderOptions
from datamod.datasets.engines.ranks import reading_together
from datamod.datasets.index_files import save_split
from datamod.datasets.reader import RowPlace
from datamod.engine.equal_steps import StepRule
from datamod.engine.hosts.base import Host
from datamod.engine.hosts.lightning import LightningHost
from datamod.engine.loader import DataLoader
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.position import Task
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, DataWarning, require_count, suggest
from datamod.indices import Indices
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.saved_transform import as_saved, fitted_transform, is_unset
from datamod.pipeline.describe import describe_data, describe_unsplit
from datamod.pipeline.factory import Device, Factory, batch_size_of
from datamod.pipeline.migrations import is_old
from datamod.pipeline.tracing import NO_PLAN, Tracer
from datamod.state_codec import require_version
from datamod.system.ranks import is_first_process

STATE_VERSION = 1
SPLITS = (*PARTS, "predict")
Built = TypeVar("Built")

log = logging.getLogger("datamod")


class DataPipeline:
    """Training, validation, test and prediction loaders over one dataset, for any training loop.

    Each group takes an option's name, a mapping of its keys, or an object. Settings are checked
    here; the data is read at first use.

    Args:
        dataset: a dataset, an option of the dataset group, or {"train": ..., "val": ...},
            where "val" and "test" may each be a dict or a list of several datasets.
        split: how rows are held out, such as "kfold" or {"val": 0.2}.
        sampler: the order of the training rows.
        batch_sampler: how those rows are grouped into batches.
        collate: how samples are joined into a batch.
        transform: what is done to each sample or batch, in training and in evaluation.
        loader: the loader's own keys, such as `num_workers`.
        seed: decides the order and the random draws. Only the split's own seed moves the split.
            None means 0.
        label: short for dataset.label, the field or column to predict.
        num_classes: short for dataset.num_classes; 0 means regression.
        shard: short for dataset.shard, which says whether to shard a stream between ranks.
        **loader_keys: short for the loader group's keys, such as `batch_size=64`. None is unset.
    """

    def __init__(
        self,
        dataset: Any = None,
        *,
        split: Any = None,
        sampler: Any = None,
        batch_sampler: Any = None,
        collate: Any = None,
        transform: Any = None,
        loader: Any = None,
        seed: int | None = 0,
        label: Any = None,
        num_classes: int | None = None,
        shard: bool | None = None,
        **loader_keys: Any,
    ) -> None:
        if collate is None:
            collate = loader_keys.pop("collate_fn", None)
        loader = _with_short_keys(to_plain(loader), loader_keys)
        given = dataset, split, sampler, batch_sampler, collate, transform, loader
        config = to_plain({"seed": seed, **dict(zip(registry.DATA_GROUPS, given))})
        short = {"label": label, "shard": shard, "num_classes": num_classes}
        extra = {key: to_plain(value) for key, value in short.items() if value is not None}
        self.settings = check_data_config(config, dataset_keys=extra)
        self._fitted: Any = getattr(self.settings.dataset, "fitted", None)
        is_open = is_unset(self.settings.transform) and not isinstance(transform, str)
        self._takes_transform = is_open and self._fitted is not None
        self._built: Factory | None = None
        self._predicting: Factory | None = None  # replaces `_built` to predict; needs no labels
        self._info: Info | None = None
        self._record: State | None = None  # the dataset's record from a loaded checkpoint
        self._old_place: State | None = None  # the loader's state, if release 0.1 saved it
        self._unloaded: State | None = None  # loaded state, until a training loader takes it
        self._cursor = Cursor(LightningHost(expects_trainer=True))  # the shared position
        self._ranks: dict[str, int | None] = {}  # rank and world_size of the latest training loader
        # Each live loader, mapped to the factory that made it if it is a training loader.
        self._loaders: weakref.WeakKeyDictionary[DataLoader[Batch], Factory | None] = (
            weakref.WeakKeyDictionary()
        )

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """A pipeline from a whole config.

        Args:
            config: the root key `seed` and the data groups, as `datamod.compose` gives them.
        """
        return built_from_config(cls, config)

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_loaders": None}

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _loaders=weakref.WeakKeyDictionary())

    @property
    def info(self) -> Info:
        """Sizes, shapes and classes. Rows that can only be predicted have sizes of 0."""
        if self._info is None:
            if (data := self.factory().data).is_restored and not _can_be_split(data):
                self._info = describe_unsplit(Factory(self.settings, self._record, predicts=True))
            else:
                self._info = describe_data(self.factory())
        return self._info

    @property
    def batch_size(self) -> int | None:
        """Rows in a batch on each rank. Setting it changes the loaders that are made later."""
        return batch_size_of(self.settings)

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        batching = self.settings.batch_sampler
        owner = self.settings.loader if batching.name == "none" else batching
        if not hasattr(owner, "batch_size"):
            raise ConfigError(f"batch_sampler={batching.name} has no batch size to set.")
        owner.batch_size = require_count("batch_size", size)
        if self._built is not None:
            self._built.rebatch()

    @property
    def cursor(self) -> Cursor:
        """The position that all training loaders share, for datamod's own use."""
        return self._cursor

    def has(self, split: str) -> bool:
        """Whether "train", "val" or "test" has any rows."""
        return self.factory(split).has(split)

    def sets(self, split: str) -> list[str]:
        """The names of the sets that "val" or "test" is made of; a list's are "0", "1", ...

        "val/NAME" can stand wherever a split is named. "val" alone is all of them, end to end.
        """
        return self.factory(split).data.sets(split)

    def indices(self, split: str) -> Indices:
        """The dataset's row numbers in a split, in ascending order.

        Args:
            split: "train", "val", "test", "predict", or a set such as "val/web".
        """
        if self.factory().data.is_stream:
            raise ConfigError("An IterableDataset has no row numbers.")
        self._require_split(split)
        return np.array(self.factory().rows(split))

    def save_split(self, path: str | Path) -> None:
        """Write the split to a file that `split=given split.path=...` reads."""
        parts = {part: self.indices(part) for part in PARTS}
        save_split(Path(path), parts, self.factory().data.size)

    def rows_at(self, step: int, epoch: int = 0, rank: int = 0, world_size: int = 1) -> Indices:
        """The dataset's row numbers in a training batch; for packs, those of their samples.

        Args:
            step: the batch's number in its epoch, from 0. After a resume that changed the batch
                size or the world size, the epoch's last batch is still `len(loader) - 1`.
            epoch: the epoch's number, from 0.
            rank: the rank that got the batch.
            world_size: the number of ranks in the run.
        """
        tracer, task = self._trace(step, epoch, rank, world_size)
        return tracer.rows(task)

    def batch_at(self, step: int, epoch: int = 0, rank: int = 0, world_size: int = 1) -> Batch:
        """A training batch again, with its augmentation, on the CPU. See `rows_at`."""
        tracer, task = self._trace(step, epoch, rank, world_size)
        return tracer.batch(task)

    def places(self, rows: Iterable[int] | Indices) -> list[RowPlace]:
        """For each of these row numbers, a dict of the row's file, and its line or key there."""
        if (data := self.factory().data).is_stream:
            raise ConfigError(NO_PLAN)
        numbers = np.fromiter(map(operator.index, rows), np.int64)
        if len(outside := numbers[(numbers < 0) | (numbers >= data.size)]):
            raise ConfigError(f"There is no row {outside[0]}.\nThe rows are 0 to {data.size - 1}.")
        return data.reader.places_of(numbers)

    def loader(
        self,
        split: str,
        *,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "auto",
        host: Host | None = None,
        equal_steps: bool | StepRule | None = None,
    ) -> DataLoader[Batch]:
        """A new loader. Training loaders share their position, so each continues the last.

        Args:
            split: "train", "val", "test", a set such as "val/web", or "predict". The last has every
                row in order, so that prediction i belongs to row i.
            rank: this process's rank, to shard the rows.
            world_size: the number of ranks.
            device: the device to use if loader.device=auto.
            host: the framework that trains, unless it is a plain loop or Lightning.
            equal_steps: overrules loader.equal_steps.
        """
        factory = self.factory(split)
        if not factory.has(split):
            raise ConfigError(
                f"The {split} split is empty.\nHold out rows with split.{split}=0.1, or give "
                f"dataset.{split}_source."
            )
        if equal_steps is None:
            equal_steps = self.settings.loader.equal_steps
        if split != "train":
            loader = factory.loader(split, rank, world_size, device, equal_steps=equal_steps)
            self._loaders[loader] = None
            return loader
        factory.data.require_rows_to_train_on()
        self._cursor.host = host or self._cursor.host
        loader = self._training_loader(rank, world_size, device, equal_steps=equal_steps)
        if world_size is not None and not factory.data.is_stream:
            factory.require_a_step(loader, world_size)
        self._loaders[loader] = factory
        return loader

    def state_dict(self, **ranks: int | None) -> State:
        """The training position and fitted preprocessing, as plain data, equal on all ranks.

        Args:
            **ranks: `rank` and `world_size`. By default, those of the latest training loader.
        """
        loader = self._training_loader(**(self._ranks | ranks))
        state: dict[str, Any] = {"version": STATE_VERSION, "train": loader.state_dict()}
        record = self.factory().data.record
        if record and not is_unset(self.settings.transform):
            state["transform"] = as_saved(self.settings.transform)
        return state | {"dataset": copy.deepcopy(record.content)} if record else state

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores the state's fitted preprocessing, and resumes training at its position.

        The position is checked only once there is a training loader, so the state also serves to
        predict on other files.
        """
        if self.load_fitted(state_dict) and any(self._loaders.values()):
            self._cursor.refusal = (
                "This training loader was made before a state was loaded that was fitted to other "
                "rows, so it cannot follow that state.\nAsk for the loaders again."
            )
            self._cursor = Cursor(self._cursor.host)
        self._unloaded = state_dict.get("train", {})
        if self._built is not None and self._built in self._loaders.values():
            self._training_loader(**self._ranks)

    def load_fitted(self, state_dict: Mapping[str, Any]) -> bool:
        """Loads only the fitted preprocessing. Returns whether the data must be read again."""
        require_version(state_dict, STATE_VERSION, "DataModule")
        place = state_dict.get("train", {})
        is_unseen = is_old(place) and not self._cursor.is_outdated(place)
        self._old_place = place if is_unseen else None
        if not self.settings.reads_files or "dataset" not in state_dict:
            return False
        record = self._built.data.record if self._built else None
        if record is not None and record.equals(state_dict["dataset"]):
            record.confirm()
            return False
        if state_dict["dataset"] == self._record:  # this record is already in use
            return False
        self._record = state_dict["dataset"]
        if self._takes_transform:
            self.settings.transform = fitted_transform(self._fitted, state_dict)
        self._built = self._predicting = self._info = None
        return True

    def resume(self, state_dict: Mapping[str, Any], **ranks: int | None) -> None:
        """As `load_state_dict`, but state that does not fit is refused at once."""
        self.load_fitted(state_dict)
        self._unloaded = state_dict.get("train", {})
        try:
            self._training_loader(**(self._ranks | ranks))
        finally:
            self._unloaded = None

    def warn_of_another_split(self, state_dict: Mapping[str, Any]) -> None:
        """Warns if the state was trained on this same data, but with another split."""
        then, factory = state_dict["train"]["fingerprint"], self.factory()
        now, record = factory.loader("train").state_dict()["fingerprint"], factory.data.record
        has_same_length = then["dataset length"] == now["dataset length"]
        is_same_data = record.is_training_data if record else has_same_length
        if is_same_data and then["split"] != now["split"]:
            warnings.warn(
                "The checkpoint was trained with another split, so rows that it was trained on may "
                "be evaluated.\nUse that run's split settings, or split=given with its split.npz.",
                DataWarning,
                stacklevel=3,
            )

    def close(self) -> None:
        """Shut down the workers of every loader that this pipeline has made."""
        for loader in list(self._loaders):
            loader.close()

    def factory(self, split: str = "train") -> Factory:
        """The `Factory` of the split's loaders, for internal use. The first call reads the data."""
        self._require_split(split)
        if self._built is not None:
            return self._built
        if split == "predict" and (self._record or self._fitted):
            self._predicting = self._predicting or self._read(predicts=True)
            return self._predicting
        self._built = self._read(predicts=False)
        return self._built

    def _require_split(self, split: str) -> None:
        whole, slash, _ = str(split).partition("/")
        known = list(SPLITS)
        if slash and whole in PARTS:
            known = [whole, *(f"{whole}/{name}" for name in self.sets(whole))]
        if split not in known:
            raise ConfigError(f"There is no split {split!r}.\n{suggest(split, known)}")

    def _trace(self, step: int, epoch: int, rank: int, world_size: int) -> tuple[Tracer, Task]:
        for name, number in (("step", step), ("epoch", epoch)):
            if operator.index(number) < 0:
                raise ConfigError(f"{name}={number} is negative.\nSteps and epochs count from 0.")
        if self._unloaded is not None:  # the loaded state has a mixture's earlier shares
            self._training_loader(rank, world_size)
        cursor = self._cursor
        known = cursor.progress.last if cursor.progress else cursor.loaded
        tracer = Tracer(self.factory(), rank, world_size, known, cursor.resumed)
        return tracer, tracer.task(tracer.start_of(int(step), int(epoch)))

    def _read(self, predicts: bool) -> Factory:
        if self._takes_transform and self._record is None:
            self.settings.transform = fitted_transform(self._fitted)
        with reading_together() if self.settings.reads_files else nullcontext():
            factory = Factory(self.settings, self._record, predicts)
            if not factory.data.is_restored:  # restored data may be for prediction only
                factory.check_first_epoch()
        if is_first_process():
            for note in factory.data.notes:
                log.warning("%s", note)
        return factory

    def _training_loader(
        self,
        rank: int | None = None,
        world_size: int | None = None,
        device: Device = "cpu",  # for a loader that only saves or loads state
        **more: Any,
    ) -> DataLoader[Batch]:
        factory = self.factory()
        loader = factory.loader(
            "train", rank, world_size, device, resume_cursor=self._cursor, **more
        )
        self._ranks = {"rank": rank, "world_size": world_size}
        if self._old_place is not None and factory.data.is_corrected:
            self._restart_old_epoch(factory.data)
        if self._unloaded is not None:
            if factory.data.record is not None:
                factory.data.record.require_training_data()
            loader.load_state_dict(self._unloaded)
            self._unloaded = None
        return loader

    def _restart_old_epoch(self, data: SplitData) -> None:
        """Resumes at the start of the saved epoch, because a bug fix has changed the rows."""
        if data.record is not None:
            data.record.accept_corrections()
        self._cursor.outdated, self._old_place = self._old_place, None
        if is_first_process():
            warnings.warn(
                "The checkpoint is from datamod 0.1, which took other rows from this data, so "
                "the run goes on from the start of its epoch. The model may have been trained on "
                "rows that are now held out.\nCHANGELOG.md lists the corrections. For clean "
                "metrics, start a new run.",
                DataWarning,
                stacklevel=4,
            )


def built_from_config(kind: Callable[..., Built], config: Mapping[str, Any]) -> Built:
    """Calls `kind` with the config's data groups. One error lists all faults in the config."""
    groups, faults = data_groups(config), misspelt_groups(config)
    with faults.collect():
        built = kind(**groups)
    faults.raise_if_any()
    return built


def _can_be_split(data: SplitData) -> bool:
    try:
        return data.is_stream or len(data.rows["train"]) > 0
    except ConfigError:  # the error is raised again when a split is requested
        return False


def _with_short_keys(loader: object, short: Mapping[str, object]) -> object:
    """The loader group with the short keys, such as `batch_size=64`, merged in.

    None unsets a key, except when it comes from LightningCLI, which passes every key.
    """
    if loader is not None and not isinstance(loader, str | Mapping):
        return loader  # `check_data_config` reports the wrong type
    keys = loader if isinstance(loader, Mapping) else {"name": loader}
    known = keys_of(LoaderOptions)
    # LightningCLI is recognised by its passing every loader key of the first release.
    from_cli = set(known) - {"seed", "worker_safe", "equal_steps", "eval_batch_size"} <= set(short)
    unset = [key for key in known if short.get(key) is None and (from_cli or key not in keys)]
    return {**keys, **{key: value for key, value in short.items() if key not in unset}}
