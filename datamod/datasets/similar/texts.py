"""Finds near-duplicate texts: those that share most word 3-grams ("runs"), boilerplate aside."""

import json
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from datamod.aliases import Cell
from datamod.datasets.fields.tokens.words import split_words
from datamod.datasets.similar.search import COLUMNS, Clusters, near_pairs
from datamod.indices import Indices
from datamod.randomness.permutations import random_bits
from datamod.randomness.seeding import derive
from datamod.sources.ragged import Ragged

if TYPE_CHECKING:
    from scipy.sparse import csr_array

_WORD_RUN, _LETTER_RUN = 3, 16  # the n of the n-grams: for words, and for character-level ids
# Ids that are all below this are bytes, characters or bases. Unrelated rows share their short runs.
_LETTERS = 512
_LEAST_SHARE = 0.5  # the least Jaccard similarity of near copies
_FEWEST_RUNS = 8  # the fewest runs that near copies share
_FEWEST_EQUAL = 8  # of 32 MinHash values; at `_LEAST_SHARE`, 16 are equal on average
_USES = 8, 50  # a run is common if over 5% of the texts have it, within these bounds
_BAND = 8  # common runs are judged in bands of frequency, each this factor wide
_AT_ONCE = 1 << 12  # texts
_INSTRUCTING = ("system", "developer")


def word_runs(cells: Iterable[Cell]) -> Ragged:
    """For each text, conversation or list of ids, a hash of the run that starts at each word."""
    remaining = iter(cells)
    return joined(map(_runs, iter(lambda: list(islice(remaining, _AT_ONCE)), [])))


def joined(pieces: Iterable[Ragged]) -> Ragged:
    """The rows of all pieces, end to end."""
    values, lengths = zip(*((each.values, each.lengths) for each in pieces))
    return Ragged.from_flat(np.concatenate(values), np.concatenate(lengths))


def _runs(cells: list[Cell]) -> Ragged:
    texts = pa.array([" ".join(_strings(cell)) for cell in cells], pa.large_string())
    codes, lengths, words = split_words(texts, True, None, on_all_cores=False)
    is_word = np.array([any(map(str.isalnum, word)) for word in words])[codes]
    hashes = np.array([derive(word) for word in words], np.uint64)[codes[is_word]]
    owners = np.arange(len(cells)).repeat(lengths)[is_word]
    is_letter = np.array([len(w) < 4 and w.isdecimal() and int(w) < _LETTERS for w in words], bool)
    has_words = np.bincount(owners, ~is_letter[codes[is_word]], len(cells)) > 0
    run_lengths = np.where(has_words, _WORD_RUN, _LETTER_RUN)[owners]
    runs = random_bits(0, hashes)
    for step in range(1, run_lengths.max(initial=0)):
        longer = runs.copy()
        longer[:-step] += hashes[step:] * (owners[step:] == owners[:-step])
        runs = np.where(step < run_lengths, random_bits(0, longer), runs)
    return Ragged.from_flat((runs >> 2).astype(np.int64), np.bincount(owners, minlength=len(cells)))


def _strings(cell: Cell) -> Iterator[str]:
    """The texts and ids in a cell, without a conversation's roles and system prompts."""
    if isinstance(cell, str) and cell.startswith("[{"):  # messages, as a CSV file has them
        with suppress(ValueError, RecursionError):
            cell = json.loads(cell)
    if isinstance(cell, str):
        yield cell
    elif isinstance(cell, Mapping):
        if cell.get("role", cell.get("from")) not in _INSTRUCTING:
            yield from _strings([cell[key] for key in sorted(cell) if key not in ("role", "from")])
    elif isinstance(cell, list | tuple):
        for each in cell:
            yield from [str(each)] if type(each) is int else _strings(each)
    elif hasattr(cell, "tolist"):
        yield from _strings(cell.tolist())


