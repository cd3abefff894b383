"""What a checkpoint records about a dataset of files, so that later runs preprocess it alike."""

import copy
import json
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from datamod.aliases import State
from datamod.compat.lightning import unsharded_part
from datamod.config import registry
from datamod.config.schema.base import DatasetOptions, Location
from datamod.config.schema.files.tables import is_frame
from datamod.datasets.column_names import folded, listed
from datamod.datasets.composed import ComposedReader
from datamod.datasets.reader import SEVERAL, DatasetReader, Fitted
from datamod.errors import ConfigError, Faults, StateError, show
from datamod.pipeline.data.data_digest import data_digest
from datamod.pipeline.migrations import (
    has_fit_of_version_1,
    in_todays_form,
    is_data_of_version_1,
    is_old,
)
from datamod.state_codec import require_version

VERSION = 2
_SETTLED = ("label", "num_classes")  # settings that must match the checkpoint's, for any dataset
_INHERITED = ("missing", "date_format")  # parsing settings, taken from the checkpoint if unset
_INPUTS = ("input", "text")  # settings that name the input column


class CheckpointRecord:
    """A dataset's entry in a checkpoint: its settings, its digest, and what was fitted to it.

    `saved` is the `content` of an earlier run's record. By default it comes from dataset.fitted.
    """

    content: State  # JSON values; set by `keep`
    is_training_data: bool  # whether the open data is what the checkpoint was trained on
    _is_outdated = False  # a bug fix has changed the rows since the save, so they are not compared

    def __init__(self, option: Any, saved: State | None) -> None:
        if saved is None and option.fitted is not None:
            saved = record_in(option.fitted)
        if saved is not None:
            require_version(saved, VERSION, "dataset")
            saved = in_todays_form(saved)
        self.saved, self.is_restored = saved, saved is not None
        self.option = option if saved is None else _as_recorded(option, saved)  # for the reader

    def keep(self, reader: DatasetReader, fitted: Fitted | None = None) -> None:
        """Sets `content` from the reader's data, and from the saved fit or else `fitted`."""
        content = self.saved or _new_record(self.option, reader, fitted or {})
        self._reader = reader
        self.content = {**content, "version": VERSION, "data": _identity(self.option, reader)}
        self._trained_on: State = (self.saved or self.content)["data"]
        self.is_training_data = self._trained_on["digest"] == self.content["data"]["digest"]
        if is_old(content):
            self.is_training_data = is_data_of_version_1(content, reader)

    def equals(self, saved: State) -> bool:
        """Whether a checkpoint's record is for the same data, and says to read it the same way."""
        if not is_old(saved):
            return self.content == saved
        return has_fit_of_version_1(saved, self.content) and is_data_of_version_1(
            saved, self._reader
        )

    def confirm(self) -> None:
        """Marks the record as restored, because a checkpoint loaded later has an equal one."""
        self._trained_on = self.content["data"]
        self.is_restored = self.is_training_data = True

    def accept_corrections(self) -> None:
        """Lets an old checkpoint resume, although a corrected reader now gives other rows."""
        self._is_outdated = True

    def require_training_data(self) -> None:
        """Refuses to resume on other data than the checkpoint was trained on."""
        if not (self.is_training_data or self._is_outdated):
            then, now = self._trained_on, self.content["data"]
            raise StateError(
                f"The checkpoint was trained on other data ({then['name']}, {then['rows']:,} rows) "
                f"than {now['name']} holds now ({now['rows']:,} rows), so resuming would mix up "
                "training and validation rows.\nRestore that data; or start a new run from its "
                "weights, with init_from in place of ckpt_path."
            )

    def doubt(self, split: str, reader: DatasetReader) -> str | None:
        """A warning if the data or its preprocessing may differ from training's, or else None."""
        if self.is_restored:
            name = self.content["data"]["name"]
            if split == "predict" or self.is_training_data or name != self._trained_on["name"]:
                return None
            return (
                f"{name} has changed since the checkpoint was trained on it, so rows that it was "
                "trained on may be evaluated.\nRestore it; or if it has only new rows, give it "
                "another name."
            )
        classes = (self.content["classes"] or []) if reader.guesses_classes else []
        is_renumbered = split != "predict" and classes != list(range(len(classes)))
        if not (reader.learns_inputs or is_renumbered):
            return None
        what = "scaling, categories or vocabulary" if reader.learns_inputs else "class numbers"
        return (
            f"The {what} were fitted anew on these files, so they may not be the model's.\n"
            "Pass ckpt_path to the trainer, or set dataset.fitted to the checkpoint."
        )


