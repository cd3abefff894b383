"""Judges whether samples that are equal across splits match by chance, and are no leak."""

from collections import Counter
from collections.abc import Hashable
from itertools import zip_longest

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.inspection.checks.duplicates.compared import is_text, probe
from datamod.inspection.hashing import as_array, hash_value
from datamod.inspection.inspected import Inspected

_COMMON_IN_TEXT = 0.02  # a lower share of matches is excused: short sentences recur in any corpus
_PROBED_VALUES = 512  # the most values of a field that are compared
# Samples count as combinations of few values if they occur 5 times on average, and vary at fewer
# than 8 positions.
_MANY_REPEATS, _FEW_PLACES = 5, 8


def excuse(
    inspected: Inspected, fields: list[str], split: str, hashes: np.ndarray, share: float
) -> str:
    """Returns an innocent reason why `share` of the rows match the split's `hashes`, or ""."""
    samples = list(probe(inspected, fields, split))
    has_text = any(is_text(inspected, name, value) for name, value in zip(fields, samples[0]))
    if has_text and share < _COMMON_IN_TEXT:
        return "So few are usual in text."
    distinct = {tuple(trait for value in each for trait in _traits(value)) for each in samples}
    # The value counts at each position.
    places = [Counter(place) for place in zip_longest(*distinct)]
    are_few = _are_combinations(places, len(distinct)) and _repeat_often(hashes)
    if are_few or len(hashes) * _chance_of_a_match(places, len(distinct)) >= share / 10:
        return "The samples can take few values, so chance explains that."
    return ""


def _traits(value: Sample) -> list[Hashable]:
    if isinstance(value, torch.Tensor | np.ndarray) or hasattr(value, "getbands"):
        flat = as_array(value).reshape(-1)
        return list(map(repr, flat[:: len(flat) // _PROBED_VALUES + 1].tolist()))
    items = value.split() if isinstance(value, str) else value
    return list(map(hash_value, items[:_PROBED_VALUES] if isinstance(items, list) else [items]))


def _are_combinations(places: list[Counter[Hashable]], samples: int) -> bool:
    """Returns whether the samples only combine a few values at a few positions.

    Real measurements have about as many values as there are samples.
    """
    varying = [len(place) for place in places if len(place) > 1]
    if len(varying or places) >= _FEW_PLACES:
        return False
    return len(varying) < 2 or 2 * max(varying) <= samples


def _repeat_often(hashes: np.ndarray) -> bool:
    return _MANY_REPEATS * len(np.unique(hashes)) <= len(hashes)


def _chance_of_a_match(places: list[Counter[Hashable]], samples: int) -> float:
    """Estimates the chance that two unrelated samples are equal, from each position's values."""
    if samples < 2:
        return 0.0
    agreeing = np.array([sum(n * (n - 1) for n in place.values()) for place in places])
    chance = (agreeing / (samples * (samples - 1))).prod()
    return float(chance ** (2 / 3))  # allows for correlation between positions
