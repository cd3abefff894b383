"""Builds the training sampler that the config chooses: `build_X` is for `sampler=X`."""

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.utils import data

from datamod import samplers
from datamod.aliases import Cell
from datamod.config.schema.base import ColumnRef, Options
from datamod.config.schema.samplers import (
    BlocksOptions,
    MixtureOptions,
    RandomOptions,
    SubsetOptions,
    WeightedOptions,
)
from datamod.datasets.index_files import row_numbers
from datamod.datasets.ready.labels import class_names
from datamod.epoch.splits import index_faults
from datamod.errors import ConfigError, DataWarning, conflict, show, suggest
from datamod.indices import Indices
from datamod.pipeline.blocks import block_sampler, prefers_blocks
from datamod.pipeline.mixture.sampler import mix
from datamod.pipeline.rows import SamplerRows, SplitRows
from datamod.randomness.permutations import permutation
from datamod.randomness.seeding import derive


def build_auto(options: Options, rows: SamplerRows) -> samplers.ArraySampler:
    if rows.built.members:
        return mix(MixtureOptions(), rows)
    if rows.shuffle and prefers_blocks(rows):
        return block_sampler(BlocksOptions(), rows)
    kind = samplers.RandomSampler if rows.shuffle else samplers.SequentialSampler
    return kind(range(len(rows)))


def build_sequential(options: Options, rows: SamplerRows) -> samplers.ArraySampler:
    return samplers.SequentialSampler(range(len(rows)))


def build_random(options: RandomOptions, rows: SamplerRows) -> samplers.ArraySampler:
    return samplers.RandomSampler(range(len(rows)), options.replacement, options.num_samples)


def build_weighted(options: WeightedOptions, rows: SamplerRows) -> samplers.ArraySampler:
    weights = _weights(options, rows)
    if options.replacement and prefers_blocks(rows):
        return block_sampler(BlocksOptions(num_samples=options.num_samples), rows, weights)
    return weighted_sampler(rows.key, weights, options.num_samples, options.replacement)


def build_blocks(options: BlocksOptions, rows: SamplerRows) -> samplers.ArraySampler:
    if options.weights is options.by is options.power is None:
        return block_sampler(options, rows)
    power = 1.0 if options.power is None else options.power
    return block_sampler(
        options, rows, _weights(WeightedOptions(options.weights, options.by, power), rows)
    )


def build_subset(options: SubsetOptions, rows: SamplerRows) -> samplers.ArraySampler:
    wanted = options.share if options.indices is None else options.indices
    if not isinstance(wanted, int | float):
        return samplers.SubsetRandomSampler(training_positions(f"{rows.key}.indices", wanted, rows))
    if not (count := round(wanted * len(rows))):
        raise ConfigError(
            f"{rows.key}.share={wanted} of {len(rows)} training rows is empty.\nRaise it."
        )
    chosen = permutation(len(rows), derive(rows.seed, "subset"))[:count]
    return samplers.SubsetRandomSampler(np.sort(chosen))


def build_mixture(options: MixtureOptions, rows: SamplerRows) -> samplers.ArraySampler:
    if rows.built.members:
        return mix(options, rows)
    dataset = rows.built.parts["train"]
    if not isinstance(dataset, data.ConcatDataset):
        clash = (
            f"{rows.key}=mixture mixes the parts of a ConcatDataset, but the dataset is a "
            f"{type(dataset).__name__}"
        )
        raise ConfigError(conflict(clash, "Join the datasets with torch.utils.data.ConcatDataset"))
    sizes = np.diff(np.searchsorted(rows.numbers, [0, *dataset.cumulative_sizes]))
    shares: Any = [1.0] * len(sizes) if options.shares is None else options.shares
    return samplers.MixtureSampler(sizes.tolist(), shares, options.num_samples)


