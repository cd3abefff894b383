"""Time and memory as the data grows. Each is measured in a new Python."""

import time
from argparse import Namespace
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from datamod import DataLoader, DataPipeline
from datamod.datasets.shards.blocks import mixing_for
from datamod.pipeline.blocks import BlockSampler
from suite.shards.common import peak_memory, show, started

_FILE_ROWS, _GROUP_ROWS, _NUMBERS = 250_000, 25_000, 10


def plan(options: Namespace) -> None:
    rows, shards = round(10**9 * options.scale), round(10**5 * options.scale)
    seconds, grown, peak = started(_first_indices, rows, shards, method="spawn")()
    result = (
        f"{rows:,} rows in {shards:,} shards of ten blocks: {seconds:.2f} s, "
        f"{grown / 1e6:.0f} MB more, {peak / 1e6:.0f} MB with the imports"
    )
    show("plan", result, "2 s, 500 MB", seconds <= 2 and peak < 500e6)


def _first_indices(rows: int, shards: int) -> tuple[float, int, int]:
    """An index never has many more than a million blocks."""
    before = peak_memory()
    sizes = np.random.default_rng(0).uniform(0.5, 1.5, 10 * shards)
    bounds = np.r_[0, np.round(sizes.cumsum() / sizes.sum() * rows).astype(np.int64)]
    began = time.perf_counter()
    sampler = BlockSampler(bounds, mixing_for(np.diff(bounds) * 100_000, 10**11))
    first = next(iter(DataLoader(range(rows), 64, sampler=sampler, seed=0)))
    assert len(first.unique()) == 64
    return time.perf_counter() - began, peak_memory() - before, peak_memory()


def memory(options: Namespace) -> None:
    """From nothing: indexing, the split, fitting the columns, and 200 batches."""
    rng, peaks, files = np.random.default_rng(0), [], 0
    rows, folder = round(_FILE_ROWS * options.scale), options.folder / "table"
    folder.mkdir()
    for wanted in (4, 40):
        for number in range(files, files := wanted):
            columns = {f"x{n}": rng.normal(size=rows).astype(np.float32) for n in range(_NUMBERS)}
            columns["town"] = pa.array(rng.integers(0, 500, rows)).cast(pa.string())
            table = pa.table(columns | {"label": rng.integers(0, 5, rows)})
            pq.write_table(table, folder / f"{number}.parquet", row_group_size=_GROUP_ROWS)
        peaks.append(started(_read_table, folder, method="spawn")())
    small, large = (f"{peak / 1e6:.0f} MB" for peak in peaks)
    result = f"a table of {4 * rows:,} rows {small}, of {40 * rows:,} rows {large}"
    show("memory", f"{result}: {peaks[1] / peaks[0]:.2f}x", "1.2x", peaks[1] <= 1.2 * peaks[0])


def _read_table(folder: Path) -> int:
    keys = {"name": "shards", "path": folder, "cache_limit": "100MB"}
    data = DataPipeline(keys, split="hash", batch_size=256, num_workers=0)
    for _ in islice(data.loader("train"), 200):
        pass
    data.state_dict()
    return peak_memory()
