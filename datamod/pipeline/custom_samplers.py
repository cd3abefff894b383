"""Fitting users' own samplers and batch samplers to the training rows."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np

from datamod import batch_samplers, samplers
from datamod.config.targets import build, is_spec, open_parameters, required
from datamod.epoch.plan import is_plain_batching
from datamod.errors import ConfigError, conflict
from datamod.pipeline.training_rows import TrainingBatchesOnly, TrainingRowsOnly
from datamod.randomness.seeding import derive, private_globals

if TYPE_CHECKING:
    from datamod.pipeline.samplers import Sampling


class Adapter:
    def __init__(self, sampling: "Sampling") -> None:
        self._sampling, self.rows, self.positions = sampling, sampling.rows, sampling.positions

    def sampler(self, key: str, source: Any) -> Any:
        source, sees_view = self._make(f"{key}.source", source, {})
        if sees_view:
            return source
        if isinstance(source, list | tuple | range | np.ndarray):
            return self._sampling.training_positions(key, source).tolist()
        ours, total = samplers.as_array_sampler(source), len(self.positions)
        if isinstance(ours, samplers.WeightedRandomSampler):
            weights = ours.weights.numpy()
            if len(weights) not in (total, len(self.rows)):
                raise ConfigError(
                    f"The {key} has {len(weights)} weights, but the dataset has {total} rows.\n"
                    "Give one for each row, or use sampler=weighted, which also takes class "
                    "weights."
                )
            draws = None if len(ours) == total else len(ours)
            return self._sampling.weighted(
                key,
                weights[self.rows] if len(weights) == total else weights,
                draws,
                ours.replacement,
            )
        if isinstance(ours, samplers.SubsetRandomSampler):
            return self._sampling.subset(key, ours.indices)
        if isinstance(ours, samplers.RandomSampler) and len(ours.data_source) == total:
            draws = None if len(ours) == total else len(ours)
            return samplers.RandomSampler(range(len(self.rows)), ours.replacement, draws)
        if isinstance(ours, samplers.SequentialSampler) and len(ours) == total:
            return samplers.SequentialSampler(range(len(self.rows)))
        return source if len(self.rows) == total else TrainingRowsOnly(key, source, self.positions)

    def batch_sampler(self, option: Any, inner: Any) -> Any:
        source, sees_view = self._make("batch_sampler.source", option.source, {"sampler": inner})
        if option.sampler.name != "auto" and getattr(source, "sampler", None) is not inner:
            clash = (
                "batch_sampler.source takes no sampler, so "
                f"batch_sampler.sampler={option.sampler.name} has no effect"
            )
            raise ConfigError(conflict(clash, "Remove it, or give the class a `sampler` argument"))
        if sees_view or len(self.rows) == len(self.positions):
            return source
        if isinstance(source, batch_samplers.ArrayBatchSampler):
            return source.over(self.rows, self.sampler("batch_sampler", source.sampler))
        if is_plain_batching(source):
            rows = self.sampler("batch_sampler", source.sampler)
            return samplers.BatchSampler(rows, source.batch_size, source.drop_last)
        return TrainingBatchesOnly("batch_sampler", source, self.positions)

    def _for_training_rows(self, key: str, spec: Mapping[str, Any]) -> dict[str, Any]:
        """Arguments with a value for each source row, cut down to match the training view."""
        total, rows = len(self.positions), self.rows.tolist()

        def cut(value: Any) -> Any:
            is_listed = isinstance(value, list | tuple) or getattr(value, "shape", None)
            if not is_listed or len(value) != total:
                return value
            return [value[row] for row in rows] if isinstance(value, list | tuple) else value[rows]

        return {
            name: value if name.startswith("_") else cut(build(f"{key}.{name}", value))
            for name, value in spec.items()
        }

    def _make(self, key: str, source: Any, offers: dict[str, Any]) -> tuple[Any, bool]:
        """The user's sampler, and whether it was built over the training view."""
        if (
            not is_spec(source)
            and callable(source)
            and (isinstance(source, type) or not hasattr(source, "__iter__"))
        ):
            source = {"_target_": source}
        arguments = {}
        if is_spec(source):
            arguments = {
                name: offers[name] for name in open_parameters(key, source) if name in offers
            }
            needed = [name for name in required(key, source) if name not in arguments]
            arguments |= dict.fromkeys(needed[:1], self._sampling.view)
            spec = self._for_training_rows(key, source) if arguments else source
            # It may shuffle as it is built.
            with private_globals(derive(self._sampling.seed, "sampler")):
                source = build(key, spec, **arguments)
        if isinstance(source, Iterator) or not hasattr(source, "__iter__"):
            raise ConfigError(
                f"{key} is a {type(source).__name__}, which cannot be iterated anew in each "
                "epoch.\n"
                "Give a list, or an object with __iter__."
            )
        return source, bool(arguments)
