"""Divides a dataset's rows into train, val and test, as the config's `split` group says.

`build_X` is the builder of `split=X`. It is given only the dataset's training part,
and returns the row numbers of each split. The arithmetic is in `epoch/splits.py`.
"""

import datetime
import os
from collections.abc import Mapping, Sized
from typing import Any, Protocol, cast, runtime_checkable

import numpy as np

from datamod.aliases import Cell
from datamod.config.registry import builder_of, built_in_options
from datamod.config.schema.base import ColumnRef, Options
from datamod.config.schema.splits import (
    DEFAULT_VAL_SHARE,
    GivenOptions,
    GroupOptions,
    HashOptions,
    HoldoutOptions,
    KFoldOptions,
    TimeOptions,
)
from datamod.datasets.column_names import PART_NAMES, bare_number, loosely
from datamod.datasets.index_files import load_split, row_numbers
from datamod.datasets.ready.labels import Classes, quantity_fault
from datamod.datasets.shards.blocks import Placement, cut_for_split
from datamod.datasets.shards.index import ShardIndex
from datamod.datasets.sizes import require_memory
from datamod.epoch import margins, splits
from datamod.epoch.block_splits import FEWEST_BLOCKS, hold_out_blocks
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError, conflict, show, suggest
from datamod.indices import Indices, count_below
from datamod.pipeline.data.source import Source
from datamod.pipeline.near_copies import means_near_copies
from datamod.pipeline.rows import SplitRows

_ROW_BYTES = 24  # the least memory per row while a split is made


@runtime_checkable
class HashesKeys(Protocol):
    """A row store that does its own hash split, because its keys are too many to hold in memory."""

    def hash_split(
        self, rows: Indices, by: ColumnRef | None, shares: Mapping[str, float], seed: int
    ) -> Parts: ...


@runtime_checkable
class HasBlocks(Protocol):
    """A row store of shards, which are fetched in blocks of consecutive rows."""

    index: ShardIndex
    placement: Placement


def make_split(options: Options, data: Source) -> Parts:
    """The usable rows of each split; none for a stream."""
    if data.is_stream:
        return {}
    if not len(data.own_rows["train"]):
        count = len((data.reader.parts or {}).get("train", range(data.size)))
        raise ConfigError(
            f"None of the dataset's {count:,} training rows has a label.\n"
            "Check dataset.path and dataset.label."
        )
    return data.only_usable(_divided(options, data))


def _divided(options: Any, data: Source) -> Parts:
    """Runs the split's builder. The result of a plugin's builder is completed and checked."""
    own, builder = data.own_rows, builder_of("split", options.name)
    if options.name == "holdout" and (parts := _in_blocks(options, data)):
        return parts
    if options.name == "hash":  # like a block holdout, this needs no array of row numbers
        return _without_overlap(
            builder(options, SplitRows(own["train"], "split", data)), options, data
        )
    require_memory(_ROW_BYTES * data.size, f"split={options.name}", "Use split=hash.")
    chosen = builder(options, SplitRows(np.asarray(own["train"]), "split", data))
    if options.name not in built_in_options("split"):
        chosen = _completed(options.name, chosen, data)
    return _without_overlap({part: np.sort(chosen[part]) for part in PARTS}, options, data)


def _in_blocks(options: HoldoutOptions, data: Source) -> Parts | None:
    """A holdout of whole blocks, the default for large shards. None if it does not apply."""
    if not isinstance(store := data.store, HasBlocks):
        if options.blocks:
            clash = "split.blocks=true holds out the blocks of shards, and this dataset has none"
            raise ConfigError(conflict(clash, "Remove it"))
        return None
    is_default = store.placement.is_large and not options.stratify
    if not (is_default if options.blocks is None else options.blocks):
        return None
    blocks, sizes = cut_for_split(store.index), _sizes(options, data)
    rows: Any = data.own_rows["train"]
    bounds = blocks.bounds
    if blocks.streams is not None:  # a compressed file can be read only from its start
        of_files = np.r_[bounds[np.unique(blocks.streams)], bounds[-1]]
        filled = np.count_nonzero(np.diff(count_below(rows, of_files)))
        bounds = of_files if filled >= FEWEST_BLOCKS else bounds
    counts = splits.held_counts(len(rows), **sizes)
    labels = _labels(options.stratify, data) if any(sizes.values()) else None
    held = hold_out_blocks(rows, bounds, counts, options.seed, labels)
    return data.own_rows | cast(Parts, held)  # a RowSet stands in for its array


