"""The fast path: a batch of array-backed data, read with one call for each column."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch.utils.data import default_collate

from datamod import collate as collates
from datamod.collate.leaves import stacks_as_usual
from datamod.engine.job import Job
from datamod.layout import Column, Guard, NotArrays, Tree, columns_of, flat_columns
from datamod.orders import Indices


@dataclass(frozen=True)
class Gather:
    batch: Callable[[Indices], Any]
    row_bytes: float
    on_disk: bool
    guards: list[Guard]


def compile_gather(job: Job) -> Gather:
    """Raises `NotArrays` wherever gathering could skip a user's code or change the result."""
    if job.stream or not job.batched:
        raise NotArrays("the dataset is a stream" if job.stream else "batching is off")
    guards: list[Guard] = []
    tree, collate = columns_of(job.dataset, guards), job.collate
    paths, columns = zip(*flat_columns(tree)) if tree else ((), ())
    ragged = [path for path, column in zip(paths, columns) if column.lengths]
    if not stacks_as_usual():
        raise NotArrays("torch's default_collate_fn_map has been changed")
    if any(collate is known for known in (default_collate, collates.default, collates.auto)):
        if ragged:
            raise NotArrays("a ragged column needs collate.Pad or collate.Pack")
        batch = _reader(tree, list, lambda column: column.take)
    elif type(collate) is collates.Pad or type(collate) is collates.Pack:
        if not all(map(collate._chooses, ragged)):
            raise NotArrays("a ragged column is not among the collate's fields")
        assemble = _reader(tree, tuple, lambda column: next)

        def batch(rows: Indices) -> Any:
            fields = [(path, column.take(rows)) for path, column in zip(paths, columns)]
            return assemble(iter(collate._combine(fields)))
    else:
        raise NotArrays("the collate function is custom")
    row_bytes = sum(column.row_bytes for column in columns)
    return Gather(batch, row_bytes, any(column.on_disk for column in columns), guards)


def _reader(tree: Tree, tuples: type, leaf: Callable[[Column], Any]) -> Callable[[Any], Any]:
    """A function that passes its argument to every leaf, and nests the results like `tree`."""
    if isinstance(tree, Column):
        return leaf(tree)
    if isinstance(tree, dict):
        named = [(key, _reader(branch, tuples, leaf)) for key, branch in tree.items()]
        return lambda argument: {key: read(argument) for key, read in named}
    readers = [_reader(branch, tuples, leaf) for branch in tree]
    return lambda argument: tuples([read(argument) for read in readers])
