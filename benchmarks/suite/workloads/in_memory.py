"""The rows whose data is made in memory."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn.utils.rnn import pad_sequence
from torch.utils import data

from datamod.collate import Pad
from datamod.sources import Ragged
from suite.figures.results import BEST_PEER
from suite.workloads import limits
from suite.workloads.workload import Workload


class Opaque(data.Dataset):
    """Makes a new tensor for each sample, as a decoder would, but at almost no cost of its own."""

    worker_safe = True  # so that num_workers=auto may choose workers

    def __init__(self, rows: int, shape: tuple[int, ...]) -> None:
        self.rows, self.templates = rows, torch.rand(8, *shape)

    def __len__(self) -> int:
        return self.rows

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return self.templates[index % 8].clone(), index


class OpaqueArrays(Opaque):
    def __init__(self, rows: int, shape: tuple[int, ...]) -> None:
        super().__init__(rows, shape)
        self.arrays = self.templates.numpy()

    def __getitem__(self, index: int) -> Any:
        return self.arrays[index % 8].copy(), index


class Zipped:
    def __init__(self, *columns: np.ndarray) -> None:
        self.columns = columns

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, index: int) -> tuple[np.ndarray, ...]:
        return tuple([column[index] for column in self.columns])


def pad_with_torch(rows: list[torch.Tensor]) -> torch.Tensor:
    return pad_sequence(rows, batch_first=True)


def pad_with_numpy(rows: Sequence[np.ndarray]) -> np.ndarray:
    batch = np.zeros((len(rows), max(map(len, rows))), np.int64)
    for number, row in enumerate(rows):
        batch[number, : len(row)] = row
    return batch


def arrays(scale: float) -> Workload:
    rows = round(60_000 * scale)
    images = torch.randint(256, (rows, 28, 28), dtype=torch.uint8)
    labels = torch.randint(10, (rows,))
    return Workload(
        f"{rows:,} 28×28 uint8 in a TensorDataset, batch 64",
        data.TensorDataset(images, labels),
        batch_size=64,
        workers=0,
        goal=15,
        limit=lambda _: limits.gather(images.numpy(), labels.numpy()),
        numpy_dataset=Zipped(images.numpy(), labels.numpy()),
    )


def tokens(scale: float) -> Workload:
    lengths = np.random.default_rng(0).geometric(1 / 13, round(117_000 * scale))
    values = torch.randint(30_000, (int(lengths.sum()),))
    rows = list(values.split(lengths.tolist()))
    return Workload(
        f"{len(rows):,} token rows of about 13, padded, batch 64",
        rows,
        batch_size=64,
        workers=0,
        goal=10,
        limit=lambda _: limits.pad(values.numpy(), lengths),
        collate=pad_with_torch,
        our_dataset=Ragged(rows),
        our_collate=Pad(),
        numpy_dataset=np.split(values.numpy(), lengths.cumsum()[:-1]),
        numpy_collate=pad_with_numpy,
        notes=["Ours holds the rows in a Ragged; the others in a list."],
    )


def small(scale: float) -> Workload:
    return _small("two workers each", scale, workers=2, goal=8)


def inline(scale: float) -> Workload:
    return _small("no workers", scale, workers=0, goal=1)


def _small(title: str, scale: float, workers: int, goal: float) -> Workload:
    dataset = Opaque(round(30_000 * scale), (28, 28))
    return Workload(
        f"opaque 28×28 float32, batch 32, {title}",
        dataset,
        batch_size=32,
        workers=workers,
        goal=goal,
        limit=partial(limits.stack, dataset),
        torch_workers=(workers,),
        rounds=3 if workers else 5,
    )


def of_size(kilobytes: int, rows: int, batch_size: int, as_numpy: bool) -> Workload:
    dataset = (OpaqueArrays if as_numpy else Opaque)(rows, (kilobytes, 256))
    loop = limits.copy_each if as_numpy or kilobytes > 128 else limits.stack
    title = f"opaque float32 of {kilobytes} KiB, no workers"
    return Workload(title, dataset, batch_size, workers=0, goal=1, limit=partial(loop, dataset))


def large(scale: float) -> Workload:
    dataset = Opaque(round(4096 * scale), (3, 224, 224))
    return Workload(
        "opaque 3×224×224 float32, batch 64, two workers",
        dataset,
        batch_size=64,
        workers=2,
        goal=5,
        against=BEST_PEER,
        limit=partial(limits.copy_each, dataset),
        trial=10,
        rounds=3,
    )
