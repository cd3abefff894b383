"""Chooses the fields by which samples are compared in the search for copies across splits."""

import re
from collections.abc import Generator
from contextlib import closing
from typing import NamedTuple

import numpy as np
import torch

from datamod.aliases import Sample
from datamod.datasets.ready.scan import named_values
from datamod.inspection.findings import CannotTell, abbreviate
from datamod.inspection.hashing import as_array, hash_value
from datamod.inspection.inspected import Inspected

_PROBED_ROWS, _PROBE_SECONDS = 256, 1.0
_ID_NAME = re.compile(r"(^|[._ ])(id|idx|index|uid|uuid)$", re.IGNORECASE)
_TELLING_WORDS, _TELLING_FLOATS = 4, 3  # so many words, or floats, can identify a sample


class Compared(NamedTuple):
    """The names of the fields that are compared."""

    contents: list[str]  # the fields that identify a sample
    floats: list[str]  # float scalars beside arrays, which may be inputs or only metadata

    @property
    def fields(self) -> list[str]:
        """All the compared fields."""
        return self.contents + self.floats


def compared_fields(inspected: Inspected) -> Compared:
    """Returns the fields to compare: normally the inputs, without the label and row ids."""
    with inspected.borrowed():
        sample, arrays = inspected.data.samples.sample, inspected.data.samples.sequences
    arrays += [name for name, value in sample.items() if hasattr(value, "getbands")]
    named = getattr(inspected.settings.dataset, "input", None)
    inputs = [name for name in sample if inspected.guesses_label or not inspected.is_label(name)]
    chosen = [name for name in inputs if named is not None and f"{name}.".startswith(f"{named}.")]
    inputs = chosen or inputs or list(sample)
    contents = [name for name in inputs if name in arrays and not chosen]
    beside = [name for name in inputs if name not in arrays and not inspected.is_label(name)]
    floats = [name for name in beside if contents and _is_float(sample[name])]
    contents = contents or inputs  # beside arrays, other single values are mostly ids and paths
    if inspected.data.reader.raw_inputs() is not None:
        return Compared(contents, [])  # the raw inputs are compared, not their tokens
    if not _varies(inspected, contents) and _varies(inspected, list(sample)):
        inspected.log.remark(
            "constant_input",
            f"The first samples of train do not differ in {abbreviate(contents)}.",
            "Unless that is a mask or the like, check how the dataset reads its rows.",
        )
        contents, floats = [name for name in sample if name in inputs or name in arrays], []
        if not _varies(inspected, contents):
            raise CannotTell(f"{abbreviate(contents)} would make all samples equal")
    ids = [] if chosen else _ids(inspected, contents + floats, sample)
    rest = [name for name in contents if name not in ids]
    if ids and _is_telling([sample[name] for name in rest]) and _varies(inspected, rest):
        return Compared(rest, [name for name in floats if name not in ids])
    return Compared(contents, floats)


def probe(
    inspected: Inspected, fields: list[str], split: str = "train"
) -> Generator[list[Sample], None, None]:
    """Yields the values of `fields` in a few random samples of the split, or a stream's first."""
    read = inspected.samples(*inspected.untransformed(split), _PROBED_ROWS, _PROBE_SECONDS)
    return ([*map(named_values(sample).get, fields)] for _, sample in read)


def is_text(inspected: Inspected, name: str, value: Sample) -> bool:
    """Returns whether the field is a string, a list, or of varying length."""
    return isinstance(value, str | list) or name in inspected.data.samples.ragged


def _varies(inspected: Inspected, fields: list[str]) -> bool:
    with closing(probe(inspected, fields)) as read:
        first = hash_value(next(read, None))
        return any(hash_value(values) != first for values in read)


def _ids(inspected: Inspected, fields: list[str], sample: dict[str, Sample]) -> list[str]:
    """Returns the fields that look like row ids: unique scalars, integer or named as an id."""
    fixed = [name for name in fields if name not in inspected.data.samples.ragged]
    if not (suspects := [name for name in fixed if _may_be_id(name, sample[name])]):
        return []
    return [
        name
        for name, values in zip(suspects, zip(*probe(inspected, suspects)))
        if all(_may_be_id(name, value) for value in values)
        and len(set(map(hash_value, values))) == len(values)
    ]


def _may_be_id(name: str, value: Sample) -> bool:
    is_named = bool(_ID_NAME.search(name))
    if not isinstance(value, int | float | np.generic | np.ndarray | torch.Tensor):
        return is_named and isinstance(value, str)
    if (array := as_array(value)).size != 1:
        return False
    return is_named or (array.dtype.kind in "iuf" and float(array.item()).is_integer())


def _is_telling(values: list[Sample]) -> bool:
    """Returns whether the values identify a sample without its ids.

    In (user, item, rating) they do not, because the ids are the data.
    """

    def tells_alone(value: Sample) -> bool:
        if isinstance(value, np.ndarray | torch.Tensor):
            return as_array(value).size > 1 or (value.ndim > 0 and _is_float(value))
        if isinstance(value, str):
            return len(value.split()) >= _TELLING_WORDS
        return isinstance(value, list) or hasattr(value, "getbands")

    return any(map(tells_alone, values)) or sum(map(_is_float, values)) >= _TELLING_FLOATS


def _is_float(value: Sample) -> bool:
    is_numeric = isinstance(value, float | np.generic | np.ndarray | torch.Tensor)
    return is_numeric and as_array(value).dtype.kind == "f"
