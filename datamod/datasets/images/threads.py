"""Reading many files at once."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar

Result = TypeVar("Result")
_CHUNK = 32
_MAX_THREADS = 16  # each holds a whole image, and the GIL leaves little for more


def read_each(read: Callable[[str], Result], paths: Sequence[str], title: str) -> Iterator[Result]:
    """What `read` gives for each path, in order. `title` is the progress bar's."""

    def read_chunk(start: int) -> list[Result]:
        return [read(paths[row]) for row in range(start, min(start + _CHUNK, len(paths)))]

    pool = ThreadPoolExecutor(min(usable_cpus(), _MAX_THREADS))
    try:
        with progress_bar(title, len(paths)) as advance:
            for results in pool.map(read_chunk, range(0, len(paths), _CHUNK)):
                yield from results
                advance(len(results))
    finally:
        pool.shutdown(cancel_futures=True)