def _without_overlap(parts: Parts, options: Options, data: Source) -> Parts:
    """The parts without the windows of a series that overlap those of another split."""
    if (timeline := data.reader.timeline) is None:
        return parts
    is_random = options.name in ("holdout", "kfold") and getattr(options, "by", None) is None
    if is_random and len(parts["train"]) < len(data.own_rows["train"]):
        clash = (
            f"split={options.name} holds out random rows, but the windows overlap, so training "
            "would see the held-out values"
        )
        way_out = "Use split=time; or to hold out whole series, split=group with split.by"
        raise ConfigError(conflict(clash, way_out))
    return margins.kept_apart({part: np.asarray(parts[part]) for part in PARTS}, timeline)


def build_holdout(options: HoldoutOptions, rows: SplitRows) -> Parts:
    sizes = _sizes(options, rows.data)
    labels = _labels(options.stratify, rows.data) if any(sizes.values()) else None
    cut = splits.at_random(options.seed, labels, must_stratify=bool(options.stratify))
    return _hold_out(rows, sizes, cut)


def build_group(options: GroupOptions, rows: SplitRows) -> Parts:
    sizes = _sizes(options, rows.data)
    groups = _groups(rows.data, options.by)
    return _hold_out(rows, sizes, splits.by_group(options.seed, groups))


def build_time(options: TimeOptions, rows: SplitRows) -> Parts:
    sizes = _sizes(options, rows.data)
    times = as_times("split.by", rows.data.column("split.by", options.by))
    cutoffs = {part: _cutoff_like(times, options, part) for part in sizes}
    parts = _hold_out(rows, sizes, splits.by_time(times, cutoffs))
    timeline, numbers = rows.data.reader.timeline, rows.numbers
    if timeline and not np.array_equal(timeline.starts[numbers], times[numbers]):
        timeline = None  # split.by is another column
    if not (timeline or options.gap):
        return parts
    cut = {part: parts[part] if sizes.get(part, True) else numbers[:0] for part in PARTS}
    kept = margins.with_gap(cut, times, cutoffs, options.gap, timeline)
    return parts | {part: each for part, each in kept.items() if len(each)}


def build_kfold(options: KFoldOptions, rows: SplitRows) -> Parts:
    if len(rows.data.own_rows["val"]):
        raise _has_own_part("val", "split=kfold")
    sizes = _sizes(options, rows.data) | {"val": 0}
    groups = None if options.by is None else _groups(rows.data, options.by)
    labels = _labels(options.stratify, rows.data)
    if groups is None:
        cut = splits.at_random(options.seed, labels, must_stratify=bool(options.stratify))
    else:
        cut = splits.by_group(options.seed, groups)
    parts = _hold_out(rows, sizes, cut)
    return parts | splits.one_fold(
        parts["train"], options.folds, options.fold, options.seed, labels, groups
    )


def build_hash(options: HashOptions, rows: SplitRows) -> Parts:
    from datamod.datasets.shards.keys import by_hash, column_hashes  # imports pyarrow

    data, shares = rows.data, _sizes(options, rows.data)
    if not any(shares.values()):
        return data.own_rows
    if isinstance(data.store, HashesKeys):
        return data.own_rows | data.store.hash_split(rows.numbers, options.by, shares, options.seed)
    if options.by is None:
        raise ConfigError(
            "split=hash needs a key.\nName the column with the rows' ids in split.by."
        )
    hashes = column_hashes("split.by", data.column("split.by", options.by))
    return data.own_rows | by_hash(rows.numbers, lambda a, b: hashes[a:b], shares, options.seed)


def _sizes(options: Options, data: Source) -> dict[str, Any]:
    """The share or count to cut for val and test."""
    sizes, own = {}, data.own_rows
    for part, default in (("val", DEFAULT_VAL_SHARE), ("test", 0)):
        size = 1 if _cutoff(options, part) is not None else getattr(options, part, None)
        if not len(own[part]):
            sizes[part] = default if size is None else size
        elif size:
            raise _has_own_part(part, f"split.{part}={show(getattr(options, part))}")
        else:
            sizes[part] = 0
    return sizes


