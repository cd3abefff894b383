"""The memory of a loader and its workers, and their CPU while they wait. Linux only."""

import os
from contextlib import closing, suppress
from pathlib import Path

import psutil
from torch.utils import data

import datamod
from suite.contenders.basic import like_torch, module
from suite.timing import busy_cores, settle
from suite.workloads import catalog

_SHARED = ("/dev/shm/", "/memfd:")


def measure(name: str, scale: float, workers: int, ours: bool) -> dict[str, float]:
    """Megabytes after a warm-up, while the consumer pauses and every worker has prefetched."""
    datamod.DataModule  # noqa: B018 - both sides import the same, so only the loaders differ
    load = catalog.make(name, scale)
    feed = module(load, workers) if ours else like_torch(load, data.DataLoader, workers)
    with closing(feed):
        batches = iter(feed.epoch())
        for _ in range(min(load.steps // 4 + 1, 3 * workers)):
            _held = next(batches)
        settle()
        idle = busy_cores(min(scale, 1), own=False)
        family = [psutil.Process(), *psutil.Process().children(recursive=True)]
        pss = sum(process.memory_full_info().pss for process in family)
        return {"pss": pss / 1e6, "unmapped": _unmapped_bytes(family) / 1e6, "idle": idle}


def _unmapped_bytes(processes: list[psutil.Process]) -> int:
    """Shared memory that is open but mapped by no one, as batches in a queue are. PSS omits it."""
    sizes, mapped = {}, set()
    for process in processes:
        folder = Path(f"/proc/{process.pid}")
        lines = (folder / "maps").read_text().splitlines()
        mapped |= {int(line.split()[4]) for line in lines if any(s in line for s in _SHARED)}
        for link in (folder / "fd").iterdir():
            with suppress(FileNotFoundError):
                if os.readlink(link).startswith(_SHARED):
                    sizes[link.stat().st_ino] = link.stat().st_blocks * 512
    return sum(size for inode, size in sizes.items() if inode not in mapped)
