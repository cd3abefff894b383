"""The batch_sampler group. Each `build_` function is the builder of the option that it names."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

from datamod import batch_samplers, samplers
from datamod.config.schema.samplers import (
    BucketOptions,
    FixedOptions,
    PerClassOptions,
    TokenBudgetOptions,
)
from datamod.indices import Indices
from datamod.pipeline.collate import Collating
from datamod.pipeline.rows import SplitRows


@dataclass(kw_only=True)
class DrawnRows(SplitRows):
    """The rows to put into batches, with the order in which they are drawn."""

    sampler: Iterable[int]
    collating: Collating

    def lengths(self) -> Indices:
        """Each row's length, as the collate will see it."""
        return self.collating.lengths()[self.numbers]


def build_fixed(options: FixedOptions, rows: DrawnRows) -> Any:
    return samplers.BatchSampler(rows.sampler, options.batch_size, options.drop_last)


def build_bucket(options: BucketOptions, rows: DrawnRows) -> Any:
    return batch_samplers.BucketBatchSampler(
        rows.sampler, rows.lengths(), options.batch_size, options.drop_last
    )


def build_per_class(options: PerClassOptions, rows: DrawnRows) -> Any:
    codes = rows.all_classes("batch_sampler=per_class", options.by).codes[rows.numbers]
    return batch_samplers.PerClassBatchSampler(
        rows.sampler, codes, options.classes, options.rows, options.drop_last
    )


def build_token_budget(options: TokenBudgetOptions, rows: DrawnRows, training: bool = True) -> Any:
    lengths = rows.collating.padded_lengths()
    # Checked among the source's rows, so that the message has the row number that the user knows.
    in_place = np.zeros_like(lengths)
    in_place[rows.numbers] = lengths[rows.numbers]
    batch_samplers.check_budget(in_place, options.max_tokens)
    drop_last = training and options.drop_last
    return batch_samplers.TokenBudgetBatchSampler(
        rows.sampler, lengths[rows.numbers], options.max_tokens, drop_last, shuffle=training
    )
