"""Checks that a run does not evaluate on rows that the run named by `init_from` trained on."""

import os
from collections import Counter
from collections.abc import Mapping
from functools import partial
from glob import glob

import numpy as np

from datamod.aliases import Config, Sample, State
from datamod.errors import ConfigError
from datamod.indices import Indices, spread
from datamod.inspection.hashing import hash_value
from datamod.pipeline.data.dataset import SplitData
from datamod.pipeline.data.inherited import warn_of_run
from datamod.pipeline.factory import Factory
from datamod.pipeline.pipeline import DataPipeline

_MOST_ROWS = 10_000_000  # an earlier run's data is not reopened if it has more rows
_COMPARED_ROWS, _COMPARED_FILES = 20_000, 2_000  # the most that are hashed in each split


def require_unseen_rows(pipeline: DataPipeline, state: State, trained: Config) -> None:
    """Checks that the val and test rows were not among the earlier run's training rows.

    An overlap is an error if the split was drawn at random, and otherwise a warning. `state` is the
    earlier run's data state from its checkpoint, and `trained` is its config.
    """
    data = pipeline.factory().data
    if not (data.record and "dataset" in state) or data.is_stream:
        return pipeline.warn_of_another_split(state)
    held = {part: data.rows[part] for part in ("val", "test") if len(data.rows[part])}
    then, now = state["dataset"].get("data", {}), data.record.content["data"]
    if not held:
        return None
    if is_same := then.get("digest") == now["digest"]:
        split = pipeline.factory().loader("train").state_dict()["fingerprint"]["split"]
        if split == state["train"]["fingerprint"]["split"]:
            return None
    earlier = _reopened(state, trained)
    if earlier is not None:
        train = earlier.rows["train"]
        if is_same:
            seen = [part for part, rows in held.items() if np.isin(rows, train).any()]
        else:
            known = _hash_counts(earlier, train)
            seen = [
                part for part in held if any(map(_overlap, _hash_counts(data, held[part]), known))
            ]
        fault = f"was trained on rows that are now in {' and '.join(seen)}"
    elif is_same or then.get("name") == now["name"]:
        seen = list(held)
        fault = f"held out other rows of {now['name']}, so its training rows may now be evaluated"
    else:
        return warn_of_run("has no data at hand, so its training rows are taken not to be in this")
    is_drawn = pipeline.settings.split.name in ("holdout", "kfold", "group")
    if is_drawn and any(not len(data.source.own_rows[part]) for part in seen):
        raise ConfigError(
            f"The run of init_from {fault}, which would flatter the scores.\nUse its data and "
            "split settings; or hold out rows that it has not seen, with split=given or "
            "split=time. For data that grows, use split=hash in both runs."
        )
    return warn_of_run(fault) if seen else None


def _reopened(state: State, trained: Config) -> SplitData | None:
    """Returns the earlier run's data, or None unless it is local, unchanged and not too large."""
    if not trained or state["dataset"].get("data", {}).get("rows", 0) > _MOST_ROWS:
        return None
    try:
        settings = DataPipeline.from_config(dict(trained)).settings
        parts = settings.parts.values() or [settings]
        if not all(_is_local(getattr(part.dataset, "path", None)) for part in parts):
            return None
        data = Factory(settings, state["dataset"], False).data
    except ConfigError:
        return None
    return data if data.record and data.record.is_training_data else None


def _is_local(path: object) -> bool:
    if isinstance(path, Mapping | list):
        return all(map(_is_local, path.values() if isinstance(path, Mapping) else path))
    place = os.path.expanduser(str(path))
    return os.path.exists(place) or bool(glob(place))


def _hash_counts(data: SplitData, rows: Indices) -> list[Counter[int]]:
    """Counts the hashes of evenly spaced rows: of their inputs, and of inputs with targets.

    The hashes with targets repeat less often by chance.
    """
    roles = [
        [name for name, spec in data.fields.items() if spec.role == role]
        for role in ("input", "target")
    ]
    most = _COMPARED_FILES if data.input.kind in ("image", "audio") else _COMPARED_ROWS
    some = np.asarray(rows[np.array(spread(len(rows), most))]).tolist()
    found = data.samples.measured(partial(_hashed, *roles), "Comparing with init_from's rows", some)
    return list(map(Counter, zip(*found.values())))


def _hashed(inputs: list[str], targets: list[str], sample: Sample) -> tuple[int, int]:
    alone = hash_value([*map(sample.get, inputs)])
    return alone, hash_value([alone, *map(sample.get, targets)])


def _overlap(held: Counter[int], known: Counter[int]) -> bool:
    """Returns whether more held-out samples are in `known` than its duplicate rate explains."""
    chance = sum(count for count in known.values() if count > 1) / max(known.total(), 1)
    expected = chance * held.total()
    found = sum(count for each, count in held.items() if each in known)
    # Allow four binomial standard deviations, and up to two more samples.
    return found > expected + 4 * (expected * (1 - chance)) ** 0.5 + min(held.total() // 10, 2)
