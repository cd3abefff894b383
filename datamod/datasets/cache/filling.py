"""Filling an entry on all cores, in memory that does not grow with it."""

from collections import deque
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

import numpy as np

from datamod.datasets.cache.entries import Draft
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar

Chunk = TypeVar("Chunk")
_AHEAD = 8  # chunks for each thread, to keep it busy while more are being read


def fill_in_order(
    draft: Draft,
    work: Callable[[Chunk], Mapping[str, np.ndarray]],
    chunks: Iterable[tuple[Chunk, float]],
    title: str,
    total: float,
) -> None:
    """Appends the arrays that `work` makes of each chunk to those of their names, in order.

    Each chunk comes with its part of `total`, for the progress bar. `work` runs on threads, so it
    should spend its time outside the GIL, as tokenizers do. They end before any worker is forked.
    """
    threads = usable_cpus()
    waiting: deque[tuple[Future[Mapping[str, np.ndarray]], float]] = deque()
    with ThreadPoolExecutor(threads) as pool, progress_bar(title, total) as advance:

        def write(leaving: int) -> None:
            while len(waiting) > leaving:
                future, amount = waiting.popleft()
                for name, rows in future.result().items():
                    draft.append(name, rows)
                advance(amount)

        try:
            for chunk, amount in chunks:
                waiting.append((pool.submit(work, chunk), amount))
                write(leaving=_AHEAD * threads)
            write(leaving=0)
        finally:
            pool.shutdown(cancel_futures=True)
