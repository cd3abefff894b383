"""dataset=series beside hand-written Datasets of windows under torch's DataLoader.

    python benchmarks/series.py [--sizes 8 64] [--window 168] [--horizon 24] [--features 1]

All give the same batches, which is checked. Their shuffled epochs alternate, and the median counts.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, Dataset

from datamod import DataPipeline

SERIES = 20


class ByHand(Dataset[dict[str, Any]]):
    """Slices of arrays or tensors that were scaled beforehand, at starts that were listed."""

    def __init__(self, past: Any, label: Any, starts: list[int], window: int, horizon: int) -> None:
        self.past, self.label, self.starts = past, label, starts
        self.window, self.horizon = window, horizon

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: int) -> dict[str, Any]:
        start = self.starts[index]
        end = start + self.window
        return {"past": self.past[start:end], "label": self.label[end : end + self.horizon]}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    add = parser.add_argument
    add("--sizes", type=int, nargs="+", default=(8, 16, 32, 64, 128, 256, 512))
    add("--window", type=int, default=168)
    add("--horizon", type=int, default=24)
    add("--features", type=int, default=1, help="columns in the past, with the label")
    add("--windows", type=int, default=30_000, help="in an epoch")
    add("--rounds", type=int, default=5, help="timed epochs for each contender")
    return parser.parse_args()


def prepare(given: argparse.Namespace, path: Path) -> tuple[dict[str, Any], dict[str, ByHand]]:
    """The dataset's keys for datamod, and the hand-written ones."""
    window, horizon, each = given.window, given.horizon, given.windows // SERIES
    steps = each + window + horizon - 1
    values = np.random.default_rng(0).normal(50, 10, (SERIES * steps, given.features))
    meters, hours = np.divmod(np.arange(len(values)), steps)
    columns = {f"x{n}": column for n, column in enumerate(values.T)}
    pq.write_table(pa.table({"meter": meters, "hour": hours, **columns}), path)
    arrays = ((values - values.mean(0)) / values.std(0)).astype("f4"), values[:, 0].astype("f4")
    cut = np.flatnonzero(hours < each).tolist(), window, horizon
    keys = {"name": "series", "path": path, "time": "hour", "by": "meter", "label": "x0"}
    return keys | {"window": window, "horizon": horizon}, {
        "arrays": ByHand(*arrays, *cut),
        "tensors": ByHand(*map(torch.from_numpy, arrays), *cut),
    }


def rate(loader: Any) -> float:
    began = time.perf_counter()
    for _ in loader:
        pass
    return len(loader.dataset) / (time.perf_counter() - began)


def main() -> None:
    given = parse()
    with tempfile.TemporaryDirectory() as scratch:
        keys, by_hand = prepare(given, Path(scratch, "series.parquet"))
        in_order = DataPipeline(keys, split={"val": 0}, batch_size=512, shuffle=False)
        theirs = (DataLoader(dataset, 512) for dataset in by_hand.values())
        for ours, *others in zip(in_order.loader("train"), *theirs, strict=True):
            torch.testing.assert_close([ours] * len(others), others)
        print("Windows a second; the ratio is against the faster hand-written Dataset.")
        print(f"{'batch':>6}{'torch, arrays':>16}{'torch, tensors':>16}{'datamod':>12}{'ratio':>8}")
        for size in given.sizes:
            loaders = [DataLoader(dataset, size, shuffle=True) for dataset in by_hand.values()]
            loaders.append(DataPipeline(keys, split={"val": 0}, batch_size=size).loader("train"))
            rounds = [list(map(rate, loaders)) for _ in range(given.rounds)]
            arrays, tensors, ours = map(statistics.median, zip(*rounds))
            ratio = ours / max(arrays, tensors)
            print(f"{size:6}{arrays:16,.0f}{tensors:16,.0f}{ours:12,.0f}{ratio:7.1f}×", flush=True)


if __name__ == "__main__":
    main()
