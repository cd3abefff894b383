"""The fast path: a batch of array-backed data, read with one call for each column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.utils import data

from datamod import collate as collates
from datamod.collate.leaves import stacks_as_usual
from datamod.collate.runs import padded_run
from datamod.engine.messages import FetchSpec
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.nested import Path, dotted
from datamod.sources.columns import Column, Guard, NotArrays, Tree, columns_and_rows, flat_columns

_UPLOAD_BYTES = 64 << 20


@dataclass(frozen=True)
class Gather:
    batch: Callable[[Indices], Any]
    row_bytes: float
    on_disk: bool
    guards: list[Guard]
    # The batches of [batches, batch size] rows. Each is still read only when it is asked for.
    run: Callable[[Indices], Iterator[Any]] | None = None


def compile_gather(spec: FetchSpec) -> Gather:
    """Raises `NotArrays` wherever gathering could skip a user's code or change the result."""
    guards: list[Guard] = []
    tree, chosen = _layout(spec, guards)
    collate, columns = spec.collate, dict(flat_columns(tree))
    run: Callable[[Indices], Iterator[Any]] | None = None
    if _stacks(collate):
        read = _reader(tree, list, lambda path, column: column.take)
        run = _runner(tree, list, lambda path, column: partial(map, column.take))
    else:
        assert isinstance(collate, collates.Collate)
        assemble = _reader(tree, collate.tuple_type, lambda path, column: next)

        def read(rows: Indices) -> Any:
            fields = [(path, column.take(rows)) for path, column in columns.items()]
            return assemble(iter(collate.combine(fields)))

        if _pads_each_alone(collate, columns):
            run = _runner(tree, tuple, partial(_padder, collate))
    return Gather(
        _through(chosen, read),
        sum(column.row_bytes for column in columns.values()),
        any(column.on_disk for column in columns.values()),
        guards,
        _through(chosen, run) if run and columns else None,
    )


def _through(chosen: Indices | None, read: Callable[[Indices], Any]) -> Callable[[Indices], Any]:
    return read if chosen is None else lambda rows: read(chosen[rows])


def compile_resident(spec: FetchSpec, device: torch.device) -> Gather:
    """A gather from a copy of the dataset's rows on `device`."""
    guards: list[Guard] = []
    try:
        tree, chosen = _layout(spec, guards)
        if not _stacks(spec.collate):
            raise NotArrays("the collate pads or packs")
    except NotArrays as reason:
        clash = f"resident=true needs arrays that are only stacked, but {reason}"
        raise ConfigError(conflict(clash, "Remove resident")) from None
    rows = np.arange(len(spec.dataset)) if chosen is None else chosen
    row_bytes = sum(column.row_bytes for _, column in flat_columns(tree))
    if device.type == "cuda" and row_bytes * len(rows) > (free := _free_bytes(device)):
        clash = (
            f"resident=true needs {row_bytes * len(rows) / 2**30:.1f} GiB on {device}, but "
            f"{free / 2**30:.1f} GiB are free"
        )
        raise ConfigError(conflict(clash, "Remove resident"))

    def upload(path: Path, column: Column) -> Callable[[torch.Tensor], torch.Tensor]:
        like, step = column.take(rows[:0]), max(int(_UPLOAD_BYTES // (column.row_bytes or 1)), 1)
        held = like.new_empty((len(rows), *like.shape[1:]), device=device)
        for start in range(0, len(rows), step):
            held[start : start + step] = column.take(rows[start : start + step])
        return lambda index: held.index_select(0, index)

    read = _reader(tree, list, upload)

    def batch(wanted: Indices) -> Any:
        if wanted.view(np.uint64).max() >= len(rows):  # on a GPU it would end the process
            raise IndexError
        return read(torch.from_numpy(wanted).to(device, non_blocking=True))

    return Gather(batch, row_bytes, False, guards)


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def _layout(spec: FetchSpec, guards: list[Guard]) -> tuple[Tree, Indices | None]:
    if spec.stream or not spec.batched:
        raise NotArrays("the dataset is a stream" if spec.stream else "batching is off")
    (tree, chosen), collate = columns_and_rows(spec.dataset, guards), spec.collate
    ragged = [path for path, column in flat_columns(tree) if column.lengths]
    if not stacks_as_usual():
        raise NotArrays("torch's default_collate_fn_map has been changed")
    if _stacks(collate):
        if ragged:
            raise NotArrays("a ragged column needs collate.Pad or collate.Pack")
    elif not (isinstance(collate, collates.Collate) and collate.takes_gathered):
        raise NotArrays("the collate function is custom")
    elif not all(map(collate.chooses, ragged)):
        raise NotArrays("a ragged column is not among the collate's fields")
    return tree, chosen


def _stacks(collate: Any) -> bool:
    return any(collate is each for each in (data.default_collate, collates.default, collates.auto))


def _pads_each_alone(collate: Any, columns: dict[Path, Column]) -> bool:
    """Whether each field is either left as it is, or is ragged and padded to its own width."""
    # `padded_run` stands in for Pad's own `combine`, and so for no subclass's.
    if type(collate) is not collates.Pad or collate.shared:
        return False
    padded = {p: c for p, c in columns.items() if collate.chooses(p) and not c.is_scalar}
    named = {*(collate.fields or ()), *(collate.value if isinstance(collate.value, dict) else ())}
    return named <= set(map(dotted, padded)) and all(
        column.buffer is not None and column.buffer.ndim == 1 for column in padded.values()
    )


def _padder(pad: Any, path: Path, column: Column) -> Callable[[Indices], Any]:
    if column.buffer is None or column.locate is None:
        return partial(map, column.take)
    return partial(padded_run, pad, path, column.buffer, column.locate)


def _reader(
    tree: Tree, tuples: type, leaf: Callable[[Path, Column], Any], path: Path = ()
) -> Callable[[Any], Any]:
    """A function that passes its argument to every leaf, and nests the results like `tree`."""
    if isinstance(tree, Column):
        return leaf(path, tree)
    if isinstance(tree, dict):
        named = [(key, _reader(part, tuples, leaf, (*path, key))) for key, part in tree.items()]
        return lambda argument: {key: read(argument) for key, read in named}
    readers = [_reader(part, tuples, leaf, (*path, at)) for at, part in enumerate(tree)]
    return lambda argument: tuples([read(argument) for read in readers])


def _runner(
    tree: Tree, tuples: type, leaf: Callable[[Path, Column], Any], path: Path = ()
) -> Callable[[Indices], Iterator[Any]]:
    """As `_reader`, for leaves that give an iterator of batches."""
    if isinstance(tree, Column):
        return leaf(path, tree)  # type: ignore[no-any-return]
    keys = list(tree) if isinstance(tree, dict) else range(len(tree))
    runs = [_runner(tree[key], tuples, leaf, (*path, key)) for key in keys]
    nest = (lambda parts: dict(zip(keys, parts))) if isinstance(tree, dict) else tuples
    return lambda rows: map(nest, zip(*[run(rows) for run in runs]) if runs else [()] * len(rows))
