"""The fast path, called a "gather": reading a batch from arrays with one call for each column."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import partial

from torch.utils import data

from datamod import collate as collates
from datamod.aliases import Batch
from datamod.collate.leaves import stacks_as_usual
from datamod.collate.runs import padded_run
from datamod.collate.tuples import AsTuple
from datamod.engine.messages import FetchSpec
from datamod.indices import Indices
from datamod.nested import Path, dotted, keys_of
from datamod.sources.columns import Column, Guard, NotArrays, Tree, columns_and_rows, flat_columns

Reader = Callable[..., Batch]  # from rows, or from the combined fields, to a part of a batch


@dataclass(frozen=True)
class Gather:
    """A compiled reader of whole batches from arrays."""

    batch: Callable[[Indices], Batch]  # from rows to their collated batch
    row_bytes: float
    on_disk: bool
    guards: list[Guard]  # the reader is valid only while all of these checks return True
    # From a [batches, batch size] array of rows to their batches, each read lazily.
    run: Callable[[Indices], Iterator[Batch]] | None = None
    may_draw: bool = False  # whether it runs a user's collate, whose random draws need a seed


def compile_gather(spec: FetchSpec) -> Gather:
    """Build a `Gather`. Raises `NotArrays` if it could skip a user's code or change the result."""
    if isinstance(spec.collate, AsTuple) and spec.collate.step is not None:
        return _picking(compile_gather(replace(spec, collate=spec.collate.step)), spec.collate.pick)
    guards: list[Guard] = []
    tree, chosen = gatherable_columns(spec, guards)
    collate, columns = spec.collate, dict(flat_columns(tree))
    run: Callable[[Indices], Iterator[Batch]] | None = None
    if only_stacks(collate):
        read = tree_reader(tree, list, lambda path, column: column.take)
        run = tree_runner(tree, list, lambda path, each: each.take_each or partial(map, each.take))
    else:
        assert isinstance(collate, collates.Collate)
        assemble = tree_reader(tree, collate.tuple_type, lambda path, column: next)

        def read(rows: Indices) -> Batch:
            fields = [(path, column.take(rows)) for path, column in columns.items()]
            return assemble(iter(collate.combine(fields)))

        # `padded_run` replaces `Pad.combine`, so it would bypass a subclass's override.
        if type(collate) is collates.Pad and _pads_each_alone(collate, columns):
            run = tree_runner(tree, tuple, partial(_padder, collate))
    return Gather(
        _through(chosen, read),
        sum(column.row_bytes for column in columns.values()),
        any(column.on_disk for column in columns.values()),
        guards,
        _through(chosen, run) if run and columns else None,
        may_draw=not (only_stacks(collate) or type(collate) in (collates.Pad, collates.Pack)),
    )


def _picking(gather: Gather, pick: Callable[[Batch], Batch]) -> Gather:
    batch, run = gather.batch, gather.run
    picked_run = None if run is None else lambda rows: map(pick, run(rows))
    return replace(gather, batch=lambda rows: pick(batch(rows)), run=picked_run)


def _through(
    chosen: Indices | None, read: Callable[[Indices], Batch]
) -> Callable[[Indices], Batch]:
    return read if chosen is None else lambda rows: read(chosen.take(rows))


def gatherable_columns(spec: FetchSpec, guards: list[Guard]) -> tuple[Tree, Indices | None]:
    """The dataset's columns, and any Subset's rows. Raises `NotArrays` if a gather cannot work."""
    if spec.stream:
        raise NotArrays("the dataset is a stream")
    if not spec.batched:
        raise NotArrays("batching is off")
    tree, chosen = columns_and_rows(spec.dataset, guards)
    collate = spec.collate
    ragged = [path for path, column in flat_columns(tree) if column.lengths]
    if not stacks_as_usual():
        raise NotArrays("torch's default_collate_fn_map has been changed")
    if only_stacks(collate):
        if ragged:
            raise NotArrays("a ragged column needs collate.Pad or collate.Pack")
    elif not (isinstance(collate, collates.Collate) and collate.takes_gathered):
        raise NotArrays("the collate function is custom")
    elif not all(map(collate.chooses, ragged)):
        raise NotArrays("a ragged column is not among the collate's fields")
    return tree, chosen


def only_stacks(collate: object) -> bool:
    """Whether `collate` is a default one, which stacks samples without padding them."""
    return any(collate is each for each in (data.default_collate, collates.default, collates.auto))


def _pads_each_alone(collate: collates.Pad, columns: dict[Path, Column]) -> bool:
    """Whether each field is either left as it is, or is ragged and padded to its own width."""
    if collate.shared or collate.axis not in (0, -1):
        return False
    padded = {p: c for p, c in columns.items() if collate.chooses(p) and not c.is_scalar}
    named = set(collate.fields or ())
    if isinstance(collate.value, dict):
        named.update(collate.value)
    return named <= set(map(dotted, padded)) and all(
        column.buffer is not None and column.buffer.ndim == 1 for column in padded.values()
    )


def _padder(pad: collates.Pad, path: Path, column: Column) -> Callable[[Indices], Batch]:
    if column.buffer is None or column.locate is None:
        return partial(map, column.take)
    return partial(padded_run, pad, path, column.buffer, column.locate)


def tree_reader(
    tree: Tree, tuples: type, leaf: Callable[[Path, Column], Reader], path: Path = ()
) -> Reader:
    """A function that passes its argument to every leaf, and nests the results like `tree`."""
    if isinstance(tree, Column):
        return leaf(path, tree)
    if isinstance(tree, dict):
        named = [(key, tree_reader(part, tuples, leaf, (*path, key))) for key, part in tree.items()]
        return lambda argument: {key: read(argument) for key, read in named}
    readers = [tree_reader(part, tuples, leaf, (*path, at)) for at, part in enumerate(tree)]
    return lambda argument: tuples([read(argument) for read in readers])


def tree_runner(
    tree: Tree, tuples: type, leaf: Callable[[Path, Column], Reader], path: Path = ()
) -> Callable[[Indices], Iterator[Batch]]:
    """Like `tree_reader`, for leaves that return an iterator of batches."""
    if isinstance(tree, Column):
        return leaf(path, tree)
    keys = keys_of(tree) or ()
    runs = [tree_runner(tree[key], tuples, leaf, (*path, key)) for key in keys]
    nest = (lambda parts: dict(zip(keys, parts))) if isinstance(tree, dict) else tuples
    return lambda rows: map(nest, zip(*[run(rows) for run in runs]) if runs else [()] * len(rows))
