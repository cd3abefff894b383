"""Recognising known dataset classes, and finding the datasets that they wrap.

A class counts as known only while the methods that read it are the original ones, so a subclass
that changes its samples is never bypassed.
"""

from collections.abc import Callable, Iterator

from torch.utils import data

from datamod.sources.containers import ArrayDataset, PackedList, ShardedStream
from datamod.sources.ragged import Ragged
from datamod.sources.views import Transformed, UserDataset


def reads_like(dataset: object, kind: type) -> bool:
    """Whether `dataset` is a `kind` that still has that class's own methods for reading."""
    if not isinstance(dataset, kind) or "__getitems__" in getattr(dataset, "__dict__", ()):
        return False
    for name in ("__getitem__", "__getitems__"):
        method = getattr(type(dataset), name, None)
        is_patched = method is not None and getattr(method, "__module__", None) != kind.__module__
        if method is not getattr(kind, name, None) or is_patched:
            return False
    return True


def wrapped(dataset: object) -> list[UserDataset]:
    """The datasets directly inside one of torch's or our wrappers."""
    if isinstance(dataset, data.Subset | Transformed | ShardedStream):
        return [dataset.dataset]
    if isinstance(dataset, data.ConcatDataset | data.StackDataset | data.ChainDataset):
        parts = dataset.datasets
        if isinstance(parts, dict | list | tuple):
            return list(parts.values() if isinstance(parts, dict) else parts)
    return []


def name_of(dataset: object) -> str:
    """The dataset's name for messages: the user's own class, and never a wrapper of ours."""
    while isinstance(dataset, Transformed | ShardedStream):
        dataset = dataset.dataset
    return "the dataset" if is_internal(dataset) else type(dataset).__name__


def is_internal(dataset: object) -> bool:
    """Whether `dataset` is an instance of one of datamod's internal classes."""
    is_public = isinstance(dataset, ArrayDataset | PackedList | Ragged)
    return type(dataset).__module__.startswith("datamod.") and not is_public


def outermost(dataset: object, is_wanted: Callable[[UserDataset], bool]) -> Iterator[UserDataset]:
    """The wanted datasets in `dataset`, without any that lie inside another."""
    if is_wanted(dataset):
        yield dataset
    else:
        for part in wrapped(dataset):
            yield from outermost(part, is_wanted)
