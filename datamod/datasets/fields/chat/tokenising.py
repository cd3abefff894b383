"""Turning rendered conversations into token ids and labels, a block of rows at a time."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from operator import itemgetter
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.datasets.fields.chat.answers import Written
from datamod.indices import Indices
from datamod.sources.ragged import spans

if TYPE_CHECKING:
    from tokenizers import Encoding

Encode = Callable[[list[str]], list["Encoding"]]
_BLOCK_CHARACTERS = 1 << 20


class TrainedTokens(NamedTuple):
    """Some rows' tokens end to end, and which of them are trained on."""

    ids: np.ndarray
    is_trained: np.ndarray
    lengths: Indices


class CutRows(NamedTuple):
    """Some rows' tokens after truncation, with counts and the rows that have no target."""

    arrays: dict[str, np.ndarray]  # `input_ids` and `labels` as a loss takes them, and `lengths`
    counts: Counter[str]
    longest: int
    untrained: Indices
    cut_to_nothing: Indices


def samples_of_blocks(
    given: Iterable[TrainedTokens], max_length: int | None, ends_at_targets: bool = False
) -> CutRows:
    """The rows, cut to `max_length`. With `ends_at_targets`, a cut row ends at a target."""
    ids, is_trained, lengths = map(np.concatenate, zip(*given))
    starts = lengths.cumsum() - lengths
    is_trained[starts[lengths > 0]] = False  # a first token cannot be predicted
    kept = np.minimum(lengths, max_length) if max_length else lengths
    places = np.flatnonzero(is_trained)
    before = np.searchsorted(places, starts)
    targets, kept_targets = (np.searchsorted(places, starts + n) - before for n in (lengths, kept))
    is_cut_to_nothing = (targets > 0) & (kept_targets == 0)
    if ends_at_targets:
        ends = np.r_[0, places + 1][before + kept_targets]
        kept = np.where(kept < lengths, np.maximum(ends - starts, 0), kept)
    found = {
        "tokens": lengths,
        "targets": targets,
        "cut_rows": kept < lengths,
        "cut_tokens": lengths - kept,
        "cut_targets": targets - kept_targets,
        "cut_to_no_target": is_cut_to_nothing,
    }
    if max_length:
        ids, is_trained = ids[places := spans(starts, kept)], is_trained[places]
    ids = ids.astype(np.int64)
    return CutRows(
        {"input_ids": ids, "labels": np.where(is_trained, ids, IGNORED), "lengths": kept},
        Counter({name: int(values.sum()) for name, values in found.items()}),
        int(lengths.max(initial=0)),
        np.flatnonzero(targets == 0),
        np.flatnonzero(is_cut_to_nothing),
    )


def blocks(rows: Iterator[Written], encode: Encode, added: set[int]) -> Iterator[TrainedTokens]:
    """Tokenises the rows in blocks. `added` are the ids of special and other added tokens."""
    waiting, size = [], 0
    for row in rows:
        waiting.append(row)
        if (size := size + len(row.text) + 64) >= _BLOCK_CHARACTERS:
            yield _block(waiting, encode, added)
            waiting, size = [], 0
    if waiting:
        yield _block(waiting, encode, added)


def _block(rows: list[Written], encode: Encode, added: set[int]) -> TrainedTokens:
    """Tokenises the rows. A token is trained on if any of its characters is in a span."""
    encodings = encode([row.text for row in rows])
    lengths = np.fromiter(map(len, encodings), np.int64, len(rows))
    ids, is_trained, at = np.empty(lengths.sum(), np.int32), np.zeros(lengths.sum(), bool), 0
    for row, encoding in zip(rows, encodings):
        own, offsets = encoding.ids, encoding.offsets
        ids[at : at + len(own)] = own
        for start, end in row.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            stop = bisect_left(offsets, end, key=itemgetter(0))
            if first < stop and offsets[first][0] < start and own[first] in added:
                first += 1  # skip a heading's token that absorbs the spaces after it
            is_trained[at + first : at + stop] = True
        at += len(own)
    return TrainedTokens(ids, is_trained, lengths)
