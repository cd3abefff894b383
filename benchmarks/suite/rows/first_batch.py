"""Prints the seconds to the first batch of each epoch, for the settings given as JSON.

Workers import this script again, so like a small training script it imports only torch and datamod.
"""

import json
import multiprocessing
import sys
import time
import warnings
from collections.abc import Iterator
from typing import Any

import torch

import datamod

BATCH, ROWS = 32, 1280


class NumberedImages(torch.utils.data.Dataset):
    def __len__(self) -> int:
        return ROWS

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        return torch.full((28, 28), float(index)), index


class BareProcesses:
    """Starts the processes, and each sends its batches through a pipe."""

    def __init__(self, num_workers: int, multiprocessing_context: str, **_: Any) -> None:
        self.count, self.context = num_workers, multiprocessing.get_context(multiprocessing_context)

    def __iter__(self) -> Iterator[Any]:
        batches, pipes = torch.randperm(ROWS).view(-1, BATCH).tolist(), []
        for number in range(self.count):
            ours, theirs = self.context.Pipe(duplex=False)
            self.context.Process(target=send, args=(batches[number :: self.count], theirs)).start()
            pipes.append(ours)
        for step in range(len(batches)):
            yield [torch.from_numpy(field) for field in pipes[step % self.count].recv()]


def send(batches: list[list[int]], pipe: Any) -> None:
    for rows in batches:
        batch = torch.utils.data.default_collate([NumberedImages()[row] for row in rows])
        pipe.send([field.numpy() for field in batch])


def main(kind: str, preload: bool, epochs: int, **settings: Any) -> list[float]:
    if preload:
        multiprocessing.set_forkserver_preload(["torch", "numpy.random", "datamod"])
    make = torch.utils.data.DataLoader if kind == "torch" else getattr(datamod, kind, None)
    began = time.perf_counter()
    if kind == "limit":
        loader = BareProcesses(**settings)
    elif kind == "DataModule":
        module = make(NumberedImages(), split={"val": 0}, batch_size=BATCH, **settings)
        loader = module.train_dataloader()
    else:
        loader = make(NumberedImages(), batch_size=BATCH, shuffle=True, **settings)
    waits = []
    for _ in range(epochs):
        batches = iter(loader)
        first = next(batches)
        waits.append(time.perf_counter() - began)
        images, rows = map(torch.cat, zip(first, *batches))
        expected = torch.arange(ROWS, dtype=torch.float32).view(-1, 1, 1).expand(-1, 28, 28)
        if sorted(rows.tolist()) != list(range(ROWS)) or not torch.equal(images, expected[rows]):
            raise SystemExit(f"{kind} with {settings} did not give every row once.")
        del batches, first
        began = time.perf_counter()
    return waits


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "This DataLoader will create")
    print(json.dumps(main(**json.loads(sys.argv[1]))))
