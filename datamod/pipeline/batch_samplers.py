"""Builds the batch sampler that the config chooses: `build_X` is for `batch_sampler=X`."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
from torch.utils.data import BatchSampler

from datamod import batch_samplers, samplers
from datamod.config.schema.samplers import (
    BucketOptions,
    FixedOptions,
    GroupedOptions,
    PerClassOptions,
    TokenBudgetOptions,
)
from datamod.datasets.ready.labels import Classes
from datamod.errors import ConfigError, DataWarning, StorageError, conflict
from datamod.indices import Indices
from datamod.pipeline.collate import CollateContext
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.mixture.data import of_each
from datamod.pipeline.rows import SamplerRows

_BY = "batch_sampler.by"


@dataclass(kw_only=True)
class DrawnRows(SamplerRows):
    """What a batch sampler's builder is given: the rows, and the sampler that orders them."""

    sampler: Iterable[int]
    collating: CollateContext

    def lengths(self) -> Indices:
        """Each row's length, as the collate will see it."""
        return self.collating.lengths()[self.numbers]


def build_fixed(options: FixedOptions, rows: DrawnRows) -> BatchSampler:
    return samplers.BatchSampler(rows.sampler, options.batch_size, options.drop_last)


def build_bucket(options: BucketOptions, rows: DrawnRows) -> BatchSampler:
    return batch_samplers.BucketBatchSampler(
        rows.sampler, rows.lengths(), options.batch_size, options.drop_last
    )


def build_per_class(options: PerClassOptions, rows: DrawnRows) -> BatchSampler:
    codes = rows.all_classes("batch_sampler=per_class", options.by).codes[rows.numbers]
    return batch_samplers.PerClassBatchSampler(
        rows.sampler, codes, options.classes, options.rows, options.drop_last
    )


def build_token_budget(
    options: TokenBudgetOptions, rows: DrawnRows, training: bool = True
) -> BatchSampler:
    lengths = rows.collating.padded_lengths()
    # Checked in the dataset's row numbering, so that the error names a row that the user knows.
    in_place = np.zeros_like(lengths)
    in_place[rows.numbers] = lengths[rows.numbers]
    batch_samplers.check_budget(in_place, options.max_tokens)
    drop_last = training and options.drop_last
    return batch_samplers.TokenBudgetBatchSampler(
        rows.sampler, lengths[rows.numbers], options.max_tokens, drop_last, shuffle=training
    )


def build_grouped(options: GroupedOptions, rows: DrawnRows) -> BatchSampler:
    codes, size = groups_of(options, rows.built, rows.numbers).codes, options.batch_size
    is_left_out = np.bincount(codes)[codes] < size
    if options.drop_last and options.sampler.name == "auto" and is_left_out.any():
        warnings.warn(
            f"{is_left_out.sum():,} training rows are in groups of fewer than {size}, which "
            "batch_sampler.drop_last=true leaves out.\nRemove it, or lower the batch size.",
            DataWarning,
            stacklevel=2,
        )
    return batch_samplers.GroupedBatchSampler(rows.sampler, codes, size, options.drop_last)


def grouped_for_evaluation(
    options: GroupedOptions, data: SplitData, numbers: Indices, size: int
) -> BatchSampler:
    """Batches of one group each, which cover the rows `numbers` without shuffling."""
    codes = groups_of(options, data, numbers).codes
    return batch_samplers.GroupedBatchSampler(samplers.SequentialSampler(codes), codes, size)


def grouped_in_row_order(
    options: GroupedOptions, data: SplitData, numbers: Indices, size: int
) -> BatchSampler:
    """Batches for prediction: in row order, ending wherever the group changes."""
    runs = np.zeros(len(numbers), np.int64)
    try:
        values = _group_values(options, data, has_gaps=True)[numbers].astype(str)
        runs[1:] = np.cumsum(values[1:] != values[:-1])
    except ConfigError as error:  # files to predict on may lack the column
        if options.is_by_aspect or isinstance(error, StorageError):
            raise
    return batch_samplers.GroupedBatchSampler(samplers.SequentialSampler(runs), runs, size)


def groups_of(options: GroupedOptions, data: SplitData, numbers: Indices) -> Classes:
    """The group of each row in `numbers`, which must be in ascending order."""
    is_own = not len(numbers) or numbers[-1] < data.source.own_size
    if not (is_own or isinstance(options.by, str | int)):  # a list of values covers only train
        return Classes(np.zeros(len(numbers), np.int64), [None])
    groups = Classes.of(_BY, _group_values(options, data, whole=not is_own))
    return Classes(groups.codes[numbers], groups.values)


def _group_values(
    options: GroupedOptions, data: SplitData, whole: bool = True, has_gaps: bool = False
) -> np.ndarray:
    """The value that each row is grouped by. `whole` is as in `Source.column`."""
    by, parts = options.by, data.members
    if parts and isinstance(by, str):
        if by == "part":
            return np.array(list(parts), object).repeat([part.size for part in parts.values()])
        own = of_each(parts, lambda part: _group_values(options, part, True, has_gaps))
        return np.concatenate(list(own.values()))
    if options.is_by_aspect:
        images = [name for name, keys in data.declared.items() if keys.kind == "image"]
        if images:
            reader: Any = data.reader
            return reduce(
                lambda a, b: a + ", " + b, (reader.opened[name].aspect_groups() for name in images)
            )
        if options.multiple_of or by not in [*data.reader.column_names, *data.reader.columns]:
            clash = f"{_BY}=aspect groups image files, but dataset={data.option.name} has none"
            way_out = "Declare an image in dataset.fields, or name a column of groups"
            raise ConfigError(conflict(clash, way_out))
    return (data.source.column_with_gaps if has_gaps else data.source.column)(_BY, by, whole)
