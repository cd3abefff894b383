"""Rebuilds a run's model and data from a checkpoint, to score or to predict."""

import sys
import warnings
from functools import cached_property, partial, reduce
from pathlib import Path
from typing import Any

import numpy as np
from lightning import Callback, LightningModule, Trainer
from lightning.pytorch.plugins.environments import LightningEnvironment
from lightning.pytorch.utilities import move_data_to_device

from datamod.aliases import Batch, Config, State
from datamod.config.info import Info
from datamod.errors import ConfigError, DataWarning, annotate
from datamod.indices import Indices
from datamod.integrations.lightning.datamodule import DataModule
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.filters import matching
from datamod.pipeline.factory import Factory
from datamod.randomness.seeding import derive, private_globals, seed_globals
from datamod.training.applying.predictions import OutputColumns, prediction_columns
from datamod.training.applying.texts import on_device
from datamod.training.checkpoints.resuming import run_record
from datamod.training.checkpoints.saving import read_checkpoint
from datamod.training.metrics import merged_results
from datamod.training.networks import field_of, has_target_text, is_causal
from datamod.training.run import has_step
from datamod.training.supervised import INFO_KEY
from datamod.training.tasks.building import build_network, task_for
from datamod.training.trainers import as_config_errors, quiet_lightning

_STEPS = {"test": "test_step", "val": "validation_step"}
_NO_TABLE = {  # why each kind of data has no table of predictions
    "windows": "A language model has no single prediction for a row.",
    "segmentation": "A predicted mask does not fit in a table.",
    "detection": "Predicted boxes do not fit in a table.",
}


