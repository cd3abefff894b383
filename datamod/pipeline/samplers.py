"""The sampler and batch_sampler groups.

Samplers run over a split's view of the dataset, so they cannot reach another split's rows. Users
speak in the source's row numbers, which are turned into positions in that view here.
"""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from torch.utils import data

from datamod import batch_samplers, samplers
from datamod.datasets.index_files import row_numbers
from datamod.datasets.labels import Classes, class_names, quantity_fault
from datamod.datasets.scan import FieldScanner
from datamod.epoch.splits import index_faults
from datamod.errors import ConfigError, DataWarning, conflict, show, suggest
from datamod.indices import Indices
from datamod.pipeline.collate import Collating
from datamod.pipeline.custom_samplers import Adapter
from datamod.randomness.permutations import permutation
from datamod.randomness.seeding import derive


@dataclass
class Sampling:
    """Builds samplers over `rows`, which `view` shows."""

    rows: Indices
    view: Any
    source: Any  # the dataset as the user gave it, without held-out parts of its own
    fields: FieldScanner
    classes: Callable[[], Classes | None]
    is_quantity: bool
    seed: int

    @cached_property
    def positions(self) -> Indices:
        """Each source row's position in the view, or -1 if it is held out."""
        positions = np.full(len(self.fields.dataset), -1)
        positions[self.rows] = np.arange(len(self.rows))
        return positions

    def sampler(self, key: str, option: Any, shuffle: bool = True) -> Any:
        everything = range(len(self.rows))
        match option.name:
            case "auto" if shuffle:
                return samplers.RandomSampler(everything)
            case "auto" | "sequential":
                return samplers.SequentialSampler(everything)
            case "random":
                return samplers.RandomSampler(everything, option.replacement, option.num_samples)
            case "weighted":
                weights = self._weights(key, option)
                return self.weighted(key, weights, option.num_samples, option.replacement)
            case "subset":
                return self.subset(key, option.share if option.indices is None else option.indices)
            case "mixture":
                return self._mixture(key, option)
        return Adapter(self).sampler(key, option.source)

    def batch_sampler(self, option: Any, collating: Collating, shuffle: bool) -> Any:
        inner = self.sampler("batch_sampler.sampler", option.sampler, shuffle)
        match option.name:
            case "fixed":
                return samplers.BatchSampler(inner, option.batch_size, option.drop_last)
            case "bucket":
                lengths = collating.lengths()[self.rows]
                return batch_samplers.BucketBatchSampler(
                    inner, lengths, option.batch_size, option.drop_last
                )
            case "token_budget":
                return self.token_budget(option, inner, collating, option.drop_last, shuffle=True)
            case "per_class":
                classes = self._classes("batch_sampler=per_class", "batch_sampler", option.by)
                return batch_samplers.PerClassBatchSampler(
                    inner, classes.codes[self.rows], option.classes, option.rows, option.drop_last
                )
        return Adapter(self).batch_sampler(option, inner)

    def token_budget(
        self, option: Any, inner: Any, collating: Collating, drop_last: bool, shuffle: bool
    ) -> Any:
        lengths = collating.padded_lengths()
        # Checked on the source's rows, so that the message has the row number that the user knows.
        batch_samplers.check_budget(
            np.where(self.positions < 0, 0, lengths[: len(self.positions)]), option.max_tokens
        )
        return batch_samplers.TokenBudgetBatchSampler(
            inner, lengths[self.rows], option.max_tokens, drop_last, shuffle
        )

    def _classes(self, wish: str, key: str, by: Any) -> Classes:
        if by is not None:
            return Classes.of(f"{key}.by", self.fields.column(f"{key}.by", by))
        if self.is_quantity:
            raise quantity_fault(wish, f"Name a column of classes with {key}.by")
        if (classes := self.classes()) is None:
            raise ConfigError(
                f"{wish} needs class labels, and none were found: the label must be a whole number "
                "or text that rows share, in a tuple's second field or under the key label.\n"
                f"Name the field with dataset.label or {key}.by."
            )
        return classes

    def _weights(self, key: str, option: Any) -> np.ndarray:
        given, name = option.weights, f"{key}.weights"
        total, count = len(self.positions), len(self.rows)
        if isinstance(given, str | int):
            given = self.fields.column(name, given)
        if given is None:
            codes = self._classes(f"{key}=weighted", key, option.by).codes[self.rows]
            return np.bincount(codes)[codes] ** -float(option.power)
        if isinstance(given, Mapping):
            weights = self._by_class(key, option.by, given)
        elif len(given) in (total, count):
            weights = samplers.check_weights(given, name)
            weights = weights[self.rows] if len(given) == total else weights
        else:
            classes = self.classes() if option.by is None else self._classes("", key, option.by)
            if classes is None or len(given) != len(classes.values):
                per_class = f"each of the {len(classes.values)} classes, " if classes else ""
                raise ConfigError(
                    f"{name} has {len(given)} weights, which is the wrong length.\nGive one for "
                    f"{per_class}each of the dataset's {total} rows or of its {count} training "
                    "rows."
                )
            weights = samplers.check_weights(given, name)[classes.codes[self.rows]]
        samplers.check_weights(weights, f"On the training rows, {name}")
        return np.where(weights > 0, (weights / weights.max()) ** option.power, 0)

    def _by_class(self, key: str, by: Any, given: Mapping[Any, float]) -> np.ndarray:
        classes = self._classes(f"{key}.weights={show(given)}", key, by)
        names = [str(value) for value in classes.values]
        aliases = [*map(str, class_names(self.source, classes))] if by is None else names
        weights = np.ones(len(names))
        for label, weight in given.items():
            label = int(label) if isinstance(label, bool) and "True" not in names else label
            known = next((each for each in (names, aliases) if str(label) in each), None)
            if known is None:
                raise ConfigError(
                    f"{key}.weights names {label!r}, which is no class.\n{suggest(label, aliases)}"
                )
            weights[known.index(str(label))] = weight
        return samplers.check_weights(weights, f"{key}.weights")[classes.codes[self.rows]]

    def weighted(self, key: str, weights: np.ndarray, draws: int | None, replacement: bool) -> Any:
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

    def subset(self, key: str, wanted: Any) -> Any:
        if isinstance(wanted, int | float):
            if not (count := round(wanted * len(self.rows))):
                raise ConfigError(
                    f"{key}.share={wanted} of {len(self.rows)} training rows is empty.\nRaise it."
                )
            return samplers.SubsetRandomSampler(
                np.sort(permutation(len(self.rows), derive(self.seed, "subset"))[:count])
            )
        return samplers.SubsetRandomSampler(self.training_positions(f"{key}.indices", wanted))

    def training_positions(self, key: str, listed: Any) -> Indices:
        rows = row_numbers(key, listed)
        if faults := index_faults(key, rows, len(self.positions)):
            raise ConfigError(*faults)
        kept = self.positions[rows][self.positions[rows] >= 0]
        if not len(kept):
            raise ConfigError(
                f"{key}={show(listed)} has no training rows, so the epoch would be empty.\n"
                "Choose others, or set split.val=0."
            )
        if len(kept) < len(rows):
            warnings.warn(
                f"{len(rows) - len(kept)} of the {len(rows)} rows in {key} are held out by the "
                "split, and are not trained on.\nSet split.val=0, or choose the held-out rows "
                "with split=given, to train on all of them.",
                DataWarning,
                stacklevel=2,
            )
        return kept

    def _mixture(self, key: str, option: Any) -> Any:
        dataset = self.source
        if not isinstance(dataset, data.ConcatDataset):
            clash = (
                f"{key}=mixture mixes the parts of a ConcatDataset, but the dataset is a "
                f"{type(dataset).__name__}"
            )
            raise ConfigError(
                conflict(clash, "Join the datasets with torch.utils.data.ConcatDataset")
            )
        sizes = np.diff(np.searchsorted(self.rows, [0, *dataset.cumulative_sizes]))
        shares = [1.0] * len(sizes) if option.shares is None else option.shares
        return samplers.MixtureSampler(sizes.tolist(), shares, option.num_samples)
