"""From a table's rows to token ids and labels, a block at a time."""

from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Callable, Iterator
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from datamod.collate.padding_values import IGNORED
from datamod.datasets.chat.forms import Columns, read_conversation, records
from datamod.datasets.chat.messages import BadRow
from datamod.datasets.chat.templates import Writer, Written
from datamod.datasets.tables import Sheet
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import spans
from datamod.system.progress import progress_bar

_BLOCK_CHARACTERS = 1 << 20


class Block(NamedTuple):
    """Some rows' tokens, end to end."""

    ids: np.ndarray
    is_trained: np.ndarray
    lengths: Indices


class Tally:
    """Cuts blocks to `max_length`, and counts what becomes of their rows."""

    def __init__(self, max_length: int | None) -> None:
        self._max_length = max_length
        self.counts: Counter[str] = Counter()
        self.bad: dict[int, str] = {}  # the rows that were skipped, with their faults
        self.highest, self.longest = 0, 0

    def arrays(self, block: Block) -> dict[str, np.ndarray]:
        """As int64, which is what a model's loss takes."""
        ids, is_trained, lengths = block
        starts = lengths.cumsum() - lengths
        is_trained[starts[lengths > 0]] = False  # nothing comes before a first token
        kept = np.minimum(lengths, self._max_length) if self._max_length else lengths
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
        places = spans(starts, kept)
        ids = ids[places].astype(np.int64)
        return {
            "input_ids": ids,
            "token_labels": np.where(is_trained[places], ids, IGNORED),
            "lengths": kept,
            "has_target": kept_targets > 0,
            "had_target": targets > 0,
        }


def written_rows(
    sheet: Sheet, columns: Columns, writer: Writer, train_on: str, bad: dict[int, str] | None
) -> Iterator[Written]:
    """A malformed row is refused; or, given `bad`, it is entered there and left empty."""
    with progress_bar("Tokenising", len(sheet)) as advance:
        for row, record in enumerate(records(sheet, columns)):
            try:
                yield writer.write(read_conversation(record, columns), train_on)
            except BadRow as error:
                fault = f"{sheet.where(row)}: {error}"
                if bad is None:
                    raise ConfigError(f"{fault} loader.on_error=skip drops such rows.") from None
                bad[row] = fault.partition("\n")[0]
                yield Written("", [])
            advance(1)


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