class RestoredRun:
    """A run's model and data, rebuilt from a checkpoint.

    `config` says what to read now, and `trained` is the config that the run was trained with.
    """

    def __init__(self, config: Config, trained: Config, checkpoint: Path) -> None:
        self._config, self._checkpoint = config, checkpoint
        self._saved = saved = read_checkpoint(checkpoint)
        self.state = saved[DataModule.__name__]
        self.origin = f"{checkpoint}, after {saved.get('global_step', 0):,} steps"
        self.info = Info(**saved[INFO_KEY]) if INFO_KEY in saved else self._data(trained).info
        with private_globals(derive(config["seed"], "weights")):
            model = build_network(run_record(saved)["sizes"] | config["model"], self.info)
        is_module = isinstance(model, LightningModule)
        self.gives_logits = not is_module
        self.model: Any = model if is_module else task_for(model, self.info, config["lr"])

    def score(self, split: str | None) -> tuple[dict[str, float], str]:
        """Returns the metrics on a split, and a description of its rows.

        `split` may be "all". None means test if there is one, otherwise val.
        """
        self.data = self._data(self._config)
        factory = self.data.pipeline.factory()
        has_labels = factory.data.field_name("target") or not factory.data.record
        # Packs have next-token labels.
        has_labels = has_labels or "position_ids" in self.info.shapes
        has_labels = has_labels or self.info.kind == "windows"
        if self.info.label in ("label", "labels") and not has_labels:
            raise _no_labels()
        split = split or ("test" if factory.has("test") else "val")
        stages = [stage for stage, step in _STEPS.items() if has_step(self.model, step)]
        if not stages:
            raise ConfigError(
                f"{type(self.model).__name__} has neither a test_step nor a validation_step.\n"
                "Add one that logs its metrics."
            )
        stage = split if split in stages else stages[0]
        if factory.data.is_stream:
            self._require(factory, "train" if split == "all" else split)
            factory.data.parts[stage] = factory.data.parts["train" if split == "all" else split]
            rows = f"the {'whole' if split == 'all' else split} stream"
        else:
            numbers = self._labelled(factory) if split == "all" else self._rows(factory, split)
            if stage != split:
                factory.assign(stage, np.asarray(numbers))
            rows = f"{len(numbers):,} {'labelled' if split == 'all' else split} rows"
            if split == "all" and factory.data.record and factory.data.record.is_training_data:
                rows += ", the training rows among them"
        return merged_results(self._run("test" if stage == "test" else "validate")), rows

    def require_one_prediction(self, way_out: str) -> None:
        """Refuses a model whose outputs for a row would not fit in a table."""
        info = self.info
        is_language = (info.input, info.label) == ("input_ids", "labels") and not (
            info.classes or info.targets or has_target_text(info) or not info.shapes["labels"]
        )
        if fault := _NO_TABLE.get("windows" if is_language else info.kind or ""):
            raise ConfigError(f"{fault}\n{way_out}")

    def choose_predicted(self, split: str) -> Factory:
        """Reads the data, and selects the split (or "all") that `predict` will run on."""
        self.require_one_prediction("Use `datamod test`, or trainer.predict in Python.")
        self.data = self._data(self._config)
        pipeline = self.data.pipeline
        # With a named split of files, changing on_error might change which rows are in it.
        if split == "all" or not pipeline.settings.reads_files:
            pipeline.settings.loader.on_error = "raise"  # a skipped row would shift the others
        if split == "all":
            return pipeline.factory("predict")
        if (factory := pipeline.factory()).data.is_stream:
            raise ConfigError("A stream has no row numbers to choose a split by.\nRemove --split.")
        factory.assign("predict", self._rows(factory, split))
        if factory.data.record and (doubt := factory.data.record.doubt(split, factory.data.reader)):
            warnings.warn(doubt, DataWarning, stacklevel=2)
        return factory

    def predict(self) -> list[Batch]:
        """Returns the model's output for each batch."""
        self.require_predict_step()
        return self._run("predict")

    def columns(
        self, outputs: list[Batch], data: SplitData, rows: Indices | None, every_class: bool
    ) -> tuple[OutputColumns, str | None]:
        """Returns `prediction_columns` for this run's model."""
        return prediction_columns(outputs, self.info, data, rows, every_class, self.gives_logits)

    def prepare(self) -> DataModule:
        """Loads the weights so that `step` can be called, and returns the unread DataModule."""
        model = self.model
        trainer = self._attached = self._trainer()
        data = self._data(self._config)
        model.trainer, trainer.datamodule = trainer, data  # type: ignore[attr-defined]
        model.setup("predict")
        model.configure_model()
        trainer.precision_plugin.convert_module(model)
        _LoadWeights(self._saved, self._checkpoint).on_predict_start(trainer, model)
        model.to(trainer.strategy.root_device).eval()
        model.on_predict_start()
        return data

    def __setstate__(self, attributes: dict[str, Any]) -> None:
        vars(self).update(attributes)
        self.model.trainer = attributes.get("_attached")  # Lightning drops it when pickling

    def step(self, batch: Batch) -> Batch:
        """Returns the output for one batch, on the CPU. Call `prepare` first."""
        model = self.model
        self.require_predict_step()
        with model.trainer.precision_plugin.predict_step_context():
            return move_data_to_device(model.predict_step(on_device(model, batch), 0), "cpu")

    @cached_property
    def writes_text(self) -> bool:
        """Whether the model generates text from a prompt."""
        return is_causal(getattr(self.model, "network", None))

    def require_predict_step(self) -> None:
        """Gives a module without `predict_step` one that calls `forward`, or else refuses it."""
        if not has_step(self.model, "predict_step"):
            if not has_step(self.model, "forward"):
                raise ConfigError(
                    f"{type(self.model).__name__} has neither a predict_step nor a forward.\n"
                    "Add one that returns an output for each row."
                )
            self.model.predict_step = partial(_forward, self.model, self.info.input)

    def _data(self, config: Config) -> DataModule:
        data = DataModule.from_config(config)
        data.pipeline.load_fitted(self.state)
        return data

    def _require(self, factory: Factory, split: str) -> None:
        if not factory.has(split):
            known = [*filter(factory.has, ("train", "val", "test")), "all"]
            raise ConfigError(
                f"The run has no {split} rows.\nSet --split to {' or '.join(known)}, or give new "
                "files with dataset.path."
            )

    def _rows(self, factory: Factory, split: str) -> Indices:
        self._require(factory, split)
        self.data.pipeline.warn_of_another_split(self.state)
        return factory.rows(split)

    def _labelled(self, factory: Factory) -> Indices:
        source = factory.data.source
        if not len(rows := reduce(np.union1d, source.own_rows.values())):
            raise _no_labels()
        return matching({"labelled": rows}, source)["labelled"]

    def _run(self, method: str) -> Any:
        trainer = self._trainer()
        seed_globals(derive(self._config["seed"], "weights"))  # for a module that draws randomly
        with quiet_lightning(), as_config_errors(self._config | {"ckpt_path": self._checkpoint}):
            quietly = {} if method == "predict" else {"verbose": False}
            return getattr(trainer, method)(self.model, datamodule=self.data, **quietly)

    def _trainer(self) -> Trainer:
        given = self._config["trainer"]
        with quiet_lightning(), as_config_errors(self._config | {"ckpt_path": self._checkpoint}):
            return Trainer(
                accelerator=given.get("accelerator", "auto"),
                precision=given.get("precision"),
                devices=1,
                plugins=LightningEnvironment(),  # one process, also within a Slurm job
                logger=False,
                enable_checkpointing=False,
                enable_progress_bar=given.get("enable_progress_bar", sys.stdout.isatty()),
                callbacks=_LoadWeights(self._saved, self._checkpoint),
            )


class _LoadWeights(Callback):
    """Loads the weights as a loop starts, after `setup` and `configure_model` may add layers."""

    def __init__(self, saved: State, file: Path) -> None:
        self._saved, self._file = saved, file

    def on_test_start(self, trainer: Trainer, module: LightningModule) -> None:
        module.on_load_checkpoint(self._saved)
        try:
            module.load_state_dict(self._saved["state_dict"], strict=module.strict_loading)
        except RuntimeError as error:
            raise ConfigError(
                f"{self._file} does not fit the model: {error}\nLeave its keys as they were."
            ) from None

    on_validation_start = on_predict_start = on_test_start  # type: ignore[assignment]


def _no_labels() -> ConfigError:
    return ConfigError(
        "The data has no labels to score the model on.\nAdd them, named as in training; "
        "`datamod predict` needs none."
    )


def _forward(module: LightningModule, name: str | None, batch: Batch, *_: object) -> Batch:
    """Calls the module on the input field alone, where Lightning would pass the whole batch."""
    inputs = field_of(batch, name)
    try:
        return module(inputs)
    except Exception as error:
        annotate(error, f"forward was given the field {name!r}. For more, define predict_step.")
        raise
