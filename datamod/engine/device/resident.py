"""`resident=True`: keeping a whole dataset on the device, and indexing its batches there."""

from collections.abc import Iterator
from functools import partial
from itertools import takewhile

import numpy as np
import torch

from datamod.aliases import Batch
from datamod.compat.torch import current_raw_stream
from datamod.engine.device.copy import narrowed
from datamod.engine.fetch.gather import (
    Gather,
    Reader,
    gatherable_columns,
    only_stacks,
    tree_reader,
    tree_runner,
)
from datamod.engine.messages import FetchSpec
from datamod.errors import ConfigError, conflict
from datamod.indices import Indices
from datamod.sources.columns import Column, Guard, NotArrays, flat_columns

_UPLOAD_BYTES = 64 << 20


def compile_resident(spec: FetchSpec, device: torch.device) -> Gather:
    """Copy the dataset's rows to `device`, and return a `Gather` that reads batches there."""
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
    gather: Reader = tree_runner(
        tree, list, lambda path, _: partial(_gathered_apart, columns[path])
    )

    def sent(wanted: Indices) -> torch.Tensor:
        # On a GPU an out-of-range index is fatal. Read as unsigned, negative indices are huge.
        if wanted.view(np.uint64).max() >= len(rows):
            raise IndexError
        return torch.from_numpy(wanted).to(device, non_blocking=True)

    def run(wanted: Indices) -> Iterator[Batch]:
        """It ends early if the consumer moves to another stream, which would not wait for it."""
        with torch.inference_mode(False):  # later batches may be asked for outside that mode
            batches = iter(gather(sent(wanted)))
        if device.type != "cuda":
            return batches
        stream = current_raw_stream(device.index)
        return takewhile(lambda _: current_raw_stream(device.index) == stream, batches)

    return Gather(lambda own: read(sent(own)), row_bytes, False, guards, run)


def _gathered_apart(column: torch.Tensor, rows: torch.Tensor) -> list[torch.Tensor]:
    """The batches of [batches, batch size] rows, each in its own memory, by two kernels in all."""
    count, size = rows.shape
    whole = column.index_select(0, rows.flatten())
    batches = list(map(torch.empty_like, [whole[:size]] * count))
    if whole.numel():  # or CUDA's version divides by zero
        torch.split_with_sizes_copy(whole, [size] * count, out=batches)  # one kernel needs `out`
    return batches


def _free_bytes(device: torch.device) -> int:
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached
