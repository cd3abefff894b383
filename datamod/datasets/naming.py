"""What the usual names of fields and parts mean, and the settings that overrule them."""

import os
import re
from collections.abc import Iterable
from typing import Any

from datamod.datasets.source import Context
from datamod.errors import ConfigError, suggest

PART_NAMES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "dev": "val",
    "test": "test",
    "testing": "test",
}
INPUT_NAMES = ("x", "data", "input", "inputs", "features", "image", "images")
LABEL_NAMES = ("label", "labels", "y", "target", "targets", "class")
TOKEN_NAMES = ("input_ids", "token_ids", "tokens", "ids")


def usual(wanted: Iterable[str], names: Iterable[str]) -> str | None:
    """The first of `wanted` that is among `names`, whatever its case and spaces there."""
    by_plain = {name.strip().lower(): name for name in reversed(list(names))}
    return next((by_plain[each] for each in wanted if each in by_plain), None)


def named(key: str, value: object, names: Iterable[str]) -> str:
    """The one of `names` that the setting `key` means."""
    names = list(names)
    found = str(value) if str(value) in names else usual([str(value).strip().lower()], names)
    if found is None:
        raise ConfigError(f"{key}={value} is not in the dataset.\n{suggest(value, names)}")
    return found


def listed(value: Any) -> list[Any]:
    """A setting that takes one name, several or none."""
    return list(value) if isinstance(value, list | tuple) else [] if value is None else [value]


def class_count(option: Any, context: Context) -> int | None:
    """dataset.num_classes, or 0 if the checkpoint was trained on quantities."""
    was_regression = context.fitted is not None and context.classes is None
    return 0 if was_regression else option.num_classes


def is_hub_name(name: object) -> bool:
    """Such as org/name, if no file is called so. A mistyped path should not go to the network."""
    return (
        isinstance(name, str)
        and re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*(?<!\.json)", name) is not None
        and not os.path.exists(name)
    )
