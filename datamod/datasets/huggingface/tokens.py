"""Ready token ids in a Hugging Face dataset. Samples keep their padding, as they keep its mask."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.collate.padding_values import IGNORED
from datamod.datasets.fields.ids import flat_ids
from datamod.datasets.fields.ready import (
    Tokens,
    Where,
    are_own_labels,
    mark_names,
    ready_tokens,
    require_single_samples,
    role_of,
)
from datamod.indices import Indices

_RUN_ROWS = 1024


class LossMasks(NamedTuple):
    """How a sample's `labels` are made: the column `source`, with no loss where a mask is 0."""

    source: str
    masks: list[str]

    def labels(self, columns: Mapping[str, np.ndarray]) -> np.ndarray:
        is_trained = np.all([columns[name] != 0 for name in self.masks], axis=0)
        return np.where(is_trained, columns[self.source], IGNORED)


class TokenScan(NamedTuple):
    lengths: Indices  # with any padding
    lowest: int
    highest: int
    untrained: Indices  # the rows whose labels hold no target
    loss: LossMasks | None  # None if the samples' labels are right as they are stored


def scan_tokens(table: pa.Table, name: str, makes_labels: bool) -> TokenScan:
    """`table` has the ids in `name`, and the columns that mark them.

    With `makes_labels`, a mask gives labels where there are none. Labels that are not the tokens
    themselves, such as tags or a translation, stay as they are.
    """
    has_labels = "labels" in table.column_names
    is_causal = all(_repeat_ids(*run, name) for run in _runs(table)) if has_labels else makes_labels
    marks = mark_names(table.column_names, with_loss=is_causal)
    masks = [mark for mark in marks if role_of(mark) in ("loss", "attention")]
    lowest, highest, lengths, has_target, is_masked = 1, 0, [], [], False
    for run, where in _runs(table):
        ids, counts = flat_ids(name, run[name], where)
        lowest, highest = int(ids.min(initial=lowest)), int(ids.max(initial=highest))
        lengths.append(counts)
        if marks:
            tokens = ready_tokens(name, run[name], {mark: run[mark] for mark in marks}, where)
            require_single_samples(tokens, where, "After to_parquet(), dataset=shards with")
            if tokens.labels is not None:
                has_target.append(tokens.has_target())
                stored = pc.list_flatten(run["labels"]).to_numpy() if has_labels else ids
                is_masked |= bool(np.sum(stored != IGNORED) > np.sum(tokens.labels != IGNORED))
    untrained = np.flatnonzero(~np.concatenate(has_target)) if has_target else np.empty(0, np.int64)
    loss = LossMasks("labels" if has_labels else name, masks) if is_masked else None
    return TokenScan(np.concatenate(lengths), lowest, highest, untrained, loss)


def _runs(table: pa.Table) -> Iterator[tuple[pa.RecordBatch, Where]]:
    start = 0
    for run in table.to_batches(_RUN_ROWS):
        yield run, _rows_from(start)
        start += len(run)


def _rows_from(start: int) -> Where:
    return lambda row: f"Row {start + row}"


def _repeat_ids(run: pa.RecordBatch, where: Where, name: str) -> bool:
    """Whether the labels are a language model's. Shifted ones are refused."""
    ids, lengths = flat_ids(name, run[name], where)
    if not np.array_equal(pc.list_value_length(run["labels"]), lengths):
        return False
    labels, none = pc.list_flatten(run["labels"]).to_numpy(False), np.zeros(len(ids), bool)
    is_padding = none
    if "attention_mask" in run.column_names:
        mask = pc.list_flatten(run["attention_mask"]).to_numpy(False)
        is_padding = mask == 0 if len(mask) == len(ids) else none
    return are_own_labels(Tokens(ids, lengths, labels, none), is_padding, where, allows_tags=True)
