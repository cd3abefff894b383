"""From written conversations to token ids and labels, a block at a time."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.datasets.fields.chat.answers import Written
from datamod.indices import Indices
from datamod.sources.ragged import spans

Arrays = dict[str, np.ndarray]
_BLOCK_CHARACTERS = 1 << 20


class Block(NamedTuple):
    """Some rows' tokens, end to end."""

    ids: np.ndarray
    is_trained: np.ndarray
    lengths: Indices


class Tally:
    """Cuts blocks to `max_length`, and counts what becomes of their rows."""

    def __init__(self, max_length: int | None) -> None:
        self.max_length = max_length
        self.counts: Counter[str] = Counter()
        self.highest, self.longest = 0, 0
        self.rows = self.usable = 0
        self.untrained: list[int] = []  # the rows that had no target even before the cut

    def arrays(self, block: Block) -> Arrays:
        """The ids and labels, as the int64 that a model's loss takes, and each row's length."""
        ids, is_trained, lengths = block
        starts = lengths.cumsum() - lengths
        is_trained[starts[lengths > 0]] = False  # nothing comes before a first token
        kept = np.minimum(lengths, self.max_length) if self.max_length else lengths
        before = np.r_[0, is_trained.cumsum()]
        targets, kept_targets = (before[starts + n] - before[starts] for n in (lengths, kept))
        found = {
            "tokens": lengths,
            "targets": targets,
            "cut_rows": kept < lengths,
            "cut_tokens": lengths - kept,
            "cut_targets": targets - kept_targets,
            "cut_to_no_target": (targets > 0) & (kept_targets == 0),
        }
        self.counts.update({name: int(values.sum()) for name, values in found.items()})
        self.highest = max(self.highest, int(ids.max(initial=0)))
        self.longest = max(self.longest, int(lengths.max(initial=0)))
        self.untrained += (self.rows + np.flatnonzero(targets == 0)).tolist()
        self.rows += len(lengths)
        self.usable += int(np.count_nonzero(kept_targets))
        places = spans(starts, kept)
        ids = ids[places].astype(np.int64)
        return {
            "input_ids": ids,
            "token_labels": np.where(is_trained[places], ids, IGNORED),
            "lengths": kept,
            "has_target": kept_targets > 0,
        }


def blocks(
    rows: Iterator[Written], encode: Callable[[list[str]], list[Any]], added: set[int]
) -> Iterator[Block]:
    """`added` are the ids of the tokens that were added to the tokenizer, such as special ones."""
    waiting, size = [], 0
    for row in rows:
        waiting.append(row)
        if (size := size + len(row.text) + 64) >= _BLOCK_CHARACTERS:
            yield _block(waiting, encode, added)
            waiting, size = [], 0
    if waiting:
        yield _block(waiting, encode, added)


def _block(rows: list[Written], encode: Callable[[list[str]], list[Any]], added: set[int]) -> Block:
    """A token is trained on if it has a character of a span."""
    encodings = encode([row.text for row in rows])
    lengths = np.fromiter(map(len, encodings), np.int64, len(rows))
    ids, is_trained, at = np.empty(lengths.sum(), np.int64), np.zeros(lengths.sum(), bool), 0
    for row, encoding in zip(rows, encodings):
        own, offsets = encoding.ids, encoding.offsets
        ids[at : at + len(own)] = own
        for start, end in row.spans:
            first = bisect_right(offsets, start, key=itemgetter(1))
            stop = bisect_left(offsets, end, key=itemgetter(0))
            if first < stop and offsets[first][0] < start and own[first] in added:
                first += 1  # a heading that takes in the spaces after it
            is_trained[at + first : at + stop] = True
        at += len(own)
    return Block(ids, is_trained, lengths)
