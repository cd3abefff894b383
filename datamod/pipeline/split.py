"""The split group: from an option and the data to each part's rows."""

import datetime
import warnings
from collections.abc import Callable
from typing import Any

import numpy as np

from datamod.config.schema.splits import DEFAULT_VAL_SHARE
from datamod.datasets.column_names import PART_NAMES, bare_number, loosely
from datamod.datasets.index_files import load_split, row_numbers
from datamod.datasets.labels import Classes, quantity_fault
from datamod.datasets.scan import FieldScanner
from datamod.epoch import splits
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, DataWarning, conflict, show
from datamod.indices import Indices


def make_split(
    option: Any,
    own: Parts,
    fields: FieldScanner,
    classes: Callable[[], Classes | None],
    is_quantity: bool,
) -> Parts:
    """`own` holds the dataset's own parts. Only its training part is ever cut."""
    if option.name == "given":
        return {part: np.sort(rows) for part, rows in _given(option, own, fields).items()}
    sizes: dict[str, Any] = {}
    for part, default in (("val", DEFAULT_VAL_SHARE), ("test", 0)):
        size = 1 if _cutoff(option, part) is not None else getattr(option, part, None)
        is_fold = option.name == "kfold" and part == "val"
        if len(own[part]) and (size or is_fold):
            wish = "split=kfold" if is_fold else f"split.{part}={show(getattr(option, part))}"
            clash = f"the dataset has its own {part} part, but {wish} would cut another"
            way_out = f"Remove {wish}, or that part (of a custom dataset, dataset.{part}_source)"
            raise ConfigError(conflict(clash, way_out))
        sizes[part] = 0 if len(own[part]) or is_fold else default if size is None else size

    groups = labels = None
    if option.name in ("group", "kfold") and option.by is not None:
        groups = _groups(fields.column("split.by", option.by))
    if option.name == "kfold" or (option.name == "holdout" and any(sizes.values())):
        if option.stratify and is_quantity:
            raise quantity_fault("split.stratify=true", "Remove split.stratify")
        labels = _labels(option.stratify, classes)
    if option.name == "time":
        times = as_times("split.by", fields.column("split.by", option.by))
        cut = splits.by_time(times, {part: _cutoff_like(times, option, part) for part in sizes})
    elif groups is not None:
        cut = splits.by_group(option.seed, groups)
    else:
        cut = splits.at_random(option.seed, labels, must_stratify=bool(option.stratify))
    parts = splits.hold_out(own["train"], sizes["val"], sizes["test"], cut)
    if option.name == "kfold":
        parts |= splits.one_fold(
            parts["train"], option.folds, option.fold, option.seed, labels, groups
        )
    return {part: np.sort(parts[part] if len(parts[part]) else own[part]) for part in PARTS}


def _groups(column: np.ndarray) -> Indices:
    groups = Classes.of("split.by", column)
    seen: dict[str, str] = {}
    for name in groups.values if isinstance(groups.values[0], str) else ():
        if (twin := seen.setdefault(bare_number(loosely(name)), name)) != name:
            warnings.warn(
                f"split.by has both {twin!r} and {name!r}, which are two groups and may be in "
                "different splits.\nIf they are one, spell them alike.",
                DataWarning,
                stacklevel=2,
            )
            break
    return groups.codes


def _labels(stratify: bool | None, classes: Callable[[], Classes | None]) -> Indices | None:
    found = None if stratify is False else classes()
    if found is None and stratify:
        raise ConfigError(
            "split.stratify=true needs class labels, and the dataset has none.\n"
            "Name them with dataset.label, or remove split.stratify."
        )
    return None if found is None else found.codes


def _given(option: Any, own: Parts, fields: FieldScanner) -> Parts:
    total = len(fields.dataset)
    listed = {part: getattr(option, part) for part in PARTS if getattr(option, part) is not None}
    if option.path is not None:
        parts = load_split(option.path, total)
    elif option.by is not None:
        parts = _from_column(fields.column("split.by", option.by))
    elif listed or len(own["val"]) or len(own["test"]):
        parts = own | {part: row_numbers(f"split.{part}", rows) for part, rows in listed.items()}
        if "train" not in listed:
            parts["train"] = np.setdiff1d(own["train"], np.r_[parts["val"], parts["test"]])
        for part in listed:
            if not len(parts[part]):
                raise ConfigError(f"split.{part}={show(listed[part])} is empty.\nGive it rows.")
    else:
        raise ConfigError(
            "split=given needs rows, and the dataset has no parts of its own.\nSet split.val to a "
            "list or a file, split.by to a column, or split.path to a run's split.npz."
        )
    splits.check_parts(parts, total)
    return parts


def _from_column(column: np.ndarray) -> Parts:
    found = Classes.of("split.by", column)
    names = [str(value).strip().lower() for value in found.values]
    names = [PART_NAMES.get(name, name) for name in names]
    for code, name in enumerate(names):
        if name not in PARTS:
            raise ConfigError(
                f"split.by has {found.values[code]!r} in row {np.argmax(found.codes == code)}.\n"
                "Use only train, val and test; for other values, use split=group."
            )
    return {part: np.flatnonzero(np.array(names)[found.codes] == part) for part in PARTS}


def _cutoff(option: Any, part: str) -> Any:
    return getattr(option, "cutoff" if part == "val" else "test_cutoff", None)


def _cutoff_like(times: np.ndarray, option: Any, part: str) -> Any:
    if (cutoff := _cutoff(option, part)) is None:
        return None
    key = "split.cutoff" if part == "val" else "split.test_cutoff"
    value = as_times(key, np.array([cutoff]))[0]
    if (value.dtype.kind == "M") != (times.dtype.kind == "M"):
        clash = (
            f"split.by holds values such as {times[0]}, but {key}={show(cutoff)} is no such value"
        )
        raise ConfigError(conflict(clash, "Write a date as 2024-01-31, and a number as a number"))
    return value


def as_times(key: str, column: np.ndarray) -> np.ndarray:
    if column.dtype.kind in "OUS":
        column = np.array(
            [_moment(key, row, value) for row, value in enumerate(column.tolist())], "M8[us]"
        )
    if column.ndim != 1 or len(missing := np.flatnonzero(column != column)):
        where = f"row {missing[0]} has none" if column.ndim == 1 else f"its shape is {column.shape}"
        raise ConfigError(f"{key} needs one time for each row, but {where}.\nFill it in.")
    return column


def _moment(key: str, row: int, value: Any) -> Any:
    if isinstance(value, str):
        try:
            value = datetime.datetime.fromisoformat(value.strip())
        except ValueError:
            value = value if value.strip() else None
    if value is not None and not isinstance(value, datetime.date):
        raise ConfigError(
            f"{key} has {value!r} (entry {row}), whose order is not certain.\n"
            "Use numbers, or ISO dates such as 2024-01-31 or 2024-01-31T12:00:00Z."
        )
    if isinstance(value, datetime.datetime) and value.tzinfo is not None:
        return value.astimezone(datetime.UTC).replace(tzinfo=None)
    return value
