"""`datamod.DataModule`."""

import copy
import logging
import warnings
import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import lightning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities.rank_zero import rank_zero_only

from datamod.compat.lightning import use_exact_means
from datamod.config import registry
from datamod.config.info import Info
from datamod.config.parse import data_groups, keys_of, to_plain
from datamod.config.rules import check_data_config, misspelt_groups
from datamod.config.schema.loader import LoaderOptions
from datamod.datasets.index_files import save_split
from datamod.engine.autotune.timing import Auto
from datamod.engine.hosts.lightning import LightningHost
from datamod.engine.loader import DataLoader
from datamod.engine.resume.cursor import Cursor
from datamod.epoch.splits import PARTS
from datamod.errors import ConfigError, DataWarning, require_count, suggest
from datamod.indices import Indices, length_of
from datamod.integrations.lightning.cli_signature import spelt_out
from datamod.pipeline.describe import describe_data
from datamod.pipeline.factory import Factory, batch_size_of
from datamod.state_codec import require_version
from datamod.system.cpus import cpus_per_rank

if TYPE_CHECKING:
    from datamod.inspection.report import Report

STATE_VERSION = 1

log = logging.getLogger("datamod")


class DataModule(lightning.LightningDataModule):
    """Training, validation, test and prediction loaders over one dataset.

    Each group takes an option's name, a mapping of its keys, or an object. Settings are checked
    here; the data is read in `setup`, or at first use.

    Args:
        dataset: a dataset, an option of the dataset group, or {"train": ..., "val": ...}.
        seed: decides the order and the random draws. Only the split's own seed moves the split.
            None means 0.
        label, num_classes, shard: short for the dataset group's keys of those names.
        **loader_keys: short for the loader group's keys, such as `batch_size=64`. None is unset.
    """

    @spelt_out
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
        super().__init__()
        if collate is None:
            collate = loader_keys.pop("collate_fn", None)
        loader = _with_short_keys(to_plain(loader), loader_keys)
        given = dataset, split, sampler, batch_sampler, collate, transform, loader
        config = to_plain({"seed": seed, **dict(zip(registry.DATA_GROUPS, given))})
        short = {"label": label, "shard": shard, "num_classes": num_classes}
        extra = {key: to_plain(value) for key, value in short.items() if value is not None}
        self._settings = check_data_config(config, dataset_keys=extra)
        self._built: Factory | None = None
        self._predicting: Factory | None = None  # stands in for `_built`, and needs no labels
        self._info: Info | None = None
        self._fitted: dict[str, Any] | None = None  # from a checkpoint
        self._unloaded: dict[str, Any] | None = None  # state that waits for a training loader
        self._has_trained = False
        self._cursor = Cursor(
            LightningHost(expects_trainer=True)
        )  # outlives the training loaders, which Lightning may ask for anew
        self._loaders: weakref.WeakSet[DataLoader[Any]] = weakref.WeakSet()

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """From a config with the root key `seed` and our groups, as `datamod.compose` gives."""
        ours, faults = data_groups(config), misspelt_groups(config)
        with faults.collect():
            module = cls(**ours)
        faults.raise_if_any()
        return module

    def __getstate__(self) -> dict[str, Any]:
        attributes = {**self.__dict__, "_loaders": None}
        self._has_trained = True  # spawned ranks train on copies, and send no word of it back
        return attributes

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        self.__dict__.update(attributes, _loaders=weakref.WeakSet())

    @property
    def info(self) -> Info:
        """Sizes, shapes and classes."""
        if self._info is None:
            self._info = describe_data(self._factory)
        return self._info

    @property
    def batch_size(self) -> int | None:
        """Rows in a batch on each rank. Lightning's batch-size tuner sets it."""
        return batch_size_of(self._settings)

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        batching = self._settings.batch_sampler
        owner = self._settings.loader if batching.name == "none" else batching
        if not hasattr(owner, "batch_size"):
            raise ConfigError(f"batch_sampler={batching.name} has no batch size to set.")
        owner.batch_size = require_count("batch_size", size)
        if self._built is not None:
            self._built.rebatch()

    def indices(self, split: str) -> Indices:
        """The source's row numbers in "train", "val", "test" or "predict", in ascending order."""
        if self._factory.data.is_stream:
            raise ConfigError("An IterableDataset has no row numbers.")
        if split not in (known := (*PARTS, "predict")):
            raise ConfigError(f"There is no split {split!r}.\n{suggest(split, known)}")
        return self._factory.rows(split).copy()

    def save_split(self, path: str | Path) -> None:
        """Write the split to a file that `split=given split.path=...` reads."""
        parts = {part: self.indices(part) for part in PARTS}
        save_split(Path(path), parts, len(self._factory.data.dataset))

    def inspect(self, world_size: int = 1, **columns: Any) -> "Report":
        """What this config will feed the model, found without training.

        Args:
            world_size: the number of ranks to report on.
            **columns: `group=` and `time=` name columns to check for overlap between the splits.
        """
        from datamod.inspection.report import inspect_data

        return inspect_data(self._factory, world_size, **columns)

    def setup(self, stage: str | None = None) -> None:
        # Lightning loads a checkpoint after this, and what that has fitted decides how to read.
        waits = stage == "predict" or (self.trainer and stage not in (None, "fit"))
        if not (waits and self._settings.reads_files):
            self._build()

    def teardown(self, stage: str | None = None) -> None:
        for loader in list(self._loaders):
            loader.close()

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def train_dataloader(self) -> DataLoader[Any]:
        if files := self._factory.files:
            files.require_rows_to_train_on()
        self._has_trained = True
        return self._loader("train")

    def val_dataloader(self) -> Any:
        """An empty list if there is no validation split, which makes Lightning skip validation."""
        return self._loader("val") if self._factory.has("val") else []

    def test_dataloader(self) -> DataLoader[Any]:
        if not self._factory.has("test"):
            raise ConfigError(
                "The test split is empty.\nHold out rows with split.test=0.1, or give "
                "dataset.test_source."
            )
        return self._loader("test")

    def predict_dataloader(self) -> DataLoader[Any]:
        """Every row of the dataset, in order, so that prediction i belongs to row i."""
        return self._loader("predict")

    def state_dict(self) -> dict[str, Any]:
        state = {"version": STATE_VERSION, "train": self._loader("train").state_dict()}
        files = self._factory.files
        return state | {"dataset": copy.deepcopy(files.record)} if files else state

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        require_version(state_dict, STATE_VERSION, "DataModule")
        saved, running = state_dict.get("train", {}), self.trainer.state if self.trainer else None
        task = running.fn if running else None
        if self._settings.reads_files and "dataset" in state_dict:
            self._restore(state_dict["dataset"])
            if task is None:  # it may be for predicting on another file
                self._unloaded = saved
                return
        if running is None or running.stopped or task in (None, TrainerFn.FITTING):
            self._resume(self._loader("train"), saved)
        elif task != TrainerFn.PREDICTING:
            self._warn_of_another_split(saved["fingerprint"])

    def _set_hparams(self, hp: Any) -> None:
        # A subclass's save_hyperparameters() ends here. Config objects would not load weights-only.
        super()._set_hparams(to_plain(hp))

    @property
    def _factory(self) -> Factory:
        return self._build()

    def _factory_for(self, split: str) -> Factory:
        is_fitted = self._fitted or getattr(self._settings.dataset, "fitted", None)
        if split != "predict" or self._built or not is_fitted:
            return self._factory
        self._predicting = self._predicting or self._read(predicts=True)
        return self._predicting

    def _build(self) -> Factory:
        self._built = self._built or self._read(predicts=False)
        return self._built

    def _read(self, predicts: bool) -> Factory:
        factory = Factory(self._settings, self._fitted, predicts)
        if not (factory.files and factory.files.is_restored):  # it may only have to predict
            factory.check_first_epoch()
        for note in factory.files.notes if factory.files else ():
            rank_zero_only(log.warning)("%s", note)
        return factory

    def _restore(self, fitted: dict[str, Any]) -> None:
        files = self._built.files if self._built else None
        if files is not None and files.record == fitted:
            files.confirm()
        else:
            self._fitted, self._has_trained = fitted, False
            self._built = self._predicting = self._info = None

    def _resume(self, loader: DataLoader[Any], saved: dict[str, Any]) -> None:
        if files := self._factory.files:
            files.require_training_data()
        loader.load_state_dict(saved)

    def _warn_of_another_split(self, then: dict[str, Any]) -> None:
        """Evaluating a model on other data is fine, but not on other rows of the same data."""
        now, files = self._loader("train").state_dict()["fingerprint"], self._factory.files
        same_length = then["dataset length"] == now["dataset length"]
        if (files.is_training_data if files else same_length) and then["split"] != now["split"]:
            warnings.warn(
                "The checkpoint was trained with another split, so rows that it was trained on may "
                "be evaluated.\nUse that run's split settings, or split=given with its split.npz.",
                DataWarning,
                stacklevel=3,
            )

    def _warn_of_doubts(self, split: str, trainer: lightning.Trainer) -> None:
        files = self._factory_for(split).files
        if not files or self._has_trained or trainer.state.fn == TrainerFn.FITTING:
            return
        has_forked = getattr(trainer.strategy.launcher, "_already_fit", False)
        if (files.is_restored or not has_forked) and (doubt := files.doubt(split)):
            warnings.warn(doubt, DataWarning, stacklevel=4)

    def _require_a_batch_for_each_rank(self, split: str, world_size: int) -> None:
        # Lightning would raise on the empty rank alone, and leave the others waiting.
        if split == "predict" or self.allow_zero_length_dataloader_with_multiple_devices:
            return
        if length_of(self._factory.loader(split, world_size - 1, world_size)) == 0:
            raise ConfigError(
                f"The {split} split is too small to give each of {world_size} ranks a batch.\n"
                f"Raise split.{split}, lower batch_sampler.max_tokens, or use fewer devices."
            )

    def _loader(self, split: str) -> DataLoader[Any]:
        trainer, cursor = self.trainer, self._cursor if split == "train" else None
        if trainer is None:
            loader = self._factory_for(split).loader(split, cursor=cursor)
        else:
            if split != "train":
                self._warn_of_doubts(split, trainer)
            place = trainer.global_rank, trainer.world_size, trainer.strategy.root_device
            loader = self._factory_for(split).loader(split, *place, cursor)
            if loader._tunes:
                loader.num_workers = Auto(cpus_per_rank(trainer.num_devices))
        if split == "train":
            if self._unloaded is not None:
                self._resume(loader, self._unloaded)
                self._unloaded = None
        elif trainer and trainer.world_size > 1:
            use_exact_means(trainer.strategy)
            self._require_a_batch_for_each_rank(split, trainer.world_size)
        self._loaders.add(loader)
        return loader


def _with_short_keys(loader: Any, short: dict[str, Any]) -> Any:
    """None unsets a key of `loader`, except from LightningCLI, which passes every key."""
    if loader is not None and not isinstance(loader, str | Mapping):
        return loader  # the rules refuse it
    keys = loader if isinstance(loader, Mapping) else {"name": loader}
    known = keys_of(LoaderOptions)
    from_cli = set(known) - {"seed"} <= set(short)
    unset = [key for key in known if short.get(key) is None and (from_cli or key not in keys)]
    return {**keys, **{key: value for key, value in short.items() if key not in unset}}
