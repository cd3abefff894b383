"""Running a tokenizer over many texts, in runs of bounded size and on several threads."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from typing import TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.fields.tokens.tokenizer import TextTokenizer
from datamod.indices import Indices
from datamod.system.cpus import usable_cpus
from datamod.system.progress import progress_bar

Result = TypeVar("Result")
_RUN_BYTES = 1 << 17  # text in one run; tokenising it takes about 50 times as much memory


def are_filled(texts: pa.Array) -> np.ndarray:
    """Whether each text has more than white space."""
    is_blank = pc.or_(pc.utf8_is_space(texts), pc.equal(pc.binary_length(texts), 0))
    return ~is_blank.fill_null(True).to_numpy(zero_copy_only=False)


def text_runs(texts: pa.Array) -> Iterator[tuple[slice, float]]:
    """Runs of rows that are few enough to tokenise at once, each with its share of the work."""
    return _runs(text_sizes(texts), 1)


def text_sizes(texts: pa.Array) -> Indices:
    """The size of each text, in bytes."""
    return np.asarray(pc.binary_length(texts).fill_null(0), np.int64)


def _runs(sizes: Indices, scale: int) -> Iterator[tuple[slice, float]]:
    ends = np.r_[0, np.cumsum(sizes + 16)]
    cuts = np.searchsorted(ends, np.arange(0, ends[-1], _RUN_BYTES * scale)).tolist()
    for start, stop in pairwise(sorted({*cuts, len(sizes)})):
        yield slice(start, stop), (ends[stop] - ends[start]) / ends[-1]


def in_chunks(
    work: Callable[[pa.Array], Result], texts: pa.Array, on_all_cores: bool, scale: int = 1
) -> Iterator[Result]:
    """The results of `work` on each run of texts. Runs are `scale` times the usual size."""

    def run(rows: slice) -> Result:
        return work(texts[rows].cast(pa.large_string()).fill_null(""))

    return in_runs(run, text_sizes(texts), on_all_cores, scale)


def in_runs(
    work: Callable[[slice], Result], sizes: Indices, on_all_cores: bool, scale: int = 1
) -> Iterator[Result]:
    """As `in_chunks`, for rows of these sizes in bytes. `work` is told which rows to take."""
    runs = [rows for rows, _ in _runs(sizes, scale)]
    if not on_all_cores:
        yield from map(work, runs)
        return
    with ThreadPoolExecutor(usable_cpus()) as pool, progress_bar("Tokenising", len(sizes)) as move:
        for rows, result in zip(runs, pool.map(work, runs)):
            move(rows.stop - rows.start)
            yield result


def tokenised(
    tokenizer: TextTokenizer, texts: pa.Array, end_id: int | None = None
) -> tuple[np.ndarray, Indices]:
    """The ids of one run of texts end to end, and each one's length.

    With `end_id` the texts are documents: that token is appended unless a text already ends in it,
    and a blank text has no tokens. Call it inside `tokenizer.on_our_threads()`.
    """
    if end_id is None:
        return tokenizer.encode(texts.fill_null("").to_pylist())
    is_filled, lengths = are_filled(texts), np.zeros(len(texts), np.int64)
    ids, lengths[is_filled] = tokenizer.encode(texts.filter(is_filled).to_pylist())
    ends, is_open = lengths.cumsum(), lengths > 0
    is_open[is_open] = ids[ends[is_open] - 1] != end_id
    return np.insert(ids, ends[is_open], end_id), lengths + is_open
