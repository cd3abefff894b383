"""One row over several batch sizes. Each size gives some named figures, or pairs of them."""

import math
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from importlib import import_module
from operator import truediv
from statistics import median
from typing import Any

import torch
from torch import nn
from torch.utils import data

import datamod
from datamod.system.cpus import usable_cpus
from suite.contenders import basic
from suite.contenders.feed import Feed
from suite.contenders.peers import index_loops
from suite.figures.results import AUTO
from suite.isolated import IsolatedFeed
from suite.timing import settle
from suite.workloads import catalog, in_memory, limits
from suite.workloads.workload import Workload

Starts = dict[str, Callable[[], Feed]]
Figures = dict[str, float | tuple[float, float]]
_TURN = 0.2  # seconds: shorter epochs are repeated within a turn
_BATCHES = 6  # in an epoch at least, or its first and last would count for too much
_SOURCES = {"large_inline": "large", "auto": "jpeg", "step": "jpeg"}
# The rows that loaders.py has at a scale of 1, and those that are enough here.
_ROWS = {"small": (30_000, 4096), "inline": (30_000, 4096), "large": (4096, 1024)}
_ROWS |= dict.fromkeys(["jpeg", "cached"], (512, 512))
_PHOTOS_FOR_AUTO = 2400
_CAMERA_PHOTOS = 32  # in an epoch at least. With no workers, one batch is as good as several
_LONG_TURN = 4  # seconds: a turn at camera photos that takes so long is not repeated
_KILOBYTES = (1, 4, 16, 64, 75, 256, 1024, 4096)  # of a sample; 75 is 3×80×80 float32
_LARGEST_BATCH = 128 * 1024  # in kilobytes, which bounds the time and the memory of a sweep
_SWEEP_TURN = 0.04


def measure(name: str, sizes: list[int], scale: float, photos: str, rounds: int) -> list[Any]:
    torch.set_num_threads(1)  # only here; the contenders have torch's default
    import_module("datamod.integrations.lightning.datamodule")  # once for all contenders
    if name in ("tensor_sizes", "numpy_sizes"):
        return [_sample_sizes(size, scale, rounds, name == "numpy_sizes") for size in sizes]
    if name in ("camera", "camera_cached"):
        return [_camera(photos, size, scale, rounds, name == "camera_cached") for size in sizes]
    source, cell = _SOURCES.get(name, name), {"auto": _auto, "step": _step}.get(name, _speeds)
    usual, enough = _ROWS.get(source, (1, 0))
    found = []
    for size in sizes:
        rows = _PHOTOS_FOR_AUTO if name == "auto" else max(enough, _BATCHES * size)
        load = catalog.make(source, scale * (rows / usual if enough else 1), photos)
        workers = 0 if name == "large_inline" else load.workers
        found.append(cell(replace(load, batch_size=size, workers=workers), rounds))
    return found


def _speeds(load: Workload, rounds: int) -> Figures:
    """Ours is the slower of `DataLoader` and the seeded DataModule."""
    counts = {load.workers} if load.module else {0, load.workers}
    theirs: Starts = {
        f"torch {n}": partial(basic.like_torch, load, data.DataLoader, n) for n in counts
    }
    ours: Starts = {"seeded": partial(basic.module, load, load.workers)}
    if not load.module:
        ours["bare"] = partial(basic.bare, load)
    loops: Starts = {"limit": basic.limit(load).start}
    if isinstance(load.dataset, in_memory.Opaque) and not load.workers:
        loops["seeded limit"] = _seeded_limit(load)
    if load.workers and getattr(load.limit, "func", None) is limits.stack:
        loops["hand-over"] = partial(basic.BareHandOver, load)
    if isinstance(load.dataset, data.TensorDataset):
        loops["loop"] = index_loops(load)["index_select"]
        loops["one thread"] = partial(_on_one_thread, loops["loop"])
    turns = _in_turns(theirs | ours | loops, rounds, partial(Feed.rate, seconds=_TURN))
    peer = f"torch {load.workers}"

    def slower_against(other: str) -> float:
        return min(_ratio(turns, name, other) for name in ours)

    figures: Figures = {"against torch": (slower_against(peer), _ratio(turns, "limit", peer))}
    if "seeded limit" in turns:
        figures["without a seed"] = _ratio(turns, "bare", peer)
        figures["the bare loop with a seed"] = _ratio(turns, "seeded limit", peer)
    if "hand-over" in turns:
        figures["the bare loop with a hand-over"] = _ratio(turns, "hand-over", peer)
    if len(theirs) > 1:
        figures["against torch's best worker count"] = min(map(slower_against, theirs))
    if "loop" in turns:
        figures["against `index_select`"] = slower_against("loop")
        figures["the same on one thread"] = slower_against("one thread")
    return figures


def _ratio(rates: dict[str, list[float]], name: str, other: str) -> float:
    """The median of the rounds' ratios, from which a drift in the machine's speed cancels out."""
    return median(map(truediv, rates[name], rates[other]))


