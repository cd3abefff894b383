"""Keeping a whole dataset on the device, and gathering its batches there."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from datamod.engine.device.copy import narrowed
from datamod.engine.fetch.gather import Gather, gatherable_columns, only_stacks, tree_reader
from datamod.engine.messages import FetchSpec
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.sources.columns import Column, Guard, NotArrays, flat_columns
from datamod.system import experiments

_UPLOAD_BYTES = 64 << 20
_RUN_BYTES = 32 << 20  # a run is copied twice, which pays only while launches are the cost


def compile_resident(spec: FetchSpec, device: torch.device) -> Gather:
    """A gather from a copy of the dataset's rows on `device`."""
    guards: list[Guard] = []
    try:
        tree, chosen = gatherable_columns(spec, guards)
        if not only_stacks(spec.collate):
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

    def upload(column: Column) -> torch.Tensor:
        like = narrowed(column.take(rows[:0]), device)
        step = max(int(_UPLOAD_BYTES // (column.row_bytes or 1)), 1)
        held = like.new_empty((len(rows), *like.shape[1:]), device=device)
        for start in range(0, len(rows), step):
            held[start : start + step] = column.take(rows[start : start + step]).to(like.dtype)
        return held

    columns = {path: upload(column) for path, column in flat_columns(tree)}
    read = tree_reader(tree, list, lambda path, _: partial(columns[path].index_select, 0))
    assemble = tree_reader(tree, list, lambda path, _: next)

    def sent(wanted: Indices) -> torch.Tensor:
        # On a GPU a bad row would end the process. Read as unsigned, negative ones are huge.
        if wanted.view(np.uint64).max() >= len(rows):
            raise IndexError
        return torch.from_numpy(wanted).to(device, non_blocking=True)

    def run(wanted: Indices) -> Iterator[Any]:
        index = sent(wanted)
        if wanted.size * row_bytes > _RUN_BYTES:
            return map(read, index)
        fields = [_gathered_apart(column, index) for column in columns.values()]
        return map(assemble, map(iter, zip(*fields)))

    has_runs = experiments.is_on("resident_runs")
    return Gather(lambda own: read(sent(own)), row_bytes, False, guards, run if has_runs else None)


def _gathered_apart(column: torch.Tensor, index: torch.Tensor) -> list[torch.Tensor]:
    """The batches of [batches, batch size] rows, each in its own memory, by two kernels in all."""
    count, size = index.shape
    whole = column.index_select(0, index.flatten())
    first = whole[:size]
    batches = [torch.empty_like(first) for _ in range(count)]
    torch.split_with_sizes_copy(whole, [size] * count, out=batches)  # without `out`, one for each
    return batches


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
