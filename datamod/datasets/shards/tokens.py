"""Texts as token ids. A block is tokenised when it is fetched, so the cache's limit holds."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pyarrow as pa

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.column_names import Names
from datamod.datasets.fields.ready import (
    LOSS_ROLES,
    Tokens,
    mark_names,
    ready_tokens,
    require_single_samples,
    role_of,
)
from datamod.datasets.fields.tokenising import text_runs, tokenised
from datamod.datasets.fields.tokenizer import TextTokenizer
from datamod.datasets.reader import ReadContext
from datamod.datasets.shards.choice import Chosen
from datamod.datasets.shards.fetch.records import Cells
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import SCALARS, CellKind, ShardRecord
from datamod.datasets.shards.index import Indexer
from datamod.datasets.shards.keys import as_text
from datamod.errors import ConfigError
from datamod.indices import Indices

if TYPE_CHECKING:
    from datamod.config.schema.shards import ShardsOptions

_BREAK, _CHANGED = 1, 2  # flags for `is_break` and `is_changed` of `Tokens`
_for_good = ExitStack()


@cache
def loaded_tokenizer(name: str, max_length: int | None, digest: str) -> TextTokenizer:
    """One for each process. Our threads call it at any time, so its own stay off from here on."""
    tokenizer = TextTokenizer(name, max_length)
    if tokenizer.digest != digest:
        raise ConfigError(f"dataset.tokenizer={name} has changed under the run.\nRestore it.")
    _for_good.enter_context(tokenizer.on_our_threads())
    return tokenizer


def token_marks(
    kinds: Mapping[str, CellKind], chosen: Chosen, option: "ShardsOptions", context: ReadContext
) -> list[str]:
    """The columns of lists that say something of the chosen token ids, if those come ready."""
    if chosen.form != "tokens" or chosen.fields[chosen.input][1] == "text":
        return []
    if (saved := (context.fitted or {}).get("marks")) is not None:
        return [name for name in saved if name in kinds]
    left_out = Names(kinds).find_all("dataset.drop", option.drop, context)
    if option.columns is not None and "labels" not in chosen.fields:
        left_out.append("labels")
    lists = [name for name, kind in kinds.items() if kind not in SCALARS and name not in left_out]
    return mark_names(lists, with_loss=chosen.input == "input_ids")


def has_labels(marks: Iterable[str]) -> bool:
    return any(role_of(name) in LOSS_ROLES for name in marks)


@dataclass(frozen=True)
class TokenCodec:
    """A row is its ids. With `marks`, each id is followed by any label, and by flags."""

    field: str
    column: str
    marks: tuple[str, ...]  # from `token_marks`
    max_length: int | None
    tokenizer: tuple[str, str] | None = None  # its name and its digest
    end_id: int | None = None
    packs: bool = False

    @property
    def identity(self) -> Any:
        digest = self.tokenizer and self.tokenizer[1]
        marks = [*self.marks, self.packs] if self.marks else None
        return ["tokens", self.column, marks, self.max_length, digest, self.end_id]

    @cached_property
    def has_labels(self) -> bool:
        return has_labels(self.marks)

    @property
    def width(self) -> int:
        """The numbers that are stored for each token."""
        return 1 + self.has_labels + bool(self.marks)

    def loaded(self) -> TextTokenizer:
        assert self.tokenizer is not None
        return loaded_tokenizer(self.tokenizer[0], self.max_length, self.tokenizer[1])

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        if self.tokenizer is not None:
            texts, tokenizer = _texts(cells[self.column]), self.loaded()
            runs = [tokenised(tokenizer, texts[run], self.end_id) for run, _ in text_runs(texts)]
            ids, lengths = map(np.concatenate, zip(*runs))
            return lengths * 4, [ids.astype(np.int32).tobytes()]
        lists, marks = _lists(cells[self.column]), {n: _lists(cells[n]) for n in self.marks}
        tokens = ready_tokens(self.column, lists, marks, _in_block, allows_tags=not self.packs)
        tokens = tokens.cut(self.max_length)
        if not self.packs:
            require_single_samples(tokens, _in_block, "Setting")
        flags = tokens.is_break * _BREAK + tokens.is_changed * _CHANGED
        stored = [tokens.ids, tokens.labels, flags if self.marks else None]
        values = np.column_stack([each for each in stored if each is not None])
        return tokens.lengths * 4 * self.width, [values.astype(np.int32).tobytes()]

    def decode(self, record: bytes) -> ShardRecord:
        values = np.frombuffer(record, np.int32).reshape(-1, self.width)
        if not self.has_labels:
            return {self.field: values[:, 0].copy()}
        return {self.field: values[:, 0].astype(np.int64), "labels": values[:, 1].astype(np.int64)}


def _in_block(row: int) -> str:
    return f"its row {row + 1:,}"


def _texts(column: Any) -> pa.Array:
    if isinstance(column, list):
        return pa.array(map(as_text, column), pa.large_string())
    return column.combine_chunks().cast(pa.large_string()).fill_null("")


def _lists(column: Any) -> pa.Array:
    return pa.array(column) if isinstance(column, list) else column.combine_chunks()


def block_tokens(store: ShardStore, block: int) -> Tokens:
    """All rows of a block, through the cache."""
    codec = store.codec
    assert isinstance(codec, TokenCodec)
    sizes, content = store.encoded(block)
    values = np.frombuffer(content, np.int32).reshape(-1, codec.width)
    flags = values[:, -1] if codec.marks else np.zeros(len(values), np.int8)
    return Tokens(
        ids=values[:, 0],
        lengths=sizes // (4 * codec.width),
        labels=values[:, 1] if codec.has_labels else None,
        is_break=flags & _BREAK > 0,
        is_changed=bool(np.any(flags & _CHANGED)),
    )


def measured(indexer: Indexer, store: ShardStore) -> Entry:
    """What one pass through the cache finds.

    The arrays are each row's `lengths`, and the `untrained` rows, whose labels hold no target. The
    metadata are the `lowest` and `highest` id, and whether marks have `corrected` any row.
    """

    def build(draft: Draft) -> dict[str, Any]:
        lowest, highest, corrected = 1, 0, False
        blocks = list(range(len(store.blocks.stored)))
        passed = store.pass_over("Counting tokens", partial(block_tokens, store), blocks)
        for tokens, first in zip(passed, store.blocks.bounds):
            untrained = np.flatnonzero(False if tokens.labels is None else ~tokens.has_target())
            draft.append("lengths", tokens.lengths.astype("<i4"))
            draft.append("untrained", first + untrained)
            lowest, highest = tokens.ids.min(initial=lowest), tokens.ids.max(initial=highest)
            corrected |= tokens.is_changed or len(untrained) > 0
        return {"lowest": int(lowest), "highest": int(highest), "corrected": corrected}

    assert store.codec is not None
    return indexer.entry("lengths", {"layout": 2, "tokens": store.codec.identity}, build)
