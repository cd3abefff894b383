"""Builds users' own samplers and batch samplers, and keeps them from drawing held-out rows."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from datamod import batch_samplers, samplers
from datamod.config.schema.samplers import CustomBatchingOptions, CustomSamplerOptions
from datamod.config.targets import build, is_spec, open_parameters, required
from datamod.epoch.sampling import is_plain_batching
from datamod.errors import ConfigError, conflict
from datamod.pipeline.batch_samplers import DrawnRows
from datamod.pipeline.rows import SplitRows
from datamod.pipeline.samplers import training_positions, weighted_sampler
from datamod.pipeline.training_rows import TrainingBatchesOnly, TrainingRowsOnly
from datamod.randomness.seeding import derive, private_globals


def build_sampler(options: CustomSamplerOptions, rows: SplitRows) -> Iterable[int]:
    return _for_training(options.source, rows)


def build_batch_sampler(options: CustomBatchingOptions, rows: DrawnRows) -> Iterable[list[int]]:
    source, sees_view = _make(options.source, rows, {"sampler": rows.sampler})
    if options.sampler.name != "auto" and getattr(source, "sampler", None) is not rows.sampler:
        clash = (
            "batch_sampler.source takes no sampler, so "
            f"batch_sampler.sampler={options.sampler.name} has no effect"
        )
        raise ConfigError(conflict(clash, "Remove it, or give the class a `sampler` argument"))
    if sees_view or len(rows) == rows.data.own_size:
        return source
    if isinstance(source, batch_samplers.ArrayBatchSampler):
        return source.over(rows.numbers, _for_training(source.sampler, rows))
    if is_plain_batching(source):
        inner = _for_training(source.sampler, rows)
        return samplers.BatchSampler(inner, source.batch_size, source.drop_last)
    return TrainingBatchesOnly(rows.key, source, rows.positions)


def _for_training(source: Any, rows: SplitRows) -> Any:
    """A sampler of positions among `rows`, made from one that may draw from the whole dataset."""
    source, sees_view = _make(source, rows, {})
    if sees_view:
        return source
    if isinstance(source, list | tuple | range | np.ndarray):
        return training_positions(rows.key, source, rows).tolist()
    twin, total = samplers.as_array_sampler(source), rows.data.own_size
    if isinstance(twin, samplers.WeightedRandomSampler):
        weights = twin.weights.numpy()
        if len(weights) not in (total, len(rows)):
            raise ConfigError(
                f"The {rows.key} has {len(weights)} weights, but the dataset has {total} rows.\n"
                "Give one for each row, or use sampler=weighted, which also takes class weights."
            )
        weights = weights[rows.numbers] if len(weights) == total else weights
        draws = None if len(twin) == total else len(twin)
        return weighted_sampler(rows.key, weights, draws, twin.replacement)
    if isinstance(twin, samplers.SubsetRandomSampler):
        positions = training_positions(f"{rows.key}.indices", twin.indices, rows)
        return samplers.SubsetRandomSampler(positions)
    if isinstance(twin, samplers.RandomSampler) and len(twin.data_source) == total:
        draws = None if len(twin) == total else len(twin)
        return samplers.RandomSampler(range(len(rows)), twin.replacement, draws)
    if isinstance(twin, samplers.SequentialSampler) and len(twin) == total:
        return samplers.SequentialSampler(range(len(rows)))
    return source if len(rows) == total else TrainingRowsOnly(rows.key, source, rows.positions)


def _make(source: Any, rows: SplitRows, offers: dict[str, Any]) -> tuple[Any, bool]:
    """Returns the user's sampler, and whether it was built for the training rows alone.

    Each of `offers` is passed to the sampler's constructor if that has a parameter of its name.
    """
    key, arguments = f"{rows.key}.source", {}
    if isinstance(source, type) or (callable(source) and not hasattr(source, "__iter__")):
        source = {"_target_": source}
    if is_spec(source):
        arguments = {name: offers[name] for name in open_parameters(key, source) if name in offers}
        needed = [name for name in required(key, source) if name not in arguments]
        arguments |= dict.fromkeys(needed[:1], rows.view)
        spec = _cut_to_rows(key, source, rows) if arguments else source
        with private_globals(derive(rows.seed, "sampler")):  # its constructor may shuffle
            source = build(key, spec, **arguments)
    if isinstance(source, Iterator) or not hasattr(source, "__iter__"):
        raise ConfigError(
            f"{key} is a {type(source).__name__}, which cannot be iterated anew in each epoch.\n"
            "Give a list, or an object with __iter__."
        )
    return source, bool(arguments)


def _cut_to_rows(key: str, spec: Mapping[str, Any], rows: SplitRows) -> dict[str, Any]:
    """The `_target_` mapping, with each per-row argument reduced to the training rows."""
    total, numbers = rows.data.own_size, rows.numbers.tolist()

    def cut(value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [value[row] for row in numbers] if len(value) == total else value
        return value[numbers] if getattr(value, "shape", None) and len(value) == total else value

    return {
        name: value if name.startswith("_") else cut(build(f"{key}.{name}", value))
        for name, value in spec.items()
    }
