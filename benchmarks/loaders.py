"""Samples a second through datamod's loader and torch's, measured side by side.

    python benchmarks/loaders.py [workload ...]

Every contender first shows that it gives torch's batches. Then warm epochs of all contenders
alternate, and the median counts. torch's figure is that of its best worker count.
"""

import argparse
import os
import statistics
import time
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

import datamod
from datamod.collate import Pad
from datamod.sources import Ragged


class Opaque(data.Dataset):
    """Makes a new tensor for each sample, as a decoder would, but at almost no cost of its own."""

    def __init__(self, rows: int, shape: tuple[int, ...]) -> None:
        self.rows, self.templates = rows, torch.rand(8, *shape)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.templates[index % 8].clone(), index


def pad_with_torch(rows: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True)


@dataclass
class Workload:
    title: str
    dataset: Any
    batch_size: int
    workers: int  # ours
    collate: Callable[[Any], Any] | None = None
    torch_dataset: Any = None
    torch_collate: Callable[[Any], Any] | None = None
    torch_workers: tuple[int, ...] = (0, 1, 2)


def arrays() -> Workload:
    images = torch.randint(256, (60_000, 28, 28), dtype=torch.uint8)
    dataset = data.TensorDataset(images, torch.randint(10, (60_000,)))
    return Workload("60,000 28×28 uint8 in a TensorDataset, batch 64", dataset, 64, 0)


def tokens() -> Workload:
    lengths = np.random.default_rng(0).geometric(1 / 13, 117_000)
    rows = list(torch.randint(30_000, (int(lengths.sum()),)).split(lengths.tolist()))
    title = "117,000 token rows of about 13, padded, batch 64"
    return Workload(title, Ragged(rows), 64, 0, Pad(), rows, pad_with_torch)


def large() -> Workload:
    title = "opaque 3×224×224 float32, batch 64, two workers"
    return Workload(title, Opaque(4096, (3, 224, 224)), 64, 2)


def small() -> Workload:
    title = "opaque 28×28 float32, batch 32, two workers each"
    return Workload(title, Opaque(30_000, (28, 28)), 32, 2, torch_workers=(2,))


def inline() -> Workload:
    title = "opaque 28×28 float32, batch 32, no workers"
    return Workload(title, Opaque(30_000, (28, 28)), 32, 0, torch_workers=(0,))


WORKLOADS = {make.__name__: make for make in (arrays, tokens, large, small, inline)}


def contenders(load: Workload) -> dict[str, Any]:
    def settings(workers: int) -> dict[str, Any]:
        keep = {"persistent_workers": True} if workers else {}
        return {"batch_size": load.batch_size, "shuffle": True, "num_workers": workers, **keep}

    theirs = load.dataset if load.torch_dataset is None else load.torch_dataset
    loaders = {
        f"torch, {count} workers": data.DataLoader(
            theirs, collate_fn=load.torch_collate, **settings(count)
        )
        for count in load.torch_workers
    }
    ours = {"collate_fn": load.collate, **settings(load.workers)}
    module = datamod.DataModule(load.dataset, split={"val": 0}, **ours)
    return loaders | {
        "datamod": datamod.DataLoader(load.dataset, **ours),
        "datamod, DataModule (seeded)": module.train_dataloader(),
    }


def check_against_torch(load: Workload, loader: Any) -> None:
    """A seeded loader shows its order; the others must follow torch's for the same seed."""
    dataset = load.dataset if load.torch_dataset is None else load.torch_dataset
    order = {"sampler": list(loader.sampler)} if getattr(loader, "seed", None) is not None else None
    oracle = data.DataLoader(
        dataset, load.batch_size, collate_fn=load.torch_collate, **(order or {"shuffle": True})
    )

    def checksums(batches: Iterable[Any]) -> list[Any]:
        torch.manual_seed(0)
        fields = ([batch] if torch.is_tensor(batch) else batch for batch in batches)
        return [[(f.dtype, f.shape, zlib.crc32(f.numpy())) for f in batch] for batch in fields]

    if checksums(loader) != checksums(oracle):
        raise SystemExit(f"{type(loader)} gave other batches than torch on: {load.title}")


def samples_per_second(loader: Iterable[Any]) -> float:
    began, count = time.perf_counter(), 0
    for batch in loader:
        count += (batch if torch.is_tensor(batch) else batch[0]).shape[0]
    return count / (time.perf_counter() - began)


def measure(load: Workload, epochs: int) -> None:
    loaders = contenders(load)
    for loader in loaders.values():
        check_against_torch(load, loader)  # and it warms them up
    rates: dict[str, list[float]] = {name: [] for name in loaders}
    for _ in range(epochs):
        for name, loader in loaders.items():
            rates[name].append(samples_per_second(loader))
    best = max(statistics.median(rates[name]) for name in rates if name.startswith("torch"))
    print(f"\n{load.title}")
    for name, found in rates.items():
        median, spread = statistics.median(found), f"{min(found):,.0f} to {max(found):,.0f}"
        print(f"  {name:<30}{median:>12,.0f} /s {median / best:>6.1f}×   ({spread})", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", help=", ".join(WORKLOADS))
    parser.add_argument("--epochs", type=int, default=7)
    arguments = parser.parse_args()
    print(f"torch {torch.__version__}, NumPy {np.__version__}, {os.cpu_count()} CPUs")
    for name in arguments.workloads or WORKLOADS:
        measure(WORKLOADS[name](), arguments.epochs)


if __name__ == "__main__":
    main()
