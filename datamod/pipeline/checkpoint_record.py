"""What a checkpoint keeps about a dataset of files, and how it binds a later run."""

import copy
import hashlib
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch

from datamod.datasets.column_names import folded, listed
from datamod.datasets.reader import DatasetReader, Fitted
from datamod.errors import ConfigError, Faults, StateError, show
from datamod.state_codec import require_version

VERSION = 1
_SETTLED = ("label", "num_classes")  # in every dataset
_INHERITED = ("missing", "date_format")  # they say what the cells mean
_INPUTS = ("input", "text")


def new_record(option: Any, source: DatasetReader, fitted: Fitted) -> dict[str, Any]:
    keys = (*_SETTLED, *source.settled, *_INHERITED, *_INPUTS)
    return {
        "version": VERSION,
        "dataset": option.name,
        "settings": {key: _plain(getattr(option, key, None)) for key in keys},
        "classes": source.labels.classes if source.labels else None,
        "fitted": fitted,
    }


def identity(option: Any, source: DatasetReader) -> dict[str, Any]:
    """The data's name, and a digest that is the same for a copy of it."""
    digest = hashlib.sha256(b"%d:" % source.size)
    for piece in source.content():
        digest.update(piece)
    if source.labels:
        values = source.labels.values
        digest.update(values.astype(values.dtype.newbyteorder("<"), copy=False).tobytes())
    paths = option.path.values() if isinstance(option.path, Mapping) else listed(option.path)
    name = ", ".join(os.path.basename(os.path.abspath(path)) for path in paths)
    return {"name": name, "rows": source.size, "digest": digest.hexdigest()[:32]}


def as_recorded(option: Any, record: Mapping[str, Any], settled: tuple[str, ...]) -> Any:
    """The option to read the files with. Refuses keys that the record would overrule."""
    require_version(record, VERSION, "dataset")
    if record["dataset"] != option.name:
        raise StateError(
            f"The checkpoint was trained on dataset={record['dataset']}, but now "
            f"dataset={option.name}.\nUse that dataset, or load only the model's weights."
        )
    then, faults = record["settings"], Faults()
    found = {
        "label": record["fitted"].get("label", "label"),
        "num_classes": len(record["classes"] or ()),
    }
    for key in (*_SETTLED, *settled):
        agreeing = (getattr(type(option), key), then.get(key), found.get(key))  # first, unset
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
    for key in _INPUTS:  # the record has the name, and a file of one column may lack it
        if then.get(key) is not None and getattr(option, key) == then[key]:
            setattr(option, key, None)
    return option


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    return str(value) if isinstance(value, float) else value  # JSON has no NaN


def _meant(value: Any) -> set[str]:
    return {folded(each) if isinstance(each, str) else str(each) for each in listed(value)}


def record_in(path: Any) -> Mapping[str, Any]:
    found: Any = None
    try:
        checkpoint = torch.load(Path(path).expanduser(), "cpu", weights_only=True, mmap=True)
    except Exception as error:
        raise ConfigError(
            f"Cannot read dataset.fitted={show(str(path))}: {str(error)[:300]}\n"
            "Give a run's checkpoints/last.ckpt."
        ) from None
    with suppress(AttributeError):
        # Lightning files a DataModule's state under its class's name.
        states = [checkpoint, *checkpoint.values()]
        found = next((s["dataset"] for s in states if _is_state(s)), None)
    if found is None:
        raise ConfigError(
            f"dataset.fitted={path} holds nothing that datamod has fitted.\n"
            "Give the checkpoint of a run on one of the built-in datasets."
        )
    return found  # type: ignore[no-any-return]


def _is_state(value: Any) -> bool:
    return isinstance(value, dict) and {"version", "train", "dataset"} <= value.keys()
