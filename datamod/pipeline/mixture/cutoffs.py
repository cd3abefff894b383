"""One cut-off in time for all the parts of a mixture, so that none trains on another's future."""

import copy
from collections.abc import Mapping

import numpy as np

from datamod.config.mixtures import naming_the_part
from datamod.config.parse import Settings
from datamod.config.schema.splits import DEFAULT_VAL_SHARE, TimeOptions
from datamod.epoch import splits
from datamod.pipeline.data.source import Source
from datamod.pipeline.split import as_times

_CUTOFF_KEYS = {"test": "test_cutoff", "val": "cutoff"}  # in the order in which they are cut


def with_one_cutoff(settings: Settings, parts: Mapping[str, Source]) -> dict[str, TimeOptions]:
    """New split options for the parts that split=time cuts, all with the same cut-offs."""
    times = _times(settings, parts)
    if len(times) < 2 or len({own.dtype.kind == "M" for own in times.values()}) > 1:
        return {}
    option, every = settings.split, np.concatenate(list(times.values()))
    shares = DEFAULT_VAL_SHARE if option.val is None else option.val, option.test or 0
    held = splits.hold_out(np.arange(len(every)), *shares, splits.by_time(every, {}))
    options = {name: copy.copy(settings.parts[name].split) for name in times}
    for split, key in _CUTOFF_KEYS.items():
        cutoff = every[held[split]].min() if len(held[split]) else None
        for name, own in times.items():
            has_rows = cutoff is not None and bool((own >= cutoff).any())
            setattr(options[name], key, cutoff if has_rows else None)
            setattr(options[name], split, None if has_rows else 0)
            times[name] = own[own < cutoff] if has_rows else own
    return options


def _times(settings: Settings, parts: Mapping[str, Source]) -> dict[str, np.ndarray]:
    """The times of the training rows, for each part without its own split or held-out files."""
    option, times = settings.split, {}
    if option.name != "time" or option.cutoff is not None or option.test_cutoff is not None:
        return {}
    for (name, part), given in zip(parts.items(), settings.dataset.parts.values()):
        by, rows = settings.parts[name].split.by, part.own_rows
        has_own = (isinstance(given, Mapping) and "split" in given) or len(rows["val"])
        if not (has_own or len(rows["test"]) or (isinstance(by, str) and by == "none")):
            with naming_the_part(name):
                times[name] = as_times("split.by", part.column("split.by", by))[rows["train"]]
    return times
