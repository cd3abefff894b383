"""Saving the transform's settings in a checkpoint, and restoring them under dataset.fitted.

No code is ever taken from a checkpoint.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from datamod.aliases import State
from datamod.config.parse import given_keys, read_option
from datamod.config.schema.base import Location
from datamod.config.schema.transform import TransformOptions
from datamod.errors import ConfigError, Faults
from datamod.pipeline.data.checkpoint_record import state_in
from datamod.pipeline.migrations import is_old


def is_unset(option: TransformOptions) -> bool:
    return option.name == "none" and option == TransformOptions()


def as_saved(option: TransformOptions) -> State:
    """The transform's settings as JSON values. A step object is saved as its class name only."""
    text = json.dumps(given_keys(option), default=lambda step: {"_target_": type(step).__name__})
    return dict(json.loads(text))


def fitted_transform(path: Location, state: Mapping[str, Any] | None = None) -> TransformOptions:
    """The transform saved in `state`, or else in the checkpoint at `path`."""
    saved = state or state_in(path)
    keys, config = saved.get("transform"), Path(path).expanduser().parent / ".." / "config.yaml"
    if state is None and is_old(saved["dataset"]) and config.is_file():
        keys = yaml.safe_load(config.read_bytes()).get("transform")  # 0.1 saved it only there
    keys = _without_code(keys or "none", path)
    option = read_option("transform", keys, faults := Faults())
    faults.raise_if_any()
    return option  # type: ignore[no-any-return]


def _without_code(keys: object, path: Location) -> object:
    """The saved keys without the training steps. Refuses evaluation steps of the user's own."""
    if isinstance(keys, str):
        return keys
    if not isinstance(keys, Mapping) or keys.get("eval") or "_target_" in keys:
        raise ConfigError(
            f"dataset.fitted={path} was evaluated with transform steps of the run's own, and no "
            "code is taken from a checkpoint.\nSet the same transform here, or use datamod.load. "
            "For no transform, set transform.eval=[]."
        )
    own = {name: _without_code(each, path) for name, each in (keys.get("fields") or {}).items()}
    return {**keys, "train": None, "fields": own or None}
