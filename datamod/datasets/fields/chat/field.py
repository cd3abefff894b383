"""From rows of conversations to their tokens, with an account of the rows that are left out."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import TypeVar

import numpy as np

from datamod.datasets.fields.chat.answers import Written
from datamod.datasets.fields.chat.columns import Columns
from datamod.datasets.fields.chat.errors import BadRow, Unsupported
from datamod.datasets.fields.chat.records import (
    Record,
    read_conversation,
    require_no_lists,
    turned_off_by,
)
from datamod.datasets.fields.chat.tokenising import Arrays, Block, Tally, blocks
from datamod.datasets.fields.chat.tokenizer import ChatTokenizer
from datamod.errors import ConfigError

T = TypeVar("T")


class Chat:
    """Reads one run of rows. A row that is left out stays in its place, with nothing to train on.

    Args:
        columns: the column that plays each part of a `Record`.
        where: names a row for the user.
        skips: whether a row that cannot be used is left out rather than refused.
    """

    def __init__(
        self, columns: Columns, where: Callable[[int], str], skips: bool, max_length: int | None
    ) -> None:
        self._columns, self._where, self._skips = columns, where, skips
        self._bad: dict[int, str] = {}  # the rows that were skipped, with their faults
        self._turned_off: dict[int, str] = {}  # those that a flag leaves out, with its column
        self.tally = Tally(max_length)
        self.notes: list[str] = []
        self.corrected = False  # release 0.1 gave other tokens or labels for these rows

    def tokenised(
        self,
        rows: Iterable[Record],
        tokenizer: ChatTokenizer,
        train_on: str,
        drop: Collection[str] = (),
        template_drops: Collection[str] = (),
    ) -> Iterator[Arrays]:
        """The rows' tokens, a block at a time. The last three are keys of dataset=chat."""
        writer = tokenizer.writer(train_on, template_drops)

        def write(record: Record) -> Written:
            return writer.write(read_conversation(record, self._columns, drop))

        written = (each or Written("", []) for each in self._read(rows, write))
        yield from map(self.tally.arrays, blocks(written, tokenizer.encode, tokenizer.added))
        self.notes += writer.notes()
        self.corrected |= writer.corrected

    def screened(self, rows: Iterable[Record], ready: Block) -> Arrays:
        """The ready tokens of these rows, with no loss on those that are left out."""
        is_used = np.ones(len(ready.lengths), bool)
        for row, _ in enumerate(self._read(rows, require_no_lists)):
            is_used[row] = row not in self._bad and row not in self._turned_off
        is_trained = ready.is_trained & is_used.repeat(ready.lengths)
        return self.tally.arrays(ready._replace(is_trained=is_trained))

    def losses(self) -> list[str]:
        """A sentence for each way in which rows or tokens were left out."""
        tally, counts = self.tally, self.tally.counts
        notes, of_all = [], f"of {tally.rows:,} rows"
        if bad := list(self._bad.values()):
            notes.append(f"{len(bad):,} {of_all} are malformed and dropped, such as {bad[0]}")
        for flag, count in Counter(self._turned_off.values()).items():
            notes.append(
                f"{count:,} {of_all} are dropped, as their {flag} marks them as not to be learnt. "
                f"dataset.drop={flag} trains on them too."
            )
        explained = self._bad.keys() | self._turned_off.keys()
        if unanswered := [row for row in tally.untrained if row not in explained]:
            notes.append(
                f"{len(unanswered):,} {of_all} have no answer to train on and are dropped, such as "
                f"{self._where(unanswered[0])}."
            )
        if counts["cut_rows"]:
            notes.append(
                f"dataset.max_length={tally.max_length} cuts {counts['cut_rows']:,} {of_all}, and "
                f"{counts['cut_targets'] / max(counts['targets'], 1):.1%} of the tokens to train "
                f"on. The longest row has {tally.longest:,} tokens."
            )
        if cut := counts["cut_to_no_target"]:
            notes.append(f"{cut:,} {of_all} are cut before their first answer, and are dropped.")
        return notes

    def _read(self, rows: Iterable[Record], read: Callable[[Record], T]) -> Iterator[T | None]:
        """What `read` makes of each row, or None if it is left out."""
        for row, record in enumerate(rows):
            result = None
            try:
                if flag := turned_off_by(record):
                    self._turned_off[row] = self._columns[flag]
                    self.corrected = True
                else:
                    result = read(record)
            except BadRow as error:
                fault = f"{self._where(row)}: {error}"
                if not self._skips:
                    raise ConfigError(f"{fault} loader.on_error=skip drops such rows.") from None
                self._bad[row] = fault.partition("\n")[0]
                self.corrected |= isinstance(error, Unsupported)
            yield result
