"""All that datamod knows of the inside of Hugging Face's streams. It does not import `datasets`."""

import sys
from typing import Any

# The stages of a stream whose state_dict resumes exactly, which the tests check. A shuffle's state
# leaves out the rows in its buffer, and a concatenation's state does not load in a worker.
_EXACT_STAGES = {
    "ArrowExamplesIterable",
    "CyclingMultiSourcesExamplesIterable",
    "ExamplesIterable",
    "FilteredExamplesIterable",
    "FormattedExamplesIterable",
    "HorizontallyConcatenatedMultiSourcesExamplesIterable",
    "MappedExamplesIterable",
    "RandomlyCyclingMultiSourcesExamplesIterable",
    "RebatchedArrowExamplesIterable",
    "RepeatExamplesIterable",
    "SelectColumnsIterable",
    "SkipExamplesIterable",
    "StepExamplesIterable",
    "TakeExamplesIterable",
}


def is_imported() -> bool:
    return "datasets.iterable_dataset" in sys.modules


def is_stream(value: object) -> bool:
    """Whether `value` is a `datasets.IterableDataset`, whose state is only a position in a pass."""
    return is_imported() and isinstance(value, sys.modules["datasets"].IterableDataset)


def has_exact_state(stream: Any) -> bool:
    """Whether loading the stream's state leads to the very next row."""
    return _is_exact(stream._ex_iterable)


def _is_exact(stage: Any) -> bool:
    inner = [stage.ex_iterable] if hasattr(stage, "ex_iterable") else []
    inner += getattr(stage, "ex_iterables", [])
    return type(stage).__name__ in _EXACT_STAGES and all(map(_is_exact, inner))


def forget_loaded_state(stream: Any) -> None:
    """Clear a stream's loaded state, from which each pass of the same epoch would start."""
    stream.load_state_dict({})
