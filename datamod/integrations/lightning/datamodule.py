"""`datamod.DataModule`, which gives Lightning's Trainer the loaders of a `DataPipeline`."""

import warnings
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import lightning
from lightning.pytorch.trainer.states import TrainerFn
from lightning.pytorch.utilities import CombinedLoader

from datamod.aliases import Batch, Config, State
from datamod.compat.lightning import (
    ConvertsHyperparameters,
    has_forked_a_fit,
    restore_means,
)
from datamod.config.info import Info
from datamod.config.parse import to_plain
from datamod.engine.loader import DataLoader
from datamod.errors import DataWarning
from datamod.indices import Indices
from datamod.integrations.lightning.cli_signature import spelt_out
from datamod.integrations.lightning.ranks import (
    data_ranks,
    loader_for,
    require_a_batch_for_each_rank,
)
from datamod.pipeline.pipeline import DataPipeline, built_from_config

if TYPE_CHECKING:
    from datamod.inspection.report import Report


class DataModule(ConvertsHyperparameters, lightning.LightningDataModule):
    """A LightningDataModule that wraps a `DataPipeline`, and adds the Trainer's rank and device.

    It takes the arguments of `DataPipeline`. Settings are checked here; the data is read in
    `setup`, or at first use.
    """

    _as_stored = staticmethod(to_plain)  # config objects fail weights_only loading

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
        self._pipeline = DataPipeline(
            dataset,
            split=split,
            sampler=sampler,
            batch_sampler=batch_sampler,
            collate=collate,
            transform=transform,
            loader=loader,
            seed=seed,
            label=label,
            num_classes=num_classes,
            shard=shard,
            **loader_keys,
        )
        self._has_trained = False

    @classmethod
    def from_config(cls, config: Config) -> Self:
        """Returns the DataModule of a `config` with `seed` and our groups, as `compose` gives."""
        return built_from_config(cls, config)  # type: ignore[no-any-return]

    def __getstate__(self) -> dict[str, object]:
        attributes = dict(self.__dict__)
        self._has_trained = True  # spawned ranks train on pickled copies, and do not report back
        return attributes

    @cached_property  # unlike a property, it lets a subclass assign its own `pipeline`
    def pipeline(self) -> DataPipeline:
        """The `DataPipeline` that it wraps."""
        return self._pipeline

    @property
    def info(self) -> Info:
        """The data's sizes, shapes and classes."""
        return self._pipeline.info

    @property
    def batch_size(self) -> int | None:
        """Rows in a batch on each rank. Lightning's batch-size tuner sets it."""
        return self._pipeline.batch_size

    @batch_size.setter
    def batch_size(self, size: int) -> None:
        self._pipeline.batch_size = size

    def sets(self, split: str) -> list[str]:
        """Returns the names of the sets in `split` ("val" or "test"), by `dataloader_idx`."""
        return self._pipeline.sets(split)

    def indices(self, split: str) -> Indices:
        """Returns the sorted row numbers in `split`: "train", "val", "test" or "predict"."""
        return self._pipeline.indices(split)

    def save_split(self, path: str | Path) -> None:
        """Writes the split to the file `path`, which `split=given split.path=...` reads."""
        self._pipeline.save_split(path)

    def inspect(self, world_size: int = 1, **columns: Any) -> "Report":
        """Returns a report on what this config will feed the model, without training.

        Args:
            world_size: the number of ranks to report on.
            **columns: `group=` and `time=` name columns to check for overlap between the splits.
        """
        from datamod.inspection.report import inspect_data

        return inspect_data(self._pipeline.factory(), world_size, **columns)

    def setup(self, stage: str | None = None) -> None:
        # Lightning loads a checkpoint after `setup`, and the state fitted in training decides how
        # files are read. So outside a fit, reading them waits until first use.
        waits = stage == "predict" or (self.trainer and stage not in (None, "fit"))
        if not (waits and self._pipeline.settings.reads_files):
            self._pipeline.factory()

    def teardown(self, stage: str | None = None) -> None:
        self._pipeline.close()
        if self.trainer:
            restore_means(self.trainer.strategy)

    def on_exception(self, exception: BaseException) -> None:
        self.teardown()

    def train_dataloader(self) -> DataLoader[Batch]:
        """Returns the training loader."""
        loader = self._loader("train")
        self._has_trained = True
        return loader

    def val_dataloader(self) -> Any:
        """Returns a loader, one for each set, or [] to make Lightning skip validation."""
        return self._loaders("val") if self._pipeline.has("val") else []

    def test_dataloader(self) -> Any:
        """Returns the test loader, or one for each set."""
        return self._loaders("test")

    def predict_dataloader(self) -> DataLoader[Batch]:
        """Returns a loader of all rows in order, so that prediction i belongs to row i."""
        return self._loader("predict")

    def is_filler(self, batch_idx: int, dataloader_idx: int = 0) -> bool:
        """Returns whether a validation or test batch only keeps this rank in step with others.

        Run the model on it, as the other ranks need that, but leave it out of the metrics.
        """
        if (trainer := self.trainer) is None:
            return False
        loaders = trainer.test_dataloaders if trainer.testing else trainer.val_dataloaders
        loader = CombinedLoader(loaders).flattened[dataloader_idx]
        return isinstance(loader, DataLoader) and loader.is_filler(batch_idx)

    def state_dict(self) -> State:
        """Returns what was fitted to the data, and the training loader's position."""
        return self._pipeline.state_dict(**self._ranks())

    def load_state_dict(self, state_dict: State) -> None:
        """Restores the fitted state and, unless only evaluating, the training loader's position."""
        pipeline, running = self._pipeline, self.trainer.state if self.trainer else None
        task = running.fn if running else None
        if pipeline.load_fitted(state_dict):
            self._has_trained = False
        if task is None and pipeline.settings.reads_files and "dataset" in state_dict:
            pipeline.load_state_dict(state_dict)  # it may be for predicting on another file
        elif running is None or running.stopped or task in (None, TrainerFn.FITTING):
            pipeline.resume(state_dict, **self._ranks())
        elif task != TrainerFn.PREDICTING:
            pipeline.warn_of_another_split(state_dict)

    def _ranks(self) -> dict[str, Any]:
        return data_ranks(self.trainer, self._pipeline, "train")

    def _loaders(self, split: str) -> Any:
        loaders = {name: self._loader(f"{split}/{name}") for name in self._pipeline.sets(split)}
        is_list = list(loaders) == [str(number) for number in range(len(loaders))]
        return (list(loaders.values()) if is_list else loaders) or self._loader(split)

    def _loader(self, split: str) -> DataLoader[Batch]:
        if (trainer := self.trainer) is None:
            return self._pipeline.loader(split)
        loader = loader_for(trainer, self._pipeline, split)
        if split != "train":
            self._warn_of_doubts(split, trainer)
        if split in ("val", "test") and not self.allow_zero_length_dataloader_with_multiple_devices:
            require_a_batch_for_each_rank(trainer, self._pipeline, split)
        return loader

    def _warn_of_doubts(self, split: str, trainer: lightning.Trainer) -> None:
        data = self._pipeline.factory(split).data
        if data.record is None or self._has_trained or trainer.state.fn == TrainerFn.FITTING:
            return
        if not data.is_restored and has_forked_a_fit(trainer):
            return
        if doubt := data.record.doubt(split, data.reader):
            warnings.warn(doubt, DataWarning, stacklevel=4)


def datamodule_of(trainer: lightning.Trainer) -> DataModule | None:
    """Returns the Trainer's DataModule, or None if it reads other data."""
    data = getattr(trainer, "datamodule", None)
    return data if isinstance(data, DataModule) else None


def pipeline_of(trainer: lightning.Trainer) -> DataPipeline:
    """Returns the pipeline of a Trainer that is known to read our DataModule."""
    data: DataModule = vars(trainer)["datamodule"]  # Lightning sets it, but does not declare it
    return data.pipeline
