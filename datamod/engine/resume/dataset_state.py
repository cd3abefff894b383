"""Saving and restoring the `state_dict()` of users' datasets. Workers' copies are not covered."""

import warnings
from collections.abc import Iterator

from torch.utils.data import IterableDataset

from datamod import state_codec
from datamod.compat import huggingface
from datamod.errors import DataWarning
from datamod.randomness.object_walk import walk
from datamod.sources.wrappers import outermost


def stateful_parts(dataset: object) -> Iterator[state_codec.Stateful]:
    """The outermost datasets in `dataset` that have `state_dict` and `load_state_dict`."""
    return outermost(dataset, state_codec.is_stateful)


def hugging_face_streams(dataset: object) -> list[object]:
    """The Hugging Face streams in an IterableDataset, including the dataset itself."""
    if not (huggingface.is_imported() and isinstance(dataset, IterableDataset)):
        return []
    return [value for _, value in walk(dataset, "dataset") if huggingface.is_stream(value)]


def is_exact(dataset: object) -> bool:
    """Whether the dataset's state resumes without losing rows. If not, a resume must replay it."""
    return all(map(huggingface.has_exact_state, hugging_face_streams(dataset)))


def outlasts_a_pass(part: object) -> bool:
    """Whether a dataset's state carries over between passes, rather than only tracking one pass."""
    return not huggingface.is_stream(part) and is_exact(part)


def snapshots(dataset: object) -> list[object]:
    """The encoded state of each stateful part of `dataset`."""
    return [state_codec.snapshot(part) for part in stateful_parts(dataset)]


def restore(dataset: object, saved: list[object], is_this_ranks: bool, is_shared: bool) -> None:
    """Load the result of `snapshots` into `dataset`, and warn of any state that cannot be loaded.

    `is_this_ranks` says that this rank saved the state. `is_shared` says that all ranks began with
    the same dataset, which the loader shards.
    """
    for part, state in zip(stateful_parts(dataset), saved):
        if not outlasts_a_pass(part):
            continue
        if state is None:
            warn_of_lost_state(part, "its state_dict() raised, or is not plain data")
        elif state == state_codec.snapshot(part):
            continue  # some streams cannot load the state that they begin with
        elif is_this_ranks:
            part.load_state_dict(state_codec.decode(state))
        elif is_shared:
            part.load_state_dict(state_codec.decode(state))
            warnings.warn(
                f"{type(part).__name__} gets the state that another rank has saved.\nIf that "
                "differs between the ranks, save and load it yourself on each.",
                DataWarning,
                stacklevel=2,
            )
        else:
            warn_of_lost_state(part, "only another rank's was saved")


def warn_of_lost_state(owner: object, reason: str) -> None:
    """Warn that the state of `owner` is not restored."""
    warnings.warn(
        f"The state of {type(owner).__name__} is not restored, because {reason}.\nIf what it gives "
        "depends on that state, save and load it yourself, or make it follow set_epoch.",
        DataWarning,
        stacklevel=2,
    )