def weighted_sampler(
    key: str, weights: np.ndarray, draws: int | None, replacement: bool
) -> samplers.ArraySampler:
    drawable = int(np.count_nonzero(weights))
    if draws is None:
        draws = len(weights) if replacement else drawable
    if not replacement and draws > drawable:
        clash = (
            f"{key}.num_samples={draws} with {key}.replacement=false needs more than the "
            f"{drawable} training rows that have a weight above zero"
        )
        raise ConfigError(conflict(clash, f"Lower {key}.num_samples, or allow replacement"))
    return samplers.WeightedRandomSampler(weights, draws, replacement)


def training_positions(key: str, listed: object, rows: SplitRows) -> Indices:
    """The positions among `rows` of the row numbers `listed`. Warns if some are held out."""
    numbers = row_numbers(key, listed)
    if faults := index_faults(key, numbers, len(rows.positions)):
        raise ConfigError(*faults)
    positions = rows.positions[numbers]
    if not len(kept := positions[positions >= 0]):
        raise ConfigError(
            f"{key}={show(listed)} has no training rows, so the epoch would be empty.\n"
            "Choose others, or set split.val=0."
        )
    if len(kept) < len(numbers):
        warnings.warn(
            f"{len(numbers) - len(kept)} of the {len(numbers)} rows in {key} are held out by the "
            "split, and are not trained on.\nSet split.val=0, or choose the held-out rows "
            "with split=given, to train on all of them.",
            DataWarning,
            stacklevel=2,
        )
    return kept


def _weights(options: WeightedOptions, rows: SamplerRows) -> np.ndarray:
    """Each training row's weight: given by row, column or class, or else balancing the classes."""
    given: Any = options.weights
    name, total = f"{rows.key}.weights", rows.data.own_size
    if isinstance(given, str | int):
        given = rows.data.column(name, given)
    if given is None:
        codes = rows.all_classes(f"{rows.key}=weighted", options.by).codes[rows.numbers]
        return np.bincount(codes)[codes] ** -float(options.power)
    if isinstance(given, Mapping):
        weights = _by_class_name(given, options.by, rows)
    elif len(given) in (total, len(rows)):
        weights = samplers.check_weights(given, name)
        weights = weights[rows.numbers] if len(given) == total else weights
    else:
        classes = rows.data.classes if options.by is None else rows.all_classes(name, options.by)
        if classes is None or len(given) != len(classes.values):
            per_class = f"each of the {len(classes.values)} classes, " if classes else ""
            raise ConfigError(
                f"{name} has {len(given)} weights, which is the wrong length.\nGive one for "
                f"{per_class}each of the dataset's {total} rows or of its {len(rows)} training "
                "rows."
            )
        weights = samplers.check_weights(given, name)[classes.codes[rows.numbers]]
    samplers.check_weights(weights, f"On the training rows, {name}")
    return np.where(weights > 0, (weights / weights.max()) ** options.power, 0)


def _by_class_name(
    given: Mapping[Cell, float], by: ColumnRef | None, rows: SamplerRows
) -> np.ndarray:
    key = f"{rows.key}.weights"
    classes = rows.all_classes(f"{key}={show(given)}", by)
    names = [str(value) for value in classes.values]
    aliases = [*map(str, class_names(rows.built.parts["train"], classes))] if by is None else names
    weights = np.ones(len(names))
    for label, weight in given.items():
        label = int(label) if isinstance(label, bool) and "True" not in names else label
        known = next((each for each in (names, aliases) if str(label) in each), None)
        if known is None:
            raise ConfigError(
                f"{key} names {label!r}, which is no class.\n{suggest(label, aliases)}"
            )
        weights[known.index(str(label))] = weight
    weights = samplers.check_weights(weights, key)
    if by is None and rows.data.multilabel:  # a row takes the largest weight among its classes
        has = rows.data.multilabel.values[rows.numbers]
        return np.where(has.any(1), (has * weights[:-1]).max(1), weights[-1])
    return weights[classes.codes[rows.numbers]]
