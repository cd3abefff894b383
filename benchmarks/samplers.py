"""Samplers at scale: time to the first batch, memory, and padding waste.

    python benchmarks/samplers.py [TEXTS.jsonl]

With a JSON Lines file that has a "text" key, padding waste is measured on its words.
"""

import json
import re
import statistics
import sys
import time
import tracemalloc
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import numpy as np
from torch.utils import data

import datamod
from datamod import batch_samplers, samplers

ROWS = 10**7


def first_batch_seconds(make: Callable[[], Any], repeats: int = 3) -> float:
    def once() -> float:
        began = time.perf_counter()
        next(iter(make()))
        return time.perf_counter() - began

    return statistics.median(once() for _ in range(repeats))


def peak_bytes(make: Callable[[], Any], batches: int) -> int:
    """NumPy reports its arrays to tracemalloc, and a seeded order is made of nothing else."""
    tracemalloc.start()
    for _ in zip(range(batches), make()):
        pass
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak


def weighted(replacement: bool) -> None:
    rows, weights = np.arange(ROWS), np.random.default_rng(0).random(ROWS) + 0.01

    def theirs() -> Any:
        sampler = data.WeightedRandomSampler(weights, ROWS, replacement)
        return data.DataLoader(rows, 64, sampler=sampler)

    def ours(seed: int | None = 0) -> Any:
        sampler = samplers.WeightedRandomSampler(weights, ROWS, replacement)
        return datamod.DataLoader(rows, 64, sampler=sampler, seed=seed)

    baseline = first_batch_seconds(theirs)
    print(f"\n10^7 weights, replacement={replacement}: seconds to the first batch")
    print(f"  torch               {baseline:6.2f}")
    for name, seed in (("datamod", None), ("datamod, seeded", 0)):
        seconds = first_batch_seconds(lambda seed=seed: ours(seed))
        print(f"  {name:<20}{seconds:6.2f}   {baseline / seconds:5.1f}× sooner")
    print(f"  peak memory of the seeded order: {peak_bytes(ours, 1000) / ROWS:.1f} bytes a row")


def billion() -> None:
    def make() -> Any:
        return datamod.DataLoader(range(10**9), 64, shuffle=True, seed=0)

    seconds, peak = first_batch_seconds(make), peak_bytes(make, 1000) / 2**20
    print(f"\n10^9 rows shuffled: first batch in {seconds * 1000:.1f} ms, peak {peak:.1f} MiB")


def waste(path: Path) -> None:
    texts = (json.loads(line)["text"] for line in path.read_text("utf-8").splitlines())
    lengths = np.array([len(re.findall(r"\w+", text)) for text in texts])
    rows = samplers.RandomSampler(lengths)
    choices: dict[str, Iterable[list[int]]] = {
        "random, batch 64": samplers.BatchSampler(rows, 64, False),
        "bucket, batch 64": batch_samplers.BucketBatchSampler(rows, lengths, 64),
        "token_budget, 4096": batch_samplers.TokenBudgetBatchSampler(rows, lengths, 4096),
    }
    print(f"\nPadding as a share of all batch cells, on {len(lengths):,} texts")
    for name, batches in choices.items():
        cells = sum(len(batch) * lengths[batch].max() for batch in batches)
        print(f"  {name:<20}{1 - lengths.sum() / cells:6.1%}")


if __name__ == "__main__":
    weighted(replacement=True)
    weighted(replacement=False)
    billion()
    for argument in sys.argv[1:]:
        waste(Path(argument))