def _has_own_part(part: str, wish: str) -> ConfigError:
    clash = f"the dataset has its own {part} part, but {wish} would cut another"
    way_out = f"Remove {wish}, or that part (of a custom dataset, dataset.{part}_source)"
    return ConfigError(conflict(clash, way_out))


def _hold_out(rows: SplitRows, sizes: dict[str, Any], cut: splits.Cut) -> Parts:
    parts = splits.hold_out(rows.numbers, sizes["val"], sizes["test"], cut)
    return rows.data.own_rows | {part: taken for part, taken in parts.items() if len(taken)}


def _completed(name: str, chosen: Mapping[str, Sized], data: Source) -> Parts:
    """The result of a registered split, with the missing parts filled in, and checked."""
    own = data.own_rows
    for part in chosen:
        if part not in PARTS:
            raise ConfigError(f"split={name} gives a part {part!r}.\n{suggest(part, PARTS)}")
        if part != "train" and len(own[part]) and len(chosen[part]):
            raise _has_own_part(part, f"split={name}")
    listed = {p: row_numbers(f"split.{p}", rows) for p, rows in chosen.items() if len(rows)}
    parts = _with_the_rest(own, listed)
    splits.check_parts(parts, data.size)
    return parts


def _with_the_rest(own: Parts, listed: Parts) -> Parts:
    parts = own | listed
    if "train" not in listed:
        parts["train"] = np.setdiff1d(own["train"], np.r_[parts["val"], parts["test"]])
    return parts


def _groups(data: Source, by: ColumnRef) -> Indices:
    """Each row's group number. Names that differ only in spelling, like P07 and p07, are merged."""
    if means_near_copies(by, data):
        return data.clusters
    groups = Classes.of("split.by", data.column("split.by", by))
    if not isinstance(groups.values[0], str):
        return groups.codes
    first: dict[str, int] = {}
    codes = [first.setdefault(group_name(name), code) for code, name in enumerate(groups.values)]
    data.reader.corrected |= len(first) < len(codes)
    return np.array(codes)[groups.codes]


def group_name(text: str) -> str:
    """A group's name in normalised spelling, for comparison."""
    return bare_number(loosely(text))


def _labels(stratify: bool | None, data: Source) -> Indices | None:
    """The class numbers to stratify by, or None for no stratification."""
    if stratify and data.is_quantity:
        raise quantity_fault("split.stratify=true", "Remove split.stratify")
    if stratify is not False and data.multilabel:
        return data.multilabel.rarest(data.own_rows["train"])
    found = None if stratify is False else data.classes
    if found is None and stratify:
        raise ConfigError(
            "split.stratify=true needs class labels, and the dataset has none.\n"
            "Name them with dataset.label, or remove split.stratify."
        )
    return None if found is None else found.codes


def build_given(options: GivenOptions, rows: SplitRows) -> Parts:
    own, total = rows.data.own_rows, rows.data.size
    listed = {part: getattr(options, part) for part in PARTS if getattr(options, part) is not None}
    if options.path is not None:
        parts = load_split(os.fspath(options.path), total)
    elif options.by is not None:
        parts = _from_column(rows.data.column("split.by", options.by))
    elif listed or len(own["val"]) or len(own["test"]):
        numbers = {part: row_numbers(f"split.{part}", given) for part, given in listed.items()}
        parts = _with_the_rest(own, numbers)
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


def _cutoff(options: Options, part: str) -> object:
    return getattr(options, "cutoff" if part == "val" else "test_cutoff", None)


def _cutoff_like(times: np.ndarray, options: Options, part: str) -> np.generic | None:
    """The part's cut-off as a value that can be compared with `times`, or None."""
    if (cutoff := _cutoff(options, part)) is None:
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
    """The column as numbers or datetime64. Refuses missing values, and dates that are not ISO."""
    if column.dtype.kind in "OUS":
        column = np.array(
            [_moment(key, row, value) for row, value in enumerate(column.tolist())], "M8[us]"
        )
    if column.ndim != 1 or len(missing := np.flatnonzero(column != column)):
        where = f"row {missing[0]} has none" if column.ndim == 1 else f"its shape is {column.shape}"
        raise ConfigError(f"{key} needs one time for each row, but {where}.\nFill it in.")
    return column


def _moment(key: str, row: int, value: Cell) -> datetime.date | None:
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
