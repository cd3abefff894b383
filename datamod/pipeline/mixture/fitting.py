"""Fitting to the training rows of all parts, so that a value means the same in each."""

from collections import Counter
from collections.abc import Mapping
from typing import Protocol, runtime_checkable

import numpy as np

from datamod.config.registry import built_in_options
from datamod.datasets.fields import words
from datamod.datasets.reader import Fitted
from datamod.datasets.tables import features
from datamod.datasets.tables.features import ColumnFit, Parsed
from datamod.errors import ConfigError, conflict, show
from datamod.indices import Indices
from datamod.pipeline.dataset import Data
from datamod.pipeline.mixture.fields import require_equal


@runtime_checkable
class HasFeatures(Protocol):
    def training_columns(self, train: Indices) -> list[Parsed]: ...


@runtime_checkable
class HasWords(Protocol):
    def training_words(self, train: Indices) -> Counter[str]: ...


def read_alike(parts: Mapping[str, Data]) -> dict[str, Fitted]:
    """For each part, the fitted keys that it must be read anew with to be like the others."""
    first = next(iter(parts.values()))
    if first.option.name not in built_in_options("dataset"):  # what it fits cannot be pooled
        return dict.fromkeys(parts, first.fitted if first.reader.learns_inputs else {})
    shared = _one_sample_rate(parts) | _one_range(parts)
    changes = {
        name: {key: value for key, value in shared.items() if part.fitted.get(key) != value}
        for name, part in parts.items()
    }
    if all("columns" in part.fitted for part in parts.values()):
        columns = _one_list_of_columns(parts)
        for name, part in parts.items():
            if _kinds(part.fitted["columns"]) != _kinds(columns):
                changes[name]["columns"] = columns
    return changes


def fit_to_all(parts: Mapping[str, Data]) -> Fitted:
    """The scaling and categories, or the vocabulary, of parts that are read alike."""
    columns, counts = [], Counter[str]()
    for part in parts.values():
        if isinstance(part.reader, HasFeatures):
            own = {each.name: each for each in part.reader.training_columns(part.rows["train"])}
            columns.append([own[fit["name"]] for fit in part.fitted.get("columns", ())])
        if isinstance(part.reader, HasWords):
            counts += part.reader.training_words(part.rows["train"])
    if counts:
        ways = {name: _way_to_words(part) for name, part in parts.items()}
        require_equal(ways, "Set dataset.tokenizer, or those keys, once for all parts")
        option = next(iter(parts.values())).option
        return words.fit_vocabulary(counts, option.vocab_size, option.min_count)
    joined = map(_end_to_end, zip(*columns))
    fits = [features.fit(column) for column in joined]
    return {"columns": fits} if fits else {}


def _way_to_words(part: Data) -> str:
    if "vocabulary" not in part.fitted:
        return "no vocabulary of words"
    keys = ("lowercase", "vocab_size", "min_count")
    return "words with " + ", ".join(f"{key}={show(getattr(part.option, key))}" for key in keys)


def _one_sample_rate(parts: Mapping[str, Data]) -> Fitted:
    """A declared one, or else that of the most training rows."""
    if not all("sample_rate" in part.fitted for part in parts.values()):
        return {}
    rows: Counter[int] = Counter()
    for part in parts.values():
        rows[part.fitted["sample_rate"]] += len(part.rows["train"])
    if declared := _declared("sample_rate", parts):
        return {"sample_rate": declared["sample_rate"]}
    return {"sample_rate": max(rows, key=lambda rate: (rows[rate], rate))}


def _one_range(parts: Mapping[str, Data]) -> Fitted:
    """Of images that have over 8 bits: a declared one, or else one that covers all."""
    ranges = [part.fitted["range"] for part in parts.values() if part.fitted.get("range")]
    if declared := _declared("range", parts):
        return {key: declared[key] for key in ("range", "range_declared")}
    if not ranges:
        return {}
    return {"range": [min(low for low, _ in ranges), max(high for _, high in ranges)]}


def _declared(key: str, parts: Mapping[str, Data]) -> Fitted | None:
    """What was fitted to the parts that set the key. They must agree."""
    setting = {n: p.fitted for n, p in parts.items() if getattr(p.option, key, None) is not None}
    values = {name: f"{key}={show(fitted[key])}" for name, fitted in setting.items()}
    require_equal(values, f"Set dataset.{key} once, for all parts")
    return next(iter(setting.values()), None)


def _one_list_of_columns(parts: Mapping[str, Data]) -> list[ColumnFit]:
    """Those that any part takes. A column that is categories in one part is so in all."""
    columns: dict[str, ColumnFit] = {}
    users: dict[str, str] = {}
    for name, part in parts.items():
        for fit in part.fitted["columns"]:
            users.setdefault(fit["name"], name)
            if fit["name"] not in columns or fit["kind"] == "categorical":
                columns[fit["name"]] = fit
    for name, part in parts.items():
        has_chosen = part.option.columns is not None or part.option.drop
        taken = [fit["name"] for fit in part.fitted["columns"]]
        offered = {*taken, *(() if has_chosen else part.reader.column_names)}
        if lacking := [column for column in columns if column not in offered]:
            clash = f"the part {users[lacking[0]]} learns from {lacking[0]}, which {name} lacks"
            raise ConfigError(conflict(clash, "List the columns of all parts in dataset.columns"))
    return list(columns.values())


def _kinds(columns: list[ColumnFit]) -> list[tuple[str, str]]:
    return [(fit["name"], fit["kind"]) for fit in columns]


def _end_to_end(columns: tuple[Parsed, ...]) -> Parsed:
    if columns[0].kind != "categorical":
        return columns[0]._replace(stored=np.concatenate([column.stored for column in columns]))
    seen = [own.words[code] for own in columns for code in np.unique(own.stored) if code >= 0]
    return columns[0]._replace(stored=np.arange(len(seen)), words=seen)