def _camera(photos: str, size: int, scale: float, rounds: int, cache: bool) -> Figures:
    from suite.workloads.photos import camera  # it needs torchvision

    load = replace(camera(photos, max(size, round(_CAMERA_PHOTOS * scale)), cache), batch_size=size)
    starts: Starts = {
        "torch": partial(basic.like_torch, load, data.DataLoader, 0),
        "module": partial(_warm_module if cache else basic.module, load, 0),
        "limit": basic.limit(load).start,
    }
    turns = _in_turns(starts, rounds, partial(Feed.rate, seconds=_TURN), _LONG_TURN)
    peer, ours, limit = map(median, turns.values())
    return {"against torch": (ours / peer, limit / peer)}


def _warm_module(load: Workload, workers: int) -> Feed:
    """As the bare loop is warmed. A cache's first epoch can be long, and would then be its last."""
    feed = basic.module(load, workers)
    feed.time()
    return feed


def _sample_sizes(batch_size: int, scale: float, rounds: int, as_numpy: bool) -> Figures:
    """Against torch with no workers: the slower of a seeded `DataLoader` and the DataModule."""
    figures: Figures = {}
    for kilobytes in _KILOBYTES:
        if kilobytes * batch_size > _LARGEST_BATCH * scale:
            break
        enough = round(scale * min(_ROWS["inline"][1], _LARGEST_BATCH // kilobytes))
        load = in_memory.of_size(
            kilobytes, max(enough, _BATCHES * batch_size), batch_size, as_numpy
        )
        starts: Starts = {
            "torch": partial(basic.like_torch, load, data.DataLoader, 0),
            "loader": partial(basic.like_torch, load, partial(datamod.DataLoader, seed=0), 0),
            "module": partial(basic.module, load, 0),
            "limit": _seeded_limit(load),
        }
        turns = _in_turns(starts, rounds, partial(Feed.rate, seconds=_SWEEP_TURN))
        slower = min(_ratio(turns, name, "torch") for name in ("loader", "module"))
        figures[f"{kilobytes:,} KiB"] = slower, _ratio(turns, "limit", "torch")
    return figures


def _seeded_limit(load: Workload) -> Callable[[], Feed]:
    return basic.limit(replace(load, limit=partial(limits.seeded, load.limit))).start


def _on_one_thread(start: Callable[[], Feed]) -> Feed:
    torch.set_num_threads(1)
    return start()


def _auto(load: Workload, rounds: int) -> Figures:
    """First epochs, so each turn has a new loader."""
    turns: dict[Any, list[float]] = {AUTO: [], usable_cpus(): []}
    for _ in range(rounds):
        for workers, rates in turns.items():
            with closing(IsolatedFeed(partial(basic.module, load, workers))) as feed:
                rates.append(feed.rate())
    auto, fixed = map(median, turns.values())
    return {"against a worker for each CPU": auto / fixed}


def _step(load: Workload, rounds: int) -> Figures:
    starts: Starts = {
        "torch": partial(basic.like_torch, load, data.DataLoader, load.workers),
        "datamod": partial(basic.module, load, load.workers),
    }
    figures: Figures = {}
    for name, turns in _in_turns(starts, rounds, _train).items():
        step, waited = map(median, zip(*turns))
        figures[name] = step, waited
    return figures


def _train(feed: Feed) -> tuple[float, float]:
    """Milliseconds for each step of an epoch of a small network, and those inside `next()`."""
    torch.set_num_threads(1)  # more would fight the workers, as a GPU's step does not
    layers = [nn.Conv2d(3, 32, 8, 8), nn.ReLU(), nn.Conv2d(32, 64, 3, 2), nn.ReLU()]
    model = nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, 1000))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    began, waited, batches = time.perf_counter(), 0.0, iter(feed.loader)
    for _ in range(feed.load.steps):
        asked = time.perf_counter()
        batch = next(batches)
        waited += time.perf_counter() - asked
        images, labels = batch.values() if isinstance(batch, dict) else batch
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images), labels).backward()
        optimizer.step()
    return 1e3 * (time.perf_counter() - began) / feed.load.steps, 1e3 * waited / feed.load.steps


def _in_turns(
    starts: Starts, rounds: int, turn: Callable[[Feed], Any], long: float = math.inf
) -> dict[str, list[Any]]:
    """What `turn` gives for each contender, after one that warms it up.

    A turn of over `long` seconds needs no warming up, and is that contender's last.
    """
    with ExitStack() as stack:
        feeds = {n: stack.enter_context(closing(IsolatedFeed(s))) for n, s in starts.items()}
        found: dict[str, list[Any]] = {name: [] for name in starts}
        for _ in range(rounds + 1):
            for name, feed in list(feeds.items()):
                settle()
                began = time.perf_counter()
                found[name].append(feed.call(turn))
                if time.perf_counter() - began > long:
                    del feeds[name]
    return {name: turns[1:] or turns for name, turns in found.items()}
