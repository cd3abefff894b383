"""`datamod.load`: inference with a trained run's model on records in memory."""

import json
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from omegaconf import DictConfig, OmegaConf

from datamod.aliases import Batch, Cell, Sample
from datamod.cli.commands.predict import config_to_predict
from datamod.cli.saved_runs import SavedRun
from datamod.config.info import Info
from datamod.datasets.tables import is_table
from datamod.errors import ConfigError
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.factory import batch_size_of
from datamod.pipeline.pipeline import DataPipeline
from datamod.pipeline.requests import Requests
from datamod.training.applying.restored import RestoredRun
from datamod.training.applying.texts import generated_text


def load(
    run: str | os.PathLike[str], *overrides: str, checkpoint: str | None = None
) -> "LoadedRun":
    """Loads a run's model together with its preprocessing. The training data is not needed.

    Args:
        run: the run's folder. Its config.yaml can run any code, so load only runs that you trust.
        *overrides: config overrides, as for `datamod predict`, such as "trainer.accelerator=gpu".
        checkpoint: "best", "last" or a file. The default is "best" if the run has `early_stopping`,
            otherwise "last".
    """
    return LoadedRun(SavedRun(Path(run).expanduser()), list(overrides), checkpoint)


class LoadedRun:
    """A trained model with its preprocessing, as `load` returns it.

    Its methods take records: dicts, a DataFrame, or the model's inputs alone, such as texts, paths,
    images or arrays. Give one, or a list. The path of a table or a folder stands for all its rows.

    Attributes:
        model: the LightningModule, in evaluation mode. It outputs logits, or regression values in
            the label's own unit.
        info: the shapes and classes that the model was built for.
        config: the run's config.yaml.
    """

    def __init__(self, saved: SavedRun, overrides: list[str], checkpoint: str | None) -> None:
        self._saved, self._overrides = saved, overrides
        self.config: DictConfig = OmegaConf.create(saved.config_with(overrides))
        config, file = config_to_predict(saved, overrides), saved.checkpoint(checkpoint)
        self._restored = restored = RestoredRun(config, saved.trained, file)
        self.model: Any = restored.model
        self.info: Info = restored.info
        settings = restored.prepare().pipeline.settings
        self._requests = Requests(settings, restored.state.get("dataset"), self.info.input)
        self._size = settings.loader.eval_batch_size or batch_size_of(settings) or 1
        if settings.batch_sampler.name == "grouped" or restored.writes_text:
            self._size = 1  # groups differ in shape, and padding would end a prompt

    def batch(self, records: Sample) -> Batch:
        """Returns all the records as one batch on the CPU, preprocessed as in validation.

        Args:
            records: one or more records, in any form that the class describes.
        """
        data = self._read(records)
        return next(self._requests.batches(data, data.size))

    def predict(self, records: Sample, probabilities: bool = False) -> list[dict[str, Cell]]:
        """Returns a dict for each record, with the columns of the predictions file.

        Args:
            records: one or more records, in any form that the class describes.
            probabilities: whether to add each class's probability.
        """
        restored = self._restored
        if not (restored.writes_text or self.info.kind == "segmentation"):
            restored.require_one_prediction("Call run.model on what run.batch gives.")
        if isinstance(records, list | tuple) and not records:
            return []
        data = self._read(records)
        batches = self._requests.batches(data, self._size)
        with torch.no_grad():
            if restored.writes_text:
                cells = [generated_text(self.model, batch, data) for batch in batches]
            elif self.info.kind == "segmentation":
                cells = [m for b in batches for m in restored.step(b).argmax(1).numpy()]
            else:
                outputs = list(map(restored.step, batches))
                columns, _ = restored.columns(outputs, data, np.arange(data.size), probabilities)
                return [dict(zip(columns, values)) for values in zip(*columns.values())]
        return [{"row": row, "prediction": cell} for row, cell in enumerate(cells)]

    def _read(self, records: Sample) -> SplitData:
        if self._names_rows(records):
            path = f"dataset.path={json.dumps(os.fspath(records), ensure_ascii=False)}"
            pipeline = DataPipeline.from_config(
                config_to_predict(self._saved, [*self._overrides, path])
            )
            pipeline.load_fitted(self._restored.state)
            data = pipeline.factory("predict").data
            data.reader.require_every_row()
            return data
        if not (listed := _listed(records, self.info)):
            raise ConfigError("There are no records.\nGive at least one.")
        return self._requests.read(listed)

    def _names_rows(self, records: Sample) -> bool:
        """Returns whether `records` is the path of a dataset, not a text or one row's file."""
        kind = self._requests.input_kind
        if kind in ("text", "chat"):
            return isinstance(records, os.PathLike)
        if not isinstance(records, str | os.PathLike) or "dataset" not in self._restored.state:
            return False
        is_own_file = kind in ("image", "audio", "array") and self.config.dataset.name != "arrays"
        return not is_own_file or os.path.isdir(records) or is_table(os.fspath(records))


def _listed(records: Sample, info: Info) -> list[Sample]:
    """Returns the records as a list, whichever form they came in."""
    if hasattr(records, "iloc"):
        if records.ndim == 2:
            names = list(records.columns)  # measured: to_dict takes a millisecond longer
            return [dict(zip(names, row)) for row in records.to_numpy(object)]
        is_row = records.index.inferred_type == "string"  # otherwise it is a column of inputs
        return [records.to_dict()] if is_row else list(records)
    if hasattr(records, "__arrow_c_stream__"):
        import pyarrow

        return pyarrow.table(records).to_pylist()  # type: ignore[no-any-return]
    if isinstance(records, np.ndarray | torch.Tensor):
        return list(records) if _is_stack(records, info) else [records]
    is_one = isinstance(records, Mapping | str | bytes | bytearray)
    is_one |= hasattr(records, "read") or not isinstance(records, Iterable)
    return [records] if is_one else list(records)


def _is_stack(array: np.ndarray | torch.Tensor, info: Info) -> bool:
    """Returns whether the first axis counts records. Up to 4 planes count as one image."""
    if getattr(array.dtype, "kind", "") in ("O", "U"):
        return True
    if info.kind in ("image", "segmentation", "detection"):
        return bool(array.ndim > 3 or (array.ndim == 3 and min(array.shape[::2]) > 4))
    return bool(array.ndim > len(info.input_shape or ()))
