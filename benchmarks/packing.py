"""Packing beside TRL's: the time, the padding, and the tokens that are lost.

    python benchmarks/packing.py [--samples 200000] [--size 2048]

TRL's rows need `pip install trl`.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod import FieldSpec
from datamod.config.schema.files.packing import PackingOptions
from datamod.datasets.regrouping.packs import pack
from datamod.sources import ArrayDataset, Ragged

MEDIANS = (60, 400)  # of the log-normal lengths, whose sigma is 1


def timed(run: Callable[[], Any], repeats: int = 3) -> tuple[float, Any]:
    seconds = []
    for _ in range(repeats):
        began = time.perf_counter()
        result = run()
        seconds.append(time.perf_counter() - began)
    return statistics.median(seconds), result


def show(name: str, seconds: float, rows: int, kept: int, tokens: int, size: int) -> None:
    padding, lost = 1 - kept / (rows * size), 1 - kept / tokens
    print(f"  {name:<34}{seconds:8.3f} s{rows:10,} rows{padding:9.3%} padding{lost:8.2%} lost")


def ours(ids: Ragged, size: int) -> None:
    dataset, rows = ArrayDataset(input_ids=ids), {"train": np.arange(len(ids))}
    for overlong in ("split", "truncate"):
        options = PackingOptions(pack=size, overlong=overlong)
        seconds, groups = timed(partial(pack, dataset, FieldSpec("input"), rows, options))
        # Our rows are put together when they are read, so that is timed too, and checks the count.
        began, packs = time.perf_counter(), groups.dataset({})
        kept = sum(np.count_nonzero(packs[row]["input_ids"]) for row in range(len(packs)))
        reading = time.perf_counter() - began
        show(f"datamod, {overlong}", seconds, len(packs), kept, len(ids.values), size)
        print(f"    {'and reading every row once':<32}{reading:8.3f} s")


def trls(ids: Ragged, size: int) -> None:
    import datasets
    from trl.data_utils import pack_dataset

    datasets.disable_progress_bars()
    column = pa.ListArray.from_arrays(ids.offsets.astype(np.int32), ids.values)
    dataset = datasets.Dataset(pa.table({"input_ids": column}))
    for strategy in ("bfd_split", "bfd"):
        seconds, packed = timed(partial(pack_dataset, dataset, size, strategy))
        kept = pc.sum(pc.list_value_length(packed.data["input_ids"])).as_py()
        show(f"TRL, {strategy}", seconds, len(packed), kept, len(ids.values), size)
        began = time.perf_counter()
        for _ in packed.with_format("numpy"):
            pass
        print(f"    {'and reading every row once':<32}{time.perf_counter() - began:8.3f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=200_000)
    parser.add_argument("--size", type=int, default=2048)
    arguments = parser.parse_args()
    for median in MEDIANS:
        random = np.random.default_rng(0)
        lengths = np.ceil(random.lognormal(np.log(median), 1, arguments.samples)).astype(np.int64)
        ids = Ragged.from_flat(random.integers(1, 50_000, lengths.sum(), np.int32), lengths)
        print(f"\n{len(ids):,} samples, median {median} tokens, in rows of {arguments.size:,}")
        ours(ids, arguments.size)
        if find_spec("trl"):
            trls(ids, arguments.size)
        else:
            print("  TRL is missing: pip install trl")


if __name__ == "__main__":
    main()
