"""Delivery to a GPU, beside torch's loader with pin_memory=True. It needs only torch and NumPy.

python benchmarks/gpu.py
"""

import argparse
import os
import statistics
import sys
import time
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch.utils import data

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that it runs uninstalled
from datamod import DataLoader

RunEpoch = Callable[[], int]  # runs one, and gives the sum of its labels


class Images(data.Dataset):
    def __init__(self, rows: int) -> None:
        self.rows, self.templates = rows, torch.rand(8, 3, 224, 224)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.templates[index % 8].clone(), index


def epoch_of(batches: Iterable[Any], device: str) -> RunEpoch:
    def run() -> int:
        labels = []
        for inputs, label in batches:
            inputs.to(device, non_blocking=True)
            labels.append(label.to(device, non_blocking=True))
        return int(torch.cat(labels).sum())  # which also waits for the device

    return run


def rates(epochs: dict[str, RunEpoch], rows: int, repeats: int) -> dict[str, float]:
    """The median rows a second of interleaved warm epochs."""
    found: dict[str, list[float]] = {name: [] for name in epochs}
    for _ in range(repeats + 1):
        for name, run in epochs.items():
            began = time.perf_counter()
            if run() != rows * (rows - 1) // 2:
                raise SystemExit(f"{name} did not deliver every row once.")
            found[name].append(rows / (time.perf_counter() - began))
    for name, (_, *warm) in found.items():
        spread = f"{min(warm):,.0f} to {max(warm):,.0f}"
        print(f"  {name:<28}{statistics.median(warm):>12,.0f} /s   ({spread})")
    return {name: statistics.median(each[1:]) for name, each in found.items()}


def best(found: dict[str, float], prefix: str) -> float:
    return max(rate for name, rate in found.items() if name.startswith(prefix))


def with_workers(count: int) -> dict[str, Any]:
    return {
        "batch_size": 64,
        "shuffle": True,
        "num_workers": count,
        "persistent_workers": count > 0,
    }


def large(device: str, rows: int, repeats: int) -> None:
    print("3×224×224 float32, batch 64")
    dataset, is_pinned, cpus = Images(rows), device != "cpu", os.cpu_count() or 1
    ready = torch.empty(64, 3, 224, 224, pin_memory=is_pinned)
    epochs = {"pinned copy": epoch_of([(ready, y) for y in torch.arange(rows).split(64)], device)}
    for count in sorted({min(cpus, most) for most in (4, 8, 14)}):
        theirs = data.DataLoader(dataset, pin_memory=is_pinned, **with_workers(count))
        ours = DataLoader[Any](dataset, device=device, **with_workers(count))
        epochs[f"torch, {count} workers"] = epoch_of(theirs, device)
        epochs[f"datamod, {count} workers"] = epoch_of(ours, device)
    found = rates(epochs, rows, repeats)
    share, ratio = (best(found, "datamod") / best(found, name) for name in ("pinned", "torch"))
    print(f"  {share:.0%} of the pinned copy (goal 80%), {ratio:.1f}× torch (goal 3×)")


def resident(device: str, rows: int, repeats: int) -> None:
    print(f"{rows:,} 28×28 uint8 in a TensorDataset, batch 64")
    images = torch.randint(256, (rows, 28, 28), dtype=torch.uint8)
    dataset, is_pinned = data.TensorDataset(images, torch.arange(rows)), device != "cpu"
    loaders = {
        f"torch, {count} workers": data.DataLoader(
            dataset, pin_memory=is_pinned, **with_workers(count)
        )
        for count in (0, 4)
    }
    loaders["datamod"] = DataLoader(dataset, device=device, **with_workers(0))
    loaders["resident"] = DataLoader(dataset, device=device, resident=True, **with_workers(0))
    found = rates({name: epoch_of(each, device) for name, each in loaders.items()}, rows, repeats)
    print(f"  resident: {found['resident'] / best(found, 'torch'):.1f}× torch (goal 30×)")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--smoke", action="store_true", help="run small on the CPU, as a test")
    if parser.parse_args().smoke:
        large("cpu", 128, 1)
        resident("cpu", 640, 1)
    elif not torch.cuda.is_available():
        print("Skipped: CUDA is not available.")
    else:
        print(f"torch {torch.__version__}, {torch.cuda.get_device_name()}, {os.cpu_count()} CPUs")
        large("cuda", 16_384, 5)
        resident("cuda", 60_000, 5)


if __name__ == "__main__":
    main()