def cluster_texts(runs: Ragged) -> Clusters:
    """The clusters of texts, from their `word_runs`."""
    from scipy.sparse import csr_array

    starts = np.r_[0, runs.lengths.cumsum()]
    marks = np.ones(starts[-1], bool)
    texts = csr_array((marks, runs.values, starts), (len(runs), 1 << 62))  # a column for each run

    def link(rows: Indices) -> tuple[Indices, Indices]:
        own = texts[rows]
        own.data = ~_is_boilerplate(own)
        own.eliminate_zeros()
        own.sum_duplicates()
        telling = np.flatnonzero(np.diff(own.indptr) >= _FEWEST_RUNS)
        return telling, _near(own[telling])

    sums = np.r_[0, np.cumsum(runs.values)]  # overflow is fine: the sums are hashes
    return Clusters.of(np.diff(sums[starts]), link)


def _is_boilerplate(texts: "csr_array") -> np.ndarray:
    """Whether each stored entry of the matrix is boilerplate. A row's runs are in word order.

    A prompt's runs are common, and so are those of a text in many versions. But a prompt stands
    beside passages of rarer runs, whereas versions differ by a word here and there.
    """
    size, distinct = texts.shape[0], texts.copy()
    distinct.sum_duplicates()
    least, ordered = int(np.clip(size // 20, *_USES)), np.sort(distinct.indices)
    repeated = ordered[least:][ordered[least:] == ordered[:-least]]
    common, uses = np.unique(repeated, return_counts=True)
    del distinct, ordered, repeated
    places = common.searchsorted(texts.indices)
    places[np.append(common, -1)[places] != texts.indices] = len(common)
    uses = np.append(uses + least, 0)  # the last stands for all other runs
    found = uses > 0.9 * size
    while least < uses.max():
        has_passage = _has_passage((uses <= least // 2)[places], texts.indptr)
        beside = np.bincount(places[has_passage.repeat(np.diff(texts.indptr))], None, len(uses))
        found |= (least < uses) & (uses <= _BAND * least) & (4 * beside >= uses)
        least *= _BAND
    return found[places]


def _has_passage(is_rare: np.ndarray, bounds: Indices) -> np.ndarray:
    """For each text, whether most of its rare runs lie in long stretches."""
    goes_on = np.r_[False, is_rare[1:] & is_rare[:-1], False]
    goes_on[bounds] = False
    starts = np.flatnonzero(is_rare & ~goes_on[:-1])
    lengths = np.flatnonzero(is_rare & ~goes_on[1:]) + 1 - starts
    votes = np.where(lengths >= _FEWEST_RUNS, lengths, -lengths)
    return np.bincount(bounds.searchsorted(starts, "right") - 1, votes, len(bounds) - 1) > 0


def _near(texts: "csr_array") -> Indices:
    """Pairs of near texts: candidates by MinHash, confirmed by their exact Jaccard similarity."""
    from rensa import RMinHash

    sizes = np.diff(texts.indptr)
    signatures = np.empty((len(sizes), COLUMNS), "<u4")
    for start in range(0, len(sizes), _AT_ONCE):
        some = texts[start : start + _AT_ONCE]
        flat = some.indices.astype(np.uint64), some.indptr.astype(np.uint64)
        digests = RMinHash.digest_matrix_from_flat_token_hashes(*flat, COLUMNS, 0)
        signatures[start : start + _AT_ONCE] = digests.to_rows()

    def may_be_near(ones: np.ndarray, others: np.ndarray) -> np.ndarray:
        return np.count_nonzero(ones == others, axis=1) >= _FEWEST_EQUAL

    def are_near(ones: Indices, others: Indices) -> np.ndarray:
        both = np.diff(texts[ones].multiply(texts[others]).indptr)
        either = sizes[ones] + sizes[others] - both
        return (both >= _FEWEST_RUNS) & (both >= _LEAST_SHARE * either)

    return near_pairs(signatures, len(sizes), may_be_near, are_near)