def _new_record(option: DatasetOptions, reader: DatasetReader, fitted: Fitted) -> State:
    try:
        fitted = json.loads(json.dumps(fitted))  # the form in which a later run will load it
    except TypeError as error:
        raise ConfigError(
            f"A checkpoint cannot keep what {type(reader).__name__}.fit returns: {error}.\n"
            "Return only JSON values; an array's tolist() gives those."
        ) from None
    if reader.labels and reader.labels.several and not isinstance(reader, ComposedReader):
        fitted[SEVERAL] = reader.labels.several._asdict()
    keys = (*_SETTLED, *reader.settled)
    if option.name in registry.built_in_options("dataset"):  # plugins may use these keys otherwise
        keys = (*keys, *_INHERITED, *_INPUTS)
    return {
        "version": VERSION,
        "dataset": option.name,
        "settings": {key: _plain(getattr(option, key, None)) for key in keys},
        "classes": reader.labels.classes if reader.labels else reader.target_classes,
        "fitted": fitted,
    }


def _identity(option: DatasetOptions, reader: DatasetReader) -> State:
    """The data's name, and a digest that is the same for a copy of it."""
    path = "the table" if is_frame(option.path) else option.path
    paths = path.values() if isinstance(path, Mapping) else listed(path)
    name = ", ".join(os.path.basename(os.path.abspath(p)) for each in paths for p in listed(each))
    return {"name": name, "rows": reader.size or 0, "digest": data_digest(reader)}


def _as_recorded(option: Any, record: State) -> Any:
    """The dataset's options, completed from the record. Refuses options that contradict it."""
    if record["dataset"] != option.name:
        raise StateError(
            f"The checkpoint was trained on dataset={record['dataset']}, but now "
            f"dataset={option.name}.\nUse that dataset, or take only its weights with init_from."
        )
    then, faults = record["settings"], Faults()
    found = {
        "label": label_in(record["fitted"]),
        "num_classes": len(record["classes"] or ()),
    }
    settled, unset = registry.builder_of("dataset", option.name).settled, type(option)()
    for key in (*_SETTLED, *settled):
        agreeing = (getattr(unset, key), then.get(key), found.get(key))
        if _meant(now := getattr(option, key)) not in map(_meant, agreeing):
            trained = found.get(key) if then.get(key) is None else then[key]
            faults.append(
                f"dataset.{key}={show(now)}, but the checkpoint was fitted with "
                f"dataset.{key}={show(trained)}.\nRemove dataset.{key}, or start a new run without "
                "dataset.fitted and ckpt_path."
            )
    faults.raise_if_any()
    option = copy.copy(option)
    for key in _INHERITED:
        if then.get(key) is not None and getattr(option, key) is None:
            setattr(option, key, then[key])
    for key in _INPUTS:  # the record names the column; a one-column file may lack that name
        if then.get(key) is not None and getattr(option, key) == then[key] and key not in settled:
            setattr(option, key, None)
    return option


def label_in(fitted: Fitted) -> object:
    """The column or columns that were the label."""
    for name, field in fitted.get("fields", {}).items():
        if (keys := field["keys"])["kind"] == "label":
            return keys.get("columns") or keys.get("column", name)
    return fitted.get("label", "label")


def _plain(value: object) -> object:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float | os.PathLike) else value  # JSON has no NaN


def _meant(value: object) -> set[str]:
    """A setting's names in a form that ignores their order, case and spacing."""
    return {folded(each) if isinstance(each, str) else str(each) for each in listed(value)}


def record_in(path: Location) -> State:
    """The dataset's record in the checkpoint that dataset.fitted names."""
    return state_in(path)["dataset"]


def state_in(path: Location) -> State:
    """The DataModule's state in the checkpoint that dataset.fitted names."""
    found: State | None = None
    try:
        file = unsharded_part(Path(path).expanduser())
        checkpoint = torch.load(file, "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ConfigError(
            f"Cannot read dataset.fitted={show(str(path))}: {str(error)[:300]}\n"
            "Give a run's checkpoints/last.ckpt."
        ) from None
    with suppress(AttributeError):
        # Lightning files a DataModule's state under its class's name.
        states = [checkpoint, *checkpoint.values()]
        found = next(filter(_is_state, states), None)
    if found is None:
        raise ConfigError(
            f"dataset.fitted={path} holds nothing that datamod has fitted.\n"
            "Give the checkpoint of a run on one of the built-in datasets."
        )
    return found


def _is_state(value: object) -> bool:
    return isinstance(value, dict) and {"version", "train", "dataset"} <= value.keys()
