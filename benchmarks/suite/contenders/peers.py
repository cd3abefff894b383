"""The other loaders, each in the few settings that its own docs advise trying."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from importlib import import_module
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils import data

from suite.contenders.basic import like_torch
from suite.contenders.feed import Contender, Feed, Setups, as_tensors
from suite.figures.results import workers_label
from suite.workloads.workload import Workload


class Peer(NamedTuple):
    family: str
    package: str
    settings: Callable[[Workload], Setups]
    arrays_only: bool = False


def peers(load: Workload) -> tuple[list[Contender], list[str]]:
    """Those that are installed, and a line for each that is not."""
    if not load.has_peers:
        return [], []
    found, missing = [], []
    for family, package, settings, arrays_only in PEERS:
        if arrays_only and not isinstance(load.dataset, data.TensorDataset):
            continue
        try:
            import_module(package)
        except ImportError:
            missing.append(f"{family} is missing: pip install {package}")
        else:
            found += [Contender(family, name, start) for name, start in settings(load).items()]
    return found, missing


def _torchdata(load: Workload) -> Setups:
    from torchdata.stateful_dataloader import StatefulDataLoader

    start = partial(like_torch, load, StatefulDataLoader)
    return {workers_label(count): partial(start, count) for count in load.torch_workers}


def _spdl(load: Workload) -> Setups:
    from suite.contenders.spdl_pipelines import settings

    return settings(load)


def _grain(load: Workload) -> Setups:
    # Its docs advise no threads for data in memory, and processes for work that holds the GIL.
    choices = {"no threads": (0, 0)} if 0 in load.torch_workers else {}
    if any(load.torch_workers):
        choices |= {"2 threads": (2, 0), "2 workers": (0, 2)}
    return {name: partial(Grain, load, *choice) for name, choice in choices.items()}


class Grain(Feed):
    """One endless iterator, which is how Grain keeps its workers between epochs."""

    def __init__(self, load: Workload, threads: int, workers: int) -> None:
        import grain
        from absl import flags

        flags.FLAGS.mark_as_parsed()
        if load.numpy_dataset is None:
            rows = grain.MapDataset.source(load.dataset).map(_as_numpy)
        else:
            rows = grain.MapDataset.source(load.numpy_dataset)
        rows, reading = rows.shuffle(seed=0), grain.ReadOptions(threads, threads)
        batching = {"batch_size": load.batch_size, "batch_fn": load.numpy_collate}
        if workers and len(load) % (load.batch_size * workers) == 0:
            # As the last step it stacks straight into shared memory, but ignores an epoch's end.
            stream = rows.repeat().to_iter_dataset(reading).batch(**batching)
        else:
            stream = rows.batch(**batching).repeat().to_iter_dataset(reading)
        if workers:
            options = grain.MultiprocessingOptions(workers, per_worker_buffer_size=1)
            stream = stream.mp_prefetch(options, worker_init_fn=_use_one_thread)
        iterator = iter(stream)
        self._first = iterator.get_state()
        self._ahead = threads + 4 * workers  # the batches that it holds ready, as measured
        super().__init__(load, iterator, iterator.close)

    def epoch(self, steps: int | None = None) -> Iterable[Any]:
        if steps is None:
            self.loader.set_state(self._first)
        return map(as_tensors, islice(self.loader, steps or self.load.steps))

    def time(self, steps: int | None = None) -> tuple[int, float]:
        if self._ahead:
            super().time(self._ahead)  # these were made while the clock was stopped
        return super().time(steps or self.load.steps)


def _as_numpy(sample: tuple[torch.Tensor, int]) -> tuple[np.ndarray, int]:
    return sample[0].numpy(), sample[1]


def _use_one_thread(index: int, count: int) -> None:
    torch.set_num_threads(1)  # as torch does in its own workers


def _tensordict(load: Workload) -> Setups:
    from tensordict import TensorDict

    images, labels = load.dataset.tensors
    table = TensorDict({"image": images, "label": labels}, batch_size=[len(load)])
    loader = data.DataLoader(table, load.batch_size, shuffle=True, collate_fn=lambda batch: batch)
    return {
        "in a DataLoader": partial(Feed, load, loader),
        "indexed": partial(Feed, load, _IndexLoop(load, table.__getitem__)),
    }


def index_loops(load: Workload) -> Setups:
    x, y = load.dataset.tensors
    ways = {
        "x[rows]": lambda rows: (x[rows], y[rows]),
        "index_select": lambda rows: (x.index_select(0, rows), y.index_select(0, rows)),
    }
    return {name: partial(Feed, load, _IndexLoop(load, take)) for name, take in ways.items()}


class _IndexLoop:
    def __init__(self, load: Workload, take: Callable[[torch.Tensor], Any]) -> None:
        self._load, self._take = load, take

    def __iter__(self) -> Iterator[Any]:
        return map(self._take, torch.randperm(len(self._load)).split(self._load.batch_size))


PEERS = [
    Peer("torchdata", "torchdata", _torchdata),
    Peer("SPDL", "spdl", _spdl),
    Peer("Grain", "grain", _grain),
    Peer("TensorDict", "tensordict", _tensordict, arrays_only=True),
    Peer("index loop", "torch", index_loops, arrays_only=True),
]
