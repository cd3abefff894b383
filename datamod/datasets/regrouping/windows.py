"""`dataset.window` over documents: each split's documents are concatenated and cut into blocks."""

import numpy as np

from datamod.datasets.reader import FieldSpec
from datamod.datasets.regrouping.groups import Groups
from datamod.epoch.splits import PARTS, Parts
from datamod.errors import ConfigError
from datamod.indices import Indices
from datamod.sources.ragged import Ragged, row_number, spans
from datamod.sources.regrouped import Regrouped


class Windows(Regrouped):
    """Samples of `tokens`, and a `label` that is the same shifted by one. No token is copied.

    `starts` and `lengths` are ranges of the documents' tokens, which are read as one sequence.
    `firsts` are the windows' offsets in that sequence.
    """

    def __init__(
        self, documents: Ragged, starts: Indices, lengths: Indices, firsts: Indices, width: int
    ) -> None:
        super().__init__(len(firsts), width, starts, lengths, firsts)
        self._documents, self._starts, self._firsts = documents, starts, firsts
        self._bounds = np.r_[0, lengths.cumsum()]

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        tokens = np.asarray(self._documents.values[self._places(index)])
        return {"tokens": tokens[:-1].astype(np.int64), "label": tokens[1:].astype(np.int64)}

    def members(self, row: int) -> Indices:
        return np.unique(np.searchsorted(self._documents.offsets, self._places(row), "right") - 1)

    def _places(self, index: int) -> Indices:
        start = self._firsts[row_number(index, len(self))]
        stop = start + self.width + 1
        first, last = np.searchsorted(self._bounds, [start, stop - 1], "right") - 1
        bounds = self._bounds[first : last + 2]
        inside = bounds.clip(start, stop)
        return spans(self._starts[first : last + 1] + (inside - bounds)[:-1], np.diff(inside))


def window_fields(vocab_size: int) -> dict[str, FieldSpec]:
    tokens = FieldSpec("input", "tokens", codes=(vocab_size,))
    return {"tokens": tokens, "label": FieldSpec("target", "next_tokens")}


def cut_windows(documents: Ragged, vocab_size: int, rows: Parts, width: int) -> Groups:
    """The windows of `width` tokens that each split's documents make."""
    counts, cut, before = {}, [], 0
    for part in (part for part in PARTS if len(rows.get(part, ()))):
        starts, lengths = _stretches(documents, rows[part])
        tokens = int(lengths.sum())
        if (windows := (tokens - 1) // width) < 1:
            raise ConfigError(
                f"The {part} split's {len(rows[part]):,} documents have {tokens:,} tokens, and "
                f"dataset.window={width} needs {width + 1:,}.\nLower dataset.window, or give that "
                "split more documents."
            )
        cut.append((starts, lengths, before + np.arange(windows) * width))
        before += tokens
        counts[part] = {
            "samples": len(rows[part]),
            "windows": windows,
            "tokens": windows * width,
            "dropped_tokens": tokens - 1 - windows * width,
        }
    starts, lengths, firsts = map(np.concatenate, zip(*cut))
    left = [f"{n:,} of {part}" for part, each in counts.items() if (n := each["dropped_tokens"])]
    notes = [f"The last tokens fill no window and are left out: {', '.join(left)}."] if left else []
    dataset = Windows(documents, starts, lengths, firsts, width)
    return Groups("windows", dataset, window_fields(vocab_size), dataset.lengths, counts, notes)


def _stretches(documents: Ragged, rows: Indices) -> tuple[Indices, Indices]:
    """The first token's offset and the token count of each run of consecutive rows."""
    breaks = np.flatnonzero(np.diff(rows) != 1)
    starts = documents.offsets[rows[np.r_[0, breaks + 1]]]
    return starts, documents.offsets[rows[np.r_[breaks, -1]] + 1] - starts
