"""torch's loader, ours, and the limit."""

import multiprocessing
import socket
import struct
import time
from collections.abc import Iterable
from functools import partial
from importlib import import_module
from typing import Any

import numpy as np
import torch
from torch.utils import data

import datamod
from datamod.system.cpus import usable_cpus
from suite.contenders.feed import Contender, Feed, shuffled_batches
from suite.figures.results import AUTO, BARE, LIMIT, MODULE, TORCH, workers_label
from suite.workloads.limits import Fill
from suite.workloads.workload import Workload

MODULE_WORKERS = (0, 1, 2, AUTO)
_SLOTS = 3  # for each worker: two batches under way, and one with the consumer
_TASK = struct.Struct("ii")  # a slot, and the number of rows in it


def torch_settings(load: Workload, workers: int) -> dict[str, Any]:
    return {
        "batch_size": load.batch_size,
        "shuffle": True,
        "num_workers": workers,
        "persistent_workers": workers > 0,
        "collate_fn": load.collate,
    }


def like_torch(load: Workload, kind: Any, workers: int) -> Feed:
    return Feed(load, kind(load.dataset, **torch_settings(load, workers)))


def torchs(load: Workload) -> list[Contender]:
    def start(dataset: Any, workers: int) -> Feed:
        return Feed(load, data.DataLoader(dataset, **torch_settings(load, workers)))

    return [
        Contender(TORCH, f"{workers_label(n)}, {name}".strip(", "), partial(start, rows, n), rows)
        for name, rows in (load.variants or {"": load.dataset}).items()
        for n in load.torch_workers
    ]


def ours(load: Workload) -> list[Contender]:
    modules = [
        Contender(MODULE, workers_label(n), partial(module, load, n)) for n in MODULE_WORKERS
    ]
    if load.module and not load.module["dataset"]["cache"]:
        setting = f"{workers_label(load.workers)}, without the extra jpeg"
        modules.append(Contender(MODULE, setting, partial(_with_pillow_alone, load)))
    drop_in = Contender(BARE, workers_label(load.workers), partial(bare, load))
    return [drop_in, *modules] if load.has_peers else modules


def bare(load: Workload) -> Feed:
    settings = torch_settings(load, load.workers) | {"collate_fn": load.our_collate}
    loader = datamod.DataLoader(_our_dataset(load), **settings)
    return Feed(load, loader, loader.close)


def module(load: Workload, workers: int | str) -> Feed:
    given = load.module or {"dataset": _our_dataset(load), "collate": load.our_collate}
    settings = {"split": {"val": 0}, "batch_size": load.batch_size, "num_workers": workers}
    loader = datamod.DataModule(**given, **settings).train_dataloader()
    return Feed(load, loader, loader.close)


def _with_pillow_alone(load: Workload) -> Feed:
    import_module("datamod.datasets.images.quick_jpeg").simplejpeg = None  # in this process only
    return module(load, load.workers)


def limit(load: Workload) -> Contender:
    cores = usable_cpus() if load.workers else 1
    setting = "1 core" if cores == 1 else f"{cores} cores"
    return Contender(LIMIT, setting, partial(BareLoop, load, cores))


class BareLoop(Feed):
    """On several cores, each process makes its share of the batches and delivers nothing."""

    def __init__(self, load: Workload, cores: int) -> None:
        self._fill, self._cores, self._pool = load.limit(load.batch_size), cores, None
        if cores > 1:
            self._pool = multiprocessing.get_context("fork").Pool(cores, _adopt, [self._fill])
        super().__init__(load, None, self._pool.terminate if self._pool else None)
        self.time()  # checking its batches does not warm the pool

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        return map(self._fill, shuffled_batches(len(self.load), self.load.batch_size)[:steps])

    def time(self, steps: int | None = None) -> tuple[int, float]:
        if self._pool is None:
            return super().time(steps)
        began = time.perf_counter()
        shares = np.array_split(np.random.default_rng().permutation(len(self.load)), self._cores)
        self._pool.map(partial(_fill_all, batch_size=self.load.batch_size), shares, chunksize=1)
        return len(self.load), time.perf_counter() - began


class BareHandOver(Feed):
    """The bare loop in workers that hand each batch over, in order and two ahead as torch's do.

    It knows the one layout of an opaque dataset's batches, and has no seed, checks or recovery.
    """

    def __init__(self, load: Workload) -> None:
        shape = load.workers * _SLOTS, load.batch_size
        self._rows = torch.empty(shape, dtype=torch.int64).share_memory_().numpy()
        self._samples = torch.empty(*shape, *load.dataset[0][0].shape).share_memory_().numpy()
        self._pipes = [socket.socketpair() for _ in range(load.workers)]
        fork = multiprocessing.get_context("fork")
        workers = [fork.Process(target=self._serve, args=[end]) for _, end in self._pipes]
        super().__init__(load, None, lambda: [worker.kill() for worker in workers])
        for worker in workers:
            worker.start()

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        batches = shuffled_batches(len(self.load), self.load.batch_size)[:steps]
        ends, ahead = [end for end, _ in self._pipes], 2 * len(self._pipes)
        for step in range(len(batches) + ahead):
            end, done = ends[step % len(ends)], step - ahead
            if done >= 0:
                slot, count = _TASK.unpack(end.recv(_TASK.size))
                batch = self._samples[slot, :count], self._rows[slot, :count]
            if step < len(batches):
                slot, count = step % len(self._rows), len(batches[step])
                self._rows[slot, :count] = batches[step]
                end.send(_TASK.pack(slot, count))
            if done >= 0:
                yield list(map(torch.from_numpy, batch))

    def _serve(self, end: socket.socket) -> None:
        torch.set_num_threads(1)
        for parents, _ in self._pipes:
            parents.close()  # so that this worker ends with its parent
        dataset, slots = self.load.dataset, torch.from_numpy(self._samples).unbind()
        while task := end.recv(_TASK.size):
            slot, count = _TASK.unpack(task)
            rows = self._rows[slot, :count]
            samples, rows[:] = zip(*[dataset[row] for row in rows.tolist()])
            torch.stack(samples, out=slots[slot][:count])
            end.send(task)
            del samples


def _adopt(fill: Fill) -> None:
    global _worker_fill
    _worker_fill = fill
    torch.set_num_threads(1)


def _fill_all(rows: np.ndarray, batch_size: int) -> None:
    for start in range(0, len(rows), batch_size):
        _worker_fill(rows[start : start + batch_size])


def _our_dataset(load: Workload) -> Any:
    return load.dataset if load.our_dataset is None else load.our_dataset
