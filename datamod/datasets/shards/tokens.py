"""Texts as token ids. A block is tokenised when it is fetched, so the cache's limit holds."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from datamod.datasets.cache import Draft, Entry
from datamod.datasets.shards.fetch.records import Cells
from datamod.datasets.shards.fetch.store import ShardStore
from datamod.datasets.shards.formats.base import ShardRecord
from datamod.datasets.shards.index import Indexer
from datamod.datasets.shards.keys import as_text
from datamod.datasets.texts.corpus import with_ends
from datamod.datasets.texts.ids import flat_ids
from datamod.datasets.texts.pretrained import Pretrained
from datamod.errors import ConfigError
from datamod.indices import Indices

_CHUNK_BYTES = 1 << 17  # a tokenizer needs about 50 times as much for it
_for_good = ExitStack()


@cache
def loaded_tokenizer(name: str, max_length: int | None, digest: str) -> Pretrained:
    """One for each process. Our threads call it at any time, so its own stay off from here on."""
    tokenizer = Pretrained(name, max_length)
    if tokenizer.digest != digest:
        raise ConfigError(f"dataset.tokenizer={name} has changed under the run.\nRestore it.")
    _for_good.enter_context(tokenizer.on_our_threads())
    return tokenizer


@dataclass(frozen=True)
class TokenCodec:
    """A row is its ids, each followed by its label if there is a column `labels`."""

    field: str
    column: str
    labels: str | None
    max_length: int | None
    tokenizer: tuple[str, str] | None = None  # its name and its digest
    end_id: int | None = None

    @property
    def identity(self) -> Any:
        digest = self.tokenizer and self.tokenizer[1]
        return ["tokens", self.column, self.labels, self.max_length, digest, self.end_id]

    @property
    def token_bytes(self) -> int:
        return 8 if self.labels else 4

    def loaded(self) -> Pretrained:
        assert self.tokenizer is not None
        return loaded_tokenizer(self.tokenizer[0], self.max_length, self.tokenizer[1])

    def encode(self, cells: Cells) -> tuple[Indices, list[Any]]:
        if self.tokenizer is not None:
            runs = list(map(self._tokenised, _runs(_texts(cells[self.column]))))
            codes, lengths = map(np.concatenate, zip(*runs))
        else:
            codes, lengths = flat_ids(self.column, self._lists(cells, self.column), _in_block)
        if self.labels is not None:
            labels = self._lists(cells, self.labels)
            counts = pc.list_value_length(labels).fill_null(0).to_numpy()
            for row in np.flatnonzero(counts != lengths)[:1]:
                raise ConfigError(f"{_in_block(row)} has not one label for each id.\nMend it.")
            codes = np.stack([codes, labels.flatten().cast(pa.int32()).to_numpy()], axis=1)
        return lengths * self.token_bytes, [codes.astype(np.int32).tobytes()]

    def decode(self, record: bytes) -> ShardRecord:
        values = np.frombuffer(record, np.int32)
        if self.labels is None:
            return {self.field: values.copy()}
        return {self.field: values[::2].astype(np.int64), "labels": values[1::2].astype(np.int64)}

    def _tokenised(self, texts: pa.Array) -> tuple[np.ndarray, Indices]:
        if self.end_id is None:
            return self.loaded().encode_run(texts)
        return with_ends(self.loaded(), texts, self.end_id)

    def _lists(self, cells: Cells, name: str) -> pa.Array:
        column = cells[name]
        if isinstance(column, list):
            column = pa.chunked_array([[[] if cell is None else cell for cell in column]])
        lists = column.combine_chunks()
        return lists if self.max_length is None else pc.list_slice(lists, 0, self.max_length)


def _in_block(row: int) -> str:
    return f"its row {row + 1:,}"


def _texts(column: Any) -> pa.Array:
    if isinstance(column, list):
        return pa.array(map(as_text, column), pa.large_string())
    return column.combine_chunks().cast(pa.large_string()).fill_null("")


def _runs(texts: pa.Array) -> Iterator[pa.Array]:
    ends = np.r_[0, np.cumsum(pc.binary_length(texts).to_numpy() + 16)]
    cuts = np.searchsorted(ends, np.arange(0, ends[-1], _CHUNK_BYTES)).tolist()
    return (texts[start:stop] for start, stop in pairwise(sorted({*cuts, len(texts)})))


def measured(indexer: Indexer, store: ShardStore) -> Entry:
    """Each row's `lengths`, and the `lowest` and `highest` id, from one pass through the cache."""
    codec = store.codec
    assert isinstance(codec, TokenCodec)

    def measure(block: int) -> tuple[Indices, int, int]:
        count = int(np.diff(store.blocks.bounds[block : block + 2])[0])
        with store.open(block) as file:
            content = file.read()
        bounds = np.frombuffer(content, "<i8", count + 1)
        ids = np.frombuffer(content, np.int32, offset=bounds[0])[:: codec.token_bytes // 4]
        return (
            np.diff(bounds) // codec.token_bytes,
            int(ids.min(initial=1)),
            int(ids.max(initial=0)),
        )

    def build(draft: Draft) -> dict[str, Any]:
        lowest, highest, blocks = 1, 0, list(range(len(store.blocks.stored)))
        for lengths, low, high in store.pass_over("Counting tokens", measure, blocks):
            draft.append("lengths", lengths.astype("<i4"))
            lowest, highest = min(lowest, low), max(highest, high)
        return {"lowest": lowest, "highest": highest}

    return indexer.entry("lengths", {"tokens": codec.identity}, build)
