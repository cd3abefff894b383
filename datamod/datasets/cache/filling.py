"""Fills a cache entry chunk by chunk on all cores, in bounded memory."""

from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import TypeVar

import numpy as np

from datamod.datasets.cache.entries import Draft
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar
from datamod.system.threads import in_order

Chunk = TypeVar("Chunk")


def fill_in_order(
    draft: Draft,
    work: Callable[[Chunk], Mapping[str, np.ndarray]],
    chunks: Iterable[tuple[Chunk, float]],
    title: str,
    total: float,
) -> None:
    """Appends the arrays that `work` makes of each chunk to the draft, in the chunks' order.

    Each chunk comes with its part of `total`, for the progress bar. `work` runs on threads, so it
    should spend its time outside the GIL, as tokenizers do. The threads end before any worker is
    forked.
    """
    results = in_order(lambda each: work(each[0]), chunks, usable_cpus())
    with closing(results), progress_bar(title, total) as advance:
        for (_, amount), arrays in results:
            for name, rows in arrays.items():
                draft.append(name, rows)
            advance(amount)
